"""What rounds give under any committee, against NumPy in float64 and Python's integers."""

import tracemalloc
import warnings
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from committee import ROBUST, Committee
from support import mean64, seeded

from secagg import Weights, aggregate, rules
from secagg.errors import PrecisionWarning, RangeError, UsageError
from secagg.protocol import weighing
from secagg.roles.aggregator import gram_exchange

pytestmark = pytest.mark.filterwarnings("ignore::secagg.errors.PrecisionWarning")
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def drawn_committee(rng, seed, robust):
    """Return k, c, the holders that make no offer, and as many as may die after theirs."""
    k = [1, 32][seed] if seed < 2 else int(rng.integers(2, 9))
    c = int(rng.integers((k + 1) // 2 if robust else k))
    fewest = max((k + c) // 2 + 1, (2 if robust else 1) * c + 1)
    offers = int(rng.integers(fewest, k + 1))
    indices = rng.permutation(k).tolist()
    return k, c, indices[offers:], indices[fewest:offers]


@seeded(24)
def test_a_linear_rounds_error_bound_holds(seed):
    rng = np.random.default_rng(seed)
    k, c, absent, dead = drawn_committee(rng, seed, robust=False)
    n, bound = int(rng.integers(2, 12)), float(2.0 ** rng.integers(-6, 12) * rng.choice([1, 1.5]))
    degrees = rng.integers(1, rng.choice([2, 10, 900]), n).tolist()
    options = [
        {"degrees": degrees},
        {"max_degree": 2 ** int(rng.integers(10, 41))},
        {"rule": rules.Sum()},
    ][seed % 3]
    edges = np.resize([bound, -bound, 0, np.nan, np.nan], 5000)  # the same for every client
    values = np.where(np.isnan(edges), rng.uniform(-bound, bound, (n, 5000)), edges)
    updates = [{"w": row.astype(FLOATS[seed % 4])} for row in values]
    senders = sorted(rng.permutation(n)[: rng.integers(2, n + 1)])
    options |= {"bound": bound if seed % 8 < 4 else None, "min_clients": 2, "allow_dominance": True}
    parties = Committee(updates[0], n, k, absent=absent, colluding=c, **options)
    stated = degrees if "max_degree" in options else None
    parties.ready(updates, stated)  # the others drop out after their statements
    parties.send((u if s in senders else None for s, u in enumerate(updates)), stated)
    result, sent = parties.finish(dead), [updates[index] for index in senders]
    exact = mean64(sent, "w", [degrees[index] for index in senders])
    exact = mean64(sent, "w") * len(sent) if "rule" in options else exact
    assert np.abs(result.weights["w"].astype(float) - exact).max() <= result.error_bound
    assert parties.client(0).result(parties.aggregator.release()) == result.weights
    assert result.selected == senders


@seeded(12)
def test_a_robust_rounds_error_bound_holds(seed):
    rng = np.random.default_rng(seed)
    k, c, absent, dead = drawn_committee(rng, seed, robust=True)
    rule = [rules.GeometricMedian(), rules.NormClip(), rules.MultiKrum(1)][seed % 3]
    n, limit = int(rng.integers(5, 9)), float(2.0 ** rng.integers(-2, 9))
    values = rng.normal(size=(n, 5000))
    values *= limit * rng.uniform(0.3, 0.99, (n, 1)) / np.linalg.norm(values, axis=1)[:, None]
    updates = [{"w": row.astype(FLOATS[seed % 4])} for row in values]
    options = {"rule": rule, "degrees": rng.integers(1, 50, n).tolist()}
    options["max_norm"] = limit if seed % 2 else None
    parties = Committee(updates[0], n, k, absent=absent, colluding=c, min_clients=3, **options)
    senders = rng.permutation(n)[: rng.integers(5, n + 1)]
    parties.ready(updates)
    result = parties.send(u if s in senders else None for s, u in enumerate(updates)).finish(dead)
    exact = result.coefficients @ np.array([update["w"] for update in updates], float)
    assert np.abs(result.weights["w"].astype(float) - exact).max() <= result.error_bound
    assert result.rejected == {}


def test_the_error_bounds_are_the_designs_and_are_not_loose(rng):
    """Half of each bound is for the values that become zero, since they are within the noise."""
    update = rng.uniform(-64, 64, 50_000)
    result = aggregate([update, update], key_holders=1, bound=64)
    assert result.error_bound == pytest.approx(2 * 0.505 * 64 / (15 / 32 * 2**27), rel=1e-3)
    assert 0.48 < np.abs(result.weights.unboxed() - update).max() / result.error_bound <= 1
    update /= 100
    around_zero = {"reference": 0 * update, "max_norm": 256}
    result = aggregate([update] * 4, key_holders=1, rule=rules.NormClip(256.0), **around_zero)
    assert result.error_bound == pytest.approx(2 * 1.2e-7 * 256 / 2, rel=0.01)
    noise = (result.weights.unboxed() - update).std()
    assert 2 * 8.1 * noise == pytest.approx(result.error_bound, rel=0.02)


@pytest.mark.parametrize(
    ("cap", "bound", "error"),
    [(1000, 64, 2e-6), (2**27, 64, 2e-6), (2**40, 64, 2e-6), (2**40, None, 1e-18)],
)
def test_stated_sample_counts_cost_no_precision(cap, bound, error):
    """The counts are far below their cap, so a scale that was fixed by the cap would lose them."""
    update = {"w": np.full(300, 2e-4), "running_var": np.array([2.0**40, 1e-9]), "n": [-(2**40)]}
    result = Committee(update, 8, max_degree=cap, bound=bound).send([update] * 8, [1] * 8).finish()
    assert np.abs(result.weights["w"] - 2e-4).max() <= result.error_bound < error
    assert result.weights["running_var"] == pytest.approx([2.0**40, 1e-9], abs=0, rel=1e-15)
    assert result.weights["n"] == [-(2**40)]


def test_a_blurred_integer_rounds_back_to_itself():
    update = Weights(np.full(100_000, 2**39 + 1))
    parties = Committee(update, 1, max_degree=9, min_clients=1).send([update], [3])
    assert (parties.finish().weights[0] == 2**39 + 1).all()


@pytest.mark.parametrize("bound", [None, 64])
def test_the_error_bound_holds_where_a_step_is_finer_than_a_float(rng, bound):
    x, degrees = rng.uniform(-57, 57, 500), [2**40 - 1, 2**40 - 7]
    updates = [x, rng.normal(-x, 1e-3)]
    parties = Committee(x, 2, min_clients=2, max_degree=2**40, bound=bound).send(updates, degrees)
    result, exactly = parties.finish(), np.vectorize(Fraction, [object])
    exact = sum(exactly(x) * d for x, d in zip(updates, degrees, strict=True)) / sum(degrees)
    assert np.abs(exactly(result.weights.unboxed()) - exact).max() <= result.error_bound < 1e-12


@pytest.mark.parametrize("engine", [pytest.param("seal", marks=pytest.mark.slow), "native"])
def test_keys_of_three_polynomials_with_both_groups_buckets_and_a_root(rng, engine):
    """An iterator gets a roster of 256."""
    updates = [{"w": rng.normal(1, 0.1, 20_000), "running_mean": np.ones(2)} for _ in range(5)]
    for then in (rules.FLTrust(updates[0]), rules.TrimmedMean(1)):
        options = {"rule": rules.NearestNeighbourMixing(1, then=then), "min_clients": 1}
        result = aggregate(iter(updates), engine=engine, **options)
        exact = aggregate(updates, plaintext=True, **options).weights
        assert np.abs(result.weights["w"] - exact["w"]).max() <= result.error_bound + 1e-6
        assert result.weights["running_mean"] == pytest.approx([1, 1], abs=1e-4)


def test_a_client_with_another_engine_computes_the_same_bits(rng):
    """The result is the next round's reference, and each party chooses its own engine."""
    updates = list(rng.normal(0, 1e-3, (3, 4096)))
    parties = Committee(updates[0], bound=8).send(updates)
    result = parties.finish()
    assert parties.client(0, engine="seal").result(parties.aggregator.release()) == result.weights


def test_a_sum_is_exact_on_integers_of_several_segments():
    update = {"big": np.arange(-90_000, 1) + 2**40, "w": [0.5]}
    total = aggregate([update] * 7, rule=rules.Sum()).weights
    np.testing.assert_array_equal(total["big"], 7 * update["big"])


@pytest.mark.parametrize("clients", [7, 33, 1024], ids=["rank 1", "rank 2", "rank 7"])
def test_the_gram_matrix_equals_pythons_integers(rng, monkeypatch, clients):
    entries, real = [], gram_exchange.GramExchange._entries
    monkeypatch.setattr(
        gram_exchange.GramExchange, "_entries", lambda *a: entries.append(real(*a)) or entries[0]
    )
    updates = list(rng.normal(0, 0.07, (7, 9000)))
    parties = Committee(updates[0], clients, 7, min_clients=7, **ROBUST)
    parties.send(updates).handed_over()
    phases = np.array([parties.phases(index, parties.scheme.blocks[0]) for index in range(7)])
    noise = phases[:, :9000].astype(float) - np.array(updates) * 2**33
    assert noise.std() == pytest.approx(2**10, rel=0.02)
    result = parties.finish()
    error = result.weights.unboxed() - result.coefficients[:7] @ updates
    assert (result.rejected, np.abs(error).max() <= result.error_bound) == ({}, True)
    exact = (phases @ phases.T)[np.tril_indices(7)]
    assert entries[0][:, :28].tolist() == [(exact % int(p)).tolist() for p in gram_exchange.MODULI]


@pytest.mark.parametrize("options", [{}, ROBUST], ids=["linear", "robust"])
def test_a_key_holders_traffic_does_not_depend_on_the_model(options):
    def traffic(model):
        parties, sizes = Committee(model, reference=0 * model, **options).send([model] * 3), []
        parties.aggregator.close()
        while parties.aggregator.result is None:
            sizes += [
                sum(map(len, parties.aggregator.request(h))) for h in parties.aggregator.panel
            ]
            parties.exchange()
        return len(parties.aggregator.proposal), sizes, len(parties.journals[0].writes[-1])

    small, large = np.ones(300, "f4"), {str(name): np.ones(3000, "f4") for name in range(100)}
    assert traffic(Weights(small) / 100) == traffic(Weights(large) / 100)


@pytest.mark.slow
def test_a_query_of_several_messages(rng):
    x = rng.normal(size=(60, 3))
    result = aggregate(list(x), rule=rules.NormClip(100.0))
    assert np.abs(result.weights.unboxed() - x.mean(0)).max() <= result.error_bound


@pytest.mark.parametrize(
    ("coefficients", "weights"),
    [
        ([0.25, 0.25, 0, 0.5], [1, 1, 0, 2]),
        ([3 / 517, 255 / 517, 254 / 517, 5 / 517], [3, 255, 254, 5]),
        ([0.5, 0.3, 0.5 / np.pi], [254, 152, 80]),  # a clipped update is rounded down
        ([0.5, 0.5 - 0.5 / np.pi, 0.5 / np.pi], [254, 173, 81]),  # a mean's go to the nearest
        ([0.9999, 0.0001], [2, 1]),
    ],
)
def test_weights_are_whole_and_keep_the_ratios_that_fit(coefficients, weights):
    applied = weighing.applied(np.array(coefficients), np.ones(len(weights)), 2)
    assert [Fraction(x / applied.max()).limit_denominator(255) for x in applied] == [
        Fraction(weight, max(weights)) for weight in weights
    ]
    assert applied.sum() == pytest.approx(sum(coefficients), abs=2 * max(coefficients) / 254)
    assert np.multiply(*weighing.whole(applied, 2)) == pytest.approx(applied, rel=1e-12)


def test_an_outliers_weight_is_rounded_down_without_a_warning(rng):
    updates = [*rng.normal(0, 1, (8, 50)), np.full(50, 0.0)]
    updates[8][0] = 2200
    options = {"rule": rules.GeometricMedian(), "max_norm": 4000}
    wanted = options["rule"](rules.Gram.of(updates))
    assert 0.5 < 255 * wanted[8] / wanted.max() < 1
    with warnings.catch_warnings(action="error"):
        assert aggregate(updates, **options).selected == list(range(8))


@pytest.mark.parametrize(
    ("count", "options", "match"),
    [
        (3, {"key_holders": 0}, "key_holders must be"),
        (3, {"key_holders": 33}, "key_holders must be"),
        (3, {"key_holders": True}, "key_holders must be"),
        (3, {"colluding": 2} | ROBUST, "needs 5 key holders, not 3"),
        (3, {"key_holders": 2, "colluding": 2}, "no honest one; raise key_holders=, or lower"),
        (3, {"key_holders": 2, "colluding": -1}, "colluding must be"),
        (3, {"key_holders": 2} | ROBUST, "needs 3 key holders, not 2; raise key_holders=, or"),
        (1025, ROBUST, "1 to 1,024 clients"),
        (4097, {}, "1 to 4,096 clients"),
    ],
)
def test_impossible_options_are_refused_before_anyone_encrypts(monkeypatch, count, options, match):
    monkeypatch.delattr("secagg.roles.ClientRole.upload")
    with pytest.raises(UsageError, match=match):
        aggregate([[1.0]] * count, **options)


@pytest.mark.parametrize("plaintext", [False, True])
def test_weights_that_are_too_coarse_for_the_sample_counts_warn(plaintext):
    updates = [[1.0]] * 2 + [[2.0]] * 28

    def mean(small):
        options = {"rule": rules.NormBound(100), "plaintext": plaintext}
        return aggregate(updates, degrees=[30_000] * 2 + [small] * 28, **options).weights.unboxed()

    with warnings.catch_warnings(action="error"):
        assert mean(230) == pytest.approx([1 + 6440 / 66_440], abs=3e-3)
    with pytest.warns(PrecisionWarning, match="too uneven.*Result.coefficients"):
        mean(50)


def test_sample_counts_that_would_cost_precision_are_refused():
    with pytest.raises(UsageError, match=r"up to 2\^39 at full precision; leave out bound=, lower"):
        Committee([0.0], 129, max_degree=2**40, bound=64)
    Committee([0.0], 129, max_degree=2**40)


@pytest.mark.parametrize(("k", "c"), [(1, 0), (2, 1), (6, 1), (7, 2), (32, 10)])
def test_the_default_collusion(k, c):
    assert Committee([0.0], k=k).opening.colluding == c


@pytest.mark.parametrize("threads", [1, 2])
def test_the_first_bad_update_is_named_on_any_threads(threads):
    updates = [[1.0], [2.0], [np.nan], [99.0], [3.0]]
    with pytest.raises(RangeError, match="update 2, tensor '0' holds NaN"):
        aggregate(updates, threads=threads)
    result = aggregate(updates, threads=threads, **ROBUST)
    assert list(result.rejected) == [2, 3]
    assert result.weights.unboxed() == pytest.approx([2], abs=0.01)


def test_a_client_holds_a_few_segments_whatever_the_model():
    update = Weights(np.ones(4_000_000, np.float32))
    parties = Committee(update, threads=1).ready([update] * 3)
    client, ranges = parties.client(0), parties.aggregator.ranges
    next(client.upload(update, ranges=ranges))  # loads the kernels
    tracemalloc.start()
    try:
        list(client.statement(update))
        assert 3 < sum(map(len, client.upload(update, ranges=ranges))) / 4_000_000 < 4
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()
