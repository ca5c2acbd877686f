"""A robust round's encoding and constants. protocols/numerics.md derives them, together."""

import math

import numpy as np

from secagg.ckks import packing, ring
from secagg.ckks.engines import Engine
from secagg.ckks.gram_kernels import CIPHERTEXT_WORDS, Pairs
from secagg.ckks.params import Floats, N, Words, ciphertexts_for, padded
from secagg.errors import RangeError
from secagg.roles.scheme import BaseScheme, Encrypt, Segment
from secagg.weights.flat import Flat, require_within
from secagg.weights.layout import Kind, Tensor
from secagg.wire.terms import Terms

# All in steps of the encoding, in which the norm's limit is FULL_SCALE.
FULL_SCALE = 2.0**38
SQUARE_RANGE = (-(2.0**12), 1.001 * FULL_SCALE**2)
PROBE_NOISE = 2.0**37
PROBE_LIMIT = 2.0**41
GRAM_NOISE = 2.0**30
COEFFICIENT_SCALE = 2.0**40

GROUPS = ("parameters", "statistics")
_EPSILON = 1e-5  # BatchNorm's own
_STATISTIC_RMS = 16  # a variance may change e¹⁶-fold, on average
_NORM_SLACK = 1.0001  # for a norm that was cut to the limit in float32; SQUARE_RANGE allows more


def sum_noise(coefficients: Floats) -> Floats:
    """The deviation of a sum's noise: four times its largest multiplier, and at least 2⁴²."""
    return np.asarray(4 * COEFFICIENT_SCALE * np.maximum(coefficients.max(axis=-1), 1))


class RobustScheme(BaseScheme):
    """Parameters and running statistics are two groups, each with a geometry of its own."""

    def __init__(self, terms: Terms, reference: Flat | None) -> None:
        statistics = terms.layout.span(Kind.RUNNING_MEAN, Kind.RUNNING_VAR)
        super().__init__(terms, reference, statistics, 1, CIPHERTEXT_WORDS)
        self.limits = terms.limit, _STATISTIC_RMS * math.sqrt(statistics.size)
        self.units = [limit / FULL_SCALE for limit in self.limits]
        self.groups = sorted({segment.group for segment in self.segments})

    def segments_of(self, group: int) -> list[Segment]:
        return [segment for segment in self.segments if segment.group == group]

    def length(self, group: int) -> int:
        """The group's coefficients, padding included."""
        return N * ciphertexts_for(self.spans[group].size)

    def pairs(self, clients: int) -> Pairs:
        """The entries of the Gram matrix that are measured. The root update, if any, comes last."""
        rows, columns = np.tril_indices(clients + self.terms.rooted)
        wanted = (rows == columns) | (rows == clients) | self.terms.all_pairs
        return np.stack([rows[wanted], columns[wanted]], axis=1).astype(np.int64)

    def _baseline(self, tensor: Tensor, inside: slice) -> tuple[Floats | float, Floats | float]:
        """A running statistic's value in the reference, and the variance there, plus ε."""
        is_variance = tensor.kind is Kind.RUNNING_VAR
        if self.reference is None:
            return float(is_variance), 1 + _EPSILON
        own = self.reference[tensor.name][inside].astype(float)
        partner = self.terms.layout.get(tensor.name.removesuffix("mean") + "var")
        if is_variance:
            return own, own + _EPSILON
        if partner and (partner.kind, partner.shape) == (Kind.RUNNING_VAR, tensor.shape):
            return own, self.reference[partner.name][inside].astype(float) + _EPSILON
        return own, 1 + _EPSILON

    def values(self, update: Flat, segment: Segment) -> Floats:
        """Differences for parameters. For statistics, changes relative to the variance."""
        if segment.group == 0:
            return self.difference(update, segment)
        values = update.gather(self.spans[1], segment.start, segment.stop)
        for tensor, inside, place in self.spans[1].pieces(segment.start, segment.stop):
            centre, variance = self._baseline(tensor, inside)
            if tensor.kind is Kind.RUNNING_MEAN:
                values[place] = np.arcsinh((values[place] - centre) / np.sqrt(variance))
            elif (values[place] < 0).any():
                raise RangeError(f"tensor {tensor.name!r} holds a negative variance")
            else:
                values[place] = np.log((values[place] + _EPSILON) / variance)
        return values

    def store(self, result: Flat, segment: Segment, values: Floats) -> None:
        """The inverse of `values`."""
        if segment.group == 0:
            return self.store_difference(result, segment, values)
        values = np.clip(values, -200, 200)  # beyond every dtype's range, within float64's
        for tensor, inside, place in self.spans[1].pieces(segment.start, segment.stop):
            centre, variance = self._baseline(tensor, inside)
            if tensor.kind is Kind.RUNNING_MEAN:
                values[place] = centre + np.sinh(values[place]) * np.sqrt(variance)
            else:
                values[place] = centre + np.expm1(values[place]) * variance
        result.scatter(self.spans[1], segment.start, values)

    def new_result(self) -> Flat:
        """A result that holds the reference's integers, and awaits the rest."""
        result = Flat(self.terms.layout)
        for tensor in self.terms.layout.span(Kind.INTEGER).tensors:
            result[tensor.name][:] = self.reference[tensor.name] if self.reference else 0
        return result

    def measure(self, update: Flat, clip: bool) -> tuple[list[float], float]:
        """Check an update. Return each group's clipping factor, and the largest parameter
        change."""
        factors, peak = [1.0, 1.0], 0.0
        for group in self.groups:
            span, limit, square = self.spans[group], self.limits[group], 0.0
            for segment in self.segments_of(group):
                values = self.values(update, segment)
                largest = require_within(
                    values, 1e100, span, segment.start, "its norm is too large"
                )
                square += float(np.einsum("i,i", values, values))
                peak = peak if group else max(peak, largest)
            if square > _NORM_SLACK * limit**2:
                if not clip:
                    raise RangeError(self._too_large(update, group))
                factors[group] = limit / math.sqrt(square)
        return factors, peak * factors[0]

    def _too_large(self, update: Flat, group: int) -> str:
        squares = dict.fromkeys((tensor.name for tensor in self.spans[group].tensors), 0.0)
        for segment in self.segments_of(group):
            values = self.values(update, segment)
            for tensor, _, place in self.spans[group].pieces(segment.start, segment.stop):
                squares[tensor.name] += float(np.square(values[place]).sum())
        remedy = "pass a nearer reference=" if group else "raise max_norm=, or pass reference="
        return (
            f"the norm of the {GROUPS[group]} is over its limit of {self.limits[group]:g}, most of "
            f"all through tensor {max(squares, key=squares.__getitem__)!r}; {remedy}"
        )

    def prepare(self, update: Flat, degree: int, clip: bool, threads: int) -> tuple[Encrypt, float]:
        """Check a whole update. Return what encrypts it, and its largest change to a parameter."""
        factors, peak = self.measure(update, clip)

        def encrypt(segment: Segment, engine: Engine) -> Words:
            values = self.values(update, segment)
            values *= factors[segment.group] / self.units[segment.group]
            return packing.pack(engine.encrypt(ring.residues(padded(np.rint(values, out=values)))))

        return encrypt, peak
