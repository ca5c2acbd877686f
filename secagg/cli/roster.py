"""The coordinator's commands that make a federation file, and add or remove a party."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from secagg._util import files
from secagg._util.calls import unknown
from secagg.audit.checkpoint import first_digest
from secagg.cli import pasted, template
from secagg.cli.changes import as_figures, print_changes
from secagg.cli.common import as_text, print_json
from secagg.cli.options import AsJson, FederationFile
from secagg.errors import UsageError
from secagg.federation import difference, keys, listing
from secagg.federation.editing import Editor, quoted, replace_file, value_in
from secagg.federation.file import Federation
from secagg.federation.parties import Member, identity_of, normal_name
from secagg.modelfiles import modelfile

_PARTY = "NAME=IDENTITY"
MinClients = Annotated[
    int | None, Option(help="Set min_clients, the fewest updates that a result may combine.")
]
Colluding = Annotated[
    int | None, Option(help="Set how many key holders may collude with the aggregator.")
]
MayRevealSums = Annotated[
    bool,
    Option(
        "--may-reveal-sums",
        help="Let sums go on, although the difference from an earlier sum reveals this site's "
        "totals. Its training updates stay protected.",
    ),
]


class Role(StrEnum):
    SITE = "site"
    KEY_HOLDER = "key-holder"
    AUDITOR = "auditor"

    @property
    def section(self) -> str:
        return self.replace("-", "_") + "s"

    @property
    def noun(self) -> str:
        return self.replace("-", " ")

    def members(self, federation: Federation) -> tuple[Member, ...]:
        return listing.by_role(federation)[self.noun]


@contextmanager
def _unwritten() -> Iterator[None]:
    """Reword the refusal of a new version, for a user who cannot edit that version by hand."""
    try:
        yield
    except UsageError as error:
        cause = error.cause.replace("write min_clients = 2 in [round]", "pass --min-clients 2")
        raise UsageError(
            f"nothing is written, because {cause}", option=error.option, remedies=error.remedies
        ) from None


def create(
    federation_file: Annotated[Path, Argument(help="The TOML file to make.")],
    url: Annotated[str, Option(help="Where the others reach the aggregator: https://HOST:PORT.")],
    aggregator: Annotated[
        str, Option(metavar="IDENTITY", help="The aggregator's public identity.")
    ],
    site: Annotated[list[str], Option(metavar=_PARTY, help="A site. Repeat for each.")],
    model: Annotated[
        Path | None, Option(help="The first model.", show_default="none, for sums alone")
    ] = None,
    rounds: Annotated[
        int | None, Option(help="How many results to make.", show_default="no end")
    ] = None,
    rule: Annotated[str, Option(help="As for `secagg aggregate`.")] = "mean",
    key_holder: Annotated[
        list[str] | None,
        Option(metavar=_PARTY, help="A key holder. Repeat for each.", show_default="the sites"),
    ] = None,
    auditor: Annotated[
        list[str] | None, Option(metavar=_PARTY, help="A party that may read the records.")
    ] = None,
    min_clients: MinClients = None,
    colluding: Colluding = None,
    as_json: AsJson = False,
) -> None:
    """Make a federation's file from the parties' public identities.

    An IDENTITY is what `secagg identity` has printed for its owner, or a file that has that text.
    """
    folder = federation_file.absolute().parent
    text_of = partial(
        template.federation_text,
        url=url if "://" in url else f"https://{url.strip()}",
        aggregator=pasted.identity_in("the aggregator", aggregator),
        sites=pasted.members("site", site),
        holders=pasted.members("key holder", key_holder),
        auditors=pasted.members("auditor", auditor),
        model=Path(os.path.relpath(model, folder.resolve())).as_posix() if model else None,
        rounds=rounds,
        rule=rule,
        min_clients=min_clients,
        colluding=colluding,
    )
    with _unwritten():
        federation = Federation.parse(text := text_of().encode(errors="replace"), folder)
        if federation.model:
            federation.scheme(first := federation.start(modelfile.read(federation.model)))
            text = text_of(model_digest=first_digest(first)).encode(errors="replace")
            federation = Federation.parse(text, folder)
    files.create(federation_file, text, private=False)
    if as_json:
        return print_json({"federation": str(federation_file), **listing.figures(federation)})
    print(*map(as_text, [f"Wrote {federation_file}.", *listing.in_words(federation)]), sep="\n")
    print(
        "Send the file to every party. Each runs `secagg check` on it with its own key as -i KEY,\n"
        "and compares the fingerprint with the others by telephone."
    )


def add(
    federation_file: FederationFile,
    name: Annotated[str, Argument(help="The new party's name.")],
    identity: Annotated[
        str, Argument(help="What `secagg identity` has printed for it, or a file with that text.")
    ],
    role: Annotated[Role, Option(help="What the party is to be.")] = Role.SITE,
    degree: Annotated[
        int | None, Option(help="The site's sample count, if the file fixes those.")
    ] = None,
    may_reveal_sums: MayRevealSums = False,
    min_clients: MinClients = None,
    colluding: Colluding = None,
    as_json: AsJson = False,
) -> None:
    """Add a site, a key holder or an auditor to the coordinator's file."""
    old = Federation.load(federation_file)
    editor, (name, public) = Editor(old), pasted.member(role.noun, name, identity)
    for member in role.members(old):
        if member.name == name or member.identity == public:
            what = "name" if member.name == name else "identity"
            cause = f"the {role.noun} {member.name!r} has this {what} already"
            raise UsageError(f"{cause}; to replace a lost key, edit the identity in the file")
    _require_listed(editor, role)
    if role is Role.SITE and old.sites[0].degree is not None:
        if degree is None:
            raise UsageError("this file fixes the sample counts; give the new site's with --degree")
    elif degree is not None:
        raise UsageError("only a site in a file that fixes the sample counts takes --degree")
    fixed = {} if degree is None else {"degree": degree}
    editor.append(role.section, {"name": name, "identity": public.hex(), **fixed})
    advice = (
        f"Send the new file to {name!r}, which can start at once, and to any other party that is "
        "still waiting to join."
    )
    advice += _settle_sums(editor, old, public, name, role is Role.SITE, may_reveal_sums)
    _write(federation_file, old, editor, min_clients, colluding, as_json, advice)


def _settle_sums(
    editor: Editor, old: Federation, site: bytes, entry: str, is_site: bool, is_waived: bool
) -> str:
    """Name a site in may_reveal_sums if it `is_waived`, or else return what becomes of the sums."""
    if is_waived and not is_site:
        raise UsageError("only a site has totals, so leave out --may-reveal-sums")
    is_named = site in {*old.may_reveal_sums, *old.configuration.may_reveal}
    if not is_site or is_named or old.configuration.privacy:
        return ""
    if not is_waived:
        return (
            "\nIf the federation has made a sum already, further sums and statistics will be "
            "refused, because the difference would reveal this site's totals. Training goes on. If "
            f"the sites accept that risk, add {quoted(entry)} to may_reveal_sums = [...] under "
            "[round], as --may-reveal-sums would have done."
        )
    key = "round", "may_reveal_sums"
    editor.set(key, [*(value_in(editor.values, key) or ()), entry])
    if editor.values.get("version", 0) >= 5:  # in an earlier version, some limits mean otherwise
        editor.set(("version",), keys.VERSION)
    return "\nThe waiver is at this site's cost, so make sure that it agrees."


def _require_listed(editor: Editor, role: Role) -> None:
    if role is Role.KEY_HOLDER and not isinstance(editor.values.get(role.section), list):
        raise UsageError(
            "this file has no [[key_holders]] sections; if the sites are no longer to hold the "
            "keys, write such sections in place of its key_holders line"
        )


def remove(
    federation_file: FederationFile,
    name: Annotated[str, Argument(help="The party's name in the file.")],
    role: Annotated[
        Role | None, Option(help="Take only this role from it.", show_default="all its roles")
    ] = None,
    may_reveal_sums: MayRevealSums = False,
    min_clients: MinClients = None,
    colluding: Colluding = None,
    as_json: AsJson = False,
) -> None:
    """Remove a site, a key holder or an auditor from the coordinator's file."""
    old, roles = Federation.load(federation_file), [role] if role else list(Role)
    editor, members = Editor(old), [member for each in roles for member in each.members(old)]
    leavers = {member.identity for member in members if member.name == normal_name(name)}
    if not leavers:
        raise unknown(role.noun if role else "party", name, dict.fromkeys(m.name for m in members))
    if len(leavers) > 1:
        raise UsageError(f"two parties have the name {name!r}; say which with --role")
    [leaver] = leavers
    if role:
        _require_listed(editor, role)
    for each in roles:
        identities = [member.identity for member in each.members(old)]
        if leaver in identities and isinstance(editor.values.get(each.section), list):
            if len(identities) == 1 and each is not Role.AUDITOR:
                raise UsageError(f"{name!r} is the only {each.noun}; add another one first")
            editor.remove(each.section, identities.index(leaver))
    # A waiver still counts for the rounds that the site was in, so its identity replaces its name.
    is_site = Role.SITE in roles and leaver in old.roster
    for key in keys.WAIVERS:
        for index, entry in enumerate(value_in(editor.values, ("round", key)) or ()):
            if is_site and identity_of(key, entry, old.sites) == leaver:
                editor.set(("round", key, index), leaver.hex())
    advice = "A party that leaves need not accept."
    advice += _settle_sums(editor, old, leaver, leaver.hex(), is_site, may_reveal_sums)
    _write(federation_file, old, editor, min_clients, colluding, as_json, advice)


def _write(
    path: Path,
    old: Federation,
    editor: Editor,
    min_clients: int | None,
    colluding: int | None,
    as_json: bool,
    advice: str,
) -> None:
    for key, value in (("min_clients", min_clients), ("colluding", colluding)):
        if value is not None:
            editor.set(("round", key), value)
    with _unwritten():
        new = editor.result()
    earlier, changes = replace_file(old, new), difference.changes(old, new)
    if as_json:
        return print_json({**as_figures(new, changes), "earlier": str(earlier)})
    print_changes(new, changes)
    print(as_text(f"Wrote {path}, and kept the earlier version as {earlier.name}."))
    advice = "\n".join(map(as_text, advice.split("\n")))
    print(
        "If the federation has begun, the change takes effect once the sites and key holders have "
        f"run\n`secagg accept {as_text(shlex.quote(path.name))} -i KEY`. {advice}"
    )
