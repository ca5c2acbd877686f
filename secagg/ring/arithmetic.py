"""Conversions between integers and residues, and linear combinations of residues."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from secagg.ring.compiler import kernel
from secagg.ring.modular import fold, product, reduced
from secagg.ring.params import MODULI, PRIMES, Floats, N, Residues, Words
from secagg.ring.simd import LANES, load, store, widen


@kernel
def _reduce(values: Floats, out: Residues) -> None:
    for row in range(len(values)):
        for k in range(out.shape[1]):
            p = float(PRIMES[k])
            inverse, source, target = 1 / p, values[row], out[row, k]
            for i in range(N):
                r = source[i] - np.rint(source[i] * inverse) * p  # exact below 2⁵²
                target[i] = np.int32(r + p if r < 0 else r)


def residues(values: Floats) -> Residues:
    """Return the residues [row, prime, N] of integers [row, N] that are held as floats."""
    out = np.empty((len(values), len(PRIMES), N), np.uint32)
    if max(values.max(initial=0), -values.min(initial=0)) < 2**52:
        _reduce(np.ascontiguousarray(values), out)
    else:
        out[:] = np.mod(values[:, None], np.array(PRIMES, float)[:, None])
    return out


def reduced_sum(totals: Words) -> Residues:
    """Reduce sums of residues [..., prime, N]."""
    return (totals % MODULI[: totals.shape[-2], None]).astype(np.uint32)


@kernel
def _garner(rows: Residues, moduli: Floats, inverses: NDArray[np.int64], out: Floats) -> None:
    digits = np.empty(rows.shape[1:], np.int64)
    for row in range(len(rows)):
        digits[:] = rows[row]
        for k in range(len(moduli)):
            p, digit = np.int64(moduli[k]), digits[k]
            for j in range(k + 1):
                # Garner's algorithm: step j < k divides by modulus j, and step k centres the digit.
                earlier, factor, ratio = digits[j], inverses[k, j], 1 / moduli[k]
                for i in range(len(digit)):
                    x = (digit[i] - earlier[i]) * factor if j < k else digit[i]
                    digit[i] = x - np.int64(np.rint(x * ratio)) * p
        out[row] = 0
        for k in range(len(moduli) - 1, -1, -1):
            for i in range(out.shape[1]):
                out[row, i] = out[row, i] * moduli[k] + digits[k, i]


def lift(rows: Residues, moduli: Sequence[int] = PRIMES) -> Floats:
    """Return, as floats [row, n], the integers nearest zero with residues [row, modulus, n]."""
    moduli = moduli[: rows.shape[1]]
    inverses = np.array([[pow(a, -1, b) if a != b else 1 for a in moduli] for b in moduli])
    out = np.empty((len(rows), rows.shape[2]))
    _garner(np.ascontiguousarray(rows), np.array(moduli, float), inverses, out)
    return out


@kernel
def _combine(x: Residues, a: Residues, y: Residues, b: Residues, out: Residues) -> None:
    for row in range(len(x)):
        k = row % len(a)
        p, left, right = PRIMES[k], np.int64(a[k]), np.int64(b[k])
        for i in range(row * N, (row + 1) * N, LANES):
            both = product(widen(load(x, i)), left) + product(widen(load(y, i)), right)
            store(out, i, reduced(fold(both, p), p))


def combine(x: Residues, y: Residues, a: int = 1, b: int = 1) -> Residues:
    """Return a·x + b·y, for residues [..., prime, N] of the same shape."""
    if x.shape != y.shape:
        raise ValueError(f"shapes {x.shape} and {y.shape} differ")
    left, right = (np.array([c % p for p in PRIMES[: x.shape[-2]]], np.uint32) for c in (a, b))
    out = np.empty(x.shape, np.uint32)
    x, y = np.ascontiguousarray(x), np.ascontiguousarray(y)
    _combine(x.reshape(-1, N), left, y.reshape(-1, N), right, out.reshape(-1, N))
    return out
