"""A discrete Gaussian sampler, without floats, for a private round's noise (spec §4).

The sizes |x| below 64σ are cut into *strips* of equal width. A trial has three steps:

1. A table picks a strip, in proportion to exp(−s²/2σ²), where s is the strip's smallest size.
2. Uniform bits pick a size in the strip, and a sign. A negative zero ends the trial.
3. The exact coin of Canonne, Kamath and Steinke (2020) keeps x with probability exp((s² − x²)/2σ²).

So each x is kept in proportion to exp(−x²/2σ²). Only the table is rounded, which changes each
probability by less than 2⁻³⁰⁰ of itself. protocols/privacy.md says why that is enough, and why
`samplers.normal` would not do.
"""

from decimal import Context
from functools import cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from secagg.ring.compiler import inline, kernel
from secagg.ring.params import Floats, Words
from secagg.ring.randomness import Stream

MOST_BITS = 21  # the largest log2 σ for which every intermediate value fits in 63 bits
_CUT = 64  # samples are cut at this many deviations; the tail beyond weighs less than 2⁻²⁹⁰⁰
_STRIP_BITS = 5  # a deviation has up to 2⁵ strips; the coin then refuses 1 trial in 80
_HEAD_BITS = 16  # the leading bits of the uniform number that picks a strip
_TAIL_WORDS = 52  # its other 3,328 bits; the least likely strip has a probability above 2⁻²⁹⁶⁰
_WORDS = 2**15  # how many random words are drawn at a time
_RESERVE = 2**10  # words kept for one trial, which needs more with a probability below 2⁻⁹⁰⁰

Guide = NDArray[np.int16]


@cache
def _table(strip_bits: int) -> tuple[Words, Guide]:
    """Return the edges and the guide for 2^strip_bits strips to a deviation.

    A uniform number picks the first strip whose edge is above it. An edge is a row of words, of
    which the first is its head. For each head, the guide has the strip of the smallest number.
    """
    context, bits = Context(prec=100), _HEAD_BITS + 64 * _TAIL_WORDS
    exponents = (context.divide(-n * n, 2 * 4**strip_bits) for n in range(_CUT << strip_bits))
    heights = (context.exp(x).as_integer_ratio() for x in exponents)  # correctly rounded
    sums = list(accumulate((above << bits) // below for above, below in heights))
    edges = [(partial << bits) // sums[-1] for partial in sums]
    data = b"".join(edge.to_bytes(8 + 8 * _TAIL_WORDS, "big") for edge in edges)
    rows = np.frombuffer(data, ">u8").astype(np.uint64).reshape(len(edges), -1)
    heads_above = [-(-edge >> 64 * _TAIL_WORDS) for edge in edges]
    guide = np.searchsorted(heads_above, np.arange(2**_HEAD_BITS + 1), side="right")
    return rows, guide.astype(np.int16)


@inline
def _is_below(head: int, words: Words, at: int, edges: Words, strip: int) -> bool:
    """Return whether the number with this head and the tail words[at:] is below a strip's edge."""
    word, n = np.uint64(head), 0
    while n < _TAIL_WORDS and word == edges[strip, n]:
        word, n = np.uint64(words[at + n]), n + 1
    return bool(word < edges[strip, n])


@inline
def _below(words: Words, at: int, count: int, bits: int) -> tuple[int, int]:
    """Return a uniform number below count·2^bits, and the index of the next unused word."""
    span = 1 << bits
    while span < count << bits:
        span <<= 1
    while True:
        number = words[at & len(words) - 1] & span - 1
        at += 1
        if number < count << bits:
            return number, at


@inline
def _coin(words: Words, at: int, x: int, bits: int) -> tuple[bool, int]:
    """Return True with probability exp(−x/2^bits), and the index of the next unused word.

    The probability is split into factors exp(−γ) with γ ≤ 1. For each one, a run of events with the
    probabilities γ, γ/2, γ/3, … has an even length with probability 1 − γ + γ²/2 − … = exp(−γ).
    """
    while x > 0:
        part, length = min(x, 1 << bits), 0
        while True:
            number, at = _below(words, at, length + 1, bits)
            if number >= part:
                break
            length += 1
        if length & 1:
            return False, at
        x -= part
    return True, at


@kernel
def _fill(words: Words, edges: Words, guide: Guide, bits: int, out: Floats) -> int:
    """Sample into `out`, and return the count. Stopping within a trial would bias the samples."""
    width_bits = max(bits - _STRIP_BITS, 0)
    at = done = 0
    while done < len(out) and at < len(words) - _RESERVE:
        word = words[at]
        at += 1
        head, is_negative = word & 2**_HEAD_BITS - 1, word >> _HEAD_BITS & 1
        place = word >> _HEAD_BITS + 1 & (1 << width_bits) - 1
        strip = guide[head]
        if strip != guide[head + 1]:  # the tail matters for 1 head in 500
            while not _is_below(head, words, at, edges, strip):
                strip += 1
            at += _TAIL_WORDS
        start = strip << width_bits
        size = start + place
        excess = size * size - start * start
        if words[at] & (2 << 2 * bits) - 1 >= excess:  # a shortcut: the coin's run would be empty
            is_kept, at = True, at + 1
        else:
            is_kept, at = _coin(words, at, excess, 2 * bits + 1)
        if is_kept and size >= is_negative:
            out[done] = size * (1 - 2 * is_negative)
            done += 1
    return done


def discrete_gaussian(count: int, bits: int) -> Floats:
    """Return `count` integers x, drawn in proportion to exp(−x²/2σ²), where σ = 2^bits."""
    if not 0 <= bits <= MOST_BITS:
        raise ValueError("the deviation is out of range")
    edges, guide = _table(min(bits, _STRIP_BITS))
    out, done, stream = np.empty(count), 0, Stream()
    while done < count:
        size = _WORDS if count - done > _RESERVE else 2 * _RESERVE  # `_below` needs a power of two
        done += _fill(stream.words(size).view(np.int64), edges, guide, bits, out[done:])
    return out
