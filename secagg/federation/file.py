"""The federation file: who takes part, where the services are, and the terms of each round."""

import codecs
import tomllib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from secagg._util import files
from secagg._util.checks import positive, whole
from secagg._util.files import PathLike
from secagg._util.wording import located, wording
from secagg.errors import UsageError
from secagg.federation import keys, rulespec
from secagg.federation.keys import FILE_KEYS
from secagg.federation.parties import Member, Server
from secagg.roles import MAX_DEGREE, MOST_HOLDERS, Committee, Job, Settings, Terms, jobs
from secagg.weights import Layout, Weights
from secagg.wire.identity import Identity


def _document(data: bytes) -> dict[str, Any]:
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        document = tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError:
        raise UsageError("the text is not Unicode; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"this is not TOML: {error}. Use straight quotes, ordinary spaces, LF or CRLF, "
            "two brackets in [[sites]], and in paths / not \\"
        ) from None
    if isinstance(version := document.get("version"), int) and not 1 <= version <= keys.VERSION:
        raise UsageError(
            f"this release reads versions 1 to {keys.VERSION} of the file; upgrade secagg"
        )
    return document


def _holders(top: dict[str, Any], sites: tuple[Member, ...]) -> tuple[Member, ...]:
    """Protocol 2's key holders, or none."""
    if (top["key_holder"] is None) == ((named := top["key_holders"]) is None):
        raise UsageError(
            'the file needs key_holders, such as key_holders = "sites" at its top, or else '
            "protocol 1's one [key_holder] section, and not both"
        )
    if named is None:
        return ()
    if isinstance(named, list):
        holders = tuple(
            Member.parse(f"key holder {i}", table, keys.HOLDER) for i, table in enumerate(named, 1)
        )
    elif named.strip().lower() == "sites":
        holders = sites
    else:
        raise UsageError(f'key_holders must be "sites", or [[key_holders]] sections, not {named!r}')
    if not 1 <= len(holders) <= MOST_HOLDERS:
        raise UsageError(
            f"there can be 1 to {MOST_HOLDERS} key holders, not {len(holders)}; name them in "
            "[[key_holders]] sections"
        )
    return holders


def _require_distinct(what: str, values: Iterable[str]) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise UsageError(f"two parties have the {what} {repeated[0]!r}; each needs its own")


@dataclass(frozen=True)
class Federation:
    model: Path  # the first reference, which only the aggregator reads
    rounds: int | None  # how many must release; None for no end
    rule: str  # as it was typed
    deadline: float
    grace: float
    settings: Settings
    aggregator: Server
    key_holder: Server | None  # protocol 1's
    holders: tuple[Member, ...]  # protocol 2's
    committee: Committee  # either
    sites: tuple[Member, ...]
    text: bytes = field(repr=False, compare=False)
    path: Path | None = field(default=None, compare=False)

    @classmethod
    def load(cls, path: PathLike, text: bytes | None = None) -> Self:
        """`text` stands for what is in the file."""
        whole_path = Path(path).absolute()
        try:
            with wording(FILE_KEYS):
                parsed = cls.parse(files.read(path) if text is None else text, whole_path.parent)
        except UsageError as error:
            raise located(error, f"in {path}: ") from None
        return replace(parsed, path=whole_path)

    @classmethod
    def parse(cls, data: bytes, folder: Path) -> Self:
        top = keys.section("the file", _document(data), keys.TOP)
        terms = keys.section("[round]", top["round"], keys.ROUND)
        sites = tuple(
            Member.parse(f"site {i}", site, keys.SITE) for i, site in enumerate(top["sites"], 1)
        )
        degrees = tuple(site.degree for site in sites if site.degree is not None)
        if 0 < len(degrees) < len(sites):
            raise UsageError("give every site a degree, or none of them")
        if holders := _holders(top, sites):
            _require_distinct("identity", (holder.identity.hex() for holder in holders))
            key_holder = None
            committee = Committee.of(None, [h.identity for h in holders], terms["colluding"])
        else:
            key_holder = Server.parse("key holder", top["key_holder"], folder)
            committee = Committee.of(key_holder.identity, None, terms["colluding"])
        roster = {site.identity for site in sites}
        least = committee.min_clients(terms["min_clients"], roster, Settings.min_clients)
        if terms["min_clients"] is None and least > max(len(sites), Settings.min_clients):
            raise UsageError(
                f"where sites hold keys, min_clients is colluding + 2, so {least}, and there are "
                f"{len(sites)} sites; add sites, lower colluding, or set min_clients"
            )
        settings = Settings(
            rule=rulespec.parse(terms["rule"]),
            degrees=degrees or None,
            bound=terms["bound"],
            kinds=terms["kinds"],
            max_norm=terms["max_norm"],
            min_clients=least,
            engine=terms["engine"],
            key_holders=committee.size,
            colluding=committee.colluding,
        )
        return cls(
            model=keys.path_in(folder, top["model"]),
            rounds=top["rounds"],
            rule=terms["rule"],
            deadline=terms["deadline"],
            grace=terms["grace"],
            settings=settings.for_training(whole("max_degree", terms["max_degree"], 1, MAX_DEGREE)),
            aggregator=Server.parse("aggregator", top["aggregator"], folder),
            key_holder=key_holder,
            holders=holders,
            committee=committee,
            sites=sites,
            text=data,
        )

    def __post_init__(self) -> None:
        positive("deadline", self.deadline, 0.01, 1e8)
        positive("grace", self.grace, 0.01, 1e8)
        if self.rounds is not None:
            whole("rounds", self.rounds, 1)
        # One party may be a site and a key holder, and in protocol 2 the aggregator too.
        members = {(member.name, member.identity) for member in (*self.sites, *self.holders)}
        for names in ([site.name for site in self.sites], sorted(name for name, _ in members)):
            _require_distinct("name", names)
        servers = (self.aggregator.identity, self.key_holder.identity) if self.key_holder else ()
        _require_distinct("identity", (identity.hex() for identity in (*servers, *self.roster)))
        self.committee.require_distrust(self.aggregator.identity)
        self.any_terms()  # whatever the model, the rule needs enough sites

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path()

    @cached_property
    def roster(self) -> tuple[bytes, ...]:
        return tuple(site.identity for site in self.sites)

    @cached_property
    def parties(self) -> frozenset[bytes]:
        return frozenset({self.aggregator.identity, *self.committee.members, *self.roster})

    def label(self, number: int) -> bytes:
        """What the aggregator binds to a round. In protocol 2 it so signs for the rule's name."""
        rule = f": {rulespec.canonical(self.settings.rule)}" if self.holders else ""
        return f"round {number}{rule}".encode()

    def terms(self, layout: Layout) -> Terms:
        return jobs.make_terms(self.settings, layout.unmarked(), len(self.sites))

    def any_terms(self) -> Terms:
        """For what does not depend on the model."""
        settings = replace(self.settings, bound=Settings.bound, kinds=None)
        return jobs.make_terms(settings, Weights([0.0]).layout, len(self.sites))

    def job(self, model: Weights) -> Job:
        """The round that starts from this model."""
        return jobs.make_job(self.settings, model.layout.unmarked(), len(self.sites), model)

    def require_role(self, identity: Identity, server: Server) -> None:
        if identity.public != server.identity:
            raise UsageError(
                f"{identity!r} is not the {server.role} that the federation file names"
            )

    def key_holder_service(self) -> Server:
        if self.key_holder is None:
            raise UsageError(
                "the federation file has key_holders, which call out; only protocol 1's "
                "[key_holder] is a service"
            )
        return self.key_holder
