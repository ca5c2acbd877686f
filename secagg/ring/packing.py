"""Pack polynomials at `width` bits a coefficient, and unpack them (spec §1).

Coefficient k goes to lane k mod 8. Each lane is a little-endian bit string, cut into 64-bit words,
and the eight lanes' words alternate. So one shift packs or unpacks a *row* of eight coefficients.
"""

import numpy as np

from secagg._util.binary import Reader
from secagg.ring.compiler import inline, kernel
from secagg.ring.modular import below
from secagg.ring.params import PRIME_BITS, PRIMES, N, Residues, Whole, Words
from secagg.ring.simd import LANES, Vector, load, narrow, splat, store, widen

ROWS = N // LANES
RESIDUE_WORDS = PRIME_BITS * N // 64
PLANE = 56  # a wider number's top 56 bits are packed first, and its other bits after all of those


def words_for(width: int) -> int:
    return width * N // 64


@inline
def row_of(words: Words, start: int, row: int, width: int) -> Vector:
    """Return one row of the packed polynomial that begins at words[start]."""
    at, shift = start + (row * width >> 6) * LANES, row * width & 63
    value = load(words, at) >> shift
    if shift + width > 64:
        value = value | load(words, at + LANES) << (64 - shift)
    return value & ((1 << width) - 1)


@inline
def planes_of(words: Words, row: int, width: int) -> tuple[Vector, Vector]:
    """Return a row's top 56 bits, and any others, of the polynomial that `words` begin with."""
    if width <= PLANE:
        return row_of(words, 0, row, width), splat(0)
    return row_of(words, 0, row, PLANE), row_of(words, PLANE * N // 64, row, width - PLANE)


@inline
def append_row(
    words: Words, start: int, row: int, width: int, held: Vector, value: Vector
) -> Vector:
    """Append a row to the bits in `held`, store any full words, and return the bits left over."""
    shift = row * width & 63
    held = held | value << shift
    if shift + width >= 64:
        store(words, start + (row * width >> 6) * LANES, held)
        held = value >> (64 - shift)
    return held


@kernel
def _pack(polynomials: Residues, words: Words) -> None:
    for n in range(len(polynomials)):
        held = splat(0)
        for row in range(ROWS):
            value = widen(load(polynomials, n * N + row * LANES))
            held = append_row(words, n * RESIDUE_WORDS, row, PRIME_BITS, held, value)


@kernel
def _unpack(words: Words, polynomials: Residues) -> None:
    for n in range(len(polynomials)):
        for row in range(ROWS):
            value = row_of(words, n * RESIDUE_WORDS, row, PRIME_BITS)
            store(polynomials, n * N + row * LANES, narrow(value))


def pack(polynomials: Residues) -> Words:
    """Pack residues [..., N] at 29 bits each."""
    words = np.empty(polynomials.size // N * RESIDUE_WORDS, np.uint64)
    _pack(np.ascontiguousarray(polynomials).reshape(-1, N), words)
    return words


@kernel
def _pack_signed(numbers: Whole, width: int, words: Words) -> None:
    held = splat(0)
    for row in range(len(numbers) * ROWS):
        held = append_row(words, 0, row, width, held, load(numbers, row * LANES) + (1 << width - 1))


@kernel
def _unpack_signed(words: Words, width: int, numbers: Whole) -> None:
    for row in range(len(numbers) * ROWS):
        store(numbers, row * LANES, row_of(words, 0, row, width) - (1 << width - 1))


def pack_signed(numbers: Whole) -> tuple[int, Words]:
    """Return the least width w that holds integers [rows, N], and those plus 2^(w − 1), packed."""
    width = max(int(numbers.max()), ~int(numbers.min())).bit_length() + 1
    _pack_signed(numbers, width, words := np.empty(len(numbers) * words_for(width), np.uint64))
    return width, words


def unpack_signed(words: Words, width: int) -> Whole:
    _unpack_signed(words, width, out := np.empty((words.size // words_for(width), N), np.int64))
    return out


def read(reader: Reader, rows: int, moduli: Residues) -> Residues:
    """Read a `Cipher`'s ciphertexts [rows, 2, prime, N]. Raise if a residue is out of range."""
    words = reader.array(np.uint64, rows * 2 * len(moduli) * RESIDUE_WORDS)
    polynomials = np.empty((rows, 2, len(moduli), N), np.uint32)
    _unpack(words, polynomials.reshape(-1, N))
    if (polynomials.max(axis=-1) >= moduli).any():
        raise reader.malformed("a residue is not below its prime")
    return polynomials


@kernel
def _unpack_any(words: Words, polynomials: Residues) -> None:
    primes, stride = polynomials.shape[1:]
    for n in range(len(polynomials) * primes):
        p = PRIMES[n % primes]
        for row in range(ROWS):
            value = narrow(row_of(words, n * RESIDUE_WORDS, row, PRIME_BITS))
            store(polynomials, n * stride + row * LANES, below(value, p))


def unpack_into(words: Words, out: Residues) -> None:
    """Unpack into out[row, prime, N or more], and reduce each 29-bit field modulo its prime."""
    rows, primes, stride = out.shape
    if words.size != rows * primes * RESIDUE_WORDS or stride < N:
        raise ValueError("the packed polynomials have the wrong size")
    _unpack_any(words, out)


def read_any(reader: Reader, rows: int, primes: int) -> Residues:
    """Read a round's packed polynomials [rows, prime, N]. Any bits are valid, and are reduced."""
    words = reader.array(np.uint64, rows * primes * RESIDUE_WORDS)
    unpack_into(words, out := np.empty((rows, primes, N), np.uint32))
    return out
