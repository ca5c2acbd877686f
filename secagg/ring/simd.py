"""Explicit SIMD vectors for Numba kernels. Most of them have eight unsigned lanes.

Numba's loop vectoriser gives up on interleaved stores and on accumulators that should stay in
registers, so the hot kernels use LLVM's portable vectors, which LLVM lowers to whatever the
processor has. Arithmetic wraps. `load` and `store` check no bounds, so the Python wrapper of each
kernel must check the shapes.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

LANES = 8
# How many 32-bit lanes the processor's registers have. Both widths give the same results.
WIDE = 16 if binding.get_host_cpu_features().get("avx512f") else LANES
Vector = Any


class _VectorType(types.Type):
    def __init__(self, bits: int, lanes: int = LANES, real: bool = False) -> None:
        self.bits, self.lanes, self.real = bits, lanes, real
        super().__init__(f"secagg_{'f' if real else 'u'}{bits}x{lanes}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(ir.DoubleType() if self.real else ir.IntType(self.bits), self.lanes)


_U32, _U64, _F64 = _VectorType(32), _VectorType(64), _VectorType(64, real=True)
_WIDE, _HALVED = _VectorType(32, WIDE), _VectorType(64, WIDE // 2)


def _model(manager: Any, kind: _VectorType) -> Any:
    return models.PrimitiveModel(manager, kind, kind.llvm)


register_model(_VectorType)(_model)


def _shuffle(builder: Any, x: Any, y: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(x, y, ir.Constant(_VectorType(32, len(lanes)).llvm, lanes))


def _spread(builder: Any, value: Any, kind: _VectorType) -> Any:
    """Return a vector unchanged, or a scalar broadcast to every lane."""
    if isinstance(value.type, ir.VectorType):
        return value
    if not kind.real and value.type.width != kind.bits:
        resize = builder.zext if value.type.width < kind.bits else builder.trunc
        value = resize(value, ir.IntType(kind.bits))
    first = builder.insert_element(ir.Constant(kind.llvm, None), value, ir.IntType(32)(0))
    return _shuffle(builder, first, first, [0] * kind.lanes)


def _unary(emit: Callable[[Any, Any], Any], result: Any = None) -> Any:
    def typer(_: Any, x: Any) -> Any:
        return (result or x)(x), lambda _c, builder, _s, args: emit(builder, args[0])

    return intrinsic(typer)


def _binary(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Return an intrinsic whose operands are a vector and either another vector or a scalar."""

    def typer(_: Any, x: Any, y: Any) -> Any:
        def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
            return emit(builder, args[0], _spread(builder, args[1], x))

        is_scalar = y == types.float64 if x.real else isinstance(y, types.Integer)
        return (x(x, y), generate) if y == x or is_scalar else None

    return intrinsic(typer)


def _operator(function: Any, instruction: str) -> None:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        prefix = "f" if x.type == _F64.llvm else ""
        return getattr(builder, prefix + instruction)(x, y)

    operation = _binary(emit)
    overload(function, jit_options={"forceinline": True})(
        lambda x, y: (lambda x, y: operation(x, y)) if isinstance(x, _VectorType) else None
    )


_operator(operator.add, "add")
_operator(operator.sub, "sub")
_operator(operator.mul, "mul")
_operator(operator.truediv, "div")
_operator(operator.and_, "and_")
_operator(operator.or_, "or_")
_operator(operator.lshift, "shl")
_operator(operator.rshift, "lshr")


def _row_type(array: Any) -> _VectorType:
    return _VectorType(array.dtype.bitwidth, real=array.dtype == types.float64)


def _address(context: Any, builder: Any, signature: Any, args: Any, kind: Any) -> Any:
    array = signature.args[0]
    data = context.make_array(array)(context, builder, args[0]).data
    offset = context.cast(builder, args[1], signature.args[1], types.intp)
    return builder.bitcast(builder.gep(data, [offset]), kind.as_pointer())


def _read(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address = _address(context, builder, signature, args, signature.return_type.llvm)
    return builder.load(address, align=1)


def _load(_: Any, array: Any, offset: Any) -> Any:
    return (_row_type(array)(array, offset), _read) if array.layout == "C" else None


def _load_wide(_: Any, array: Any, offset: Any) -> Any:
    fits = array.layout == "C" and _row_type(array) == _U32
    return (_WIDE(array, offset), _read) if fits else None


def _store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _address(context, builder, signature, args, value.llvm), align=1)

    suits = _row_type(array) == (_U32 if value == _WIDE else value)
    fits = array.layout == "C" and array.mutable and suits
    return (types.void(array, offset, value), generate) if fits else None


def _mul_high(builder: Any, x: Any, y: Any) -> Any:
    """Multiply the even and the odd lanes separately, as processors do for 64-bit products."""
    kind, lanes = x.type, x.type.count
    pairs = _VectorType(64, lanes // 2).llvm
    x, y = builder.bitcast(x, pairs), builder.bitcast(y, pairs)
    low, half = (ir.Constant(pairs, [n] * (lanes // 2)) for n in (2**32 - 1, 32))
    even = builder.mul(builder.and_(x, low), builder.and_(y, low))
    odd = builder.mul(builder.lshr(x, half), builder.lshr(y, half))
    highs = [lane + side for lane in range(1, lanes, 2) for side in (0, lanes)]
    return _shuffle(builder, builder.bitcast(even, kind), builder.bitcast(odd, kind), highs)


def _call(builder: Any, name: str, result: Any, x: Any) -> Any:
    element = "f64" if x.type == _F64.llvm else f"i{x.type.element.width}"
    name = f"llvm.{name}.v{x.type.count}{element}"
    kind = ir.FunctionType(result, [x.type])
    function = cgutils.get_or_insert_function(builder.module, kind, name)
    return builder.call(function, [x])


def aligned(*shape: int) -> NDArray[np.uint32]:
    """Return zeros that start on a cache line. In NumPy's own arrays, vectors may straddle two."""
    size = math.prod(shape)
    room = np.zeros(size + 16, np.uint32)
    start = -room.ctypes.data % 64 // 4
    return room[start : start + size].reshape(shape)


def picker(lanes: list[int]) -> Any:
    """Return an intrinsic that picks these lanes out of the sixteen of two vectors."""
    return _binary(lambda builder, x, y: _shuffle(builder, x, y, lanes))


load = intrinsic(_load)  # (array, flat offset)
load_wide = intrinsic(_load_wide)  # like `load`, for WIDE 32-bit lanes
store = intrinsic(_store)  # (array, flat offset, vector)
splat = _unary(lambda builder, x: _spread(builder, x, _U64), _U64)
widen = _unary(lambda builder, x: builder.zext(x, _U64.llvm), _U64)
narrow = _unary(lambda builder, x: builder.trunc(x, _U32.llvm), _U32)
reverse = _unary(lambda builder, x: _shuffle(builder, x, x, list(range(LANES))[::-1]))
popcount = _unary(lambda builder, x: _call(builder, "ctpop", x.type, x))
total = _unary(
    lambda builder, x: _call(builder, "vector.reduce.add", ir.IntType(64), x), types.uint64
)
minimum = _binary(lambda builder, x, y: builder.select(builder.icmp_unsigned("<", x, y), x, y))
mul_high = _binary(_mul_high)  # the upper halves of the products of 32-bit lanes
# View WIDE 32-bit lanes as 64-bit lanes, so that the even lanes become the low halves.
evens = _unary(lambda builder, x: builder.bitcast(x, _HALVED.llvm), _HALVED)
# Float operations round as NumPy's do, because none is fused or reordered.
to_float = _unary(lambda builder, x: builder.uitofp(x, _F64.llvm), _F64)
bits_of = _unary(lambda builder, x: builder.bitcast(x, _U64.llvm), _U64)
from_bits = _unary(lambda builder, x: builder.bitcast(x, _F64.llvm), _F64)
rint = _unary(lambda builder, x: _call(builder, "rint", x.type, x))
sqrt = _unary(lambda builder, x: _call(builder, "sqrt", x.type, x))
