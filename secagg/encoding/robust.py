"""A robust round's values: parameters and running statistics, each group within a norm."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np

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
from secagg.errors import RangeError
from secagg.ring.params import Floats
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout, Tensor, kind_remedies
from secagg.weights.ranges import Range, peak_of

GROUP_NAMES = ("parameters", "statistics")
_EPSILON = 1e-5  # BatchNorm's own
_STATISTIC_RMS = 16  # a variance may change e¹⁶-fold, on average
_NORM_SLACK = 1.0001  # for a norm that was cut to the limit in float32; the servers allow more
_SQUARABLE = 1e100


class RobustEncoding(Encoding):
    """Each group is measured by itself. Integers do not travel: the result has the reference's."""

    def __init__(
        self, layout: Layout, reference: Flat | None, max_norm: float, blurs: bool
    ) -> None:
        statistics = layout.span(Kind.RUNNING_MEAN, Kind.RUNNING_VAR)
        super().__init__(layout, reference, layout.parameters, statistics)
        self.limits = max_norm, _STATISTIC_RMS * math.sqrt(statistics.size)
        self.blurs = blurs
        squarable = Range(layout, _SQUARABLE, None, ["check the training"])
        self._ranges = {PARAMETERS: replace(squarable, takes_masks=True), BUFFERS: squarable}

    def _baseline(self, tensor: Tensor, inside: slice) -> tuple[Floats | float, Floats | float]:
        """Return a running statistic's value in the reference, and the variance there plus ε."""
        is_variance = tensor.kind is Kind.RUNNING_VAR
        if self.reference is None:
            return (1.0 if is_variance else 0.0), 1 + _EPSILON
        own = self.reference[tensor.name][inside].astype(float)
        partner = self.layout.get(tensor.name.removesuffix("mean") + "var")
        if is_variance:
            return own, own + _EPSILON
        if partner and (partner.kind, partner.shape) == (Kind.RUNNING_VAR, tensor.shape):
            return own, self.reference[partner.name][inside].astype(float) + _EPSILON
        return own, 1 + _EPSILON

    def _values(self, update: Flat, blur: Blur | None, block: Block) -> Floats:
        """Return z of spec §4: differences, or for statistics, changes relative to the variance."""
        span, start, stop = self.spans[block.group], block.start, block.stop
        is_raw = block.group == BUFFERS
        values = update.gather(span, start, stop) if is_raw else self.difference(update, block)
        if blur and (noise := blur.of(span, block.group, start, stop)) is not None:
            values += noise
        if not is_raw:
            return values
        for tensor, inside, place in span.pieces(start, stop):
            centre, variance = self._baseline(tensor, inside)
            if tensor.kind is Kind.RUNNING_MEAN:
                values[place] = np.arcsinh((values[place] - centre) / np.sqrt(variance))
            elif (values[place] < 0).any():
                name = tensor.name
                raise RangeError(f"tensor {name!r} holds a negative variance", tensor=name)
            else:
                values[place] = np.log((values[place] + _EPSILON) / variance)
        return values

    def store(self, result: Flat, block: Block, values: Floats) -> None:
        if block.group == PARAMETERS:
            return super().store(result, block, values)
        values = np.clip(values, -200, 200)  # beyond every dtype's range, within float64's
        for tensor, inside, place in self.spans[BUFFERS].pieces(block.start, block.stop):
            centre, variance = self._baseline(tensor, inside)
            if tensor.kind is Kind.RUNNING_MEAN:
                values[place] = centre + np.sinh(values[place]) * np.sqrt(variance)
            else:
                values[place] = centre + np.expm1(values[place]) * variance
        result.scatter(self.spans[BUFFERS], block.start, values)

    def check(
        self, update: Flat, clip: bool = False, threads: int = 1, blur: Blur | None = None
    ) -> Checked:
        factors, peaks, cut = [1.0, 1.0], list[tuple[str, float]](), list[str]()
        for group in self.groups:
            squares, limit = defaultdict[str, float](float), self.limits[group]
            for block in self.blocks_of(group):
                values = self._values(update, blur, block)
                for tensor, _, place in self.spans[group].pieces(block.start, block.stop):
                    if not (peak := peak_of(piece := values[place])) <= _SQUARABLE:
                        self._ranges[group].require_piece(tensor, piece)
                    if group == PARAMETERS:
                        peaks.append((tensor.name, peak))
                    squares[tensor.name] += float(np.einsum("i,i", piece, piece))
            if (square := sum(squares.values())) > _NORM_SLACK * limit**2:
                cut.append(max(squares, key=squares.__getitem__))
                if not clip:
                    raise self._too_large(group, cut[-1])
                factors[group] = limit / math.sqrt(square)
        changes = {name: peak * factors[PARAMETERS] for name, peak in largest(peaks).items()}
        return Checked(partial(self._values, update, blur), factors, changes, cut)

    def _too_large(self, group: int, worst: str) -> RangeError:
        option, remedies = None, ["pass {reference}" if self.reference is None else NEARER]
        if group == PARAMETERS:
            kinds = kind_remedies(worst, self.layout)
            option, remedies = "max_norm", [*kinds, "raise {max_norm}", *remedies]
        return RangeError(
            f"the norm of the {GROUP_NAMES[group]} is over its limit of {self.limits[group]:g}, "
            f"most of all through tensor {worst!r}",
            option=option,
            tensor=worst,
            remedies=[*remedies, ACCEPT_CLIP],
        )
