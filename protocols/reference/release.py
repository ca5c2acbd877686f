"""Section 7: the release, as the aggregator writes it."""

import struct

from . import encoding, ring
from .fields import flags
from .messages import PIECE, RELEASE, digest, sign
from .primitives import log, pack
from .ring import N


def linear_sum(params, signed, s, b):
    """`signed` maps each listed client to its share commitment and its hash, end to end."""
    rows = zip(params.checked(), b, strict=True)
    numbers = (encoding.pack_rows(row, x.w + log(params.n)) for x, row in rows)
    return b"".join([flags(signed, params.n), *signed.values(), pack(s), *numbers])


def robust_sum(params, signed, weights, S, y):
    """`weights` has each key's W and scale, and `y` has each segment's numbers."""
    data = flags(signed, params.n)
    data += b"".join(bytes(W) + struct.pack("<d", scale) for W, scale in weights)
    data += b"".join(signed.values()) + pack(S)
    for row in y:
        w = int(abs(row).max()).bit_length() + 1
        data += bytes([w]) + signed_rows(row, w)
    return data


def signed_rows(y, w):
    return b"".join(ring.pack(row, w) for row in (y + 2 ** (w - 1)).reshape(-1, N))


def series(key, round, ranges, bodies):
    head = sign(key, RELEASE, ranges, round)
    return [head, *(sign(key, RELEASE, x, round, digest(head), i) for i, x in enumerate(bodies, 1))]


def write(key, round, ranges, sums):
    """`ranges` is that message or empty, and `sums` is the bytes of the sums."""
    return series(key, round, ranges, [sums[at : at + PIECE] for at in range(0, len(sums), PIECE)])
