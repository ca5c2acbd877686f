"""A private round's values: one clipped vector of whole steps, plus this client's share of noise.

The formula is in spec §4, and protocols/privacy.md derives it.
"""

import math

import numpy as np

from secagg.encoding.assembly import Assembly
from secagg.encoding.base import PARAMETERS, Block, Checked, Encoding, changed_meanwhile
from secagg.encoding.changes import Changes
from secagg.errors import RangeError
from secagg.ring.discrete import discrete_gaussian
from secagg.ring.params import Floats, N, padded
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout, Span

RANGE_BITS = 25  # a client's values are within 2^25 steps of zero
_DEVIATIONS = 10  # of the noise, which the range has room for beside the clipping norm
_MARGIN = 1 + 2.0**-20  # extra noise, which covers the rounding of the norm and of the grid
_SLACK = 1 + 2.0**-30  # for the rounding of a squared norm that is computed twice


def travelling(layout: Layout, is_summed: bool) -> Span:
    """Return the tensors that are sent. A mean's integers are counters, and stay behind."""
    return layout.span(*(kind for kind in Kind if is_summed or kind is not Kind.INTEGER))


def _squares(values: Floats) -> Floats:
    """Return the squared norm of each ciphertext's values."""
    rows = padded(values)
    with np.errstate(over="ignore", invalid="ignore"):
        squares: Floats = np.einsum("ij,ij->i", rows, rows)
    return squares


class PrivateEncoding(Encoding):
    snaps = False  # the result is noise everywhere

    def __init__(
        self, layout: Layout, reference: Flat | None, summed: bool, clip_norm: float, kappa: float
    ) -> None:
        """`kappa` is κ: `clip_norm` in units of the deviation of one client's noise."""
        super().__init__(layout, reference, travelling(layout, summed))
        room = _DEVIATIONS + math.ceil(kappa)
        self.noise_bits = RANGE_BITS - (room - 1).bit_length()  # log2 of the deviation, in steps
        self.most_steps, self._clip_norm = room << self.noise_bits, clip_norm
        self.step = _MARGIN * clip_norm / kappa / 2**self.noise_bits

    def check(self, changes: Changes, clip: bool = False, threads: int = 1) -> Checked:
        """Clip the update. Nothing is refused, since to abstain would tell of the client's data.

        An update that has no finite norm is replaced by zero, and `cut` names the tensors at fault.
        """
        if untied := list(changes.update.broken_ties(self.layout)):
            return self.blank(untied)
        peaks, squares = dict[str, float](), list[Floats]()
        for block in self.blocks:
            try:
                squares.append(_squares(self._read(changes, block, peaks)))
            except RangeError as error:
                return self.blank([str(error.tensor)])
        if spoiled := [name for name, peak in peaks.items() if not peak < 1e140]:
            return self.blank(spoiled)
        measured = np.concatenate([np.zeros(0), *squares])
        factor = self._clip_norm / max(norm := math.sqrt(measured.sum()), self._clip_norm)

        def values(block: Block) -> Floats:
            """Read the update again. Only one that has grown since could pass the clipping norm."""
            steps = self._read(changes, block, found := dict[str, float]())
            now = _squares(steps)
            if not (now <= measured[block.start // N :][: len(now)] * _SLACK).all():
                raise changed_meanwhile(max(found, key=found.__getitem__))
            steps *= factor / self.step
            return self._noisy(steps)

        return Checked(values, peaks, norm=norm)

    def _read(self, changes: Changes, block: Block, peaks: dict[str, float]) -> Floats:
        """Return a block's changes, and note the largest in each tensor."""
        values = np.empty(block.size)
        for tensor, inside, place in self.spans[PARAMETERS].pieces(block.start, block.stop):
            peak = changes.write(tensor.name, inside, values[place])
            peaks[tensor.name] = float(np.maximum(peak, peaks.get(tensor.name, 0)))
        return values

    def blank(self, spoiled: list[str]) -> Checked:
        """Return an update of zero plus noise."""
        return Checked(lambda block: self._noisy(np.zeros(block.size)), {}, spoiled)

    def _noisy(self, steps: Floats) -> Floats:
        """Truncate and add noise. Rounding to the nearest step could lengthen the vector."""
        np.trunc(steps, out=steps)
        steps += discrete_gaussian(len(steps), self.noise_bits)
        return steps

    def store(
        self, result: Assembly, block: Block, values: Floats, scale: float, noise: float
    ) -> None:
        for tensor, inside, place in self.spans[PARAMETERS].pieces(block.start, block.stop):
            result.store(tensor, inside, values[place], scale * self.step, noise)

    def error_bound(self, result: Assembly) -> float:
        return result.error_bound(self.spans[PARAMETERS].tensors, False)
