"""What plain and robust rounds share: an update is a few vectors, each cut into segments."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from secagg.ckks.engines import Engine
from secagg.ckks.params import BATCH, Floats, N, Words, ciphertexts_for
from secagg.weights import dtypes
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout, Span
from secagg.wire.terms import Terms


@dataclass(frozen=True)
class Segment:
    index: int
    group: int  # 0 for parameters, 1 for buffers
    start: int  # the group's values [start, stop)
    stop: int
    count: int  # of ciphertexts
    offset: int  # in the upload, in words
    words: int


Encrypt = Callable[[Segment, Engine], Words]


class BaseScheme:
    def __init__(
        self, terms: Terms, reference: Flat | None, buffers: Span, spread: int, words: int
    ) -> None:
        """A buffer's value takes `spread` coefficients, and a ciphertext `words` words."""
        self.terms, self.reference = terms, reference
        self.spans = terms.layout.parameters, buffers
        self.segments: list[Segment] = []
        offset = 0
        for group, (span, each) in enumerate(zip(self.spans, (1, spread), strict=True)):
            step = BATCH * N // each
            for start in range(0, span.size, step):
                stop, index = min(start + step, span.size), len(self.segments)
                count = ciphertexts_for(each * (stop - start))
                self.segments.append(
                    Segment(index, group, start, stop, count, offset, count * words)
                )
                offset += count * words
        self.upload_words = offset

    @property
    def result_layout(self) -> Layout:
        return self.terms.layout

    def difference(self, update: Flat, segment: Segment) -> Floats:
        place = self.spans[segment.group], segment.start, segment.stop
        values = update.gather(*place)
        if self.reference is not None:
            values -= self.reference.gather(*place)
        return values

    def store_difference(self, result: Flat, segment: Segment, values: Floats) -> None:
        span = self.spans[segment.group]
        if self.reference is not None:
            values = values + self.reference.gather(span, segment.start, segment.stop)
        result.scatter(span, segment.start, values)

    def with_casts(self, result: Flat, error: float) -> float:
        """An error bound on the parameters, widened by what floats lose on the way and at the
        end."""
        worst = 0.0
        for tensor in self.spans[0].tensors:
            values = result[tensor.name]
            peak = max(float(values.max()), -float(values.min()))
            worst = max(worst, dtypes.rounding_error(values.dtype, peak) + 2.0**-50 * peak)
        return float(np.nextafter(error + worst, np.inf))
