"""The NNGP kernel, against its closed form and against sampling."""

import nngp_kernel
import numpy as np
import pytest
from nngp import Kernel, Table, relu

import secagg
from secagg.errors import RangeError, UsageError


def arc_cosine(cosines, depth, weight=1.45, bias=0.28):
    covariance, variance = bias + weight * cosines, bias + weight
    for _ in range(depth):
        angle = np.arccos(np.clip(covariance / variance, -1, 1))
        mean = variance / (2 * np.pi) * (np.sin(angle) + (np.pi - angle) * np.cos(angle))
        covariance, variance = bias + weight * mean, bias + weight * variance / 2
    return covariance


@pytest.fixture(scope="module")
def table():
    return Table(relu, variances=9)


@pytest.mark.parametrize("log", [True, False])
@pytest.mark.parametrize("depth", [0, 1, 20])
def test_relu_matches_the_arc_cosine_kernel(log, depth):
    kernel = Kernel(Table(relu, variances=9, log=log), depth, 1.45, 0.28)
    cosines = np.r_[np.linspace(-1, 1, 2001), 1 - np.logspace(-12, -2, 50)]
    np.testing.assert_allclose(kernel(cosines), arc_cosine(cosines, depth), rtol=0, atol=2e-6)
    np.testing.assert_allclose(kernel.diagonal(2), [arc_cosine(1.0, depth)] * 2, rtol=1e-9)


def test_tanh_matches_monte_carlo():
    table = Table(np.tanh, correlations=257)
    a, b = np.random.default_rng(0).normal(size=(2, 1_000_000))
    for variance, correlation in [(0.05, 0.3), (0.8, -0.7), (1.73, 0.999), (30, 0.5)]:
        u, v = np.sqrt(variance) * np.array([a, correlation * a + np.sqrt(1 - correlation**2) * b])
        samples = np.tanh(u) * np.tanh(v)
        assert abs(table(variance, correlation) - samples.mean()) < 4 * samples.std() / 1000


def test_batches_do_not_change_the_result(table):
    correlations = np.linspace(-1, 1, 35).reshape(5, 7)
    assert np.array_equal(table(1.0, correlations, batch=4), table(1.0, correlations))


def test_what_the_table_cannot_answer_is_refused(table):
    with pytest.raises(RangeError, match="variance of 101"):
        table(101, 0.5)
    with pytest.raises(UsageError, match="all zeros"):
        Kernel(table, 1, 1, 0).block(np.zeros((1, 1)), np.zeros(1), np.ones(1))
    with pytest.raises(UsageError, match="0 < low"):
        Table(relu, low=0)


def test_the_encrypted_sum_gives_the_kernel_of_the_whole_records(table):
    x = np.random.default_rng(0).normal(size=(30, 12))
    parts = [nngp_kernel.partial_products(p[:20], p[20:], 12) for p in np.split(x, 3, axis=1)]
    total = secagg.aggregate(parts, rule=secagg.rules.Sum(), bound=4).weights
    unit = x / np.linalg.norm(x, axis=1, keepdims=True)
    blocks = nngp_kernel.kernels(Kernel(table, 3, 1.45, 0.28), total)
    np.testing.assert_allclose(np.hstack(blocks), arc_cosine(unit[:20] @ unit.T, 3), atol=1e-5)


@pytest.mark.slow
@pytest.mark.long  # the manual runs the same example
def test_four_parties_classify_digits():
    assert nngp_kernel.main() >= 0.925
