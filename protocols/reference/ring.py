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
    a, p = (coefficients % P[:k]).astype(np.int64), P[:k, None]
    for m in (1 << level for level in range(12)):
        low, high = np.split(a.reshape(k, m, -1), 2, axis=2)
        high = high * twiddles(1)[:k, m : 2 * m, None]
        a = np.concatenate([low + high, low - high], axis=2) % p
    return a.reshape(k, N)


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


def pack(x, w):
    bits = (np.asarray(x, np.int64).reshape(512, 8).T[..., None] >> np.arange(w) & 1).astype("u1")
    words = np.packbits(bits.ravel(), bitorder="little").view("<u8")
    return words.reshape(8, 8 * w).T.tobytes()


def unpack(data, w):
    lanes = np.frombuffer(data, "<u8").reshape(8 * w, 8).T.ravel()
    bits = np.unpackbits(lanes.view("u1"), bitorder="little").reshape(8, 512, w)
    return (bits @ (1 << np.arange(w))).T.ravel()
