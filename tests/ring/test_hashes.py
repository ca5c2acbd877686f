"""The hashes of uploads, and a linear round's unreduced sum, against Python's integers."""

import math
from itertools import repeat
from types import SimpleNamespace

import numpy as np
import pytest
from support import P, linear_hash, numbers_in

from secagg.ring import packing, products, samplers, unrounded
from secagg.ring.hashing import MOST_TERMS
from secagg.ring.params import PRIMES, N
from secagg.ring.randomness import Stream
from secagg.ring.rounded import Rounded, widest
from secagg.ring.samplers import STRIDE, Uniform
from secagg.ring.symmetric import Key

SEED, OTHER = bytes(range(32)), bytes(32)
# The kernels branch after 31, 56 and 64 bits. Here are a format, its primes and its sum's bits.
FORMATS = [
    (Rounded(6, 1), 1, 6),
    (Rounded(20, 32), 1, 25),
    (Rounded(13, 4096), 1, 25),
    (Rounded(20, 33), 2, 26),
    (Rounded(14, 3, 2), 2, 16),
    (Rounded(29, 4), 2, 31),
    (Rounded(29, 5), 2, 32),
    (Rounded(31, 2), 2, 32),
    (Rounded(32, 2), 2, 33),
    (Rounded(45, 512), 2, 54),
    (Rounded(42, 4096), 2, 54),
    (Rounded(14, 3, 3), 3, 16),
    (Rounded(24, 4096, 3), 3, 36),
    (Rounded(44, 4096), 3, 56),
    (Rounded(45, 4096), 3, 57),
    (Rounded(56, 1), 3, 56),
    (Rounded(56, 2), 3, 57),
    (Rounded(56, 4096), 3, 68),
    (Rounded(57, 1), 3, 57),
    (Rounded(57, 4096), 3, 69),
    (Rounded(62, 4), 3, 64),
    (Rounded(64, 2), 3, 65),
    (Rounded(65, 3), 3, 67),
    (Rounded(74, 512), 3, 83),
    (Rounded(71, 4096), 3, 83),
]
each_format = pytest.mark.parametrize(
    ("form", "primes", "sum_width"),
    FORMATS,
    ids=[f"{f.width} to {w} of {r}" for f, r, w in FORMATS],
)


def without_key(form, sums, public=None):
    key = form.key(np.zeros((3, N), np.uint32))
    return form.decrypt(key, public or Uniform(SEED, form.primes), sums)


@each_format
def test_the_uploads_hashes_add_up_to_that_of_their_sum(rng, form, primes, sum_width):
    clients, steps = min(form.clients, 3), 2.0**form.width
    keys = samplers.uniform(rng.bytes(32), clients, primes)
    values = rng.uniform(-0.1, 0.1, (clients, 2, N))
    uploads, total = np.empty((clients, 2 * form.words), np.uint64), 0
    for key, own, out in zip(keys, values, uploads, strict=True):
        hashed = form.encrypt(form.key(key), Uniform(SEED, primes), Stream(OTHER), own, steps, out)
        np.testing.assert_array_equal(hashed, linear_hash(Uniform(SEED, primes), out, form.width))
        total = (total + hashed.astype(np.int64)) % P[:primes]
    sums, key = form.add(uploads, 2), (keys.sum(axis=0) % P[:primes]).astype(np.uint32)
    expected = sum(numbers_in(out, form.width) for out in uploads)
    assert numbers_in(sums, sum_width).tolist() == expected.tolist()
    decrypted, hashed = form.decrypt(form.key(key), Uniform(SEED, primes), sums)
    np.testing.assert_array_equal(hashed, total)
    error = np.abs(decrypted - values.sum(axis=0) * steps).max()
    assert error <= clients * (form.rounding + steps * 2.0**-53)


@each_format
def test_a_whole_roster_of_the_largest_numbers_loses_no_carry(form, primes, sum_width):
    sums = form.add(repeat(np.full(form.words, 2**64 - 1, np.uint64), form.clients), 1)
    assert numbers_in(sums, sum_width).tolist() == [[form.clients * (2**form.width - 1)] * N]
    decrypted, hashed = without_key(form, sums)
    np.testing.assert_array_equal(hashed, linear_hash(Uniform(SEED, primes), sums, sum_width))
    # Each number is −1 modulo 2^w. The kernel's fractions are up to 2⁻⁶² or 2⁻⁹⁴ too low.
    assert np.abs(decrypted + form.clients).max() <= 2.0 ** (
        form.width - (94 if primes == 3 else 62)
    )


def test_the_hash_is_the_product_that_the_specification_defines(rng):
    """This evaluates b at a few roots of unity by Horner's rule, and so uses no transform."""
    form = Rounded(74, 512)
    sums = rng.integers(0, 2**64, 2 * form.sum_words, np.uint64)
    hashed, a, b = without_key(form, sums)[1], samplers.uniform(SEED, 2, 3), numbers_in(sums, 83)
    for k, p in enumerate(PRIMES):
        root = next(r for x in range(2, p) if pow(r := pow(x, p // (2 * N), p), N, p) == p - 1)
        psi = min(pow(root, odd, p) for odd in range(1, 2 * N, 2))
        for j in (0, 1, 1234, N - 1):
            x, values = pow(psi, 2 * int(f"{j:012b}"[::-1], 2) + 1, p), 0
            for coefficients in b.T[::-1]:
                values = (values * x + coefficients) % p
            assert hashed[k, j] == a[:, k, N - 1 - j].astype(object) @ values % p


def test_a_linear_hash_of_the_largest_residues_does_not_overflow():
    """Both a and b are the constant −1, under the largest prime."""
    form, a = Rounded(40, 1, 3), np.full((MOST_TERMS, 3, STRIDE), P - 1, np.uint32)
    sums = np.zeros((MOST_TERMS, form.sum_words), np.uint64)
    sums[:, 0] = PRIMES[2] - 1
    _, hashed = without_key(form, sums.ravel(), SimpleNamespace(take=lambda count: a))
    assert hashed[2].tolist() == [MOST_TERMS] * N


@pytest.mark.parametrize(("primes", "precise"), [(1, 20), (2, 45), (3, 74)])
def test_the_widest_sum_stays_four_bits_below_the_modulus(primes, precise):
    """No wider format would, unless it is wider than the primes are precise for."""
    bits = math.prod(PRIMES[:primes]).bit_length()
    for clients in (1, 2, 3, 32, 33, 64, 65, 512, 513, 1024, 1025, 4096):
        width = max(w for w in range(precise + 1) if clients * 2**w <= 2 ** (bits - 4))
        assert widest(primes, clients) == width
        assert Rounded(width, clients).primes == primes
        assert primes == 3 or Rounded(width + 1, clients).primes == primes + 1


@pytest.mark.parametrize(("rank", "count"), [(1, products.MOST_CIPHERTEXTS), (3, 2)])
def test_the_client_and_the_aggregator_find_the_same_robust_hash(rng, rank, count):
    keys = samplers.uniform(rng.bytes(32), 2 * rank, 3).reshape(2, rank, 3, N)
    uploads = np.empty((2, count * unrounded.WORDS), np.uint64)
    hashes = np.zeros((2, rank + 1, 3, N), np.uint64)
    for key, out, hashed in zip(keys, uploads, hashes, strict=True):
        phases = rng.integers(-(2**36), 2**36, (count, N))
        unrounded.encrypt(Key(key), Uniform(SEED, 3), Uniform(OTHER, 3), phases, out, hashed)
    stripe, sums = products.Stripe(2, count), products.Sums(2, False, rank)
    stripe.fill(uploads, count)
    a = Uniform(SEED, 3).take(count * rank).reshape(count, rank, 3, STRIDE)
    g = Uniform(OTHER, 3).take(count)
    sums.add_directions(stripe, a, g, Stream(SEED), np.zeros((0, 3, N), np.uint32))
    conjugates = np.concatenate([a, g[:, None]], axis=1)[..., N - 1 :: -1].astype(np.int64)
    for client, out in enumerate(uploads):
        packing.unpack_into(out, b := np.empty((count, 3, N), np.uint32))
        expected = (conjugates * b[:, None] % P).sum(axis=0) % P
        np.testing.assert_array_equal(hashes[client] % P.astype(np.uint64), expected)
        np.testing.assert_array_equal(sums.hash_of(client), expected)
