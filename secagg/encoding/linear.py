"""A linear round's values: differences from the reference, each within a bound.

A tensor with a smaller bound than the round's is scaled up to it, so its error shrinks in step.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain

import numpy as np

from secagg._util.pool import mapped
from secagg.encoding.base import (
    ACCEPT_CLIP,
    BUFFERS,
    NEARER,
    PARAMETERS,
    Block,
    Checked,
    Encoding,
    largest,
)
from secagg.encoding.blur import Blur
from secagg.ring.params import Floats
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.weights.ranges import Range, peak_of

BUFFER_BOUND = 2.0**40


class LinearEncoding(Encoding):
    def __init__(
        self,
        layout: Layout,
        reference: Flat | None,
        bound: float,
        bounds: Mapping[str, float],
        blurs: bool,
    ) -> None:
        super().__init__(layout, reference, layout.parameters, layout.buffers)
        self.limits, self.blurs = (bound, BUFFER_BOUND), blurs
        self.fineness = {name: own / bound for name, own in bounds.items() if own < bound}
        recentre = NEARER
        if reference is None:
            recentre = "pass {reference} so that only differences count"
        self._wide = Range(
            layout, BUFFER_BOUND, None, [recentre, "leave the tensor out of the model"]
        )
        usual = Range(layout, bound, "bound", ["raise {bound}", recentre, ACCEPT_CLIP], True)
        self._ranges = {
            tensor.name: replace(usual, limit=bounds[tensor.name]) if bounds else usual
            for tensor in layout.parameters.tensors
        }

    def _values(self, update: Flat, block: Block, clip: bool) -> tuple[Floats, dict[str, float]]:
        """Return a block's checked values, and each tensor's largest magnitude before clipping."""
        values, peaks = self.difference(update, block), dict[str, float]()
        if block.group == BUFFERS:
            self._wide.require(values, self.spans[BUFFERS], block.start)
            return values, peaks
        for tensor, _, place in self.spans[PARAMETERS].pieces(block.start, block.stop):
            piece, allowed = values[place], self._ranges[tensor.name]
            peaks[tensor.name] = peak = peak_of(piece)
            if not peak <= allowed.limit:
                if clip:
                    limit = allowed.limit
                    np.clip(piece, -limit, limit, out=piece, where=np.isfinite(piece))
                allowed.require_piece(tensor, piece)
            if tensor.name in self.fineness:
                piece /= self.fineness[tensor.name]
        return values, peaks

    def check(
        self, update: Flat, clip: bool = False, threads: int = 1, blur: Blur | None = None
    ) -> Checked:
        def measure(block: Block) -> list[tuple[str, float]]:
            _, peaks = self._values(update, block, clip)
            return list(peaks.items())

        def values(block: Block) -> Floats:
            checked, _ = self._values(update, block, clip)  # the caller may have changed it
            span, limit = self.spans[block.group], self.limits[block.group]
            if blur and (noise := blur.of(span, block.group, block.start, block.stop)) is not None:
                for tensor, _, place in span.pieces(block.start, block.stop):
                    checked[place] += noise[place] / self.fineness.get(tensor.name, 1)
                np.clip(checked, -limit, limit, out=checked)
            return checked

        peaks = largest(chain.from_iterable(mapped(measure, self.blocks, threads)))
        changes = {name: min(peak, self._ranges[name].limit) for name, peak in peaks.items()}
        return Checked(values, (1.0, 1.0), changes, [n for n in peaks if peaks[n] > changes[n]])

    def store(self, result: Flat, block: Block, values: Floats) -> None:
        if self.fineness and block.group == PARAMETERS:
            values = values.copy()
            for tensor, _, place in self.spans[PARAMETERS].pieces(block.start, block.stop):
                values[place] *= self.fineness.get(tensor.name, 1)
        super().store(result, block, values)
