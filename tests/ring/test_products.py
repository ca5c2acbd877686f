"""A robust round's inner products, against Python's integers."""

import numpy as np
import pytest
from scipy import stats
from support import P, integers, residues

from secagg.ring import ntt, packing, products, samplers, unrounded
from secagg.ring.params import PRIMES, N
from secagg.ring.randomness import Stream
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key

SEED, OTHER = bytes(range(32)), bytes(32)


def test_products_of_the_largest_residues_do_not_overflow():
    count, largest = products.MOST_CIPHERTEXTS, np.broadcast_to(P - 1, (3, N)).astype(np.uint32)
    stripe, sums = products.Stripe(3, count), products.Sums(3, True)
    stripe.fill([np.tile(packing.pack(largest), count)] * 3, count)
    for _ in range(3):
        sums.add_pairs(stripe)
    assert sums.pairs()[:, 2, :].tolist() == [[3 * count] * 3] * 3  # each is the constant -1


def test_the_aggregators_and_the_holders_terms_add_up_to_the_inner_products(rng):
    """Whole keys stand in for a holder's shares, on which the same terms are evaluated."""
    clients, count, rank = 7, 3, 2
    x, root = rng.integers(-(2**30), 2**30, (clients, count, N)), rng.integers(-99, 99, (count, N))
    keys = samplers.uniform(rng.bytes(32), clients * rank, 3).reshape(clients, rank, 3, N)
    uploads = np.empty((clients, count * unrounded.WORDS), np.uint64)
    hashes = np.zeros((clients, rank + 1, 3, N), np.uint64)
    for key, phases, out, hashed in zip(keys, x, uploads, hashes, strict=True):
        unrounded.encrypt(Key(key), Uniform(SEED, 3), Uniform(OTHER, 3), phases, out, hashed)

    stripe, sums = products.Stripe(clients, count), products.Sums(clients, True, rank)
    stripe.fill(uploads, count)
    sums.add_pairs(stripe)
    a = Uniform(SEED, 3).take(count * rank).reshape(count, rank, 3, -1)
    g = Uniform(OTHER, 3).take(count)
    sums.add_directions(stripe, a, g, Stream(), ntt.forward(residues(root.ravel().tolist())))
    query, projections = sums.polynomials(True), hashes[:, :rank]
    np.testing.assert_array_equal(query[:, :clients].swapaxes(0, 1), projections % P.astype("u8"))
    square = products.public_terms([a], Stream(), np.zeros(products.PROBES, np.uint32))[:, :rank]
    polynomials = np.concatenate([square.astype(np.uint32), query], axis=1)
    pairs, linear = products.on_shares(keys, polynomials, polynomials[:, :0], True)

    flat, moduli = x.reshape(clients, -1).astype(object), P[:, :, None]
    gram = integers(((sums.pairs() + pairs).astype(np.int64) % moduli).transpose(1, 0, 2))
    np.testing.assert_array_equal(np.tril(gram), np.tril(flat @ flat.T))
    along = (sums.directions(True).astype(np.int64) - linear.astype(np.int64)) % moduli
    np.testing.assert_array_equal(integers(along.transpose(1, 0, 2))[:, -1], flat @ root.ravel())


def test_probes_have_independent_entries_of_the_right_distribution():
    """Where a is the polynomial 1, a probe's w is the direction itself."""
    stripe, sums = products.Stripe(1, 1), products.Sums(1, False)
    stripe.fill([np.zeros(unrounded.WORDS, np.uint64)], 1)
    one = np.ones((1, 1, 3, samplers.STRIDE), np.uint32)
    sums.add_directions(stripe, one, one[0], Stream(), np.zeros((0, 3, N), np.uint32))
    directions = integers(ntt.inverse(sums.polynomials(False)[0, 1:])).astype(np.int64)
    counts = np.bincount(directions.ravel() + 1)
    assert stats.chisquare(counts, np.array([1, 2, 1]) * directions.size / 4).pvalue > 1e-7
    assert np.abs(np.corrcoef(directions) - np.eye(products.PROBES)).max() < 7 / np.sqrt(N)
    for lag in (1, 8, 16, 128):
        assert abs((directions * np.roll(directions, lag, 1)).mean()) < 0.015


@pytest.mark.parametrize("coin", [None, 0, 0x55555555, 0xAAAAAAAA, 0xFFFFFFFF])
def test_the_ternary_transform_is_the_general_one(rng, coin):
    coins = rng.integers(0, 2**32, 256) if coin is None else np.full(256, coin)
    pairs = coins >> 2 * np.arange(16)[:, None]
    expected = ntt.forward(residues(((pairs & 1) - (pairs >> 1 & 1)).ravel().tolist()))
    work, out = np.empty(N, np.uint32), np.empty((1, 3, N), np.uint32)
    for sums, table, p, row in zip(*ntt.ternary_tables(), PRIMES, out[0], strict=True):
        ntt.forward_ternary(coins.astype(np.uint32), sums, table, p, work, row)
    np.testing.assert_array_equal(out, expected)


def test_the_lazy_transform_keeps_to_its_ranges(rng):
    reduced = rng.integers(0, P, (20, 3, N))
    reduced[0] = P - 1
    lazy = (reduced + 7 * P).astype(np.uint32)
    for n, k in np.ndindex(20, 3):
        ntt.forward_lazy(lazy[n, k], ntt.tables()[0][k], PRIMES[k])
    assert (lazy < 4 * P).all()
    np.testing.assert_array_equal(ntt.inverse(lazy % P), reduced)


def test_merged_sums_are_those_of_all_the_stripes(rng):
    """The running polynomials are not fully reduced, but the results must be."""
    stripe, (whole, *parts) = products.Stripe(2, 2), (products.Sums(2, True) for _ in range(3))
    a, no_root = Uniform(SEED, 3).take(2)[:, None], np.zeros((0, 3, N), np.uint32)
    for part in parts:
        stripe.fill(rng.integers(0, 2**64, (2, 2 * unrounded.WORDS), np.uint64), 2)
        for sums in (whole, part):
            sums.add_directions(stripe, a, Uniform(OTHER, 3).take(2), Stream(SEED), no_root)
    assert (whole.polynomials(False) < P).all()
    merged = parts[0].merged(parts[1])
    np.testing.assert_array_equal(merged.polynomials(False), whole.polynomials(False))
    np.testing.assert_array_equal(merged.hash_of(1), whole.hash_of(1))
