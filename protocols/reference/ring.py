"""Section 2: the ring, packing and encryption. Residues are int64 arrays of (primes, N)."""

import math
import os
from functools import cache

import numpy as np

N = 4096
PRIMES = (536641537, 536690689, 536813569, 417793)
P = np.array(PRIMES)[:, None]
Q2, Q3 = math.prod(PRIMES[:2]), math.prod(PRIMES[:3])


@cache
def twiddles(sign):
    """ψ^(sign·rev(k)) for each prime. The roots of order 2N are the odd powers of any one."""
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
    """The coefficients as Python integers, from 0 to below the product of the primes."""
    k, p = len(a), P[: len(a), None]
    for m in (1 << level for level in reversed(range(12))):
        low, high = np.split(a.reshape(k, m, -1), 2, axis=2)
        a = np.concatenate([low + high, (low - high) * twiddles(-1)[:k, m : 2 * m, None]], 2) % p
    q = math.prod(PRIMES[:k])
    return combine(a.reshape(k, N), PRIMES[:k]) * pow(N, -1, q) % q


def combine(remainders, moduli):
    q, remainders = math.prod(moduli), np.array(remainders, dtype=object)
    return sum(remainders[i] * (q // m) * pow(q // m, -1, m) for i, m in enumerate(moduli)) % q


def centre(x, q):
    return (x + q // 2) % q - q // 2


def pack(x, w):
    bits = (np.asarray(x, np.int64).reshape(512, 8).T[..., None] >> np.arange(w) & 1).astype("u1")
    words = np.packbits(bits.ravel(), bitorder="little").view("<u8")
    return words.reshape(8, 8 * w).T.tobytes()


def unpack(data, w):
    lanes = np.frombuffer(data, "<u8").reshape(8 * w, 8).T.ravel()
    bits = np.unpackbits(lanes.view("u1"), bitorder="little").reshape(8, 512, w)
    return (bits @ (1 << np.arange(w))).T.ravel()


def pack_full(ciphertext):
    return b"".join(pack(row, 29) for polynomial in ciphertext for row in polynomial)


def encrypt(key, m, k, random=os.urandom):
    """(c0, c1), transformed, over k primes."""
    u = transform((np.frombuffer(random(8 * N), "<u8") % 3).astype(int) - 1, k)
    coins = (np.frombuffer(random(84 * N), "u1") & 1).reshape(2, 2, N, 21).sum(axis=3, dtype=int)
    e0, e1 = coins[0] - coins[1]
    return (u * key[:, :k] + [transform(e0 + m, k), transform(e1, k)]) % P[:k]
