"""A robust round's values: parameters and running statistics, each group within a norm."""

import math
from collections import defaultdict
from collections.abc import Container
from functools import partial

import numpy as np

from secagg._util.portable import expm1, sinh
from secagg.encoding.assembly import Assembly
from secagg.encoding.base import (
    ACCEPT_CLIP,
    NEARER,
    PARAMETERS,
    Block,
    Checked,
    Encoding,
    require_finite,
)
from secagg.encoding.changes import Changes
from secagg.errors import RangeError
from secagg.ring.params import Floats
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout, Span, Tensor, kind_remedies

STATISTICS = 1  # the second group
GROUP_NAMES = ("parameters", "statistics")
_EPSILON = 1e-5  # BatchNorm's own
_STATISTIC_RMS = 16  # a variance may change e¹⁶-fold, on average
_NORM_SLACK = 1.0001  # for a norm that was cut to the limit in float32; the servers allow more
_SQUARABLE = 1e100
_RESOLUTION = 2.0**-26  # of the limit: the deviation of a client's noise


def spans_of(layout: Layout) -> tuple[Span, Span]:
    return layout.parameters, layout.span(Kind.RUNNING_MEAN, Kind.RUNNING_VAR)


def _require_squarable(name: str, change: float) -> None:
    require_finite(name, change)
    if change > _SQUARABLE:
        cause = f"tensor {name!r} has a value beyond ±{_SQUARABLE:g}; check the training"
        raise RangeError(cause, tensor=name)


class RobustEncoding(Encoding):
    """Each group is measured by itself. Integers do not travel: the result has the reference's."""

    def __init__(
        self,
        layout: Layout,
        reference: Flat | None,
        max_norm: float,
        *,
        is_automatic: bool,
        blurs: bool,
    ) -> None:
        """If the round `is_automatic`, it has set `max_norm` itself."""
        super().__init__(layout, reference, *spans_of(layout))
        self.limits = max_norm, _STATISTIC_RMS * math.sqrt(self.spans[STATISTICS].size)
        self._is_automatic, self.blurs = is_automatic, blurs
        # These are copies, since a result may overwrite a variance before it comes to its mean.
        self._variances = {
            tensor.name: reference[tensor.name].astype(float) + _EPSILON
            for tensor in layout.span(Kind.RUNNING_VAR).tensors
            if reference is not None
        }

    def _baseline(self, tensor: Tensor, inside: slice) -> tuple[Floats | float, Floats | float]:
        """Return how far a statistic's centre is from the reference, and the variance there plus ε.

        Without a reference, the centre is a mean of 0 or a variance of 1.
        """
        is_variance = tensor.kind is Kind.RUNNING_VAR
        if self.reference is None:
            return float(is_variance), 1 + _EPSILON
        partner = self.layout.get(tensor.name.removesuffix("mean") + "var")
        if is_variance:
            partner = tensor
        if partner and (partner.kind, partner.shape) == (Kind.RUNNING_VAR, tensor.shape):
            return 0.0, self._variances[partner.owner][inside]
        return 0.0, 1 + _EPSILON

    def _values(
        self, changes: Changes, blurred: Container[str], factors: list[float], block: Block
    ) -> Floats:
        """Return z of spec §4: differences, or for statistics, changes relative to the variance."""
        out, factor = np.empty(block.size), factors[block.group]
        for tensor, inside, place in self.spans[block.group].pieces(block.start, block.stop):
            name, scale = tensor.name, factor if block.group == PARAMETERS else 1.0
            peak = changes.write(name, inside, out[place], scale=scale, blurred=name in blurred)
            _require_squarable(name, peak)
            if block.group == PARAMETERS:
                continue
            centre, variance = self._baseline(tensor, inside)
            moved = out[place] - centre
            if tensor.kind is Kind.RUNNING_MEAN:
                out[place] = factor * np.arcsinh(moved / np.sqrt(variance))
            elif (changes.update[name][inside] < 0).any():
                raise RangeError(f"tensor {name!r} holds a negative variance", tensor=name)
            else:  # the new variance is at least 0, whatever float64 makes of its change
                ratio = np.maximum(1 + moved / variance, _EPSILON / variance)
                out[place] = factor * np.log(ratio)
        return out

    def store(
        self, result: Assembly, block: Block, values: Floats, scale: float, noise: float
    ) -> None:
        for tensor, inside, place in self.spans[block.group].pieces(block.start, block.stop):
            if block.group == PARAMETERS:
                result.store(tensor, inside, values[place], scale, noise)
                continue
            z = values[place] * (np.abs(values[place]) > noise) * scale
            z = np.clip(z, -200, 200)  # beyond every dtype's range, within float64's
            centre, variance = self._baseline(tensor, inside)
            is_mean = tensor.kind is Kind.RUNNING_MEAN
            moves = sinh(z) * np.sqrt(variance) if is_mean else expm1(z) * variance
            result.store(tensor, inside, centre + moves, 1.0, 0.0)

    def _squares(self, changes: Changes, blurred: Container[str], group: int) -> dict[str, float]:
        """Return each tensor's part of the group's squared norm."""
        squares = defaultdict[str, float](float)
        for block in self.blocks_of(group):
            values = self._values(changes, blurred, [1.0, 1.0], block)
            for tensor, _, place in self.spans[group].pieces(block.start, block.stop):
                squares[tensor.name] += float(np.einsum("i,i", values[place], values[place]))
        return squares

    def check(self, changes: Changes, clip: bool = False, threads: int = 1) -> Checked:
        peaks = changes.peaks([t for span in self.spans for t in span.tensors], threads)
        blurred = {
            tensor.name
            for span, resolution in zip(self.spans, (self.limits[0] * _RESOLUTION, 0), strict=True)
            for tensor in span.tensors
            if self.blurs and peaks[tensor.name].needs_blur(resolution)
        }
        factors, norms, cut, exceeded = [1.0, 1.0], [0.0, 0.0], list[str](), list[str]()
        for group in self.groups:
            squares, limit = self._squares(changes, blurred, group), self.limits[group]
            norms[group] = math.sqrt(sum(squares.values()))
            if norms[group] ** 2 > _NORM_SLACK * limit**2:
                worst = max(squares, key=squares.__getitem__)
                factors[group] = limit / norms[group]
                if group == PARAMETERS and self._is_automatic:
                    exceeded.append(worst)
                elif clip:
                    cut.append(worst)
                else:
                    raise self._too_large(group, worst)
        largest = {name: found.change for name, found in peaks.items()}
        values = partial(self._values, changes, blurred, factors)
        return Checked(values, largest, cut, norms[PARAMETERS], exceeded)

    def _too_large(self, group: int, worst: str) -> RangeError:
        option, remedies = None, ["pass {reference}" if self.reference is None else NEARER]
        if group == PARAMETERS:
            kinds, option = kind_remedies(worst, self.layout), "max_norm"
            remedies = [*kinds, *remedies, "leave out {max_norm}", "raise {max_norm}"]
        return RangeError(
            f"the norm of the {GROUP_NAMES[group]} is over its limit of {self.limits[group]:g}, "
            f"most of all through tensor {worst!r}",
            option=option,
            tensor=worst,
            remedies=[*remedies, ACCEPT_CLIP],
        )
