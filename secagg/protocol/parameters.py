"""`Terms`: the settings applied to one model and one roster, as every party comes to know them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from secagg._util.binary import Reader, pack
from secagg._util.checks import positive, whole
from secagg.ring.params import Floats
from secagg.errors import RoundError, UsageError
from secagg.protocol.modes import PLAIN, ROBUST, Mode
from secagg.protocol.privacy import Noise
from secagg.rules import reducers
from secagg.rules.reducers import Reducer
from secagg.weights import dtypes
from secagg.weights.layout import Kind, Layout, Tensor

MAX_DEGREE = 2**40
_MODES = ((PLAIN, False), (PLAIN, True), (ROBUST, False))  # by number: the mode, and `summed`


def ways_to_lower(quorum: int, min_clients: int) -> list[str]:
    """Remedies for a quorum that is too high. It is the rule that puts it above `min_clients`."""
    if quorum > min_clients:
        return ["lower the rule's f", "lower {min_clients}"]
    return ["lower {min_clients}"]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The terms that do not depend on the model. A peer's are checked like our own."""

    mode: Mode
    summed: bool  # whether the result is the sum, and not the mean
    limit: float  # the value of the mode's `limit_option`
    degrees: tuple[int, ...]  # one for each roster member
    declared: bool  # whether clients state their degrees, with those above as the most allowed
    min_clients: int
    quorum: int  # the fewest valid uploads that the rule works with
    all_pairs: bool
    rooted: bool  # whether the aggregator adds a public update, to measure the others against
    reducer: Reducer
    noise: Noise | None = None  # a private round's, whose limit is the clipping norm

    def __post_init__(self) -> None:
        if not 1 <= self.min_clients <= self.quorum <= self.clients:
            raise UsageError("the roster is smaller than the round needs")
        positive(self.mode.limit_option, self.limit)
        for degree in (min(self.degrees), max(self.degrees)):
            whole("a degree", degree, 1, MAX_DEGREE)
        self.mode.check(self)
        if self.noise:
            if self.mode is not PLAIN or self.declared or max(self.degrees) > 1:
                raise UsageError("a private round is plain, and its weights are equal")
            self.noise.honest(self.min_clients)
        if self.declared and (self.summed or not self.mode.takes_stated_degrees):
            raise UsageError(
                "only the weighted mean takes a client's word for its degree",
                option="max_degree",
                remedies=["leave out {max_degree}, and give a robust round {degrees}"],
            )
        if self.summed and max(self.degrees) > 1:
            raise UsageError(
                "a sum is not weighted",
                option="degrees",
                remedies=["leave out {degrees}", "scale the updates"],
            )

    @property
    def clients(self) -> int:
        return len(self.degrees)

    def divisor(self, degrees: Floats) -> float:
        """What a plain round's weighted sum over a cohort with these degrees is divided by."""
        return 1.0 if self.summed else float(degrees.sum())

    def allows(self, member: int, degree: int) -> bool:
        most = self.degrees[member]
        return 1 <= degree <= most if self.declared else degree == most

    def require_quorum(self, valid: int, rejected: Mapping[int, str] | None = None) -> None:
        if valid < self.quorum:
            reasons = islice((rejected or {}).items(), 3)
            raise RoundError(
                f"the round needs {self.quorum} valid updates and has {valid}, so it releases "
                "nothing",
                remedies=["bring more clients", *ways_to_lower(self.quorum, self.min_clients)],
                details="".join(f". Client {client}: {reason}" for client, reason in reasons),
            )

    def to_bytes(self) -> bytes:
        mode = _MODES.index((self.mode, self.summed))
        return b"".join(
            [
                pack("BdII", mode, self.limit, self.min_clients, self.quorum),
                pack("???", self.declared, self.all_pairs, self.rooted),
                pack("BI", reducers.NAMES.index(self.reducer.name), self.reducer.f),
                pack(f"I{self.clients}Q", self.clients, *self.degrees),
            ]
        )


def read_policy(reader: Reader) -> dict[str, Any]:
    """A `Policy`'s fields, not yet checked."""
    fields: dict[str, Any] = {}
    fields["mode"], fields["summed"] = reader.choice(_MODES)
    fields["limit"], fields["min_clients"], fields["quorum"] = reader.unpack("dII")
    fields |= {name: reader.flag() for name in ("declared", "all_pairs", "rooted")}
    fields["reducer"] = Reducer(reader.choice(reducers.NAMES), reader.one("I"))
    fields["degrees"] = tuple(reader.array(np.uint64, reader.one("I")).tolist())
    return fields


@dataclass(frozen=True, kw_only=True)
class Terms(Policy):
    """Every party that handles values derives the same encoding from these."""

    layout: Layout
    # Each tensor's of the parameters, unless they are all `limit`, which is the largest.
    bounds: Mapping[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.mode.check_layout(self)
        bounds = {positive("bound", bound) for bound in self.bounds.values()}
        takes_bounds = self.mode is PLAIN and not self.noise
        if bounds and (not takes_bounds or max(bounds) != self.limit or len(bounds) == 1):
            raise UsageError("the tensors' bounds do not suit the round's")

    @cached_property
    def result_layout(self) -> Layout:
        """A sum gets dtypes that it cannot overflow."""

        def widened(tensor: Tensor) -> Tensor:
            whole_numbers = tensor.kind is Kind.INTEGER
            dtype = np.dtype("i8") if whole_numbers else dtypes.working(tensor.dtype)
            return replace(tensor, dtype=dtype)

        if not self.summed:
            return self.layout
        return self.layout.with_tensors(map(widened, self.layout.values()))
