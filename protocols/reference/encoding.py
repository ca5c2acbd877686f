"""Sections 4 and 7: from a model to ciphertexts, and from a linear round's sum to its values."""

import math
import struct
from fractions import Fraction

import numpy as np

from . import ring
from .fields import need
from .layout import DTYPES, INTEGER, RUNNING_MEAN, RUNNING_VARIANCE, numbers
from .parameters import POINTS, TOTAL
from .primitives import ROW, D, U, below, dot, gaussians, pack, uniform, unpack
from .ring import PRIMES, N, P

EPSILON = 1e-5
MODULI = tuple(2**26 - x for x in (1, 3, 5, 9, 11, 15, 17, 21, 23, 27))


def seed(params, purpose, segment):
    if segment.number is None:
        return D("check", params.id)
    return D(purpose, params.id + struct.pack("<BI", segment.group, segment.number))


def drawn(params, purpose, segment, count):
    return U(seed(params, purpose, segment), segment.r, count)


def public(params, segment):
    """Return the a of each of a segment's ciphertexts: a row of R polynomials."""
    a = drawn(params, "a", segment, segment.ciphertexts * params.R)
    return a.reshape(-1, params.R, segment.r, N)


def length(params, segment):
    return segment.ciphertexts * (3 * ROW if params.robust else 512 * segment.w)


def old(tensor, reference):
    return numbers(reference, tensor.name).astype(float) if reference else np.zeros(tensor.size)


def changes(tensor, model, reference):
    x, x0 = numbers(model, tensor.name).astype(float), old(tensor, reference)
    return np.subtract(x, x0, out=np.zeros(tensor.size), where=x != x0)


def spacings(tensor, model, direction):
    """Return the distance from each value to its neighbour toward zero (−1), or away (+1)."""
    if tensor.kind == INTEGER:
        return np.full(tensor.size, 1 - 2**-7)
    size = DTYPES[tensor.dtype].itemsize
    bits = np.frombuffer(model[tensor.name][1], f"<u{size}") & 2 ** (8 * size - 1) - 1
    bits = bits * np.isfinite(numbers(model, tensor.name))
    other = bits + 1 if direction > 0 else bits - (bits > 0)
    a, b = (numbers({"": (tensor.dtype, x.tobytes())}, "").astype(float) for x in (bits, other))
    return abs(a - b)


def peaks(tensor, model, reference):
    """Return a tensor's largest change, and its last place."""
    change = abs(changes(tensor, model, reference))
    return change.max(), min(change.max(), (spacings(tensor, model, 1) * (change > 0)).max())


def blurred(params, tensor, model, reference, resolution, random):
    """Return a tensor's changes with their blur."""
    change, is_coarse = changes(tensor, model, reference), tensor.dtype not in (2, 3)
    largest, place = peaks(tensor, model, reference)
    if not params.blurs or not (is_coarse or place > min(resolution, largest / 2**10)):
        return change
    return change + uniform(tensor.size, random) * spacings(tensor, model, -1) * (change != 0)


def deviation(params, mean, reference):
    """Return √(v + ε) for a running mean."""
    variances = {x.name: x.shape for x in params.stored if x.kind == RUNNING_VARIANCE}
    name = mean.name.removesuffix("mean") + "var"
    paired = reference and variances.get(name) == mean.shape
    return np.sqrt((numbers(reference, name).astype(float) if paired else 1) + EPSILON)


def encode_robust(params, group, model, reference, random):
    """Return a group's m."""
    z, limit = [], params.norms[group]
    for tensor in params.groups[group]:
        change = blurred(params, tensor, model, reference, 0 if group else limit / 2**26, random)
        if tensor.kind == RUNNING_VARIANCE:
            if (numbers(model, tensor.name) < 0).any():
                raise ValueError("a running variance is negative")
            x0 = old(tensor, reference)
            z.extend(np.log((x0 + change + EPSILON) / ((x0 if reference else 1) + EPSILON)))
        elif tensor.kind == RUNNING_MEAN:
            z.extend(np.arcsinh(change / deviation(params, tensor, reference)))
        else:
            z.extend(change)
    is_within = math.hypot(*z) ** 2 <= 1.0001 * limit**2
    need(is_within or group or params.is_limited, "round", "G8")
    if not is_within:
        raise ValueError("the update's norm is above the round's limit")
    return [round(v * 2**36 / limit) for v in z]


def fits(params, model, reference):
    """Return whether a linear round's update is within each B, and 0 where it is not sent."""
    limits = params.B | dict.fromkeys(params.unsent, 0)
    return all(abs(changes(x, model, reference)).max() <= B for x, B in limits.items())


def by_value(params, function):
    """Return `function` of the width at which each value of group 0 travels."""
    own = [x for x in params.segments if x.group == 0]
    return np.repeat([function(x.w) for x in own], [x.end - x.first for x in own])


def encode_ranged(params, model, reference, degree, random):
    """Return the y of group 0."""
    A, y = by_value(params, lambda w: params.amplitude(w, params.n0)), []
    for tensor in params.groups[0]:
        B, own = params.B[tensor], A[len(y) : len(y) + tensor.size]
        change = blurred(params, tensor, model, reference, 8 * params.n0 * B / own[0], random)
        y.extend(np.clip(change / B, -1, 1) * own * degree / params.S)
    return y


def encode_fixed(params, group, model, reference, degree, random):
    """Return the y of a group in fixed point."""
    (whole, fraction), y = POINTS[group], []
    for tensor in params.groups[group]:
        if not abs(changes(tensor, model, reference)).max() <= 2**whole:
            raise ValueError("a value is outside the round's range")
        g, w = next((x.g, x.w) for x in params.segments if x.group == group)
        change = blurred(params, tensor, model, reference, 0, random)
        for v in np.clip(change, -(2.0**whole), 2.0**whole).tolist():
            X = round(v * 2.0**fraction)
            M, unit = degree * X, 2 ** max(X.bit_length() - 53, 0)
            if params.blurs and v:
                M += below(degree * unit, random) - degree // 2 * unit
            y.extend(2**w * ring.centre(M, m) / m for m in MODULI[:g])
    return y


def encode(params, model, reference, degree, random):
    """Return each group's coefficients: m in a robust round, and y in a linear one."""
    if params.robust:
        return [encode_robust(params, group, model, reference, random) for group in (0, 1)]
    fixed = (encode_fixed(params, group, model, reference, degree, random) for group in POINTS)
    return [encode_ranged(params, model, reference, degree, random), *fixed]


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


def pack_rows(b, w):
    return b"".join(pack_linear(row, w) for row in b.reshape(-1, N))


def unpack_rows(data, w):
    starts = range(0, len(data), size := 512 * w)
    return np.concatenate([unpack_linear(data[i : i + size], w) for i in starts])


def encrypt(params, segment, s, coefficients, random):
    """Return a segment's bytes. `coefficients` are that segment's, and `s` is its key."""
    w, Q, s = segment.w, math.prod(PRIMES[: segment.r]), s[:, : segment.r]
    padded = np.zeros(segment.ciphertexts * N, int if params.robust else float)
    padded[: len(coefficients)], data = coefficients, b""
    grid = {1: Fraction(Q, 2**w), 2: Fraction(2) ** (53 - w), 3: Fraction(256)}[segment.r]
    for a, y in zip(public(params, segment), padded.reshape(-1, N), strict=True):
        if params.robust:
            noisy = ring.transform(gaussians(N, 2**10, random) + y, 3)
            data += pack((dot(a, s) + noisy) % P[:3])
            continue
        coins = (np.frombuffer(random(42 * N), "u1") & 1).reshape(2, N, 21).sum(axis=2, dtype=int)
        v = (ring.untransform(dot(a, s)) + coins[0] - coins[1]) % Q
        m = np.array(list(map(round, (y * float(grid)).tolist())), object)
        above = 2**w * grid.numerator * v + m * (grid.denominator * Q)
        data += pack_linear(nearest(above, grid.numerator * Q) % 2**w, w)
    return data


def ciphertexts(params, segment, data):
    """Return a segment's b: polynomials in a robust round, and a row of numbers in a linear one."""
    return unpack(data, 3) if params.robust else unpack_rows(data, segment.w)


def decrypt(params, segment, b, s, clients):
    """Return a linear segment's Y without its padding, and ν, from Σb and Σs."""
    w, Q, s = segment.w, math.prod(PRIMES[: segment.r]), s[:, : segment.r]
    v = np.concatenate([ring.untransform(dot(a, s)) for a in public(params, segment)])
    Y = (ring.centre(b * Q - 2**w * v, 2**w * Q) / Q).astype(float)
    Y, padding = np.split(Y, [segment.g * (segment.end - segment.first)])
    need((abs(padding) <= (nu := params.rounding(w, segment.r) * clients)).all(), "round", "D1")
    return Y, nu


def decode(params, segment, Y, nu, degrees):
    """Return a linear segment's changes, and the bound on the noise in each."""
    w, E, allowance = segment.w, sum(degrees), 1 + 1e-12
    T = 1 if params.mode == TOTAL else E
    if params.noise:
        need((abs(Y) <= (64 * params.L * E + nu) * allowance).all(), "round", "D3")
        return Y * 2 ** (params.beta - 6) * params.Delta / T, np.zeros(len(Y))
    if segment.group == 0:
        scale, tensors = params.amplitude(w, params.n0) / params.S, params.groups[0]
        need((abs(Y) <= (scale * E + nu) * allowance).all(), "round", "D3")
        B = np.repeat([params.B[x] for x in tensors], [x.size for x in tensors])
        unit = B[segment.first : segment.end] / (scale * T)
        return Y * unit, (nu + scale * E / 2**50) * unit
    moduli, (whole, fraction) = MODULI[: segment.g], POINTS[segment.group]
    scaled = Y.reshape(-1, segment.g) * moduli / 2**w
    need((abs(scaled - np.rint(scaled)) <= nu * 2 ** (26 - w) + 2**-12).all(), "round", "D2")
    M = ring.centre(ring.combine(np.rint(scaled).astype(int).T, moduli), math.prod(moduli))
    need((abs(M) <= 2 ** (whole + fraction) * E * allowance).all(), "round", "D3")
    return (M / (2**fraction * T)).astype(float), np.full(len(M), E / T / 2**fraction)
