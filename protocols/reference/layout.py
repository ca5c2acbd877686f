"""Section 3: a model's layout, and its digest as a reference.

A model maps each stored tensor's name to its dtype's number and its values' bytes.
"""

import math
import struct
from collections import namedtuple

import numpy as np

from .fields import ZERO, Reader, blob, need
from .primitives import H

PARAMETER, RUNNING_MEAN, RUNNING_VARIANCE, INTEGER = range(4)
# NumPy has no bfloat16, so dtype 1 is held as its bits.
DTYPES = [np.dtype("<" + code) for code in "f2 u2 f4 f8 b1 i1 i2 i4 i8 u1 u2 u4 u8".split()]  # noqa: SIM905

Tensor = namedtuple("Tensor", "name dtype kind owner shape size")


def read_layout(r):
    """Read a layout, and return its stored tensors."""
    container, count, tensors = r.choice(3), r.uint(4), []
    need(1 <= count <= (1 if container == 2 else 65536), "malformed", "A3")
    for _ in range(count):
        name = r.take(r.uint(4))
        need(name.decode(errors="ignore").encode() == name, "malformed", "A3")
        dtype, kind, owner = r.choice(13), r.choice(4), r.uint(4)
        need((axes := r.uint(1)) <= 32, "malformed", "A3")
        shape = tuple(r.uint(8) for _ in range(axes))
        need(math.prod(filter(None, shape)) <= 2**34, "malformed", "A3")
        need((kind == INTEGER) == (dtype > 3), "malformed", "A3")
        tensors.append(Tensor(name.decode(), dtype, kind, owner, shape, math.prod(shape)))
    need(len({x.name for x in tensors}) == count, "malformed", "A3")
    need(all(x.owner < count and tensors[x.owner][1:] == x[1:] for x in tensors), "malformed", "A3")
    stored = sorted((x for i, x in enumerate(tensors) if x.owner == i), key=lambda x: x[0].encode())
    need(sum(x.size for x in stored) <= 2**34, "malformed", "A3")
    return stored


def reference_digest(stored, reference):
    if reference is None:
        return ZERO
    data = b""
    for tensor in stored:
        dtype, values = reference[tensor.name]
        data += blob(tensor.name.encode()) + struct.pack("<BQ", dtype, tensor.size) + values
    return H(data)


def numbers(model, name):
    """Return one tensor's values as a flat array."""
    dtype, data = model[name]
    values = np.frombuffer(data, DTYPES[dtype])
    return (values.astype("<u4") << 16).view("<f4") if dtype == 1 else values


def read_values(stored, data):
    """Return the model whose values are `data`, ordered as in a release."""
    order = sorted(stored, key=lambda x: -DTYPES[x.dtype].itemsize)
    with Reader(data) as r:
        return {x.name: (x.dtype, r.array(DTYPES[x.dtype], x.size).tobytes()) for x in order}
