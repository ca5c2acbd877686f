"""Sections 4 and 7: from a model to ciphertexts, and from a linear round's sum to its values."""

import math
import struct
from fractions import Fraction

import numpy as np

from . import ring
from .fields import need
from .layout import INTEGER, RUNNING_MEAN, RUNNING_VARIANCE, numbers, rounded
from .parameters import TOTAL
from .primitives import ROW, D, U, dot, gaussians, log, pack, unpack
from .ring import N, P

EPSILON = 1e-5
MODULI = tuple(2**26 - x for x in (1, 3, 5, 9, 11))


def public(params, segment):
    """Return the a of each of a segment's ciphertexts: a row of R polynomials."""
    seed = D("a", params.id + struct.pack("<BI", segment.group, segment.number))
    return U(seed, params.r, segment.ciphertexts * params.R).reshape(-1, params.R, params.r, N)


def length(params, segment):
    return segment.ciphertexts * (3 * ROW if params.robust else 512 * params.w)


def bounds(params):
    """Return the bound of each value of group 0."""
    tensors = params.groups[0]
    return np.repeat(
        [params.bounds.get(x.name, params.limit) for x in tensors], [x.size for x in tensors]
    )


def differences(tensor, model, reference):
    """Return x − x0, exactly."""
    x = numbers(model, tensor.name).tolist()
    x0 = numbers(reference, tensor.name).tolist() if reference else [0] * tensor.size
    return [0 if a == b else Fraction(a) - Fraction(b) for a, b in zip(x, x0, strict=True)]


def blur(params, tensor, model, reference, random):
    """Return the noise that a client adds to each value of a tensor."""
    unequal = params.robust or params.declared or len(set(params.degrees)) > 1
    if not unequal or tensor.dtype in (2, 3):
        return np.zeros(tensor.size)
    x, place = numbers(model, tensor.name), 1 - 2**-7
    x0 = rounded(numbers(reference, tensor.name), tensor.dtype) if reference else 0
    if tensor.kind != INTEGER:
        # The neighbour toward zero has the next lower bits. A mask is its own, as 0 is.
        bits = np.frombuffer(model[tensor.name][1], "<u2") & 0x7FFF
        bits = np.where(np.isfinite(x), bits, 0)
        size, below = (
            numbers({"": (tensor.dtype, y.tobytes())}, "").astype(float)
            for y in (bits, bits - (bits > 0))
        )
        place = size - below
    uniform = np.frombuffer(random(4 * tensor.size), "<u4") / 2**32 - 0.5
    return uniform * place * (x != x0)


def encode_robust(params, group, model, reference, random):
    variances = {v.name: v.shape for v in params.stored if v.kind == RUNNING_VARIANCE}
    z = []
    for tensor in params.groups[group]:
        x, variance = numbers(model, tensor.name).astype(float), tensor.name in variances
        x0 = numbers(reference, tensor.name).astype(float) if reference else float(variance)
        x += blur(params, tensor, model, reference, random)
        if variance:
            if (x < 0).any():
                raise ValueError("a running variance is negative")
            z.extend(np.log((x + EPSILON) / (x0 + EPSILON)))
        elif tensor.kind == RUNNING_MEAN:
            name = tensor.name.removesuffix("mean") + "var"
            paired = reference and variances.get(name) == tensor.shape
            v = numbers(reference, name).astype(float) if paired else 1
            z.extend(np.arcsinh((x - x0) / np.sqrt(v + EPSILON)))
        else:
            z.extend(x - x0)
    limit = 16 * math.sqrt(len(z)) if group else params.limit
    if not math.hypot(*z) <= limit:
        raise ValueError("the update's norm is above the round's limit")
    return [round(v * 2**36 / limit) for v in z]


def encode(params, group, model, reference, degree, random):
    """Return a group's coefficients: m in a robust round, and round(256·y) in a linear one."""
    if params.robust:
        return encode_robust(params, group, model, reference, random)
    z = [v for tensor in params.groups[group] for v in differences(tensor, model, reference)]
    limits = [2**40] * len(z) if group else bounds(params).tolist()
    if any(abs(v) > limit for v, limit in zip(z, limits, strict=True)):
        raise ValueError("a value is outside the round's range")
    noise = [e for x in params.groups[group] for e in blur(params, x, model, reference, random)]
    z = [
        max(-limit, min(v + Fraction(e), limit)) if e else v
        for v, e, limit in zip(z, noise, limits, strict=True)
    ]
    if group == 0:
        scale = {b: 256 * degree * 2**params.w / (4 * Fraction(b) * params.S) for b in set(limits)}
        return [round(v * scale[b]) for v, b in zip(z, limits, strict=True)]
    scale = degree * Fraction(2) ** (36 + params.h - log(params.S))
    wide = [round(v * scale) for v in z]
    return [
        nearest(256 * 2**params.w * ring.centre(M, m), m)
        for M in wide
        for m in MODULI[: params.g[1]]
    ]


def nearest(above, below):
    """Return round(above / below), exactly, where no quotient is a half."""
    return (2 * above + below) // (2 * below)


def pack_linear(b, w):
    if w <= 56:
        return ring.pack(b, w)
    return ring.pack(b >> w - 56, 56) + ring.pack(b % 2 ** (w - 56), w - 56)


def unpack_linear(data, w):
    top = ring.unpack(data[: 512 * min(w, 56)], min(w, 56)).astype(object)
    return top if w <= 56 else (top << w - 56) + ring.unpack(data[512 * 56 :], w - 56)


def encrypt(params, segment, s, coefficients, random):
    """Return a segment's bytes. `coefficients` are that segment's, and `s` is its key."""
    w, Q, padded = params.w, params.Q, np.zeros(segment.ciphertexts * N, object)
    padded[: len(coefficients)], data = coefficients, b""
    for a, m in zip(public(params, segment), padded.reshape(-1, N), strict=True):
        if params.robust:
            noisy = ring.transform(gaussians(N, 2**10, random) + m, 3)
            data += pack((dot(a, s) + noisy) % P[:3])
            continue
        coins = (np.frombuffer(random(42 * N), "u1") & 1).reshape(2, N, 21).sum(axis=2, dtype=int)
        v = (ring.untransform(dot(a, s)) + coins[0] - coins[1]) % Q
        data += pack_linear(nearest(256 * 2**w * v + m * Q, 256 * Q) % 2**w, w)
    return data


def ciphertexts(params, data):
    """Return a segment's b: polynomials in a robust round, and a row of numbers in a linear one."""
    if params.robust:
        return unpack(data, 3)
    size = 512 * params.w
    return np.concatenate(
        [unpack_linear(data[i : i + size], params.w) for i in range(0, len(data), size)]
    )


def decode(params, segment, b, s, degrees):
    """Return a linear segment's values, less x0, from Σb, Σs and the cohort's sample counts."""
    w, Q, S, g = params.w, params.Q, params.S, params.g[segment.group]
    v = np.concatenate([ring.untransform(dot(a, s)) for a in public(params, segment)])
    Y = ring.centre(b * Q - 2**w * v, 2**w * Q)  # times Q, which keeps it an integer
    E, nu = sum(degrees), 0.505 * len(degrees)
    T, allowance = 1 if params.mode == TOTAL else E, 1 + 1e-12
    Y, padding = np.split(Y, [g * (segment.end - segment.first)])
    need((abs(padding) <= nu * Q).all(), "round", "D1")
    if params.noise:
        need((abs(Y) / Q <= (params.L * 2**params.beta * E + nu) * allowance).all(), "round", "D3")
        return Y / Q * params.Delta / T
    if segment.group == 0:
        need((abs(Y) / Q <= (2**w * E / (4 * S) + nu) * allowance).all(), "round", "D3")
        return Y / Q * 4 * bounds(params)[segment.first : segment.end] * S / (2**w * T)
    moduli, unit = np.array(MODULI[:g], object), 2**w * Q
    scaled = Y.reshape(-1, g) * moduli
    off = abs(ring.centre(scaled, unit)) / unit
    need((off <= nu * 2 ** (26 - w) + 2**-12).all(), "round", "D2")
    M = ring.centre(ring.combine(nearest(scaled, unit).T, MODULI[:g]), moduli.prod())
    scale = 2.0 ** (36 + params.h - log(S))
    need((abs(M) <= (2**40 * scale * E + len(degrees)) * allowance).all(), "round", "D3")
    return M / (scale * T)
