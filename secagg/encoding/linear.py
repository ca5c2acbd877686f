"""A linear round's values: differences from the reference, in three groups (spec §4).

A tensor of the first group has a range, and its values are fractions of that. The other two groups
travel in fixed point, which takes many more bits but needs no range.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from secagg.encoding.assembly import Assembly
from secagg.encoding.base import (
    ACCEPT_CLIP,
    NEARER,
    PARAMETERS,
    Block,
    Checked,
    Encoding,
    changed_meanwhile,
    require_finite,
)
from secagg.encoding.changes import Changes, Peaks
from secagg.errors import RangeError
from secagg.ring.params import Floats
from secagg.weights.flat import Flat
from secagg.weights.layout import Kind, Layout, Span, Tensor, kind_remedies
from secagg.weights.ranges import peak_of

INTEGERS, FLOATS = 1, 2  # the groups in fixed point


@dataclass(frozen=True)
class FixedPoint:
    whole: int  # bits before the point
    fraction: int  # bits after it

    @property
    def limit(self) -> float:
        return 2.0**self.whole


# Floats from 1e-20 to 1e20 keep the precision of float64. An integer's fraction holds its blur.
FIXED_POINTS = {INTEGERS: FixedPoint(40, 20), FLOATS: FixedPoint(72, 120)}


@dataclass(frozen=True)
class Range:
    """How one tensor of the first group travels."""

    limit: float  # on a change
    resolution: float  # a value with a larger last place than this is blurred


def fixed_group(tensor: Tensor) -> int:
    return INTEGERS if tensor.kind is Kind.INTEGER else FLOATS


def require_fixed_point(tensor: Tensor, change: float, has_reference: bool) -> None:
    """Raise unless a change is within what a round with no `bound` can carry."""
    require_finite(tensor.name, change)
    if change > (limit := FIXED_POINTS[fixed_group(tensor)].limit):
        raise RangeError(
            f"tensor {tensor.name!r} has a value beyond ±{limit:.2g}",
            tensor=tensor.name,
            remedies=["use larger units", _recentre(has_reference), "leave the tensor out"],
        )


def _recentre(has_reference: bool) -> str:
    return NEARER if has_reference else "pass {reference} so that only differences count"


class LinearEncoding(Encoding):
    def __init__(
        self,
        layout: Layout,
        reference: Flat | None,
        ranges: Mapping[str, Range],
        unsent: Collection[str],
        *,
        is_automatic: bool,
        blurs: bool,
        snaps: bool,
    ) -> None:
        """The first group has the tensors of `ranges`, in that order.

        If the round `is_automatic`, it has set those itself, and else they are the user's bounds.
        """
        fixed = [t for t in layout.stored if t.name not in ranges and t.name not in unsent]
        spans = (Span(t for t in fixed if fixed_group(t) == group) for group in FIXED_POINTS)
        super().__init__(layout, reference, Span(layout[name] for name in ranges), *spans)
        self.ranges, self._unsent, self._is_automatic = ranges, unsent, is_automatic
        self.blurs, self.snaps = blurs, snaps

    def check(self, changes: Changes, clip: bool = False, threads: int = 1) -> Checked:
        peaks, over = changes.peaks(self.layout.stored, threads), list[str]()
        for name, found in peaks.items():
            if name in self.ranges and not self._is_automatic:
                require_finite(name, found.change)
            else:
                require_fixed_point(self.layout[name], found.change, self.reference is not None)
            is_beyond = name in self.ranges and found.change > self.ranges[name].limit
            if is_beyond or (name in self._unsent and found.change):
                over.append(name)
        if over and not (clip or self._is_automatic):
            raise self._beyond_bound(over[0])
        largest = {name: found.change for name, found in peaks.items()}

        def values(block: Block) -> Floats:
            return self._values(changes, peaks, block)

        if self._is_automatic:
            return Checked(values, largest, exceeded=over)
        return Checked(values, largest, cut=over)

    def _values(self, changes: Changes, peaks: Mapping[str, Peaks], block: Block) -> Floats:
        out = np.empty(block.size)
        for tensor, inside, place in self.spans[block.group].pieces(block.start, block.stop):
            found = peaks[name := tensor.name]
            if block.group == PARAMETERS:
                own = self.ranges[name]
                limit, scale, resolution = own.limit, 1 / own.limit, own.resolution
            else:
                limit, scale, resolution = FIXED_POINTS[block.group].limit, 1.0, 0.0
            blurred = self.blurs and found.needs_blur(resolution)
            peak = changes.write(
                name, inside, out[place], limit=limit, scale=scale, blurred=blurred
            )
            if not peak <= max(limit, found.change):
                raise changed_meanwhile(name)
        return out

    def _beyond_bound(self, name: str) -> RangeError:
        remedies = ["leave out {bound}", "raise {bound}", _recentre(self.reference is not None)]
        return RangeError(
            f"tensor {name!r} has a value beyond ±{self.ranges[name].limit:g}",
            option="bound",
            tensor=name,
            remedies=[*kind_remedies(name, self.layout), *remedies, ACCEPT_CLIP],
        )

    def store(
        self, result: Assembly, block: Block, values: Floats, scale: float, noise: float
    ) -> None:
        for tensor, inside, place in self.spans[block.group].pieces(block.start, block.stop):
            limit = self.ranges[tensor.name].limit if block.group == PARAMETERS else 1.0
            result.store(tensor, inside, values[place], scale * limit, noise)
            if block.group == FLOATS and self.reference is not None:
                result.allow(tensor, peak_of(values[place]) * scale)
