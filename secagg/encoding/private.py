"""A private round's values: one clipped vector of whole steps, plus this client's share of noise.

The formula is in spec §4, and protocols/privacy.md derives it.
"""

import math
from functools import partial

import numpy as np

from secagg.encoding.base import PARAMETERS, Block, Checked, Encoding, largest
from secagg.encoding.blur import Blur
from secagg.errors import RangeError
from secagg.ring.discrete import discrete_gaussian
from secagg.ring.params import Floats
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout, Span
from secagg.weights.ranges import peak_of

_RANGE_BITS = 25  # steps from zero to a client's limit, in any linear round
_DEVIATIONS = 10  # of the noise, which the range has room for beside the clipping norm
_MARGIN = 1 + 2.0**-20  # extra noise, which covers the rounding of the norm and of the grid


def travelling(layout: Layout, is_summed: bool) -> Span:
    """Return the tensors that are sent. A mean's integers are counters, and stay behind."""
    return layout.span(*(kind for kind in Kind if is_summed or kind is not Kind.INTEGER))


class PrivateEncoding(Encoding):
    def __init__(
        self, layout: Layout, reference: Flat | None, summed: bool, clip_norm: float, kappa: float
    ) -> None:
        """`kappa` is κ: `clip_norm` in units of the deviation of one client's noise."""
        super().__init__(layout, reference, travelling(layout, summed), Span(()))
        room = _DEVIATIONS + math.ceil(kappa)
        self._clip_norm, self._bits = clip_norm, _RANGE_BITS - (room - 1).bit_length()
        deviation = _MARGIN * clip_norm / kappa
        self.step = deviation / 2**self._bits
        self.limits = room * deviation, 1.0

    def check(
        self, update: Flat, clip: bool = False, threads: int = 1, blur: Blur | None = None
    ) -> Checked:
        """Clip the update. Nothing is refused, since to abstain would tell of the client's data.

        An update that has no finite norm is replaced by zero, and `cut` names the tensors at fault.
        """
        if untied := list(update.broken_ties(self.layout)):
            return self.blank(untied)
        span = self.spans[PARAMETERS]
        vector = np.empty(span.size)  # a copy, or a later write could pass the norm
        square, peaks = 0.0, list[tuple[str, float]]()
        for block in self.blocks:
            try:
                values = vector[block.start : block.stop] = self.difference(update, block)
            except RangeError as error:
                return self.blank([str(error.tensor)])
            with np.errstate(over="ignore", invalid="ignore"):
                square += float(np.einsum("i,i", values, values))
            pieces = span.pieces(block.start, block.stop)
            peaks += ((tensor.name, peak_of(values[place])) for tensor, _, place in pieces)
        if not math.isfinite(square):
            return self.blank([name for name, peak in peaks if not peak < 1e140])
        factor = self._clip_norm / max(norm := math.sqrt(square), self._clip_norm)
        vector *= factor / self.step
        changes = {name: peak * factor for name, peak in largest(peaks).items()}
        return Checked(partial(self._noisy, vector), (self.step, 1.0), changes, norm=norm)

    def blank(self, spoiled: list[str]) -> Checked:
        """Return an update of zero plus noise."""
        zeros = np.broadcast_to(0.0, self.spans[PARAMETERS].size)
        return Checked(partial(self._noisy, zeros), (self.step, 1.0), {}, spoiled)

    def _noisy(self, steps: Floats, block: Block) -> Floats:
        """Truncate and add noise. Rounding to the nearest step could lengthen the vector."""
        noisy = discrete_gaussian(block.size, self._bits)
        noisy += np.trunc(steps[block.start : block.stop])
        return noisy
