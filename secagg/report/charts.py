"""The coordinates of a chart's points and ticks, by round. The template draws them."""

import math
from collections.abc import Mapping


def _step(span: float, most: int) -> float:
    """Return a step of 1, 2 or 5 times a power of ten that cuts the span into `most` or fewer."""
    power = 10.0 ** math.floor(math.log10(span / most))
    return next(factor * power for factor in (1, 2, 5, 10, 20) if span / (factor * power) <= most)


class Chart:
    """The scale is logarithmic if there are `limits`, or if one value would flatten the others.

    With `from_zero`, it is always linear.
    """

    width, height = 460, 220
    left, right, top, bottom = 62, 448, 12, 184

    def __init__(
        self,
        values: Mapping[int, float],
        last: int,
        limits: Mapping[int, float] | None = None,
        *,
        from_zero: bool = False,
    ) -> None:
        self.values, self.limits = values, limits or {}
        self.pitch = (self.right - self.left) / last
        every = max(1, int(_step(last, 12)))
        self.rounds = range(every, last + 1, every)
        shown = [*values.values(), *self.limits.values(), *[0] * from_zero]
        shown = [value for value in shown if value > 0 or from_zero or not limits]
        low, high = min(shown), max(shown)
        self.is_logarithmic = bool(limits and not from_zero) or high > 30 * low > 0
        if self.is_logarithmic:
            low, high = math.log10(low) - 0.2, math.log10(high)
        if high - low <= 1e-6 * (size := max(abs(low), abs(high), 1e-20)):
            low, high = low - 0.1 * size * (not from_zero), high + 0.1 * size
        step = max(_step(high - low, 5), self.is_logarithmic)
        self._ticks = [i * step for i in range(math.floor(low / step), math.ceil(high / step) + 1)]

    def x(self, number: float) -> float:
        return round(self.left + (number - 0.5) * self.pitch, 2)

    def _height(self, place: float) -> float:
        share = (place - self._ticks[0]) / (self._ticks[-1] - self._ticks[0])
        return round(self.bottom - max(share, 0) * (self.bottom - self.top), 2)

    def y(self, value: float) -> float:
        return self._height(math.log10(value or 1e-300) if self.is_logarithmic else value)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [
            (self._height(tick), f"{10**tick if self.is_logarithmic else tick:.7g}")
            for tick in self._ticks
        ]
