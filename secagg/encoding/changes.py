"""`Changes`: how an update differs from the reference, with any blur (spec §4).

The aggregator can see a sum far more precisely than the clients store their values. If the weights
differ, often only one choice of those values would then fit it. So a client *blurs* such values,
which means that it adds uniform noise of up to half a last place to each that it has changed.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from secagg._util.pool import mapped
from secagg.ring import floats
from secagg.ring.params import Floats
from secagg.ring.randomness import Stream
from secagg.weights import dtypes
from secagg.weights.dtypes import RUN, Array, DType
from secagg.weights.flat import Flat
from secagg.weights.layout import Tensor

_FEW_PLACES = 2**10  # a change of fewer last places is blurred, whatever the ranges say
# An integer's last place is a little short, so that one that all clients share stays what it is.
_INTEGER_PLACE = 1 - 2.0**-7


def _is_coarse(dtype: DType) -> bool:
    return not dtypes.is_float(dtype) or dtypes.is_half(dtype)


def _spacing(dtype: DType) -> tuple[float, float]:
    """Return the dtype's last place at 1, and its least one."""
    if not dtypes.is_float(dtype):
        return 0.0, _INTEGER_PLACE
    info = dtypes.float_info(dtype)
    return float(info.eps), float(info.smallest_subnormal)


@dataclass(frozen=True, repr=False)
class Peaks:
    """What a client finds in one tensor of its update."""

    change: float  # the largest, or NaN or infinity if a value is
    last_place: float  # of the largest value that has changed
    is_coarse: bool  # whether the client holds the tensor as integers or as 16-bit floats

    def needs_blur(self, resolution: float) -> bool:
        """Return whether a sum that shows steps of this size could be split into its terms."""
        is_short = self.change < _FEW_PLACES * self.last_place
        return self.change > 0 and (self.is_coarse or is_short or self.last_place > resolution)


class Changes:
    def __init__(
        self,
        update: Flat,
        reference: Flat | None,
        trained_as: Mapping[str, DType] | None = None,
        *,
        may_blur: bool = True,
    ) -> None:
        """`trained_as` has the client's own dtype for each tensor that was cast to the round's."""
        self.update, self._reference, self._seed = update, reference, os.urandom(32)
        self._trained_as, self._may_blur = trained_as or {}, may_blur
        self._measured: dict[str, Peaks] = {}

    def _dtype(self, name: str) -> DType:
        """Return the coarser of the dtype that the client trained in and the one that it sends."""
        sent = self.update.layout[name].dtype
        own = self._trained_as.get(name, sent)
        return own if own.itemsize < sent.itemsize or _is_coarse(own) > _is_coarse(sent) else sent

    def _operands(self, name: str, inside: slice) -> tuple[Array, Array]:
        """Return a run of the update's values, and what they have changed from, in one dtype."""
        values = self.update[name][inside]
        base = values[:0] if self._reference is None else self._reference[name][inside]
        for each in (values, base):
            dtypes.require_exact(name, each)
        is_single = all(dtypes.working(each.dtype).itemsize == 4 for each in (values, base))
        dtype = np.float32 if is_single else np.float64
        values, base = values.astype(dtype, copy=False), base.astype(dtype, copy=False)
        own = self._trained_as.get(name)
        if own is not None and len(base) and dtypes.is_float(own) and own.itemsize < base.itemsize:
            base = _as_loaded(values, base, own)
        return values, base

    def peaks(self, tensors: Sequence[Tensor], threads: int = 1) -> dict[str, Peaks]:
        """Each tensor is measured once. `write` shows whether it has grown since."""
        new = (tensor for tensor in tensors if tensor.name not in self._measured)
        runs = [(t.name, slice(at, at + RUN)) for t in new for at in range(0, t.size, RUN)]
        threads = threads if self.update.layout.size > RUN else 1
        found: dict[str, list[tuple[float, float]]] = {name: [] for name, _ in runs}
        measured = mapped(lambda run: floats.peaks(*self._operands(*run)), runs, threads)
        for (name, _), pair in zip(runs, measured, strict=True):
            found[name].append(pair)
        self._measured |= {name: self._peaks(name, pairs) for name, pairs in found.items()}
        return {tensor.name: self._measured[tensor.name] for tensor in tensors if tensor.size}

    def _peaks(self, name: str, pairs: list[tuple[float, float]]) -> Peaks:
        change, magnitude = np.max(pairs, axis=0).tolist() if len(pairs) > 1 else pairs[0]
        epsilon, least = _spacing(dtype := self._dtype(name))
        place = max(math.ldexp(epsilon, math.frexp(magnitude)[1] - 1) if magnitude else 0, least)
        return Peaks(change, min(place, change), _is_coarse(dtype))

    def write(
        self,
        name: str,
        inside: slice,
        out: Floats,
        *,
        limit: float = math.inf,
        scale: float = 1.0,
        blurred: bool = False,
    ) -> float:
        """Write a run's changes, cut to ±`limit` and times `scale`. Return the largest, uncut."""
        values, base = self._operands(name, inside)
        peak = floats.changes(values, base, limit, scale, out)
        if blurred and self._may_blur:
            coins, spacing = self._coins(name, inside), _spacing(self._dtype(name))
            floats.add_blur(values, base, coins, spacing, limit, scale, out)
        return peak

    def _coins(self, name: str, inside: slice) -> Array:
        """They depend only on the values' positions, so a norm can be checked with its blur."""
        first, count = inside.start, inside.stop - inside.start
        stream = Stream(self._seed, 2 * (self.update.offset(name) + first // 2))
        return stream.words(count + 1).view(np.int64)[first % 2 :][:count]


def _as_loaded(values: Array, base: Array, dtype: DType) -> Array:
    """Return the reference as a client with this narrower dtype has loaded it.

    The client's rounding is then no change, so the small changes of many rounds can add up. The
    reference stays unrounded where the result would otherwise miss the client's sign, or its zero.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        loaded = base.astype(dtype).astype(base.dtype)
        keeps_sign = (values == loaded) | (np.sign(base + (values - loaded)) == np.sign(values))
    return np.where(keeps_sign, loaded, base)
