"""Dot products between many rows of N residues: a matrix product modulo a prime (spec §1).

Two left rows are multiplied by five right rows at a time, so that ten sums stay in registers. After
64 products a sum is folded below 2⁵³. The primes are far enough below 2²⁹ that 64 more then fit.
"""

import numpy as np
from numpy.typing import NDArray

from secagg.ring.compiler import inline, kernel
from secagg.ring.modular import LOW, product
from secagg.ring.params import N, Residues, Words
from secagg.ring.samplers import STRIDE
from secagg.ring.simd import (
    LANES,
    WIDE,
    Vector,
    evens,
    load,
    load_wide,
    reverse,
    store,
    total,
    widen,
)

DOWN, ACROSS = 2, 5  # how many left rows and right rows are multiplied at a time
_RUN = 32 * WIDE  # values between two folds
_CHUNK = 1024  # values of the five right rows that stay in the first-level cache
Spans = NDArray[np.int64]  # for each five right rows, the left rows [start, stop) to multiply by
Five = tuple[Vector, Vector, Vector, Vector, Vector]


def rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


@inline
def conjugate(row: Residues, out: Residues) -> None:
    for i in range(0, N, LANES):
        store(out, i, reverse(load(row, N - LANES - i)))


@inline
def add_projection(a: Residues, row: Residues, totals: Words) -> None:
    """Add conj(a)·row to `totals`, without reducing. There is room for 64 such products."""
    for i in range(0, N, LANES):
        term = product(widen(reverse(load(a, N - LANES - i))), widen(load(row, i)))
        store(totals, i, load(totals, i) + term)


@inline
def _step(s: Five, t: Five, x: Residues, y: Residues, i: int, j: int) -> tuple[Five, Five]:
    """Add the products of the even values from x[i] and y[j]. Add 1 to both for the odd ones."""
    x0, x1 = evens(load_wide(x, i)), evens(load_wide(x, i + STRIDE))
    y0 = evens(load_wide(y, j))
    s0, t0 = s[0] + product(x0, y0), t[0] + product(x1, y0)
    y1 = evens(load_wide(y, j + STRIDE))
    s1, t1 = s[1] + product(x0, y1), t[1] + product(x1, y1)
    y2 = evens(load_wide(y, j + 2 * STRIDE))
    s2, t2 = s[2] + product(x0, y2), t[2] + product(x1, y2)
    y3 = evens(load_wide(y, j + 3 * STRIDE))
    s3, t3 = s[3] + product(x0, y3), t[3] + product(x1, y3)
    y4 = evens(load_wide(y, j + 4 * STRIDE))
    s4, t4 = s[4] + product(x0, y4), t[4] + product(x1, y4)
    return (s0, s1, s2, s3, s4), (t0, t1, t2, t3, t4)


@inline
def _fold(x: Vector, p: int) -> Vector:
    return product(x >> 32, 2**32 - 8 * p) + (x & LOW)


@inline
def _folded(s: Five, p: int) -> Five:
    return _fold(s[0], p), _fold(s[1], p), _fold(s[2], p), _fold(s[3], p), _fold(s[4], p)


@inline
def _add(s: Five, out: Words, row: int, column: int) -> None:
    out[row, column] += total(s[0])
    out[row, column + 1] += total(s[1])
    out[row, column + 2] += total(s[2])
    out[row, column + 3] += total(s[3])
    out[row, column + 4] += total(s[4])


@kernel
def add_five(
    left: Residues, start: int, stop: int, five: Residues, p: int, out: Words, column: int
) -> None:
    """Add the dot products of left[start:stop] with five rows to out[start:stop, column:column+5].

    Rows are STRIDE apart and hold values below p. Each entry of `out` grows by less than 2⁵⁸.
    """
    zero = evens(load_wide(five, 0)) & 0
    for chunk in range(0, N, _CHUNK):
        for row in range(start, stop, DOWN):
            s = t = (zero, zero, zero, zero, zero)
            for run in range(chunk, chunk + _CHUNK, _RUN):
                for first in range(run, run + 2):
                    for j in range(first, first + _RUN, WIDE):
                        s, t = _step(s, t, left, five, row * STRIDE + j, j)
                s, t = _folded(s, p), _folded(t, p)
            _add(s, out, row, column)
            _add(t, out, row + 1, column)


@kernel
def add_all(left: Residues, right: Residues, spans: Spans, p: int, out: Words) -> None:
    for n in range(len(spans)):
        add_five(left, spans[n, 0], spans[n, 1], right[ACROSS * n :], p, out, ACROSS * n)


def spans_of(rows: int, *, above: bool, below: bool) -> Spans:
    """Return the spans for a square matrix's diagonal, and the triangles `above` or `below` it."""
    firsts, end = np.arange(0, rows, ACROSS), rounded_up(rows, DOWN)
    starts = 0 * firsts if above else firsts - firsts % DOWN
    stops = 0 * firsts + end if below else np.minimum(firsts + ACROSS, rows)
    return np.stack([starts, stops], axis=1).astype(np.int64)
