"""Checks of the numbers that callers pass."""

import math
from numbers import Integral, Real

from secagg.errors import UsageError


def whole(name: str, value: object, low: int, high: float = math.inf) -> int:
    """Return `value` as an int, if it is a whole number from `low` to `high`."""
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if is_whole and isinstance(value, Real) and not isinstance(value, bool):
        number = int(math.floor(value))  # noqa: RUF046 (NumPy's integers stay NumPy's otherwise)
        if low <= number <= high:
            return number
    limits = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
    raise UsageError(f"{name} must be a whole number {limits}, not {value!r}")


def positive(name: str, value: object, low: float = 1e-30, high: float = 1e30) -> float:
    """Return `value` as a float, if it lies from `low` to `high`."""
    if isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high:
        return float(value)
    raise UsageError(f"{name} must be a positive number from {low:g} to {high:g}, not {value!r}")
