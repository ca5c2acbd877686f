"""What all encodings share: an update is a few groups of values, each cut into blocks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from secagg.encoding.assembly import Assembly
from secagg.encoding.changes import Changes
from secagg.errors import RangeError
from secagg.ring.params import BATCH, Floats, N, ciphertexts_for
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout, Span

PARAMETERS = 0  # every encoding's first group
# Remedies for an update that is out of range.
NEARER, ACCEPT_CLIP = "pass a nearer {reference}", "accept {clip}"


@dataclass(frozen=True)
class Block:
    """A run of one group's values, such as those that travel in one segment of an upload."""

    index: int
    group: int
    start: int  # the group's values [start, stop)
    stop: int
    first: int  # the segment's ciphertexts [first, first + count)
    count: int

    @property
    def size(self) -> int:
        return self.stop - self.start


def cut(runs: Sequence[tuple[int, int, int, int]], ciphertexts: int) -> list[Block]:
    """Cut runs of values into blocks of at most this many ciphertexts.

    A run is a group, a start, a stop, and how many coefficients each of its values takes.
    """
    blocks: list[Block] = []
    for group, begin, end, spread in runs:
        for start in range(begin, end, step := ciphertexts * N // spread):
            stop = min(start + step, end)
            count = ciphertexts_for(spread * (stop - start))
            blocks.append(Block(len(blocks), group, start, stop, 0, count))
    return blocks


@dataclass(frozen=True, repr=False)
class Checked:
    """An update that is ready to be encrypted."""

    values: Callable[[Block], Floats]  # returns a new array, within the encoding's limits
    changes: Mapping[str, float]  # the largest change in each tensor, before any cut
    cut: Sequence[str] = ()  # the tensors that `clip` cut, or that added most to a norm that it cut
    norm: float = 0.0  # of the parameters in a robust or private round, before any cut
    exceeded: Sequence[str] = ()  # the same as `cut`, for limits that the round has set itself


def require_finite(name: str, change: float) -> None:
    if math.isnan(change):
        raise RangeError(f"tensor {name!r} holds NaN or infinity; check the training", tensor=name)
    if math.isinf(change):
        raise RangeError(
            f"tensor {name!r} holds NaN or infinity, or lacks an infinity of the reference's",
            tensor=name,
            remedies=["check the training", "if it is a mask, pass a {reference} that has it"],
        )


def changed_meanwhile(name: str) -> RangeError:
    cause = f"tensor {name!r} has changed during the upload; pass a copy of what is being trained"
    return RangeError(cause, tensor=name)


class Encoding(ABC):
    """The values that one round carries, as differences from its reference if it has one."""

    blurs = False  # whether clients blur the values that a sum would show too precisely
    snaps = True  # whether a change or a value that is within the noise of zero is zero

    def __init__(self, layout: Layout, reference: Flat | None, *spans: Span) -> None:
        self.layout, self.reference, self.spans = layout, reference, spans
        self.blocks = cut([(group, 0, span.size, 1) for group, span in enumerate(spans)], BATCH)
        self.groups = sorted({block.group for block in self.blocks})  # those that have values

    def blocks_of(self, group: int) -> list[Block]:
        return [block for block in self.blocks if block.group == group]

    @abstractmethod
    def check(self, changes: Changes, clip: bool = False, threads: int = 1) -> Checked:
        """Check a whole update. A value that is out of range raises, or is cut if `clip`."""

    def assembly(self, layout: Layout, in_place: bool = False) -> Assembly:
        """Return a result that has only the tensors that are not sent. `store` adds the others."""
        sent = {tensor.name for span in self.spans for tensor in span.tensors}
        unsent = (tensor for tensor in layout.stored if tensor.name not in sent)
        return Assembly(layout, self.reference, unsent, snaps=self.snaps, in_place=in_place)

    @abstractmethod
    def store(
        self, result: Assembly, block: Block, values: Floats, scale: float, noise: float
    ) -> None:
        """Write a block's aggregate, which is values·scale. This inverts `Checked.values`.

        None of the `values` is off by more than `noise`.
        """

    def error_bound(self, result: Assembly) -> float:
        return result.error_bound(self.layout.parameters.tensors, self.blurs)
