"""Functions that give the same bits on every processor, so that all sites compute one result.

NumPy's and the C library's own differ in the last place from one processor to the next. These use
only the operations that IEEE 754 rounds exactly.
"""

import math

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_LN2_HIGH, _LN2_LOW = 0.6931471803691238, 1.9082149292705877e-10  # the first has only 32 bits
_TERMS = 14  # of the series, whose argument is within ±0.35


def expm1(x: Floats) -> Floats:
    """Return e^x − 1 to a few last places, for x within ±700."""
    twos = np.rint(x / _LN2_HIGH)
    rest = x - twos * _LN2_HIGH - twos * _LN2_LOW
    series = np.zeros_like(rest)
    for term in range(_TERMS, 0, -1):
        series = (series + 1 / math.factorial(term)) * rest
    scale = np.ldexp(1.0, twos.astype(np.int32))
    result: Floats = series * scale + (scale - 1)
    return result


def sinh(x: Floats) -> Floats:
    return (expm1(x) - expm1(-x)) / 2


def flushes_subnormals() -> bool:
    """Return whether this thread's processor has been told to depart from IEEE 754."""
    return not (np.array([2.0**-1022]) / 2).view(np.int64)[0]


def power(base: float, exponent: int) -> float:
    result = 1.0
    for bit in f"{exponent:b}":
        result = result * result * (base if bit == "1" else 1.0)
    return result
