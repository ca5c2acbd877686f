"""The samplers, against AES itself and SciPy's distributions."""

import itertools

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from secagg.ring import (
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
