"""What plain and robust encodings share: an update is two groups of values, cut into blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from secagg.ckks.params import BATCH, Floats, N, ciphertexts_for
from secagg.weights import dtypes
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout, Span

PARAMETERS, BUFFERS = 0, 1  # the groups
NEARER = "pass a nearer {reference}"  # a remedy for a difference that is too large


@dataclass(frozen=True)
class Block:
    """As many of one group's values as travel in one segment of an upload."""

    index: int
    group: int
    start: int  # the group's values [start, stop)
    stop: int
    first: int  # the upload's ciphertexts [first, first + count)
    count: int

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, repr=False)
class Checked:
    """An update that is within the round's range, once each group is scaled by its factor."""

    values: Callable[[Block], Floats]  # a new array, not yet scaled
    factors: Sequence[float]
    largest_change: float  # of a parameter


class Encoding(ABC):
    limits: tuple[float, float]  # of each group

    def __init__(self, layout: Layout, reference: Flat | None, buffers: Span, spread: int) -> None:
        """A value of `buffers` takes `spread` coefficients."""
        self.layout = layout
        self.reference = reference
        self.spans = layout.parameters, buffers
        self.blocks: list[Block] = []
        self.ciphertexts = 0
        for group, each in ((PARAMETERS, 1), (BUFFERS, spread)):
            size, step = self.spans[group].size, BATCH * N // each
            for start in range(0, size, step):
                stop = min(start + step, size)
                count = ciphertexts_for(each * (stop - start))
                block = Block(len(self.blocks), group, start, stop, self.ciphertexts, count)
                self.blocks.append(block)
                self.ciphertexts += count
        self.groups = sorted({block.group for block in self.blocks})  # those that have values

    def blocks_of(self, group: int) -> list[Block]:
        return [block for block in self.blocks if block.group == group]

    @abstractmethod
    def check(self, update: Flat, clip: bool = False, threads: int = 1) -> Checked:
        """Go through a whole update. What is out of range is an error, or is cut if `clip`."""

    def new_result(self, layout: Layout) -> Flat:
        """A result that awaits `store` for every block."""
        return Flat(layout)

    def difference(self, update: Flat, block: Block) -> Floats:
        place = self.spans[block.group], block.start, block.stop
        values = update.gather(*place)
        if self.reference is not None:
            values -= self.reference.gather(*place)
        return values

    def store(self, result: Flat, block: Block, values: Floats) -> None:
        """The inverse of `Checked.values`."""
        span = self.spans[block.group]
        if self.reference is not None:
            values = values + self.reference.gather(span, block.start, block.stop)
        result.scatter(span, block.start, values)

    def with_casts(self, result: Flat, error: float) -> float:
        """An error bound on the parameters, plus what floats lose on the way and at the end."""
        worst = 0.0
        for tensor in self.spans[PARAMETERS].tensors:
            values = result[tensor.name]
            peak = max(float(values.max()), -float(values.min()))
            worst = max(worst, dtypes.rounding_error(values.dtype, peak) + 2.0**-50 * peak)
        return float(np.nextafter(error + worst, np.inf))
