"""The samplers, against AES itself, SciPy's distributions and Python's integers."""

import itertools

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from secagg.ring import (
    discrete,
    randomness,
    samplers,
)
from secagg.ring.params import PRIMES, N
from secagg.ring.randomness import Stream
from secagg.ring.samplers import Uniform

SEED = bytes(range(32))


def test_uniform_polynomials_are_the_key_stream_with_spares():
    stream = Cipher(algorithms.AES(SEED), modes.CTR(bytes(16))).encryptor()
    words = np.frombuffer(stream.update(bytes(4 * 30 * 4128)), "<u4").reshape(30, -1) % 2**29
    expected = []
    for row, p in zip(words.tolist(), itertools.cycle(PRIMES)):
        spares = (spare for spare in row[N:] if spare < p)
        expected.append([x if x < p else next(spares) for x in row[:N]])
    assert (np.array(expected) != words[:, :N]).sum() > 20
    np.testing.assert_array_equal(samplers.uniform(SEED, 10, 3).reshape(30, N), expected)
    np.testing.assert_array_equal(Uniform(SEED, 3, 7).take(1)[0, :, :N], expected[21:24])


def test_the_normal_sampler_is_box_and_mullers():
    count, deviation = 2**17, 2.0**37.5
    u, v = (Stream(SEED).words(count) >> np.uint64(11)).reshape(2, -1) * 2.0**-53
    radius, angle = deviation * np.sqrt(-2 * np.log(u + 2.0**-53)), 2 * np.pi * (v - 0.5)
    drawn = samplers.normal(Stream(SEED), count, deviation)
    exact = np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])
    assert np.abs(drawn - exact).max() < 0.51
    assert stats.kstest(drawn / deviation, "norm").pvalue > 0.01


def test_sampler_has_seals_distributions():
    u, *errors = randomness.encryption_randomness(256).transpose(1, 0, 2).reshape(3, -1)
    assert stats.chisquare(np.bincount(u + 1)).pvalue > 1e-7
    for error in errors:
        expected = np.diff([0, *stats.binom.cdf(np.arange(9, 33), 42, 0.5), 1]) * error.size
        assert stats.chisquare(np.bincount(error.clip(-12, 12) + 12), expected).pvalue > 1e-7
    series = [u, *errors, np.roll(u, 1), np.roll(u, N), *np.abs(errors)]
    assert np.abs(np.corrcoef(series) - np.eye(7)).max() < 6 / np.sqrt(u.size)


def test_sampler_redraws_the_one_value_that_would_bias_it(monkeypatch):
    real, draws = randomness.words, []

    def words(count):
        draws.append(real(count))
        if len(draws) == 1:
            draws[0][[5, N + 5]] = 0
        return draws[-1]

    monkeypatch.setattr(randomness, "words", words)
    randomness.encryption_randomness(1)
    assert len(draws) == 2


def test_gaussian_is_normal_down_to_its_last_bit():
    noise = samplers.normal(Stream(), 200_001, 2.0**42)
    assert stats.kstest(noise / 2**42, "norm").pvalue > 1e-7
    assert stats.chisquare(np.bincount(noise.astype(np.int64) % 64)).pvalue > 1e-7


def edges_of(table):
    return [int.from_bytes(row.astype(">u8").tobytes()) for row in table]


@pytest.mark.parametrize("bits", [0, 2, 5])
def test_each_strip_has_its_probability_to_300_bits(bits):
    """The heights q^(n²) come from the series of q = exp(−1/2σ²), with 4,000 binary places."""
    one = term = q = height = 1 << 4000
    for n in range(1, 600):
        term //= 2 * 4**bits * n
        q += (-1) ** n * term
    heights, ratio, square = [], q, q * q >> 4000
    for _ in range(64 << bits):
        heights.append(height)
        height, ratio = height * ratio >> 4000, ratio * square >> 4000
    edges, total = edges_of(discrete._table(bits)[0]), sum(heights)
    assert edges[-1] == 2**3344
    for (low, high), height in zip(itertools.pairwise([0, *edges]), heights, strict=True):
        exact = height * one // total
        assert abs((high - low << 4000 - 3344) - exact) < exact >> 300


def test_the_numbers_on_either_side_of_each_edge_pick_the_strips_that_meet_there():
    table, guide = discrete._table(5)

    def strip_of(number):
        head, *tail = np.frombuffer(number.to_bytes(8 * 53), ">u8")
        words, out = np.zeros(2 * discrete._RESERVE, np.uint64), np.empty(1)
        words[:53] = head, *tail
        assert discrete._fill(words.view(np.int64), table, guide, 21, out) == 1
        return out[0] / 2**16

    edges = [0, *edges_of(table)]
    assert [strip_of(edge) for edge in edges[:-1]] == list(range(2048))
    assert [strip_of(edge - 1) for edge in edges[1:]] == list(range(2048))


@pytest.mark.parametrize("bits", [8, 21])
@pytest.mark.parametrize("strip", [100, 700, 2047])
def test_sizes_fall_off_within_a_strip_as_they_should(bits, strip):
    """A guide that always names one strip reaches the tail, where the coin refuses most trials."""
    table, guide = discrete._table(5)
    words, out = Stream().words(2**21).view(np.int64), np.empty(2**20)
    drawn = out[: discrete._fill(words, table, np.full_like(guide, strip), bits, out)]
    sizes = np.arange(strip << bits - 5, strip + 1 << bits - 5)
    weights = np.exp((sizes[0] ** 2 - sizes**2) / 2 / 4**bits).reshape(8, -1).sum(axis=1)
    counts = np.bincount((np.abs(drawn).astype(int) - sizes[0]) >> bits - 8)
    assert stats.chisquare(counts, weights / weights.sum() * len(drawn)).pvalue > 1e-7
    assert stats.binomtest(int((drawn < 0).sum()), len(drawn)).pvalue > 1e-7


@pytest.mark.parametrize("bits", [2, 5, 6, 8, 14, 21])
def test_the_discrete_gaussian_has_the_exact_probabilities(bits):
    """Each bin is one integer, or a quarter of a strip. The outer bins take the tails."""
    drawn = discrete.discrete_gaussian(2**22, bits).astype(int)
    shift, reach = max(bits - 7, 0), 7 << min(bits, 7) - 1
    numbers = np.arange(-(10 << bits), 10 << bits, 1 << max(bits - 14, 0))
    weights = np.exp(-((numbers / 2**bits) ** 2) / 2)
    expected = np.bincount((numbers >> shift).clip(-reach, reach) + reach, weights)
    counts = np.bincount((drawn >> shift).clip(-reach, reach) + reach)
    assert stats.chisquare(counts, expected / expected.sum() * len(drawn)).pvalue > 1e-7


@pytest.mark.parametrize("count", [0, 1, 1024, 1025, 40_000])
def test_the_discrete_gaussian_fills_any_count(count):
    drawn = discrete.discrete_gaussian(count, 21)
    assert drawn.shape == (count,)
    assert (drawn == np.rint(drawn)).all()
    assert (drawn == 0).sum() < 4
