"""`Settings`: what a user asks of a round. Every front end takes its defaults from here."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from typing import Any, Self

from secagg._util.checks import positive, whole
from secagg._util.pool import thread_count
from secagg.ckks.engines import DEFAULT_ENGINE, Engine, engine_class
from secagg.ckks.keys import PublicKey
from secagg.errors import UsageError
from secagg.protocol.committee import MOST_HOLDERS, require_no_collusion, require_size, tolerated
from secagg.protocol.modes import PLAIN, ROBUST, Mode
from secagg.protocol.terms import MAX_DEGREE
from secagg.rules.base import Mean, Rule, Sum

DEFAULT_MAX_DEGREE = 1_000_000  # where clients state their degrees, and nobody has set a cap


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keywords of `aggregate` and `Aggregator` that hold for any model, checked."""

    rule: Rule = field(default_factory=Mean)
    degrees: tuple[int, ...] | None = None
    max_degree: int | None = None
    bound: float = 64.0
    max_norm: float = 256.0
    min_clients: int = 2
    engine: str = DEFAULT_ENGINE
    key_holders: int | None = None  # which chooses protocol 2
    colluding: int | None = None

    def __post_init__(self) -> None:
        def keep(name: str, value: object) -> None:
            object.__setattr__(self, name, value)

        engine_class(self.engine)
        keep("min_clients", whole("min_clients", self.min_clients, 1))
        keep("bound", positive("bound", self.bound))
        keep("max_norm", positive("max_norm", self.max_norm))
        if self.degrees is not None and self.max_degree is not None:
            raise UsageError(
                "pass degrees= if you know them, or max_degree= if clients state them",
                option="max_degree",
            )
        if self.degrees is not None:
            counts = (whole("a degree", d, 1, MAX_DEGREE, option="degrees") for d in self.degrees)
            keep("degrees", tuple(counts))
        if self.max_degree is not None:
            keep("max_degree", whole("max_degree", self.max_degree, 1, MAX_DEGREE))
        if self.key_holders is not None:
            keep("key_holders", count := whole("key_holders", self.key_holders, 1, MOST_HOLDERS))
            keep("colluding", colluding := tolerated(count, self.colluding))
            require_size(self.mode, count, colluding)
        else:
            require_no_collusion(self.colluding)

    @property
    def mode(self) -> Mode:
        return PLAIN if type(self.rule) in (Mean, Sum) else ROBUST

    @property
    def summed(self) -> bool:
        return type(self.rule) is Sum

    @property
    def limit(self) -> float:
        """`bound` or `max_norm`, whichever the mode goes by."""
        limit: float = getattr(self, self.mode.limit_option)
        return limit

    @property
    def quorum(self) -> int:
        """The fewest valid uploads that the rule works with."""
        rules = self.rule, self.rule.for_statistics()
        return max(self.min_clients, *(rule.needs(self.min_clients) for rule in rules))

    def policy(self, clients: int) -> dict[str, Any]:
        """The fields of the `Policy` that these settings ask for, not yet checked."""
        rule, unstated = self.rule, (self.max_degree or 1,) * clients
        return {
            "mode": self.mode,
            "summed": self.summed,
            "limit": self.limit,
            "degrees": unstated if self.degrees is None else self.degrees,
            "declared": self.max_degree is not None,
            "min_clients": self.min_clients,
            "quorum": self.quorum,
            "all_pairs": not (rule.norms_only and rule.for_statistics().norms_only),
            "rooted": rule._root is not None,
            "reducer": rule._reducer,
        }

    def for_training(self, max_degree: int) -> Self:
        """These settings for a series of rounds among sites, each result the next model.

        Fixed degrees count if there are any. Otherwise the mean takes each site's word, up to
        `max_degree`, and a robust rule weighs all alike: a liar could outweigh the rest.
        """
        if isinstance(self.rule._last, Sum):
            raise UsageError(
                "a sum cannot be the next round's model; choose another rule", option="rule"
            )
        stated = self.degrees is None and self.mode.takes_stated_degrees
        return replace(self, max_degree=max_degree) if stated else self


def as_degrees(degrees: Iterable[Any] | None) -> tuple[Any, ...] | None:
    """A list, an array or a tensor of sample counts, for `Settings` to check."""
    if degrees is None:
        return None
    if not isinstance(degrees, Iterable):
        raise UsageError(
            "degrees must be a list of sample counts, one for each update", option="degrees"
        )
    return tuple(degree.item() if hasattr(degree, "item") else degree for degree in degrees)


class Compute:
    """What one party computes with. This is its own business, and changes no result."""

    def __init__(self, engine: str, threads: int | None, executor: Executor | None = None) -> None:
        self._engine = engine_class(engine)
        self.engine_name = engine
        self.threads = thread_count(threads)
        self.executor = executor

    def engine(self, key: PublicKey, ciphertexts: int) -> Engine:
        return self._engine(key, self.threads, ciphertexts)
