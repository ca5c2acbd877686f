"""`Parameters`: the configuration applied to one model and one roster (spec §3).

The proposal states them. Every party derives the same encoding and the same sizes from them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from secagg._util.binary import Reader, pack
from secagg._util.checks import positive, whole
from secagg.encoding.private import travelling
from secagg.errors import RoundError, UsageError
from secagg.protocol.modes import Mode
from secagg.protocol.privacy import Noise
from secagg.ring.params import Floats
from secagg.rules import reducers
from secagg.rules.reducers import Reducer
from secagg.weights import dtypes
from secagg.weights.layout import Kind, Layout, Tensor

MAX_DEGREE = 2**40
LEAST_BITS = 6
_MODES = ((Mode.LINEAR, False), (Mode.LINEAR, True), (Mode.ROBUST, False))  # with `summed`


def ways_to_lower(quorum: int, min_clients: int) -> list[str]:
    """Return the remedies for a quorum that is too high. A rule can put it above `min_clients`."""
    if quorum == min_clients:
        return ["lower {min_clients}"]
    return ["lower the rule's f", *["lower {min_clients}"] * (min_clients > 2)]


def require_bits(bits: object, mode: Mode, *, is_private: bool) -> int:
    if mode is Mode.ROBUST or is_private:
        cause = "a robust round measures whole ciphertexts, and cannot send fewer bits"
        if is_private:
            cause = "a private round already sends no more bits than its noise leaves of use"
        raise UsageError(cause, option="bits", remedies=["leave out {bits}"])
    return whole("bits", bits, LEAST_BITS, 32)


@dataclass(frozen=True, kw_only=True)
class Parameters:
    """The parameters of one round. A peer's go through the same checks as our own."""

    mode: Mode
    summed: bool  # whether the result is the sum, and not the mean
    # The bound, the largest norm, or a private round's clipping norm. With None, the round sets its
    # own ranges.
    limit: float | None
    degrees: tuple[int, ...]  # each client's sample count
    declared: bool  # whether clients state their own counts, with `degrees` as the most allowed
    min_clients: int
    quorum: int  # the fewest valid uploads that the rule works with
    all_pairs: bool  # whether distances are measured, and not only norms
    rooted: bool  # whether the aggregator has a public update to measure the others against
    reducer: Reducer
    noise: Noise | None = None  # in a private round
    bits: int | None = None  # for each value, if the user has traded precision for size
    # Key holders never learn of the model, so their copy lacks these two.
    model: Layout | None = None
    bounds: Mapping[str, float] = field(default_factory=dict)  # by tensor, unless all are `limit`

    def __post_init__(self) -> None:
        """Check [P3] and [P13]."""
        is_linear = self.mode is Mode.LINEAR
        if not 1 <= self.min_clients <= self.quorum <= self.clients:
            raise UsageError("the roster is smaller than the round needs")
        if self.limit is not None:
            positive(self.mode.limit_option, self.limit)
        if self.bits is not None:
            require_bits(self.bits, self.mode, is_private=bool(self.noise))
        for degree in (min(self.degrees), max(self.degrees)):
            whole("a degree", degree, 1, MAX_DEGREE)
        if is_linear and (self.all_pairs or self.rooted or self.reducer != Reducer()):
            raise UsageError("a linear round measures nothing")
        if self.noise:
            if not is_linear or self.declared or max(self.degrees) > 1:
                raise UsageError("a private round must be linear, with equal weights")
            self.noise.honest(self.min_clients)
        if self.declared and (self.summed or not is_linear):
            raise UsageError(
                "only the weighted mean lets clients state their own sample counts",
                option="max_degree",
                remedies=["leave out {max_degree}, and give a robust round {degrees}"],
            )
        if self.summed and max(self.degrees) > 1:
            raise UsageError(
                "a sum is not weighted",
                option="degrees",
                remedies=["leave out {degrees}", "scale the updates"],
            )

    def require_model(self) -> None:
        """Raise unless the round can serve its layout with its bounds."""
        size = self.layout.parameters.size if self.mode is Mode.ROBUST else self.layout.size
        if not (travelling(self.layout, self.summed).size if self.noise else size):  # [A3], [A12]
            raise UsageError("there is nothing to aggregate; pass tensors that hold floats")
        bounds = {positive("bound", bound) for bound in self.bounds.values()}
        takes_bounds = self.mode is Mode.LINEAR and not self.noise
        if bounds and (not takes_bounds or max(bounds) != self.limit or len(bounds) == 1):  # [A11]
            raise UsageError("the tensors' bounds do not suit the round's")

    def require_no_need_of_reference(self) -> None:
        """Raise if the result would take its integer tensors from a reference ([A3], [A12])."""
        is_robust, integers = self.mode is Mode.ROBUST, self.layout.span(Kind.INTEGER).tensors
        if integers and (is_robust or (self.noise and not self.summed)):
            kind, name = "robust round" if is_robust else "private mean", integers[0].name
            raise UsageError(
                f"a {kind} takes integer tensors such as {name!r} from the reference",
                option="reference",
                tensor=name,
                remedies=["pass {reference}", "leave them out"],
            )

    def require_quorum(self, valid: int, rejected: Mapping[int, str] | None = None) -> None:
        if valid < self.quorum:
            reasons = islice((rejected or {}).items(), 3)
            raise RoundError(
                f"the round needs {self.quorum} valid updates and has {valid}, so it releases "
                "nothing",
                remedies=["bring more clients", *ways_to_lower(self.quorum, self.min_clients)],
                details="".join(f". Client {client}: {reason}" for client, reason in reasons),
            )

    @property
    def layout(self) -> Layout:
        """The model's layout, which the aggregator and the clients have."""
        assert self.model is not None
        return self.model

    @property
    def clients(self) -> int:
        return len(self.degrees)

    def allows(self, client: int, degree: int) -> bool:
        """Return whether this client may have this sample count."""
        most = self.degrees[client]
        return 1 <= degree <= most if self.declared else degree == most

    def divisor(self, degrees: Floats) -> float:
        """Return T of spec §7, which a linear round's weighted sum is divided by."""
        return 1.0 if self.summed else float(degrees.sum())

    @cached_property
    def result_layout(self) -> Layout:
        """The layout of the result. A sum gets dtypes that it cannot overflow."""

        def widened(tensor: Tensor) -> Tensor:
            whole_numbers = tensor.kind is Kind.INTEGER
            dtype = np.dtype("i8") if whole_numbers else dtypes.working(tensor.dtype)
            return replace(tensor, dtype=dtype)

        if not self.summed:
            return self.layout
        return self.layout.with_tensors(map(widened, self.layout.values()))

    def to_bytes(self) -> bytes:
        """Return the proposal's fields from `mode` to `degrees`."""
        mode = _MODES.index((self.mode, self.summed))
        return b"".join(
            [
                pack("BdII", mode, self.limit or 0, self.min_clients, self.quorum),
                pack("???", self.declared, self.all_pairs, self.rooted),
                pack("BI", reducers.NAMES.index(self.reducer.name), self.reducer.f),
                pack(f"I{self.clients}Q", self.clients, *self.degrees),
            ]
        )


def read_fields(reader: Reader) -> dict[str, Any]:
    """Read what `Parameters.to_bytes` wrote. The constructor checks these fields."""
    fields: dict[str, Any] = {}
    fields["mode"], fields["summed"] = reader.choice(_MODES)
    limit, fields["min_clients"], fields["quorum"] = reader.unpack("dII")
    fields["limit"] = None if pack("d", limit) == bytes(8) else limit
    fields |= {name: reader.flag() for name in ("declared", "all_pairs", "rooted")}
    fields["reducer"] = Reducer(reader.choice(reducers.NAMES), reader.one("I"))
    fields["degrees"] = tuple(reader.array(np.uint64, reader.one("I")).tolist())
    return fields
