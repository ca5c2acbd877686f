"""The rules under encryption, against Flower's functions and the papers' formulas in NumPy."""

from unittest import mock

import numpy as np
import pytest
from flwr.server.strategy import aggregate as flower
from scipy import optimize
from support import seeded

import secagg
from secagg import aggregate, rules
from secagg.errors import RoundError, UsageError
from secagg.protocol import weighing
from secagg.protocol.messages.requests import SumRequest

pytestmark = pytest.mark.filterwarnings("ignore::secagg.errors.PrecisionWarning")


def case(seed, n=9):
    """Random updates with an outlier and, by turns, duplicates, zeros and symmetric ties."""
    rng = np.random.default_rng(seed)
    x = rng.normal(0.3, 1, (n, 12)) * rng.uniform(0.5, 2, (n, 1))
    x[rng.integers(n)] *= 8
    if seed % 4 == 1:
        x[[3, 6]] = x[1]
    if seed % 4 == 2:
        x[[0, 5]] = 0
    if seed % 4 == 3:
        x = rng.integers(-1, 3, x.shape).astype(float)
    return x


def run(x, rule, **options):
    options = {"min_clients": 1} | options
    return aggregate(list(x), rule=rule, **options)


def unrounded(x, rule, **options):
    """Run in plaintext with the rule's own coefficients, which a round turns into whole weights."""
    with mock.patch.object(weighing, "applied", lambda coefficients, *_: coefficients):
        return run(x, rule, plaintext=True, **options)


def as_flower(x, degrees=None):
    return [([row.copy()], 1 if degrees is None else degrees[i]) for i, row in enumerate(x)]


@pytest.fixture
def exact_flower(monkeypatch):
    """Flower squares a norm, which breaks exact ties by rounding, and its sort is not stable. A
    nudge far below the noise hands its ties to the lowest index, as its Krum intends."""
    real = flower._compute_distances

    def distances(weights):
        exact = np.round(real(weights), 9)
        return exact + 1e-11 * np.arange(len(exact))[:, None]

    monkeypatch.setattr(flower, "_compute_distances", distances)


@pytest.mark.usefixtures("exact_flower")
@seeded(8)
def test_krum_family_agrees_with_flower(seed):
    x, f, degrees = case(seed, 11), 1 + seed // 4, list(range(3, 14))
    for rule, options, [expected] in [
        (rules.Krum(f), {}, flower.aggregate_krum(as_flower(x), f, 0)),
        (rules.MultiKrum(f, 4), {}, flower.aggregate_krum(as_flower(x), f, 4)),
        (
            rules.MultiKrum(f),
            {"degrees": degrees},
            flower.aggregate_krum(as_flower(x, degrees), f, 11 - f),
        ),
    ]:
        result = run(x, rule, **options)
        assert np.abs(result.weights.unboxed() - expected).max() <= result.error_bound
    [expected] = flower.aggregate_bulyan(as_flower(x), f, flower.aggregate_krum, to_keep=0)
    result = run(x, rules.Bulyan(f))
    # Where two values are equally far from the median and only one is kept, either is right.
    chosen = x[result.selected]
    gaps = np.sort(np.abs(chosen - np.median(chosen, 0)), 0)
    kept = len(chosen) - 2 * f
    decided = (gaps[kept] - gaps[kept - 1] > 1e-4) | (gaps[kept] == 0) | (seed % 4 in (1, 2))
    assert decided.any()
    assert np.abs(result.weights.unboxed() - expected)[decided].max() <= result.error_bound


def clipped(x, radius):
    return x * np.minimum(1, radius / np.maximum(np.linalg.norm(x, axis=1), 1e-30))[:, None]


def norms(x):
    return np.linalg.norm(x, axis=1)


def mixed(x, f):
    squares = ((x[:, None] - x) ** 2).sum(2)
    return x[np.argsort(squares, axis=1, kind="stable")[:, : len(x) - f]].mean(1)


def weiszfeld(x):
    centre = x.mean(0)
    for _ in range(2000):
        distances = norms(x - centre)
        pull = 1 / np.maximum(distances, max(np.median(distances) / 100, 1e-12))
        centre = pull @ x / pull.sum()
    return centre


def centred(x, radius, steps):
    centre = np.zeros(x.shape[1])
    for _ in range(steps):
        centre = centre + clipped(x - centre, radius).mean(0)
    return centre


ROOT = np.linspace(0.1, 1, 12)


def fltrust(x):
    x = x[norms(x) > 0]
    trust = np.maximum(x @ ROOT / norms(x), 0)
    return trust @ (x / norms(x)[:, None]) * np.linalg.norm(ROOT) / trust.sum()


def arc(x, f):
    return clipped(x, np.sort(norms(x))[::-1][int(2 * f / len(x) * (len(x) - f))])


PAPERS = [
    (rules.NormBound(5.0), lambda x: x[norms(x) <= 5].mean(0)),
    (rules.NormBound(factor=1), lambda x: x[norms(x) <= np.median(norms(x))].mean(0)),
    (rules.NormClip(2.5), lambda x: clipped(x, 2.5).mean(0)),
    (rules.NormClip(), lambda x: clipped(x, np.median(norms(x))).mean(0)),
    (rules.NormClip(f=2), lambda x: arc(x, 2).mean(0)),
    (rules.GeometricMedian(), weiszfeld),
    (rules.CentredClipping(2.0, 4), lambda x: centred(x, 2, 4)),
    (rules.FLTrust(ROOT), fltrust),
    (rules.CoordinateMedian(2), lambda x: np.median(x, 0)),
    (rules.TrimmedMean(2), lambda x: np.sort(x, 0)[2:-2].mean(0)),
    (rules.NearestNeighbourMixing(2), lambda x: mixed(x, 2).mean(0)),
    (rules.NearestNeighbourMixing(2, then=rules.FLTrust(ROOT)), lambda x: fltrust(mixed(x, 2))),
    (
        rules.NormClip(f=2, then=rules.NearestNeighbourMixing(2, then=rules.TrimmedMean(2))),
        lambda x: np.sort(mixed(arc(x, 2), 2), 0)[2:-2].mean(0),
    ),
    (rules.NormClip(2.5, then=rules.GeometricMedian()), lambda x: weiszfeld(clipped(x, 2.5))),
]


@seeded(4)
@pytest.mark.parametrize(("rule", "paper"), PAPERS, ids=[type(rule).__name__ for rule, _ in PAPERS])
def test_rules_agree_with_their_papers(rule, paper, seed):
    """Under encryption, each coefficient may be rounded by 1/255 of the largest."""
    x = case(seed)
    result, in_clear = run(x, rule), unrounded(x, rule)
    np.testing.assert_allclose(in_clear.weights.unboxed(), paper(x), atol=1e-7, rtol=0)
    exact = in_clear.coefficients
    assert np.abs(result.coefficients - exact).max() <= 3 * exact.max() / 255
    rounding = np.abs(result.coefficients - exact) @ np.abs(x)
    assert (np.abs(result.weights.unboxed() - paper(x)) <= rounding + 1e-4).all()


def test_the_geometric_median_minimises_the_weighted_distances():
    x, degrees = case(0), np.arange(1, 10)
    best = optimize.minimize(lambda z: degrees @ norms(x - z), x.mean(0), tol=1e-10).x
    exact = unrounded(x, rules.GeometricMedian(), degrees=degrees)
    np.testing.assert_allclose(exact.weights.unboxed(), best, atol=1e-4)
    result = run(x, rules.GeometricMedian(), degrees=degrees).weights.unboxed()
    assert degrees @ norms(x - result) == pytest.approx(degrees @ norms(x - best), rel=1e-4)


def test_the_geometric_median_never_collapses_onto_one_client():
    x = np.array([[0.0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    assert run(x, rules.GeometricMedian(), min_clients=5).coefficients.min() > 1e-3
    assert run(
        np.ones((3, 2)), rules.GeometricMedian(), min_clients=3
    ).coefficients == pytest.approx([1 / 3] * 3, abs=0.01)


def test_krum_counts_n_minus_f_minus_2_neighbours():
    assert run(np.array([[0.0], [1], [2.5], [6], [9]]), rules.Krum(1)).selected == [1]


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e200])
def test_a_distance_that_is_not_finite_ranks_last(value):
    gram = rules.Gram.of([[value], [0.0], [1], [2.5], [6], [9]])
    assert rules.Krum(1)(gram).argmax() == 3
    assert rules.MultiKrum(1)(gram).tolist() == pytest.approx([0] + [0.2] * 5)
    assert rules.GeometricMedian()(gram)[0] == 0


def test_a_tiny_update_cannot_fail_fltrust():
    x = np.array([ROOT * 1e-3, ROOT, ROOT])
    for min_clients, largest in ((1, 64), (2, 2)):
        # The cap keeps the terms' length, which is 2.064 / 3 times the root's.
        ratios = np.array([largest, 1, 1]) * 2.064 / 3 / (largest * 1e-3 + 2)
        result = unrounded(x, rules.FLTrust(ROOT), min_clients=min_clients)
        assert result.coefficients == pytest.approx(ratios, rel=1e-6)
        # Whole weights may fail to hold 64 to 1, and then lose the tiny update's 3% of the length.
        result = run(x, rules.FLTrust(ROOT), min_clients=min_clients)
        assert result.weights.unboxed() == pytest.approx(
            ratios @ x, rel=0.035 if largest > 2 else 0.01
        )


@pytest.mark.parametrize(
    "rule",
    [
        rules.CoordinateMedian(1),
        rules.TrimmedMean(1),
        rules.Bulyan(1),
        rules.NormClip(1e-3, then=rules.TrimmedMean(1)),
        rules.NearestNeighbourMixing(1, then=rules.CoordinateMedian(1)),
    ],
    ids=repr,
)
def test_buckets_are_random_disjoint_and_large_enough(rng, monkeypatch, rule):
    seen, real = [], SumRequest.read  # the requests, as the key holders read them
    monkeypatch.setattr(SumRequest, "read", lambda *a: seen.append(real(*a)) or seen[-1])
    x = rng.normal(0, 1e-4, (13, 20))
    x[4] = 50
    for _ in range(3):
        result = run(x, rule, min_clients=3).weights.unboxed()
        assert np.abs(result).max() < 5e-4
    buckets = [list(weights) for weights in seen[-1].rows()[0]]
    assert len(set().union(*buckets)) == sum(map(len, buckets))
    assert len(buckets) >= 3
    assert min(map(len, buckets)) >= 3
    assert len({request.entries["row"].tobytes() for request in seen}) > 1
    if type(rule) is rules.CoordinateMedian:
        means = [x[bucket].mean(0) for bucket in buckets]
        np.testing.assert_allclose(result, np.median(means, 0), atol=1.4e-5)


@pytest.mark.parametrize(
    ("rule", "crafted", "degree"),
    [
        (rules.FLTrust(ROOT / 100), ROOT / 6400, 1),
        (rules.GeometricMedian(), 0, 19),
        (rules.NormClip(0.01), 0, 1),
        (rules.CentredClipping(0.005), 0, 1),
    ],
    ids=["FLTrust", "GeometricMedian", "NormClip", "CentredClipping"],
)
def test_no_one_update_fails_the_round_by_dwarfing_the_rest(rng, rule, crafted, degree):
    x, options = rng.normal(0, 8, (21, 12)), {"degrees": [degree] + [1] * 20, "min_clients": 2}
    x[0] = crafted
    largest, second = np.sort(unrounded(x, rule, **options).coefficients)[:-3:-1]
    assert largest / second == pytest.approx(2, rel=1e-3)
    result = run(x, rule, **options)
    largest, second = np.sort(result.coefficients)[:-3:-1]
    assert largest <= 2.001 * second
    assert np.abs(result.weights.unboxed() - result.coefficients @ x).max() <= result.error_bound
    assert type(rule) is not rules.GeometricMedian or result.coefficients.sum() == pytest.approx(1)


def test_a_rule_of_ones_own():
    def drop_the_furthest(gram):
        keep = np.ones(len(gram))
        keep[gram.squared_distances.sum(axis=1).argmax()] = 0
        return keep / keep.sum()

    result = run(np.array([[1.0], [40], [2]]), drop_the_furthest, min_clients=2)
    assert result.weights.unboxed() == pytest.approx([1.5], abs=2e-5)


@pytest.mark.parametrize("plaintext", [False, True])
@pytest.mark.parametrize(
    ("coefficients", "match"),
    [
        ([1, -0.1, 1], "non-negative"),
        ([1, np.nan, 1], "non-negative"),
        ([30, 30, 30], "64"),
        ([1, 0, 0], "only 1"),
        ([0, 0, 0], "only 0"),
    ],
)
def test_an_unsafe_answer_releases_nothing(coefficients, match, plaintext):
    with pytest.raises(RoundError, match=match):
        run(np.eye(3), lambda gram: coefficients, min_clients=2, plaintext=plaintext)


def test_a_rule_on_norms_gets_no_distances():
    class Nosy(rules.Rule):
        norms_only = True

        def __call__(self, gram):
            assert np.isnan(gram.matrix[0, 1])
            return gram.squared_distances[0]

    with pytest.raises(UsageError, match="norms_only"):
        run(np.eye(3), Nosy())


@pytest.mark.parametrize(
    ("rule", "min_clients", "needed"),
    [
        (rules.Krum(1), 1, 5),
        (rules.MultiKrum(2), 2, 7),
        (rules.MultiKrum(1), 6, 7),
        (rules.MultiKrum(1, 6), 2, 7),
        (rules.CoordinateMedian(1), 3, 9),
        (rules.TrimmedMean(2), 1, 5),
        (rules.Bulyan(1), 1, 7),
        (rules.Bulyan(1), 2, 8),
        (rules.NormClip(f=2), 2, 5),
        (rules.NearestNeighbourMixing(1, then=rules.Krum(1)), 2, 5),
        (rules.NearestNeighbourMixing(1, then=rules.Bulyan(1)), 2, 14),
    ],
    ids=repr,
)
def test_too_few_clients_are_refused_before_anyone_encrypts(monkeypatch, rule, min_clients, needed):
    x = case(0, needed)
    assert run(x, rule, min_clients=min_clients).selected
    monkeypatch.setattr("secagg.Client.upload", None)
    with pytest.raises(UsageError, match=f"at least {needed} clients.*add clients"):
        run(x[1:], rule, min_clients=min_clients)


def test_impossible_rules_name_the_remedy():
    with pytest.raises(UsageError, match="min_clients=1"):
        aggregate(list(case(0)), rule=rules.Krum(1))
    with pytest.raises(UsageError, match="raise m"):
        aggregate(list(case(0)), rule=rules.MultiKrum(1, 1))
    for make in (
        lambda: rules.Krum(-1),
        lambda: rules.NormClip(0),
        lambda: rules.NormClip(1, 1),
        lambda: rules.NormBound(factor=0.5),
    ):
        with pytest.raises(UsageError):
            make()


ONES = [[1.0]] * 2


MISUSES = {
    "must define __call__": lambda: rules.Rule()(rules.Gram.of(ONES)),
    "one coefficient for each": lambda: secagg.aggregate(ONES, rule=len, plaintext=True),
    "needs a root update": lambda: rules.FLTrust(None),
    "Gram matrix with a root": lambda: rules.FLTrust([1.0])(rules.Gram.of(ONES)),
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse_is_refused_with_its_cause(words):
    with pytest.raises(UsageError, match=words):
        MISUSES[words]()
