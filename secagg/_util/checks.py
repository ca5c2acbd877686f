"""Checks of the numbers and flags that callers pass."""

import math
import reprlib
from numbers import Integral, Real

import numpy as np

from secagg.errors import UsageError

DIGITS = 18  # the most of a round's number, or of another count in text. SQLite can store those


def shown(value: object) -> str:
    """Return a short repr for an error message, even of an integer too long for Python to print."""
    try:
        if isinstance(value, int):
            str(value)  # from Python 3.13 on, `reprlib` hides the error behind an address
        return reprlib.repr(value)
    except ValueError:
        return "so large a number"


def _refusal(name: str, option: str | None, expected: str, value: object) -> UsageError:
    if option is None and name.isidentifier():
        option = name
    return UsageError(f"{name} must be {expected}, not {shown(value)}", option=option)


def whole(
    name: str, value: object, low: int, high: float = math.inf, *, option: str | None = None
) -> int:
    """Return `value` as an int. Raise unless it is a whole number from `low` to `high`.

    `name` is the option's keyword. If it is a phrase instead, `option` may give the keyword.
    Without a `high`, the number must fit 64 signed bits.
    """
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if is_whole and isinstance(value, Real) and not isinstance(value, bool):
        number = int(math.floor(value))  # noqa: RUF046 (NumPy's integers stay NumPy's otherwise)
        if high == math.inf and number >= 2**63:
            high = 2**63 - 1
        if low <= number <= high:
            return number
    limits = f"of at least {low}" if high == math.inf else f"from {low} to {high:,}"
    raise _refusal(name, option, f"a whole number {limits}", value)


def flag(name: str, value: object) -> bool:
    """Return `value` as a bool. Raise for values such as "false" or 0.5, which are likely slips."""
    is_bit = isinstance(value, Integral | np.bool_) and value in (0, 1)
    if value is None or is_bit:
        return bool(value)
    raise _refusal(name, None, "True or False", value)


def _float(value: Real) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf


def positive(
    name: str, value: object, low: float = 1e-30, high: float = 1e30, *, option: str | None = None
) -> float:
    """Return `value` as a float. Raise unless it lies from `low` to `high`."""
    if isinstance(value, Real) and not isinstance(value, bool) and low <= _float(value) <= high:
        return float(value)
    raise _refusal(name, option, f"a positive number from {low:g} to {high:g}", value)
