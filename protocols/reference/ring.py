"""Section 1: the ring and packing. Residues are int64 arrays of (primes, N)."""

import math
from contextlib import suppress
from functools import cache

import numpy as np

N = 4096
PRIMES = (536641537, 536690689, 536813569)
P = np.array(PRIMES)[:, None]
Q2, Q3 = math.prod(PRIMES[:2]), math.prod(PRIMES)


def small(x):
    """Return residues of about their prime's size at most, and of either sign. It beats `%`."""
    p = P[: x.shape[-2]]
    return x - (x * (1 / p)).astype(np.int64) * p


@cache
def twiddles(sign):
    """Return each level's ψ^(sign·rev(k)). The roots of order 2N are the odd powers of one."""
    rows = []
    for p in PRIMES:
        root = next(r for g in range(2, p) if pow(r := pow(g, p // (2 * N), p), N, p) == p - 1)
        psi = pow(min(pow(root, e, p) for e in range(1, 2 * N, 2)), sign, p)
        rows.append([pow(psi, int(f"{k:012b}"[::-1], 2), p) for k in range(N)])
    table = np.array(rows)
    return [np.tile(table[:, m : 2 * m], N // (2 * m)) for m in 1 << np.arange(12)]


def transform(coefficients, k):
    """Each level pairs the two halves, and interleaves its results, as in Pease's FFT.

    The sums grow by about p at each level, so only the products need to be reduced.
    """
    with suppress(OverflowError):
        coefficients = coefficients.astype(np.int64)  # which is faster than Python's integers
    a = (coefficients % P[:k]).astype(np.int64)
    for factors in twiddles(1) if a.any() else ():
        low, product = a[:, : N // 2], small(a[:, N // 2 :] * factors[:k])
        a = np.empty_like(a)
        a[:, ::2], a[:, 1::2] = low + product, low - product
    return a % P[:k]


def untransform(a):
    """Return the coefficients as Python integers, from 0 to below the product of the primes."""
    k = len(a)
    for factors in twiddles(-1)[::-1] if a.any() else ():
        low, high = a[:, ::2], a[:, 1::2]
        a = small(np.concatenate([low + high, (low - high) * factors[:k]], axis=1))
    return combine(a * [[pow(N, -1, p)] for p in PRIMES[:k]], PRIMES[:k])


def combine(remainders, moduli):
    """Return the number with these remainders, by the Chinese remainder theorem (Garner)."""
    digits, number = list(np.asarray(remainders, np.int64)), 0
    for i, m in enumerate(moduli):
        digits[i] = digits[i] % m
        for j in range(i):
            digits[i] = (digits[i] - digits[j]) * pow(moduli[j], -1, m) % m
    for digit, m in zip(digits[::-1], moduli[::-1], strict=True):
        number = number * m + digit.astype(object)
    return number


def centre(x, q):
    """Return x modulo q, nearest zero."""
    return (x + q // 2) % q - q // 2


@cache
def places(w):
    """Return the word in which each of a lane's numbers begins, and its first bit there."""
    word, bit = np.divmod(w * np.arange(512), 64)
    return word, bit.astype("u8")[:, None]


def pack(x, w):
    x, (word, bit) = np.asarray(x, "u8").reshape(512, 8), places(w)
    lanes, at = np.zeros(8 * (8 * w + 1), "<u8"), (8 * word[:, None] + np.arange(8)).ravel()
    np.add.at(lanes, at, (x << bit).ravel())
    np.add.at(lanes, at + 8, (x >> 64 - bit).ravel())
    return lanes[:-8].tobytes()


def unpack(data, w):
    lanes, (word, bit) = np.frombuffer(data + bytes(64), "<u8").reshape(-1, 8), places(w)
    return ((lanes[word] >> bit | lanes[word + 1] << 64 - bit) & 2**w - 1).astype(int).ravel()
