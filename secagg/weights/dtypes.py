"""The dtypes that a tensor may have, and conversions into and between them."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from secagg.errors import RangeError, UsageError

Array = NDArray[Any]
DType = np.dtype[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS: tuple[DType, ...] = (np.dtype("f2"), BFLOAT16, np.dtype("f4"), np.dtype("f8"))
# A dtype's place here is its code in every stored format, so append only.
DTYPES = (*FLOATS, *map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))
EXACT_INTEGERS = 2**53  # float64 holds every whole number up to here


def is_tensor(value: object) -> bool:
    """Whether this is a torch tensor. Nobody holds one unless torch is imported already."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_array(name: str, value: Any) -> Array:
    """An array, a torch tensor or nested numbers as an array, without a copy where possible."""
    try:
        if is_tensor(value):
            torch = sys.modules["torch"]
            value = value.detach().cpu()
            value = value if value.layout == torch.strided else value.to_dense()
            if value.dtype == torch.bfloat16:
                value = value.view(torch.int16).numpy().view(BFLOAT16)
            else:
                value = value.numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty(0, object)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in DTYPES:
        found = getattr(value, "dtype", type(value).__name__)
        raise UsageError(
            f"tensor {name!r} ({found}) is not an array of real numbers, integers or booleans "
            "in memory; convert it, or leave it out"
        )
    return array


def working(dtype: DType) -> DType:
    """The dtype of intermediate results, which must not round or wrap before they are read."""
    if dtype in FLOATS:
        return dtype if dtype.itemsize >= 4 else np.dtype("f4")
    return np.dtype("f8")


def limits(dtype: DType) -> tuple[float, float]:
    if dtype in FLOATS:
        largest = float(ml_dtypes.finfo(dtype).max)
        return -largest, largest
    if dtype.kind == "b":
        return 0, 1
    return max(np.iinfo(dtype).min, -EXACT_INTEGERS), min(np.iinfo(dtype).max, EXACT_INTEGERS)


def rounding_error(dtype: DType, magnitude: float) -> float:
    """The most that a cast to a float dtype moves a number of at most this magnitude."""
    info = ml_dtypes.finfo(dtype)
    _, exponent = np.frexp(max(magnitude, float(info.smallest_normal)))
    return 1.001 * float(info.eps) * 2.0 ** (int(exponent) - 2)  # some casts round twice


def nearest(values: Array) -> Array:
    """Round to whole numbers, with halves to even in spite of noise below 2⁻¹⁷."""
    rounded: Array = np.rint(np.rint(values * 2.0**16) * 2.0**-16)
    return rounded


def require_exact(name: str, values: Array) -> None:
    """Refuse integers that would lose digits as floats."""
    large = values.dtype.kind in "iu" and values.dtype.itemsize == 8 and values.size
    if large and max(int(values.max()), -int(values.min())) > EXACT_INTEGERS:
        raise RangeError(f"tensor {name!r} holds integers beyond 2^53; leave it out")


def cast(name: str, values: Array, dtype: DType) -> Array:
    """Convert to `dtype`, rounding to nearest. What does not fit is an error and never wraps."""
    if values.dtype == dtype:
        return values
    require_exact(name, values)
    exact = values.astype(np.float64)
    low, high = limits(dtype)
    if dtype in FLOATS:
        with np.errstate(over="ignore"):
            result = exact.astype(dtype)
        if np.array_equal(np.isfinite(result), np.isfinite(exact)):
            return result
    elif ((low <= (exact := nearest(exact))) & (exact <= high)).all():
        return np.asarray(exact, dtype)
    raise RangeError(
        f"tensor {name!r} does not fit its dtype, {dtype}; divide before you read it, or start "
        "from a wider dtype"
    )
