"""`Assembly`: a round's result while its pieces are decrypted, and its error bound (spec §7)."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from secagg.ring import floats
from secagg.ring.floats import FLOAT_ERROR
from secagg.ring.params import Floats
from secagg.weights import dtypes
from secagg.weights.dtypes import RUN
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout, Tensor
from secagg.weights.ranges import finite_peak


class Move(NamedTuple):
    """How far a result is from the reference, in one piece of a tensor."""

    tensor: str
    square: float  # the squared norm
    peak: float


class Assembly:
    """Threads may store different pieces side by side."""

    def __init__(
        self,
        layout: Layout,
        reference: Flat | None,
        unsent: Iterable[Tensor],
        *,
        snaps: bool,
        in_place: bool = False,
    ) -> None:
        """The `unsent` tensors stay as they are. With `snaps`, so does what only noise moves.

        A result `in_place` overwrites the reference, so `moves` records how the two differ.
        """
        self.values = reference.recycled(layout) if reference and in_place else Flat(layout)
        self._reference, self._snaps, self._in_place = reference, snaps, in_place
        self.moves: list[Move] = []
        self._errors: list[tuple[str, float, float]] = []  # each piece's tensor, error and peak
        for tensor in unsent:
            target = self.values[tensor.name]
            if reference is None or reference[tensor.name].dtype == target.dtype:
                target[:] = 0 if reference is None else reference[tensor.name]
                continue
            for at in range(0, tensor.size, RUN):
                zeros = np.zeros(min(RUN, tensor.size - at))
                self.store(tensor, slice(at, at + RUN), zeros, 1.0, 0.0)

    def store(
        self, tensor: Tensor, inside: slice, moves: Floats, scale: float, noise: float
    ) -> None:
        """Add moves·scale to a run of the reference. No move is off by more than `noise`."""
        name, noise = tensor.name, noise * scale
        target = self.values[name][inside]
        base = target[:0] if self._reference is None else self._reference[name][inside]
        base = base.copy() if self._in_place else base
        low, high = dtypes.limits(target.dtype)
        span = 0.0 if tensor.kind is Kind.RUNNING_VAR else float(low), float(high)
        threshold = noise if self._snaps else -1.0
        if base.dtype == target.dtype and target.dtype.char in "fd":
            peak = floats.restore(moves, scale, base, threshold, span, target)
        else:
            exact = np.empty(len(moves))
            peak = floats.restore(moves, scale, base.astype(np.float64), threshold, span, exact)
            if base.dtype != target.dtype:  # then even what has not moved is rounded
                np.clip(exact, low, high, out=exact, where=np.isfinite(exact))
                peak = finite_peak(exact)
            target[:] = exact if dtypes.is_float(target.dtype) else dtypes.nearest(exact)
        self._errors.append((name, noise * (1 + self._snaps), peak))
        if self._in_place and len(base) and tensor.kind is Kind.PARAMETER:
            self._measure(name, target, base)

    def _measure(self, name: str, new: dtypes.Array, old: dtypes.Array) -> None:
        dtype, changes = dtypes.working(new.dtype), np.empty(len(new))
        operands = new.astype(dtype, copy=False), old.astype(dtype, copy=False)
        peak = floats.changes(*operands, math.inf, 1.0, changes)
        self.moves.append(Move(name, float(np.einsum("i,i", changes, changes)), peak))

    def allow(self, tensor: Tensor, change: float) -> None:
        """Count what float64 loses of a change, which may be far larger than the result."""
        self._errors.append((tensor.name, 2 * FLOAT_ERROR * change, 0.0))

    def error_bound(self, tensors: Iterable[Tensor], blurs: bool) -> float:
        """Return the largest error in these tensors, with what the casts to their dtypes lose.

        Any blur is counted as that of values up to twice the largest that has moved in the tensor.
        """
        names = {tensor.name for tensor in tensors}
        noises, peaks = dict[str, float](), dict[str, float]()
        for name, noise, peak in self._errors:
            noises[name] = max(noise, noises.get(name, 0))
            peaks[name] = max(peak, peaks.get(name, 0))
        worst = 0.0
        for name in names & noises.keys():
            cast = dtypes.rounding_error(self.values.layout[name].dtype, peaks[name])
            worst = max(
                worst, noises[name] + cast * (3 if blurs else 1) + FLOAT_ERROR * peaks[name]
            )
        return math.nextafter(worst, math.inf)
