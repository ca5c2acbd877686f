"""A plain round's encoding. Clients weight their own values, and the aggregator only adds.

Whole-number weights applied afterwards would let the key holder read one update off the sum, by
reducing it modulo the others' weights.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from secagg._util.pool import mapped
from secagg.ckks.compact import WIDE_COEFFICIENTS, WIDE_LIMIT, Compact
from secagg.ckks.engines import Engine
from secagg.ckks.params import Floats, Words
from secagg.roles.scheme import BaseScheme, Encrypt, Segment
from secagg.weights import dtypes
from secagg.weights.flat import Flat, require_within
from secagg.weights.layout import Kind, Layout
from secagg.wire.terms import Terms

BUFFER_BOUND = 2.0**40
_REMEDIES = (
    "raise bound=, pass reference= so that only differences count, or accept clip=True",
    "pass reference= so that only differences count, or leave the tensor out",
)


class PlainScheme(BaseScheme):
    def __init__(self, terms: Terms, reference: Flat | None) -> None:
        # A stated degree may be far below its cap, so the steps must be that much finer.
        self.format = Compact.for_job(
            len(terms.degrees), max(terms.degrees) if terms.declared else 1
        )
        super().__init__(
            terms, reference, terms.layout.buffers, WIDE_COEFFICIENTS, self.format.words
        )
        self._bounds, total = (terms.limit, BUFFER_BOUND), sum(terms.degrees)
        # Steps for a value of 1 at a degree of 1. A power of two keeps sums of integers exact.
        self._scales = (
            self.format.levels / terms.limit / total,
            WIDE_LIMIT / BUFFER_BOUND / 2 ** math.ceil(math.log2(total)),
        )

    @cached_property
    def result_layout(self) -> Layout:
        """A sum gets dtypes that it cannot overflow."""
        layout = self.terms.layout
        if self.terms.mode != "sum":
            return layout
        tensors = (
            replace(t, dtype=np.dtype("i8") if t.kind is Kind.INTEGER else dtypes.working(t.dtype))
            for t in layout.values()
        )
        return Layout(tensors, layout.container)

    def values(self, update: Flat, segment: Segment, clip: bool) -> tuple[Floats, float]:
        """A segment's values, checked, and the largest magnitude among them."""
        values, bound = self.difference(update, segment), self._bounds[segment.group]
        if clip and segment.group == 0:
            np.clip(values, -bound, bound, out=values, where=np.isfinite(values))
        span, remedy = self.spans[segment.group], _REMEDIES[segment.group]
        return values, require_within(values, bound, span, segment.start, remedy)

    def prepare(self, update: Flat, degree: int, clip: bool, threads: int) -> tuple[Encrypt, float]:
        """Check a whole update. Return what encrypts it, and its largest change to a parameter."""

        def check(segment: Segment) -> float:
            peak = self.values(update, segment, clip)[1]
            return 0.0 if segment.group else peak

        def encrypt(segment: Segment, engine: Engine) -> Words:
            values = self.values(update, segment, clip)[
                0
            ]  # checked anew: the caller may write to it
            encode = self.format.encode_wide if segment.group else self.format.encode
            return self.format.encrypt(engine, encode(values, degree * self._scales[segment.group]))

        return encrypt, max(mapped(check, self.segments, threads))

    def decode(self, phases: Floats, segment: Segment, degrees: Floats) -> Floats:
        """Exact: the sum of the clients' whole numbers, with no trace of the noise."""
        size = segment.stop - segment.start
        if segment.group:
            total = self.format.decode_wide(phases, size)
        else:
            total = self.format.decode(phases)[:size]
        return total / self._scales[segment.group] / self.terms.divisor(degrees)

    def error(self, degrees: Floats) -> float:
        """Half a step for each client, and a little for the floats that computed it."""
        return 0.505 * np.count_nonzero(degrees) / self._scales[0] / self.terms.divisor(degrees)
