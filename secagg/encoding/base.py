"""What plain and robust encodings share: an update is two groups of values, cut into blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from secagg.ring.params import BATCH, Floats, N, ciphertexts_for
from secagg.weights import masks
from secagg.weights import dtypes
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout, Span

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
    changes: Mapping[str, float]  # the largest in each tensor of the parameters
    cut: Sequence[str] = ()  # the tensors that `clip` cut, or that added most to a norm that it cut
    norm: float = 0.0  # in a private round, before the clipping

    @property
    def largest_change(self) -> float:
        return max(self.changes.values(), default=0.0)


def largest(peaks: Iterable[tuple[str, float]]) -> dict[str, float]:
    """For each name."""
    return dict(sorted(peaks))


class Encoding(ABC):
    limits: tuple[float, float]  # of each group
    step = 0.0  # of a private round's grid, which each value is cut down to

    def __init__(
        self,
        layout: Layout,
        reference: Flat | None,
        buffers: Span,
        parameters: Span | None = None,
    ) -> None:
        self.layout = layout
        self.reference = reference
        self.spans = parameters or layout.parameters, buffers
        self.blocks: list[Block] = []
        for group, span in enumerate(self.spans):
            for start in range(0, span.size, BATCH * N):
                stop = min(start + BATCH * N, span.size)
                count = ciphertexts_for(stop - start)
                self.blocks.append(Block(len(self.blocks), group, start, stop, 0, count))
        self.groups = sorted({block.group for block in self.blocks})  # those that have values
        self.fineness: Mapping[str, float] = {}  # of a tensor's error, against the coarsest one's
        self._moves = WeakKeyDictionary[Flat, list[tuple[str, float]]]()  # of a result's masks

    @cached_property
    def masks(self) -> dict[str, dtypes.Array]:
        if (reference := self.reference) is None:
            return {}
        names = (tensor.name for tensor in self.layout.parameters.tensors)
        return {name: reference[name] for name in names if masks.is_mask(reference[name])}

    def blocks_of(self, group: int) -> list[Block]:
        return [block for block in self.blocks if block.group == group]

    @abstractmethod
    def check(self, update: Flat, clip: bool = False, threads: int = 1) -> Checked:
        """Go through a whole update. What is out of range is an error, or is cut if `clip`."""

    def new_result(self, layout: Layout) -> Flat:
        """A result that awaits `store` for every block, and then `finish`."""
        self._moves[result := Flat(layout)] = []
        sent = {tensor.name for span in self.spans for tensor in span.tensors}
        for tensor in layout.span(Kind.INTEGER).tensors:
            if tensor.name not in sent:
                result[tensor.name][:] = self.reference[tensor.name] if self.reference else 0
        return result

    def difference(self, update: Flat, block: Block) -> Floats:
        place = self.spans[block.group], block.start, block.stop
        values = update.gather(*place)
        if self.reference is None:
            return values
        return masks.difference(values, self.reference.gather(*place))

    def store(self, result: Flat, block: Block, values: Floats) -> None:
        """The inverse of `Checked.values`."""
        span = self.spans[block.group]
        if self.reference is None:
            return result.scatter(span, block.start, values)
        reference = self.reference.gather(span, block.start, block.stop)
        result.scatter(span, block.start, values + reference)
        for tensor, inside, place in span.pieces(block.start, block.stop):
            if tensor.name in self.masks:
                self._moves[result].append((tensor.name, float(np.abs(values[place]).max())))
                is_infinite = np.isinf(reference[place])
                result[tensor.name][inside][is_infinite] = reference[place][is_infinite]

    def finish(self, result: Flat, error: float) -> float:
        """Put back each mask that has moved by no more than noise, and return the error bound."""
        moved = set()
        for name, move in largest(self._moves.pop(result)).items():
            mask = self.masks[name]
            if move > error * self.fineness.get(name, 1):
                moved.add(name)  # even if the cast has taken it back to where it was
            else:
                low, high = dtypes.limits(result[name].dtype)
                exact = mask.astype(np.float64)
                result[name][:] = np.where(np.isinf(exact), exact, np.clip(exact, low, high))
        return self.with_casts(result, error, moved)

    def with_casts(self, result: Flat, error: float, moved: Container[str] = ()) -> float:
        """An error bound on the parameters, plus what floats lose on the way and at the end."""
        worst = 0.0
        for tensor in self.spans[PARAMETERS].tensors:
            values, mask = result[tensor.name], self.masks.get(tensor.name)
            if mask is None or tensor.name in moved or not np.array_equal(values, mask):
                peak = masks.finite_peak(values)
                worst = max(worst, dtypes.rounding_error(values.dtype, peak) + 2.0**-50 * peak)
        return float(np.nextafter(error + worst, np.inf))

    def note_noise(self, result: Flat, error_bound: float) -> None:
        """Tell a result each tensor's error before the casts, which no option would cure."""
        error = max(error_bound - self.with_casts(result, 0), 0)
        tensors = self.spans[PARAMETERS].tensors
        result.noise = {t.name: error * self.fineness.get(t.name, 1) for t in tensors}
