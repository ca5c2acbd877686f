"""Section 6: the directions of a query, and the polynomials that it states."""

import numpy as np

from . import encoding, ring
from .primitives import D, conj, dot, pack, seal
from .ring import N


def public(params, key):
    """Return the a of each of a key's ciphertexts."""
    return np.concatenate([encoding.public(params, x) for x in params.segments if x.key == key])


def directions(params, key, seed):
    """Return the coefficients of a key's 40 directions, by direction and then by ciphertext."""
    mine = [x for x in params.segments if x.key == key]
    at = [64 * segment.number + i for segment in mine for i in range(segment.ciphertexts)]
    stream = seal(seed, 0, bytes(4 * 256 * 40 * (at[-1] + 1)))
    words = np.frombuffer(stream, "<u4").reshape(-1, 40, 32, 1, 8)[at].view("<i4")
    pairs = words >> 2 * np.arange(16, dtype="i4")[:, None]  # by ciphertext, direction, y, t and l
    return ((pairs & 1) - (pairs >> 1 & 1)).reshape(-1, 40, N).swapaxes(0, 1)


def transformed(rows):
    return np.array([ring.transform(row, 3) for row in rows])


def project(a, y):
    """Return Σ conj(a[x])·y for each x. `y` has one polynomial for each ciphertext."""
    return dot(conj(a.swapaxes(0, 1)), y)


def projection_digest(u):
    """`u` has a client's row of R polynomials for each key."""
    return D("projection", pack(u))
