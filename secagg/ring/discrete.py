"""An exact discrete Gaussian sampler, without floats, for a private round's noise (spec §4).

This is Karney's algorithm D (2016) for a deviation that is a power of two, with the coin of
Canonne, Kamath and Steinke (2020). protocols/privacy.md says why `samplers.normal` would not do.
"""

import numpy as np

from secagg.ring.compiler import inline, kernel
from secagg.ring.params import Floats, Words
from secagg.ring.randomness import Stream

MOST_BITS = 21  # the largest log2 σ for which every intermediate value fits in 63 bits
_CUT = 64  # samples are cut at this many deviations; the tail beyond weighs less than 2⁻²⁹⁰⁰
_WORDS = 2**16  # how many random words are drawn at a time
_RESERVE = 2**12  # words kept for one trial, which needs more with a probability below 2⁻⁵⁰⁰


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
def _fill(words: Words, bits: int, out: Floats) -> int:
    """Sample into `out`, and return the count. Stopping within a trial would bias the samples."""
    at = done = 0
    while done < len(out) and at < len(words) - _RESERVE:
        whole = 0  # the sample's whole deviations, drawn in proportion to exp(−whole/2)
        while whole < _CUT:
            goes_on, at = _coin(words, at, 1, 1)
            if not goes_on:
                break
            whole += 1
        rest, at = _below(words, at, 2, bits)
        size, is_negative = whole << bits | rest >> 1, rest & 1
        # Accept with the factor that the probability so far lacks of exp(−size²/2σ²).
        is_kept, at = _coin(words, at, size * size - (whole << 2 * bits), 2 * bits + 1)
        if is_kept and whole < _CUT and (size or not is_negative):
            out[done] = -size if is_negative else size
            done += 1
    return done


def discrete_gaussian(count: int, bits: int) -> Floats:
    """Return `count` integers x, drawn in proportion to exp(−x²/2σ²), where σ = 2^bits."""
    if not 0 <= bits <= MOST_BITS:
        raise ValueError("the deviation is out of range")
    out, done, stream = np.empty(count), 0, Stream()
    while done < count:
        size = _WORDS if count - done > 256 else 2 * _RESERVE
        done += _fill(stream.words(size).view(np.int64), bits, out[done:])
    return out
