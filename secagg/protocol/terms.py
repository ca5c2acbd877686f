"""`Terms`: the settings applied to one model and one roster, as every party comes to know them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np

from secagg._util.checks import positive, whole
from secagg.ckks.params import Floats
from secagg.errors import RoundError, UsageError
from secagg.protocol.modes import Mode
from secagg.rules.reducers import Reducer
from secagg.weights import dtypes
from secagg.weights.layout import Kind, Layout, Tensor

MAX_DEGREE = 2**40


def ways_to_lower(quorum: int, min_clients: int) -> list[str]:
    """Remedies for a quorum that is too high. It is the rule that puts it above `min_clients`."""
    if quorum > min_clients:
        return ["lower the rule's f", "lower {min_clients}"]
    return ["lower {min_clients}"]


@dataclass(frozen=True, kw_only=True)
class Terms:
    """Every party derives the same encoding from these. A peer's are checked like our own."""

    layout: Layout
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

    def __post_init__(self) -> None:
        if not 1 <= self.min_clients <= self.quorum <= self.clients:
            raise UsageError("the roster is smaller than the round needs")
        positive(self.mode.limit_option, self.limit)
        for degree in (min(self.degrees), max(self.degrees)):
            whole("a degree", degree, 1, MAX_DEGREE)
        self.mode.check(self)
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

    @cached_property
    def result_layout(self) -> Layout:
        """A sum gets dtypes that it cannot overflow."""

        def widened(tensor: Tensor) -> Tensor:
            whole_numbers = tensor.kind is Kind.INTEGER
            dtype = np.dtype("i8") if whole_numbers else dtypes.working(tensor.dtype)
            return replace(tensor, dtype=dtype)

        if not self.summed:
            return self.layout
        return Layout(map(widened, self.layout.values()), self.layout.container)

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
