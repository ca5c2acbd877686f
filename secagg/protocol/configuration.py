"""`Configuration`: what a user asks of a round. Every front end takes its defaults from here."""

import math
from collections.abc import Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from secagg._util.checks import flag, positive, shown, whole
from secagg.ckks.engines import DEFAULT_ENGINE, multiplier_of
from secagg.errors import RoundError, UsageError
from secagg.protocol.cohort import default_min_clients, require_cohort
from secagg.protocol.committee import MOST_HOLDERS, Committee, require_size, tolerated
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import MAX_DEGREE, Parameters, require_bits, ways_to_lower
from secagg.protocol.privacy import Noise, Privacy, as_privacy
from secagg.protocol.sizes import key_primes, require_enough_bits
from secagg.ring.params import Floats
from secagg.rules.base import Mean, Rule, Sum
from secagg.weights.layout import Layout, as_kinds
from secagg.weights.tree import by_name
from secagg.wire.identity import public_identities

DEFAULT_MAX_DEGREE = 1_000_000  # the cap on stated sample counts in a federation, or under Flower
_OTHERS_BOUND = 64.0  # of a tensor that a mapping of bounds does not name
NO_SAMPLES = "its degree is 0, so it is left out"
Bound = float | Mapping[Any, float]  # one for all parameters, or one for each tensor


@dataclass(frozen=True, kw_only=True)
class Configuration:
    """The checked keywords of `aggregate` and the roles, as far as they hold for any model."""

    rule: Rule = field(default_factory=Mean)
    degrees: tuple[int, ...] | None = None
    max_degree: int | None = None
    bound: Bound | None = None  # without a limit, a round sets its own ranges
    max_norm: float | None = None
    bits: int | None = None
    min_clients: int = 2
    engine: str = DEFAULT_ENGINE
    key_holders: int = 3  # the fewest with which a robust round tolerates one colluding
    colluding: int | None = None
    kinds: Mapping[Any, str] | None = None
    privacy: Privacy | None = None
    allow_dominance: bool = False
    may_reveal: Iterable[bytes] = ()
    hides: bool = True  # False if one process plays every party, and so needs no blur or topic

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        multiplier_of(self.engine)  # refuses an engine that cannot run here
        keep("min_clients", whole("min_clients", self.min_clients, 1))
        keep("allow_dominance", flag("allow_dominance", self.allow_dominance))
        keep("may_reveal", frozenset(public_identities(self.may_reveal, "may_reveal")))
        keep("bound", self._checked_bound())
        keep("kinds", as_kinds(self.kinds))
        if self.max_norm is not None:
            keep("max_norm", positive("max_norm", self.max_norm))
        if self.bits is not None:
            keep("bits", require_bits(self.bits, self.mode, is_private=bool(self.privacy)))
        if self.degrees is not None and self.max_degree is not None:
            raise UsageError(
                "pass degrees= if you know them, or max_degree= if clients state them",
                option="max_degree",
            )
        if self.degrees is not None:
            counts = (whole("a degree", d, 0, MAX_DEGREE, option="degrees") for d in self.degrees)
            keep("degrees", tuple(counts))
        if self.max_degree is not None:
            keep("max_degree", whole("max_degree", self.max_degree, 1, MAX_DEGREE))
        if privacy := as_privacy(self.privacy):
            self._require_private(privacy)
            keep("degrees", self.degrees and tuple(min(degree, 1) for degree in self.degrees))
        keep("key_holders", holders := whole("key_holders", self.key_holders, 1, MOST_HOLDERS))
        keep("colluding", colluding := tolerated(holders, self.colluding))
        require_size(self.mode, holders, colluding)

    @classmethod
    def for_committee(
        cls,
        committee: Committee,
        roster: Collection[bytes],
        *,
        min_clients: int | None = None,
        **options: Any,
    ) -> Self:
        """Make the configuration of a round among known parties, who decide some defaults."""
        if min_clients is None:
            rule = options.get("rule", Mean())
            min_clients = default_min_clients(
                committee,
                roster,
                needs_all=type(rule) is Sum and not options.get("privacy"),
                has_buckets=rule._reducer.name != "single",
            )
        return cls(
            key_holders=len(committee.members),
            colluding=committee.colluding,
            min_clients=min_clients,
            **options,
        )

    def in_one_process(self) -> Self:
        """Return this configuration without what only hides updates from another party."""
        return replace(self, allow_dominance=True, hides=False)

    def for_training(self, max_degree: int) -> Self:
        """Return this configuration for a series of rounds in which each result is the next model.

        Unless the sample counts are fixed, the mean lets each site state its own, up to
        `max_degree`. A robust or private round weighs all sites alike, since a site that lied about
        its count could outweigh the rest.
        """
        if isinstance(self.rule._last, Sum):
            raise UsageError(
                "a sum cannot be the next round's model; choose another rule", option="rule"
            )
        is_stated = self.degrees is None and self.mode is Mode.LINEAR and not self.privacy
        return replace(self, max_degree=max_degree) if is_stated else self

    def _require_private(self, privacy: Privacy) -> None:
        """Refuse the options under which the stated ε would not hold."""
        if self.mode is not Mode.LINEAR:
            raise UsageError(
                f"privacy does not hold under {self.rule!r}: it measures single updates, which "
                "have only a share of the noise, and may leave those shares out",
                option="rule",
                remedies=["choose the mean or the sum as {rule}"],
            )
        if self.max_degree is not None:
            raise UsageError(
                "privacy does not hold with stated degrees: a sample count tells of a site's data, "
                "and weighs some updates and their noise more than others",
                option="max_degree",
                remedies=["leave out {max_degree}"],
            )
        if len(set(self.degrees or ()) - {0}) > 1:
            raise UsageError(
                "privacy needs equal weights: a heavier update would stand out of the others' "
                "noise; leave out the degrees",
                option="degrees",
            )
        Noise.of(privacy).honest(self.min_clients)

    def _checked_bound(self) -> Bound | None:
        if self.bound is None:
            return None
        if not isinstance(self.bound, Mapping):
            return positive("bound", self.bound)
        return {
            name: positive(f"the bound of {shown(name)}", _item(bound), option="bound")
            for name, bound in by_name("bound", self.bound.items()).items()
        }

    @property
    def mode(self) -> Mode:
        return Mode.LINEAR if type(self.rule) in (Mean, Sum) else Mode.ROBUST

    @property
    def sets_ranges(self) -> bool:
        """Whether the user has left the limit on an update to the round."""
        return not self.privacy and getattr(self, self.mode.limit_option) is None

    @property
    def summed(self) -> bool:
        return type(self.rule) is Sum

    @property
    def is_coordinate_wise(self) -> bool:
        """Whether the rule chooses in each coordinate, so that no client can verify its values."""
        return self.rule._reducer.name != "single"

    @property
    def left_out(self) -> dict[int, str]:
        """The clients that have no samples. They stay on the roster, but nothing of them counts."""
        return {index: NO_SAMPLES for index, degree in enumerate(self.degrees or ()) if not degree}

    @property
    def quorum(self) -> int:
        """The fewest valid uploads that the rule works with."""
        rules = self.rule, self.rule.for_statistics()
        return max(self.min_clients, *(rule.needs(self.min_clients) for rule in rules))

    def parameters(self, layout: Layout, clients: int) -> Parameters:
        """Return the parameters of a round for this model and this many clients, or raise."""
        if not 1 <= clients <= (most := self.mode.most_clients):
            raise UsageError(
                f"a {self.mode} round takes 1 to {most:,} clients, not {clients:,}",
                remedies=["sample fewer for each round" if clients else "pass some"],
            )
        fields = self.parameter_fields(layout, clients)
        self._require_enough(np.array(fields["degrees"], float), clients)
        parameters = Parameters(**fields)
        parameters.require_model()
        key_primes(parameters)  # refuses sample counts that take too many bits
        require_enough_bits(parameters)
        return parameters

    def parameter_fields(self, layout: Layout, clients: int) -> dict[str, Any]:
        """Return the fields of `parameters`, unchecked, to compare with those of a peer."""
        rule, layout = self.rule, layout.with_kinds(self.kinds)
        degrees = (self.max_degree or 1,) * clients if self.degrees is None else self.degrees
        return {
            "mode": self.mode,
            "summed": self.summed,
            "model": layout,
            **self._limits(layout),
            "degrees": tuple(degree or 1 for degree in degrees),  # the wire has no count of 0
            "declared": self.max_degree is not None,
            "min_clients": self.min_clients,
            "quorum": self.quorum,
            "all_pairs": not (rule.norms_only and rule.for_statistics().norms_only),
            "rooted": rule._root is not None,
            "reducer": rule._reducer,
            "noise": self.privacy and Noise.of(self.privacy),
            "bits": self.bits,
        }

    def _limits(self, layout: Layout) -> dict[str, Any]:
        if self.privacy:
            return {"limit": self.privacy.clip_norm, "bounds": {}}
        if self.mode is Mode.ROBUST:
            return {"limit": self.max_norm, "bounds": {}}
        if not isinstance(self.bound, Mapping):
            return {"limit": self.bound, "bounds": {}}
        named = layout.owners(self.bound, "bound")
        bounds = {t.name: named.get(t.name, _OTHERS_BOUND) for t in layout.parameters.tensors}
        limit = max(bounds.values(), default=_OTHERS_BOUND)
        return {"limit": limit, "bounds": bounds if len(set(bounds.values())) > 1 else {}}

    def _require_enough(self, degrees: Floats, clients: int) -> None:
        """Raise if the round could not release even with every client's upload."""
        if len(degrees) != clients:
            raise UsageError(
                f"there are {len(degrees)} degrees for {clients} clients; pass one for each",
                option="degrees",
            )
        degrees[list(self.left_out)] = 0
        if (counted := np.count_nonzero(degrees)) < self.quorum:
            raise UsageError(
                f"{self.rule!r} with min_clients={self.min_clients} needs at least {self.quorum} "
                f"clients, not {counted}" + (" with a degree above 0" if counted < clients else ""),
                option="min_clients",
                remedies=["add clients", *ways_to_lower(self.quorum, self.min_clients)],
            )
        if type(self.rule) is Mean:  # its coefficients are known already
            try:
                require_cohort(degrees, self.min_clients, self.allow_dominance)
            except RoundError as error:
                raise UsageError(
                    error.cause, option="degrees", party=error.party, remedies=error.remedies
                ) from None


def as_degrees(degrees: Iterable[Any] | None) -> tuple[Any, ...] | None:
    """Turn a list, an array or a tensor of sample counts into a tuple for `Configuration`."""
    if degrees is None:
        return None
    # Each of these can be iterated, but would not give the counts in their order.
    misleads = isinstance(degrees, Mapping | Set | str | bytes | bytearray)
    is_table = hasattr(degrees, "columns") or getattr(degrees, "ndim", 1) == 0
    if misleads or is_table or not isinstance(degrees, Iterable):
        raise UsageError(
            "degrees must be a list of sample counts, one for each update and in their order, not "
            f"this {type(degrees).__name__}",
            option="degrees",
        )
    return tuple(map(_item, degrees))


def _item(number: Any) -> Any:
    """Turn one NumPy or torch number into a Python number."""
    return number.item() if math.prod(getattr(number, "shape", [0])) == 1 else number
