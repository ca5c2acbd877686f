"""Commands that make an identity, and a whole trial federation."""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from secagg._util import files, keywrap
from secagg.audit.checkpoint import first_digest
from secagg.cli import template, trial
from secagg.cli.common import load_identity, print_json
from secagg.cli.options import AsJson
from secagg.errors import StorageError, UsageError
from secagg.federation import rulespec
from secagg.federation.file import Federation
from secagg.modelfiles import modelfile
from secagg.roles import MOST_HOLDERS, Committee, Configuration, Mode
from secagg.rules import Rule
from secagg.weights import Weights
from secagg.wire.identity import Identity


def identity(
    path: Annotated[Path, Argument(help="The key file. An existing one is only read.")],
    as_json: AsJson = False,
) -> None:
    """Make this party's identity, and print the public part for the federation file.

    Only its owner can read the key file. If SECAGG_PASSPHRASE is set, it encrypts the file.
    """
    if created := not path.exists():
        Identity.generate().save(path, keywrap.environment_passphrase())
    public = load_identity(path).public.hex()
    if as_json:
        return print_json({"identity": public, "path": str(path), "created": created})
    print(public)


def _default_holders(sites: int, mode: Mode, colluding: int | None) -> tuple[str, str | None]:
    """Return the default of --key-holders, and an explanation unless that is `sites`."""
    tolerated = 1 if colluding is None else max(colluding, 0)
    if sites > MOST_HOLDERS:
        count = min(3 * tolerated + 1, MOST_HOLDERS)  # so that as many may fail as may collude
        why = f"At most {MOST_HOLDERS} parties can hold keys"
    elif mode is Mode.ROBUST and sites == 2 and tolerated == 1:
        count, why = 3, "A robust rule needs 3 key holders"
    else:
        return "sites", None
    parties = "1 separate party" if count == 1 else f"{count} separate parties"
    return str(count), (
        f"{why}, so the key holders are not the sites but {parties}. For another number, run this "
        "again with --key-holders."
    )


def _holder_names(choice: str, sites: list[str]) -> list[str]:
    word = choice.strip().lower()
    if word == "sites" and len(sites) <= MOST_HOLDERS:
        return sites
    if word not in map(str, range(1, MOST_HOLDERS + 1)):
        raise UsageError(
            f"--key-holders cannot be {choice!r}; give a number from 1 to {MOST_HOLDERS}, or "
            f"`sites` if there are at most {MOST_HOLDERS} sites"
        )
    return [f"key-holder-{number}" for number in range(1, int(word) + 1)]


def _min_clients(rule: Rule, sites: int, usual: int) -> tuple[int, str | None]:
    """Return the largest min_clients up to `usual` that works for these sites, and any caveat."""
    least = Configuration.min_clients
    for candidate in range(least, usual + 1):
        with suppress(UsageError):  # the rule cannot combine that many updates
            if Configuration(rule=rule, min_clients=candidate).quorum <= sites:
                least = candidate
    if least < usual:
        return least, (
            f"With this rule and {sites} sites, min_clients is {least} and not the usual {usual}. "
            f"A result may combine only {least} updates, so a site that knows all but one of them, "
            "its own included, can work out the last."
        )
    if least == sites and Configuration(rule=rule).mode is Mode.ROBUST:
        return least, "Every result needs every site, so the rule cannot drop one. Add sites."
    return least, None


def init(
    folder: Annotated[Path, Argument(help="A new or empty folder.")],
    sites: Annotated[int, Option(min=2, max=4096, help="How many sites.")] = 3,
    model: Annotated[
        Path | None, Option(help="The first model.", show_default="a small random one")
    ] = None,
    rule: Annotated[str, Option(help="As for `secagg aggregate`.")] = "mean",
    rounds: Annotated[int, Option(help="How many results to make.")] = 3,
    port: Annotated[int, Option(min=1, max=65535, help="The aggregator's port.")] = 8470,
    as_json: AsJson = False,
    key_holders: Annotated[
        str | None,
        Option(
            metavar="sites|NUMBER",
            help="Who holds the keys: the sites, or this many separate parties.",
            show_default="sites, if they can",
        ),
    ] = None,
    colluding: Annotated[
        int | None, Option(help="How many key holders may collude with the aggregator.")
    ] = None,
) -> None:
    """Make a whole trial federation on this machine: identities, a first model and the TOML file.

    The aggregator derives its TLS certificate from its identity. In a real federation, every party
    makes its own identity with `secagg identity`, and the coordinator runs `secagg create`.
    """
    if folder.exists() and (not folder.is_dir() or os.listdir(folder)):
        raise StorageError(f"{folder} is not an empty folder; choose a new one")
    members = [f"site-{number}" for number in range(1, sites + 1)]
    parsed, why_separate = rulespec.parse(rule), None
    if key_holders is None:
        mode = Configuration(rule=parsed).mode
        key_holders, why_separate = _default_holders(sites, mode, colluding)
    holders = _holder_names(key_holders, members)
    names = list(dict.fromkeys(["aggregator", *holders, *members]))
    parties = {name: Identity.generate() for name in names}
    publics = {name: party.public for name, party in parties.items()}
    committee = Committee.of([publics[name] for name in holders], colluding)
    roster = [publics[name] for name in members]
    usual = Configuration.for_committee(committee, roster, rule=parsed).min_clients
    min_clients, caveat = _min_clients(parsed, sites, usual)
    kind = modelfile.format_of(model) if model else "safetensors"
    first = {"torch": "model.pt", "folder": "model"}.get(kind, "model.safetensors")
    text_of = partial(
        template.federation_text,
        url=f"https://127.0.0.1:{port}",
        aggregator=publics["aggregator"],
        sites=[(name, publics[name]) for name in members],
        holders=[(name, publics[name]) for name in holders if holders != members],
        model=first,
        rounds=rounds,
        rule=rule,
        min_clients=None if min_clients == usual else min_clients,
        colluding=committee.colluding,
        note=caveat,
    )
    random = np.random.default_rng().standard_normal((10, 784), np.float32) / 28
    weights = modelfile.read(model) if model else Weights({"weight": random})
    federation = Federation.parse(text_of().encode(), folder)
    federation.scheme(federation.start(weights))  # raises before any file is written
    with files.trying_to(f"create {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
    for name, party in parties.items():
        party.save(folder / f"{name}.key", keywrap.environment_passphrase())
    modelfile.write(folder / first, weights, model)
    del weights  # the digest is of the file as the aggregator will read it
    text = text_of(model_digest=first_digest(federation.start(modelfile.read(folder / first))))
    files.create(folder / "federation.toml", text.encode(), private=False)
    advice = trial.prepare(folder, first, sites, sites_hold_keys=holders == members)
    for note in filter(None, (why_separate, caveat)):
        print(f"Note: {note}", file=sys.stderr if as_json else sys.stdout)
    if as_json:
        paths = {name: str(folder / f"{name}.key") for name in names}
        return print_json({"federation": str(folder / "federation.toml"), "identities": paths})
    print(f"Made a federation of {sites} sites.", advice)
