"""Shamir's sharing of each residue (spec §5). The holder with index h has the point h + 1."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from secagg.ring.compiler import kernel
from secagg.ring.modular import below, times
from secagg.ring.params import PRIMES, Residues
from secagg.ring.simd import LANES, load, store

SECRET = -1  # the index that stands for the point 0, where the secret is


def lagrange(places: Sequence[int], target: int = SECRET) -> list[list[int]]:
    """Return, by holder index and prime, each share's weight in the value at index `target`."""
    weights = []
    for own in places:
        top = math.prod(target - other for other in places if other != own)
        bottom = math.prod(own - other for other in places if other != own)
        weights.append([top * pow(bottom, -1, p) % p for p in PRIMES])
    return weights


@kernel
def _add_multiple(term: Residues, weights: tuple[int, int, int], total: Residues) -> None:
    primes, length = total.shape[1:]
    for n in range(len(total) * primes):
        p, weight = PRIMES[n % primes], weights[n % primes]
        quotient = (weight << 32) // p
        for i in range(n * length, (n + 1) * length, LANES):
            x = load(total, i) + times(load(term, i), weight, quotient, p)
            store(total, i, below(below(x, 2 * p), p))


def combined(terms: Iterable[Residues], weights: Iterable[Sequence[int] | int]) -> Residues:
    """Return Σ weight·term for terms [row, prime, 8n]. A weight is one integer, or one a prime."""
    total = None
    for term, weight in zip(terms, weights, strict=True):
        total = np.zeros(term.shape, np.uint32) if total is None else total
        if term.shape != total.shape or term[0, 0].size % LANES:
            raise ValueError("the terms have the wrong shape")
        first, second, third = (weight % p for p in PRIMES) if isinstance(weight, int) else weight
        _add_multiple(np.ascontiguousarray(term), (first, second, third), total)
    if total is None:
        raise ValueError("there are no terms")
    return total


def interpolated(known: dict[int, Residues], target: int) -> Residues:
    """Return the value at index `target` of the lowest-degree polynomials through `known`."""
    return combined(known.values(), lagrange(list(known), target))
