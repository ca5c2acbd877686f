"""The federation file: who takes part, where the aggregator is, and how rounds are configured."""

import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from secagg._util.checks import positive, whole
from secagg._util.files import PathLike
from secagg._util.wording import located, wording
from secagg.errors import UsageError
from secagg.federation import keys, rulespec, tomltext
from secagg.federation.fingerprint import fingerprint_of
from secagg.federation.keys import FILE_KEYS
from secagg.federation.label import EVALUATION, Label
from secagg.federation.parties import Member, Server, identity_of
from secagg.roles import (
    MAX_DEGREE,
    MOST_HOLDERS,
    Committee,
    Configuration,
    Parameters,
    Privacy,
    Scheme,
    checked_epsilon,
    scheme_for,
)
from secagg.rules import optimisers
from secagg.storage import migrations
from secagg.storage.ledger import Budget
from secagg.weights import Layout, Weights
from secagg.weights.dtypes import is_float, working
from secagg.weights.parts import with_dtypes
from secagg.wire.identity import Identity

# How a role refers to a party: by its index, or its identity's first digits. A quote begins a name,
# and digits after a slash or a hyphen are part of a path.
_PARTY = re.compile(r"(?<![\w'\"/\\-])(?:client ([0-9]{1,4})|([0-9a-f]{8}))\b")


def _document(data: bytes) -> dict[str, Any]:
    document = tomltext.parse(data)
    if isinstance(version := document.get("version"), int) and not 1 <= version <= keys.VERSION:
        raise UsageError(
            f"this release reads versions 1 to {keys.VERSION} of the file; upgrade secagg"
        )
    return document


def _holders(top: dict[str, Any], sites: tuple[Member, ...]) -> tuple[Member, ...]:
    if (named := top["key_holders"]) is None:
        raise UsageError('the file needs key_holders, such as key_holders = "sites" at its top')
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


def _privacy(table: object, sites: tuple[Member, ...]) -> tuple[Privacy | None, float | None]:
    """Return the options in the [privacy] section, and the budget."""
    if table is None:
        if any(site.budget for site in sites):
            raise UsageError("a site has a budget, but the file has no [privacy] section; add one")
        return None, None
    values = keys.section("[privacy]", table, keys.PRIVACY)
    budget = checked_epsilon("budget", values.pop("budget"))
    return Privacy(**values), budget


def _require_sites_for(default: int, sites: int) -> None:
    if sites < default:
        remedy = "add sites, lower colluding, or set min_clients"
        if sites == 2:
            remedy = (
                "write min_clients = 2 in [round], and accept that each site can work out the "
                "other's update"
            )
        raise UsageError(
            f"min_clients defaults to {default}, but the file has {sites} sites; {remedy}"
        )


def _require_distinct(what: str, values: Iterable[str]) -> None:
    if repeated := [value for value, count in Counter(values).items() if count > 1]:
        raise UsageError(f"two parties have the {what} {repeated[0]!r}; each needs its own")


def _widened(layout: Layout) -> Layout:
    """Turn 16-bit floats into float32, in which changes of less than their last place add up."""
    tensors = layout.values()
    return layout.with_tensors(
        replace(t, dtype=working(t.dtype)) if is_float(t.dtype) else t for t in tensors
    )


@dataclass(frozen=True)
class Federation:
    """One version of a federation file, checked."""

    model: Path | None  # the first model, which only the aggregator reads
    model_digest: bytes | None  # of the model that sites verify all results from
    rounds: int | None  # how many results to make, or None to go on without end
    rule: str  # as it was typed
    deadline: float
    grace: float
    configuration: Configuration
    aggregator: Server
    holders: tuple[Member, ...]
    committee: Committee
    predates_attestations: bool  # whether this file can have run rounds that nobody attested
    sites: tuple[Member, ...]
    auditors: tuple[Member, ...]
    optimiser: optimisers.Optimiser | None
    keep_models: int  # besides the current one
    budget: float | None  # the most ε that a site may spend, if the rounds are private
    may_reveal_sums: frozenset[bytes]  # the sites whose totals two sums may reveal
    text: bytes = field(repr=False, compare=False)
    path: Path | None = field(default=None, compare=False)

    @classmethod
    def load(cls, path: PathLike, text: bytes | None = None) -> Self:
        """Read the file at `path`, unless the caller has read it already and passes its `text`."""
        whole_path = Path(path).absolute()
        text = tomltext.read(path) if text is None else text
        try:
            with wording(FILE_KEYS):
                parsed = cls.parse(text, whole_path.parent)
        except UsageError as error:
            raise located(error, f"in {path}: ") from None
        return replace(parsed, path=whole_path)

    @classmethod
    def load_past(cls, path: PathLike) -> Self:
        """Read a file only to verify past rounds, which may have run under looser defaults."""
        text = tomltext.read(path)
        try:
            return cls.load(path, text)
        except UsageError as error:
            with suppress(UsageError):
                return cls.parse(text, Path(path).absolute().parent, is_past=True)
            raise error

    @classmethod
    def parse(cls, data: bytes, folder: Path, *, is_past: bool = False) -> Self:
        document, is_migrated = migrations.with_key_holders(_document(data))
        document = migrations.without_rule_sum(document)
        top = keys.section("the file", document, keys.TOP)
        options = keys.section("[round]", top["round"], keys.ROUND)
        sites = tuple(
            Member.parse(f"site {i}", site, keys.SITE) for i, site in enumerate(top["sites"], 1)
        )
        degrees = tuple(site.degree for site in sites if site.degree is not None)
        if 0 < len(degrees) < len(sites):
            raise UsageError("give every site a degree, or none of them")
        holders = _holders(top, sites)
        _require_distinct("identity", (holder.identity.hex() for holder in holders))
        committee = Committee.of([holder.identity for holder in holders], options["colluding"])
        roster = [site.identity for site in sites]
        if is_past:
            options |= migrations.earlier_defaults(committee, roster) | top["round"]
        privacy, budget = _privacy(top["privacy"], sites)
        max_degree = whole("max_degree", options["max_degree"], 1, MAX_DEGREE)
        waived = {key: [identity_of(key, x, sites) for x in options[key]] for key in keys.WAIVERS}
        configuration = Configuration.for_committee(
            committee,
            roster,
            rule=rulespec.parse(options["rule"]),
            degrees=degrees or None,
            # This is passed here only so that a private configuration refuses it.
            max_degree=max_degree if privacy and "max_degree" in top["round"] else None,
            privacy=privacy,
            bound=options["bound"],
            kinds=options["kinds"],
            max_norm=options["max_norm"],
            bits=options["bits"],
            min_clients=options["min_clients"],
            allow_dominance=options["allow_dominance"],
            may_reveal=waived["may_reveal"],
            engine=options["engine"],
        )
        configuration = migrations.without_idle_limits(configuration, top["version"])
        if options["min_clients"] is None:
            _require_sites_for(configuration.min_clients, len(sites))
        if configuration.summed:
            raise UsageError("sums need no rule, since site.sum makes them; leave out rule")
        configuration = configuration.for_training(max_degree)
        optimiser, auditors = options["server_optimiser"], enumerate(top["auditors"], 1)
        return cls(
            model=None if top["model"] is None else keys.path_in(folder, top["model"]),
            model_digest=keys.digest_in(top["model_digest"]),
            rounds=top["rounds"],
            rule=options["rule"],
            deadline=options["deadline"],
            grace=options["grace"],
            configuration=configuration,
            aggregator=Server.parse(top["aggregator"], folder),
            predates_attestations=is_migrated,
            holders=holders,
            committee=committee,
            sites=sites,
            auditors=tuple(Member.parse(f"auditor {i}", a, keys.HOLDER) for i, a in auditors),
            optimiser=None if optimiser is None else optimisers.parse(optimiser),
            keep_models=whole("keep_models", top["keep_models"], 0),
            budget=budget,
            may_reveal_sums=frozenset(waived["may_reveal_sums"]),
            text=data,
        )

    def with_text(self, text: bytes) -> Self:
        """Read another version of this file."""
        return replace(self.parse(text, self.folder), path=self.path)

    def __post_init__(self) -> None:
        positive("deadline", self.deadline, 0.01, 1e8)
        positive("grace", self.grace, 0.01, 1e8)
        if self.rounds is not None:
            whole("rounds", self.rounds, 1)
        # One party may be a site, a key holder and the aggregator at once.
        members = {(member.name, member.identity) for member in (*self.sites, *self.holders)}
        for names in ([site.name for site in self.sites], sorted(name for name, _ in members)):
            _require_distinct("name", names)
        _require_distinct("identity", (identity.hex() for identity in self.roster))
        _require_distinct("identity", (auditor.identity.hex() for auditor in self.auditors))
        self.committee.require_distrust(self.aggregator.identity)
        try:
            noise = self.any_parameters().noise
        except UsageError as error:  # the rule lacks sites, or a site's fixed count dominates
            cause = self.named(error.cause)
            raise UsageError(cause, option=error.option, remedies=error.remedies) from None
        if noise:
            noise.require_counted(self.roster, self.aggregator.identity, self.committee)

    @property
    def folder(self) -> Path:
        return self.path.parent if self.path else Path()

    @cached_property
    def roster(self) -> tuple[bytes, ...]:
        return tuple(site.identity for site in self.sites)

    @cached_property
    def parties(self) -> frozenset[bytes]:
        return frozenset({self.aggregator.identity, *self.committee.members, *self.roster})

    @cached_property
    def fingerprint(self) -> str:
        """What people compare, to see that their copies agree."""
        return fingerprint_of(self)

    def name_of(self, identity: bytes) -> str | None:
        members = (*self.sites, *self.auditors, *self.holders)
        return next((member.name for member in members if member.identity == identity), None)

    def named(self, text: str) -> str:
        """Return a role's text with each site and key holder of this file shown by its name."""
        names = {each.identity.hex()[:8]: repr(each.name) for each in (*self.holders, *self.sites)}
        sites = {str(index): f"site {site.name!r}" for index, site in enumerate(self.sites)}
        return _PARTY.sub(lambda party: sites.get(party[1]) or names.get(party[2], party[0]), text)

    def site_of(self, identity: bytes) -> Member | None:
        return next((site for site in self.sites if site.identity == identity), None)

    def is_auditor(self, identity: bytes) -> bool:
        return any(auditor.identity == identity for auditor in self.auditors)

    def budget_of(self, identity: bytes) -> Budget | None:
        """Return a site's privacy budget. For any other party, return the lowest of them."""
        if not (self.configuration.privacy and self.budget):
            return None
        budgets = {site.identity: site.budget or self.budget for site in self.sites}
        epsilon = budgets.get(identity) or min(budgets.values())
        return Budget(epsilon, self.configuration.privacy.delta)

    def label(self, number: int, *, is_evaluation: bool = False) -> Label:
        if is_evaluation:
            return Label(number, EVALUATION)
        optimiser = str(self.optimiser) if self.optimiser else None
        return Label(number, rulespec.canonical(self.configuration.rule), optimiser)

    def start(self, first: Weights) -> Weights:
        """Return model 0, given the contents of the file that `model` names."""
        return with_dtypes(first, _widened(first.layout))

    def parameters(self, layout: Layout) -> Parameters:
        """Return the parameters of a round that starts from a model of this layout."""
        return self.configuration.parameters(_widened(layout).unmarked(), len(self.sites))

    def any_parameters(self) -> Parameters:
        """Return round parameters for a one-value model, for questions that any model answers."""
        configuration = replace(self.configuration, bound=None, kinds=None)
        return configuration.parameters(Weights([0.0]).layout, len(self.sites))

    def scheme(self, model: Weights) -> Scheme:
        """Return the scheme of the round that starts from this model.

        A stored model may have 16-bit floats. It stays the reference as it is, so that the records
        and the key holders know it, and the result is wider.
        """
        layout = _widened(model.layout).unmarked()
        return scheme_for(self.configuration, layout, len(self.sites), model)

    def require_aggregator(self, identity: Identity) -> None:
        if identity.public != self.aggregator.identity:
            raise UsageError(f"{identity!r} is not the aggregator that the federation file names")
