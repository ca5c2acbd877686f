"""What all encodings share: an update is two groups of values, each cut into blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from secagg.encoding.blur import Blur, is_coarse
from secagg.ring.params import BATCH, Floats, N, ciphertexts_for
from secagg.weights import dtypes, masks
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout, Span

PARAMETERS, BUFFERS = 0, 1  # the groups. The buffers are the running statistics and the integers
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


@dataclass(frozen=True, repr=False)
class Checked:
    """An update that is within the round's range, once each group is scaled by its factor."""

    values: Callable[[Block], Floats]  # returns a new array, not yet scaled
    factors: Sequence[float]
    changes: Mapping[str, float]  # the largest change in each tensor of the parameters
    cut: Sequence[str] = ()  # the tensors that `clip` cut, or that added most to a norm that it cut
    norm: float = 0.0  # in a private round, before the clipping

    @property
    def largest_change(self) -> float:
        return max(self.changes.values(), default=0.0)


def largest(peaks: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Return the largest peak under each name."""
    return dict(sorted(peaks))


class Encoding(ABC):
    """The values that one round carries, as differences from its reference if it has one."""

    limits: tuple[float, float]  # the limit on each group
    step = 0.0  # in a private round, the spacing of the grid that each value is truncated to
    blurs = False  # whether clients add a `Blur` to their updates

    def __init__(
        self, layout: Layout, reference: Flat | None, parameters: Span, buffers: Span
    ) -> None:
        self.layout = layout
        self.reference = reference
        self.spans = parameters, buffers
        self.blocks = self.cut(BATCH)
        self.groups = sorted({block.group for block in self.blocks})  # those that have values
        self.fineness: Mapping[str, float] = {}  # each tensor's error, relative to the largest
        self._moves = WeakKeyDictionary[Flat, list[tuple[str, float]]]()  # how far masks moved

    @cached_property
    def masks(self) -> dict[str, dtypes.Array]:
        """The reference's constant tensors with huge or infinite values, as in attention."""
        if (reference := self.reference) is None:
            return {}
        names = (tensor.name for tensor in self.layout.parameters.tensors)
        return {name: reference[name] for name in names if masks.is_mask(reference[name])}

    def cut(self, ciphertexts: int, spread: int = 1) -> list[Block]:
        """Cut both groups into blocks. A value of the buffers takes `spread` coefficients."""
        blocks: list[Block] = []
        for group, each in ((PARAMETERS, 1), (BUFFERS, spread)):
            size, step = self.spans[group].size, ciphertexts * N // each
            for start in range(0, size, step):
                stop = min(start + step, size)
                count = ciphertexts_for(each * (stop - start))
                blocks.append(Block(len(blocks), group, start, stop, 0, count))
        return blocks

    def blocks_of(self, group: int) -> list[Block]:
        return [block for block in self.blocks if block.group == group]

    @abstractmethod
    def check(
        self, update: Flat, clip: bool = False, threads: int = 1, blur: Blur | None = None
    ) -> Checked:
        """Check a whole update. A value that is out of range raises, or is cut if `clip`."""

    def new_result(self, layout: Layout) -> Flat:
        """Return an empty result. Call `store` for every block, and then `finish`."""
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
        """Write a block's aggregate into the result. This inverts `Checked.values`."""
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
        """Add to an error bound what the casts to float64 and to the model's dtypes lose.

        Any blur is counted as that of values up to twice the largest in the result's tensor.
        """
        worst = 0.0
        for tensor in self.spans[PARAMETERS].tensors:
            values, mask = result[tensor.name], self.masks.get(tensor.name)
            if mask is None or tensor.name in moved or not np.array_equal(values, mask):
                peak = masks.finite_peak(values)
                lost = dtypes.rounding_error(values.dtype, peak) + 2.0**-50 * peak
                worst = max(worst, lost * (3 if self.blurs and is_coarse(values.dtype) else 1))
        return float(np.nextafter(error + worst, np.inf))

    def note_noise(self, result: Flat, error_bound: float) -> None:
        """Record each tensor's error in the result, less the casts', which no option lowers."""
        error = max(error_bound - self.with_casts(result, 0), 0)
        tensors = self.spans[PARAMETERS].tensors
        result.noise = {t.name: error * self.fineness.get(t.name, 1) for t in tensors}
