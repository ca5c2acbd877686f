"""`Settings`: what a user asks of a round. Every front end takes its defaults from here."""

import math
from collections.abc import Iterable, Mapping, Set
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, Self

from secagg._util.checks import positive, shown, whole
from secagg._util.pool import thread_count
from secagg.ckks.engines import DEFAULT_ENGINE, Engine, engine_class
from secagg.ckks.keys import PublicKey
from secagg.errors import UsageError
from secagg.protocol.committee import MOST_HOLDERS, require_no_collusion, require_size, tolerated
from secagg.protocol.modes import PLAIN, ROBUST, Mode
from secagg.protocol.privacy import Noise, Privacy, as_privacy
from secagg.protocol.parameters import MAX_DEGREE
from secagg.rules.base import Mean, Rule, Sum
from secagg.weights.layout import Layout, as_kinds
from secagg.weights.tree import by_name

DEFAULT_MAX_DEGREE = 1_000_000  # where clients state their degrees, and nobody has set a cap
DEFAULT_BOUND = 64.0
NO_SAMPLES = "its degree is 0, so it is left out"
Bound = float | Mapping[Any, float]  # for every parameter, or by tensor


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `aggregate` and `Aggregator` that hold for any model, checked."""

    rule: Rule = field(default_factory=Mean)
    degrees: tuple[int, ...] | None = None
    max_degree: int | None = None
    bound: Bound = DEFAULT_BOUND
    max_norm: float = 256.0
    min_clients: int = 2
    engine: str = DEFAULT_ENGINE
    key_holders: int | None = None  # which chooses protocol 2
    colluding: int | None = None
    kinds: Mapping[Any, str] | None = None
    privacy: Privacy | None = None

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        engine_class(self.engine)
        keep("min_clients", whole("min_clients", self.min_clients, 1))
        keep("bound", self._checked_bound())
        keep("kinds", as_kinds(self.kinds))
        keep("max_norm", positive("max_norm", self.max_norm))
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
        if self.key_holders is not None:
            keep("key_holders", count := whole("key_holders", self.key_holders, 1, MOST_HOLDERS))
            keep("colluding", colluding := tolerated(count, self.colluding))
            require_size(self.mode, count, colluding)
        else:
            require_no_collusion(self.colluding)

    def _require_private(self, privacy: Privacy) -> None:
        """Refuse what would make its ε untrue."""
        if self.key_holders is None:
            raise UsageError(
                "privacy needs protocol 2: in protocol 1 the aggregator could open one update, "
                "which has only a share of the noise",
                option="privacy",
                remedies=["choose that with {key_holders}"],
            )
        if self.mode is not PLAIN:
            raise UsageError(
                f"privacy does not hold under {self.rule!r}: it measures single updates, which "
                "have only a share of the noise, and may leave those shares out",
                option="rule",
                remedies=["choose the mean or the sum as {rule}"],
            )
        if self.max_degree is not None:
            raise UsageError(
                "privacy does not hold with stated degrees: they tell of a site's data, and weigh "
                "some updates and their noise more than others",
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

    def _checked_bound(self) -> Bound:
        if not isinstance(self.bound, Mapping):
            return positive("bound", self.bound)
        if self.key_holders is None:
            raise UsageError(
                "only protocol 2 has a bound for each tensor",
                option="bound",
                remedies=["choose it with {key_holders}", "give {bound} one number"],
            )
        return {
            name: positive(f"the bound of {shown(name)}", _item(bound), option="bound")
            for name, bound in by_name("bound", self.bound.items()).items()
        }

    @property
    def mode(self) -> Mode:
        return PLAIN if type(self.rule) in (Mean, Sum) else ROBUST

    @property
    def summed(self) -> bool:
        return type(self.rule) is Sum

    @property
    def left_out(self) -> dict[int, str]:
        """Each keeps its seat, with a degree of 1 in the messages, and nothing of it counts."""
        return {seat: NO_SAMPLES for seat, degree in enumerate(self.degrees or ()) if not degree}

    def _limits(self, layout: Layout) -> dict[str, Any]:
        if self.privacy:
            return {"limit": self.privacy.clip_norm, "bounds": {}}
        if self.mode is ROBUST:
            return {"limit": self.max_norm, "bounds": {}}
        if not isinstance(self.bound, Mapping):
            return {"limit": self.bound, "bounds": {}}
        named = layout.owners(self.bound, "bound")
        bounds = {t.name: named.get(t.name, DEFAULT_BOUND) for t in layout.parameters.tensors}
        limit = max(bounds.values(), default=DEFAULT_BOUND)
        return {"limit": limit, "bounds": bounds if len(set(bounds.values())) > 1 else {}}

    @property
    def quorum(self) -> int:
        """The fewest valid uploads that the rule works with."""
        rules = self.rule, self.rule.for_statistics()
        return max(self.min_clients, *(rule.needs(self.min_clients) for rule in rules))

    def terms(self, clients: int, layout: Layout) -> dict[str, Any]:
        """The fields of the `Terms` that these settings ask for, not yet checked."""
        rule, layout = self.rule, layout.with_kinds(self.kinds)
        degrees = (self.max_degree or 1,) * clients if self.degrees is None else self.degrees
        return {
            "mode": self.mode,
            "summed": self.summed,
            "layout": layout,
            **self._limits(layout),
            "degrees": tuple(degree or 1 for degree in degrees),
            "declared": self.max_degree is not None,
            "min_clients": self.min_clients,
            "quorum": self.quorum,
            "all_pairs": not (rule.norms_only and rule.for_statistics().norms_only),
            "rooted": rule._root is not None,
            "reducer": rule._reducer,
            "noise": self.privacy and Noise.of(self.privacy),
        }

    def for_training(self, max_degree: int) -> Self:
        """These settings for a series of rounds among sites, each result the next model.

        Fixed degrees count if there are any. Otherwise the mean takes each site's word, up to
        `max_degree`, and a robust rule weighs all alike: a liar could outweigh the rest. So does a
        private round.
        """
        if isinstance(self.rule._last, Sum):
            raise UsageError(
                "a sum cannot be the next round's model; choose another rule", option="rule"
            )
        stated = self.degrees is None and self.mode.takes_stated_degrees and not self.privacy
        return replace(self, max_degree=max_degree) if stated else self


def as_degrees(degrees: Iterable[Any] | None) -> tuple[Any, ...] | None:
    """A list, an array or a tensor of sample counts, for `Settings` to check."""
    if degrees is None:
        return None
    # Each of these can be iterated, and would give something else than the counts in their order.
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
    """NumPy's or torch's number as Python's."""
    return number.item() if math.prod(getattr(number, "shape", [0])) == 1 else number


class Compute:
    """What one party computes with. This is its own business, and changes no result."""

    def __init__(self, engine: str, threads: int | None, executor: Executor | None = None) -> None:
        self._engine = engine_class(engine)
        self.engine_name = engine
        self.threads = thread_count(threads)
        self.executor = executor

    def engine(self, key: PublicKey, ciphertexts: int) -> Engine:
        return self._engine(key, self.threads, ciphertexts)
