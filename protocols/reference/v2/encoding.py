"""Sections 4 and 7: from a model to ciphertexts, and from a plain round's sum to its values."""

import struct
from fractions import Fraction

import numpy as np

from .. import client, ring, wire
from ..ring import N, P
from ..wire import need
from .primitives import ROW, D, U, dot, gaussians, log, pack, unpack

MODULI = tuple(2**26 - x for x in (1, 3, 5, 9, 11))


def public(t, segment):
    """The a of each of a segment's ciphertexts: a row of R polynomials."""
    seed = D("a", t.id + struct.pack("<BI", segment.group, segment.number))
    return U(seed, t.r, segment.ciphertexts * t.R).reshape(-1, t.R, t.r, N)


def length(t, segment):
    return segment.ciphertexts * (3 * ROW if t.robust else 512 * t.w)


def bounds(t):
    """Of each value of group 0."""
    tensors = t.groups[0]
    return np.repeat([t.bounds.get(x.name, t.limit) for x in tensors], [x.size for x in tensors])


def encode(t, group, model, reference, degree):
    """A group's coefficients: m in a robust round, and round(256·y) in a plain one."""
    if t.robust:
        return client.encode_robust(t, group, model, reference, 2**36)
    z = [v for tensor in t.groups[group] for v in client.differences(tensor, model, reference)]
    limits = [2**40] * len(z) if group else bounds(t).tolist()
    if any(abs(v) > limit for v, limit in zip(z, limits, strict=True)):
        raise ValueError("a value is outside the round's range")
    if group == 0:
        scale = {b: 256 * degree * 2**t.w / (4 * Fraction(b) * t.S) for b in set(limits)}
        return [round(v * scale[b]) for v, b in zip(z, limits, strict=True)]
    scale = degree * Fraction(2) ** (36 + t.h - log(t.S))
    wide = [round(v * scale) for v in z]
    return [nearest(256 * 2**t.w * ring.centre(M, m), m) for M in wide for m in MODULI[: t.g[1]]]


def nearest(above, below):
    """round(above / below), exactly, where no quotient is a half."""
    return (2 * above + below) // (2 * below)


def pack_plain(b, w):
    if w <= 56:
        return ring.pack(b, w)
    return ring.pack(b >> w - 56, 56) + ring.pack(b % 2 ** (w - 56), w - 56)


def unpack_plain(data, w):
    top = ring.unpack(data[: 512 * min(w, 56)], min(w, 56)).astype(object)
    return top if w <= 56 else (top << w - 56) + ring.unpack(data[512 * 56 :], w - 56)


def encrypt(t, segment, s, coefficients, random):
    """A segment's bytes. `coefficients` are that segment's, and `s` is its key."""
    padded = np.zeros(segment.ciphertexts * N, object)
    padded[: len(coefficients)], data = coefficients, b""
    for a, m in zip(public(t, segment), padded.reshape(-1, N), strict=True):
        if t.robust:
            noisy = ring.transform(gaussians(N, 2**10, random) + m, 3)
            data += pack((dot(a, s) + noisy) % P[:3])
            continue
        coins = (np.frombuffer(random(42 * N), "u1") & 1).reshape(2, N, 21).sum(axis=2, dtype=int)
        v = (ring.untransform(dot(a, s)) + coins[0] - coins[1]) % t.Q
        data += pack_plain(nearest(256 * 2**t.w * v + m * t.Q, 256 * t.Q) % 2**t.w, t.w)
    return data


def ciphertexts(t, data):
    """A segment's: polynomials in a robust round, and one row of numbers in a plain one."""
    if t.robust:
        return unpack(data, 3)
    size = 512 * t.w
    return np.concatenate(
        [unpack_plain(data[i : i + size], t.w) for i in range(0, len(data), size)]
    )


def decode(t, segment, b, s, degrees):
    """A plain segment's values, less x0, from Σb, Σs and the cohort's degrees."""
    v = np.concatenate([ring.untransform(dot(a, s)) for a in public(t, segment)])
    Y = ring.centre(b * t.Q - 2**t.w * v, 2**t.w * t.Q)  # times Q, which keeps it whole
    E, nu, g = sum(degrees), 0.505 * len(degrees), t.g[segment.group]
    T, allowance = 1 if t.mode == wire.TOTAL else E, 1 + 1e-12
    Y, padding = np.split(Y, [g * (segment.end - segment.first)])
    need((abs(padding) <= nu * t.Q).all(), "round", "D1")
    if t.noise:
        need((abs(Y) / t.Q <= (t.L * 2**t.beta * E + nu) * allowance).all(), "round", "D3")
        return Y / t.Q * t.Delta / T
    if segment.group == 0:
        need((abs(Y) / t.Q <= (2**t.w * E / (4 * t.S) + nu) * allowance).all(), "round", "D3")
        return Y / t.Q * 4 * bounds(t)[segment.first : segment.end] * t.S / (2**t.w * T)
    moduli, unit = np.array(MODULI[:g], object), 2**t.w * t.Q
    scaled = Y.reshape(-1, g) * moduli
    off = abs(ring.centre(scaled, unit)) / unit
    need((off <= nu * 2 ** (26 - t.w) + 2**-12).all(), "round", "D2")
    M = ring.centre(ring.combine(nearest(scaled, unit).T, MODULI[:g]), moduli.prod())
    scale = 2.0 ** (36 + t.h - log(t.S))
    need((abs(M) <= (2**40 * scale * E + len(degrees)) * allowance).all(), "round", "D3")
    return M / (scale * T)
