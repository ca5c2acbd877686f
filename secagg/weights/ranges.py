"""`Range`: a limit on values, and the error for a tensor that exceeds it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secagg.errors import RangeError
from secagg.ring.params import Floats
from secagg.weights.dtypes import Array
from secagg.weights.layout import Kind, Layout, Span, Tensor, kind_remedies


def peak_of(values: Array) -> float:
    """Return the largest magnitude, or NaN if any value is NaN."""
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))


def finite_peak(values: Array) -> float:
    peak = peak_of(values)
    return peak_of(values[np.isfinite(values)]) if np.isinf(peak) else peak


@dataclass(frozen=True)
class Range:
    layout: Layout
    limit: float
    option: str | None  # the keyword that sets the limit
    remedies: Sequence[str]

    def require(self, values: Floats, span: Span, start: int = 0) -> None:
        """Raise `RangeError` for the first tensor that has a value out of range."""
        if not peak_of(values) <= self.limit:
            for tensor, _, place in span.pieces(start, start + len(values)):
                self._require_piece(tensor, values[place])

    def _require_piece(self, tensor: Tensor, values: Floats) -> None:
        name = tensor.name
        if not np.isfinite(values).all():
            raise RangeError(
                f"tensor {name!r} holds NaN or infinity; check the training", tensor=name
            )
        if np.abs(values).max() > self.limit:
            kinds = kind_remedies(name, self.layout) if tensor.kind is Kind.PARAMETER else []
            raise RangeError(
                f"tensor {name!r} has a value beyond ±{self.limit:g}",
                option=self.option,
                tensor=name,
                remedies=[*kinds, *self.remedies],
            )
