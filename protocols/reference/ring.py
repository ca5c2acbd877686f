"""Section 1: the ring and packing. Residues are int64 arrays of (primes, N)."""

import math
from functools import cache

import numpy as np

N = 4096
PRIMES = (536641537, 536690689, 536813569)
P = np.array(PRIMES)[:, None]
Q2, Q3 = math.prod(PRIMES[:2]), math.prod(PRIMES)


@cache
def twiddles(sign):
    """Return ψ^(sign·rev(k)) for each prime. The roots of order 2N are the odd powers of one."""
    rows = []
    for p in PRIMES:
        root = next(r for g in range(2, p) if pow(r := pow(g, p // (2 * N), p), N, p) == p - 1)
        psi = pow(min(pow(root, e, p) for e in range(1, 2 * N, 2)), sign, p)
        rows.append([pow(psi, int(f"{k:012b}"[::-1], 2), p) for k in range(N)])
    return np.array(rows)


def transform(coefficients, k):
    """The sums grow by less than p at each level, so only the products need to be reduced."""
    a = (coefficients % P[:k]).astype(np.int64)
    for m in (1 << level for level in range(12)):
        low, high = a.reshape(k, m, 2, -1).transpose(2, 0, 1, 3)
        product = high * twiddles(1)[:k, m : 2 * m, None] % P[:k, None]
        high[:] = low + (P[:k, None] - product)
        low += product
    return a % P[:k]


def untransform(a):
    """Return the coefficients as Python integers, from 0 to below the product of the primes."""
    k, p = len(a), P[: len(a), None]
    for m in (1 << level for level in reversed(range(12))):
        low, high = np.split(a.reshape(k, m, -1), 2, axis=2)
        a = np.concatenate([low + high, (low - high) * twiddles(-1)[:k, m : 2 * m, None]], 2) % p
    q = math.prod(PRIMES[:k])
    return combine(a.reshape(k, N), PRIMES[:k]) * pow(N, -1, q) % q


def combine(remainders, moduli):
    """Return the number with these remainders, by the Chinese remainder theorem."""
    q, remainders = math.prod(moduli), np.array(remainders, dtype=object)
    return sum(remainders[i] * (q // m) * pow(q // m, -1, m) for i, m in enumerate(moduli)) % q


def centre(x, q):
    """Return x modulo q, nearest zero."""
    return (x + q // 2) % q - q // 2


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
