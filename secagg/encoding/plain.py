"""A plain round's values: differences from the reference, each within a bound."""

import numpy as np

from secagg._util.pool import mapped
from secagg.ckks.compact import WIDE_COEFFICIENTS
from secagg.ckks.params import Floats
from secagg.encoding.base import NEARER, PARAMETERS, Block, Checked, Encoding
from secagg.weights.flat import Flat, Range
from secagg.weights.layout import Layout

BUFFER_BOUND = 2.0**40


class PlainEncoding(Encoding):
    def __init__(self, layout: Layout, reference: Flat | None, bound: float) -> None:
        super().__init__(layout, reference, layout.buffers, WIDE_COEFFICIENTS)
        self.limits = bound, BUFFER_BOUND
        recentre = NEARER
        if reference is None:
            recentre = "pass {reference} so that only differences count"
        self._ranges = (
            Range(bound, "bound", ["raise {bound}", recentre, "accept {clip}"]),
            Range(BUFFER_BOUND, None, [recentre, "leave the tensor out of the model"]),
        )

    def _values(self, update: Flat, block: Block, clip: bool) -> tuple[Floats, float]:
        """A block's values, checked, and the largest magnitude among them."""
        values, allowed = self.difference(update, block), self._ranges[block.group]
        if clip and block.group == PARAMETERS:
            np.clip(values, -allowed.limit, allowed.limit, out=values, where=np.isfinite(values))
        return values, allowed.require(values, self.spans[block.group], block.start)

    def check(self, update: Flat, clip: bool = False, threads: int = 1) -> Checked:
        def change(block: Block) -> float:
            _, peak = self._values(update, block, clip)
            return peak if block.group == PARAMETERS else 0.0

        def values(block: Block) -> Floats:
            checked, _ = self._values(update, block, clip)  # anew: the caller may write to it
            return checked

        return Checked(values, (1.0, 1.0), max(mapped(change, self.blocks, threads)))
