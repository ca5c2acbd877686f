"""Section 4: the hash of an upload's ciphertexts, or of a sum of them."""

import numpy as np

from . import encoding, query, ring
from .primitives import ROW, D, conj, dot
from .ring import N, P


def rows(params):
    """Return the number of polynomials in a hash."""
    return params.keys * (params.R + 1) if params.robust else 1


def length(params):
    return rows(params) * params.r * ROW


def digest(data):
    return D("hash", data)


def linear(params, b):
    """`b` has a row of whole numbers for the key check, and then one for each segment."""
    total = np.zeros((1, params.r, N), int)
    for segment, numbers in zip(params.checked(), b, strict=True):
        polynomials = np.array([ring.transform(x, segment.r) for x in numbers.reshape(-1, N)])
        total[0, : segment.r] += dot(conj(encoding.public(params, segment)[:, 0]), polynomials)
    return total % P[: params.r]


def robust(params, key, b):
    """Return one key's R + 1 polynomials. `b` has that key's ciphertexts."""
    own = [x for x in params.segments if x.key == key]
    g = np.concatenate([encoding.drawn(params, "g", x, x.ciphertexts) for x in own])
    return query.project(np.concatenate([query.public(params, key), g[:, None]], axis=1), b)


def decrypted(params, key, S, y):
    """Return that for the ciphertexts a·S + y, where `y` is a row of whole numbers."""
    b = dot(query.public(params, key), S) + query.transformed(y.reshape(-1, N))
    return robust(params, key, b % P[:3])
