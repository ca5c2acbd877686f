"""Noise of half a last place, for the coarse values in a sum with unequal weights (spec §4).

The aggregator sees that sum far more precisely than a 16-bit float or an integer is stored. Without
the noise, often only one choice of the clients' values would fit it.
"""

import os
from collections.abc import Mapping

import numpy as np

from secagg.ring.params import Floats
from secagg.ring.randomness import Stream
from secagg.weights import dtypes
from secagg.weights.flat import Flat
from secagg.weights.layout import Span

_EXPONENT, _MAGNITUDE = 0x7F800000, 0x7FFFFFFF  # masks of a float32's bits


def is_coarse(dtype: dtypes.DType) -> bool:
    return not dtypes.is_float(dtype) or dtype.itemsize == 2


def _last_place(values: dtypes.Array) -> dtypes.Array | float:
    """Return each value's distance from its neighbour toward zero, which is the nearer one."""
    if not dtypes.is_float(values.dtype):
        return 1 - 2.0**-7  # so that an integer that all clients share never rounds to the next
    info, bits = dtypes.float_info(values.dtype), values.astype(np.float32).view(np.int32)
    powers = (np.maximum((bits & _MAGNITUDE) - 1, 0) & _EXPONENT).view(np.float32)
    places: dtypes.Array = np.maximum(powers, float(info.smallest_normal)) * float(info.eps)
    places[values == 0] = 0  # a zero must not become a negative variance
    return places


class Blur:
    """One update's noise. It is the same at each call, so that a norm can be checked with it."""

    def __init__(
        self, update: Flat, reference: Flat | None, trained_as: Mapping[str, dtypes.DType]
    ) -> None:
        """`trained_as` has the dtype of each tensor that was cast to the round's."""
        self._update, self._reference, self._seed = update, reference, os.urandom(32)
        own = {name: trained_as.get(name, tensor.dtype) for name, tensor in update.layout.items()}
        self._coarse = {name: dtype for name, dtype in own.items() if is_coarse(dtype)}
        self._coarse |= {name: t.dtype for name, t in update.layout.items() if is_coarse(t.dtype)}

    def _uniform(self, group: int, start: int, stop: int) -> Floats:
        """Return numbers within ±½ that depend only on their positions in the group."""
        words = Stream(self._seed, (group << 40) + start // 8 * 2).words((stop - start) // 4 + 3)
        uniform: Floats = (words.view(np.int16)[start % 8 :][: stop - start] + 0.5) * 2.0**-16
        return uniform

    def of(self, span: Span, group: int, start: int, stop: int) -> Floats | None:
        """Return the noise for a run of a group's values, or None if none of them is coarse.

        A value that the client has not changed gets none, so a frozen layer stays as it is.
        """
        if not (coarse := [p for p in span.pieces(start, stop) if p[0].name in self._coarse]):
            return None
        noise, uniform = np.zeros(stop - start), self._uniform(group, start, stop)
        for tensor, inside, place in coarse:
            dtype, name = self._coarse[tensor.name], tensor.name
            with np.errstate(over="ignore", invalid="ignore"):
                own = self._update[name][inside].astype(dtype, copy=False)
                was = 0 if self._reference is None else self._reference[name][inside].astype(dtype)
                noise[place] = uniform[place] * (_last_place(own) * (own != was))
        return noise
