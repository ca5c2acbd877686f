"""The dtypes that a tensor may have, and conversions into and between them."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from secagg._util.extras import is_instance
from secagg.errors import RangeError, UsageError

Array = NDArray[Any]
DType = np.dtype[Any]

# Every stored format encodes a dtype as its index here, so only append.
NAMES: tuple[str, ...] = ("float16", "bfloat16", "float32", "float64", "bool")
NAMES += ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
EXACT_INTEGERS = 2**53  # float64 holds every whole number up to here
RUN = 2**18  # values at a time, for work that would otherwise copy a whole tensor


def named(name: str) -> DType:
    if name == "bfloat16":
        import ml_dtypes  # imported on demand, because it is slow to import

        dtype: DType = np.dtype(ml_dtypes.bfloat16)
        return dtype
    return np.dtype(name)


def is_float(dtype: DType) -> bool:
    return dtype.kind not in "biu"


def is_half(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def float_info(dtype: DType) -> Any:
    return (np if dtype.kind == "f" else sys.modules["ml_dtypes"]).finfo(dtype)


def is_tensor(value: object) -> bool:
    """Return whether `value` is a torch tensor, without importing torch."""
    return is_instance(value, "torch", "Tensor")


def is_sharded(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def as_array(name: str, value: Any) -> Array:
    """Return an array, a torch tensor or nested numbers as an array, without a copy if possible."""
    if is_instance(value, "numpy.ma", "MaskedArray") and np.ma.is_masked(value):
        cause = f"tensor {name!r} has masked entries, whose mask would be lost; call .filled()"
        raise UsageError(cause, tensor=name)
    if is_sharded(value):
        cause = f"tensor {name!r} is sharded; pass secagg.torch.get_weights(module) in its place"
        raise UsageError(cause, tensor=name)
    try:
        if is_tensor(value):
            torch = sys.modules["torch"]
            value = value.detach().cpu()
            value = value if value.layout == torch.strided else value.to_dense()
            if value.dtype == torch.bfloat16:
                value = value.view(torch.int16).numpy().view(named("bfloat16"))
            else:
                value = value.numpy(force=True)
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        array = np.empty(0, object)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.name not in NAMES:
        found = getattr(value, "dtype", type(value).__name__)
        raise UsageError(
            f"tensor {name!r} ({found}) is not an array of real numbers, integers or booleans "
            "in memory; convert it, or leave it out",
            tensor=name,
        )
    return array


def dtype_of(name: str, value: Any) -> DType:
    """Return the dtype that `as_array` gives, without fetching a tensor from its device."""
    if is_tensor(value) and not value.is_meta and not is_sharded(value):
        spelt = str(value.dtype).removeprefix("torch.")
        if spelt in NAMES:
            return named(spelt)
    return as_array(name, value).dtype


def working(dtype: DType) -> DType:
    """Return the dtype for intermediate results, which must not round or wrap until read."""
    if is_float(dtype):
        return dtype if dtype.itemsize >= 4 else np.dtype("f4")
    return np.dtype("f8")


def limits(dtype: DType) -> tuple[float, float]:
    if is_float(dtype):
        largest = float(float_info(dtype).max)
        return -largest, largest
    if dtype.kind == "b":
        return 0, 1
    return max(np.iinfo(dtype).min, -EXACT_INTEGERS), min(np.iinfo(dtype).max, EXACT_INTEGERS)


def rounding_error(dtype: DType, magnitude: float) -> float:
    """Return the most that a cast to `dtype` moves a number of at most this magnitude."""
    if not is_float(dtype):
        return 0.5 + 2.0**-17
    info = float_info(dtype)
    _, exponent = np.frexp(max(magnitude, float(info.smallest_normal)))
    return 1.001 * float(info.eps) * 2.0 ** (int(exponent) - 2)  # some casts round twice


def nearest(values: Array) -> Array:
    """Round to whole numbers. Halves go to even, even if noise has moved them by under 2⁻¹⁷."""
    rounded: Array = np.rint(np.rint(np.clip(values, -1e300, 1e300) * 2.0**16) * 2.0**-16)
    return rounded


def require_exact(name: str, values: Array) -> None:
    """Raise for integers that would lose digits as floats."""
    large = values.dtype.kind in "iu" and values.dtype.itemsize == 8 and values.size
    if large and max(int(values.max()), -int(values.min())) > EXACT_INTEGERS:
        raise RangeError(f"tensor {name!r} holds integers beyond 2^53; leave it out", tensor=name)


def runs(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield indices that cut an array of this shape into small views."""
    if math.prod(shape) <= RUN:
        yield (...,)
    elif rows := RUN // math.prod(shape[1:]):
        yield from ((slice(at, at + rows),) for at in range(0, shape[0], rows))
    else:
        yield from ((row, *run) for row in range(shape[0]) for run in runs(shape[1:]))


def is_wider(dtype: DType, than: DType) -> bool:
    """Return whether both are floats, and the first has more bytes."""
    return is_float(dtype) and is_float(than) and dtype.itemsize > than.itemsize


def _always_fits(source: DType, target: DType) -> bool:
    return source == target or is_wider(target, source)


def require_fit(name: str, values: Array, dtype: DType) -> None:
    """Raise whatever `cast` would, without making the copy."""
    for run in () if _always_fits(values.dtype, dtype) else runs(values.shape):
        if not _is_well_within(values[run], dtype):
            _rounded(name, values[run], dtype)


def cast(name: str, values: Array, dtype: DType) -> Array:
    """Convert to `dtype`, rounding to nearest. Raise `RangeError` if a value does not fit."""
    if _always_fits(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    cast_into(name, values, result := np.empty(values.shape, dtype))
    return result


def cast_into(name: str, values: Array, out: Array) -> None:
    if _always_fits(values.dtype, out.dtype):
        out[...] = values
        return
    for run in runs(values.shape):
        out[run] = _rounded(name, values[run], out.dtype)


def _is_well_within(values: Array, dtype: DType) -> bool:
    """Return whether these are finite floats in the range of a float dtype. This is quick."""
    if not (values.dtype.char in "fd" and is_float(dtype)):
        return False
    low, high = limits(dtype)
    return low <= float(values.min(initial=0)) and float(values.max(initial=0)) <= high


def _rounded(name: str, values: Array, dtype: DType) -> Array:
    if _is_well_within(values, dtype):
        return values.astype(dtype)
    require_exact(name, values)
    exact = values.astype(np.float64)
    low, high = limits(dtype)
    if is_float(dtype):
        with np.errstate(over="ignore"):
            result = exact.astype(dtype)
        if np.array_equal(np.isfinite(result), np.isfinite(exact)):
            return result
    elif ((low <= (exact := nearest(exact))) & (exact <= high)).all():
        return np.asarray(exact, dtype)
    raise RangeError(
        f"tensor {name!r} does not fit its dtype, {dtype}; divide before you read it, or start "
        "from a wider dtype",
        tensor=name,
    )
