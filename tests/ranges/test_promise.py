"""With no option, a mean is as exact as its dtype. The oracle is exact rational arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from support import Parties

import secagg
from secagg import rules
from secagg.errors import RangeError, RoundError, UsageError

pytestmark = pytest.mark.filterwarnings("error")

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
SIZES = {"small": 7, "large": 300, "frozen": 300}


def power_above(size):
    return 2.0 ** math.ceil(math.log2(size)) if size else 0.0


def exact_mean(arrays, weights, divisor=None):
    """Return Σ weight·array over the divisor, rounded once, to float64."""
    weights = list(map(Fraction, weights))
    divisor = sum(weights) if divisor is None else divisor
    columns = zip(*(array.astype(np.float64).tolist() for array in arrays), strict=True)
    sums = (sum(w * Fraction(x) for w, x in zip(weights, each, strict=True)) for each in columns)
    return np.array([float(total / divisor) for total in sums])


def last_place(values, dtype):
    info = ml_dtypes.finfo(dtype)
    powers = 2.0 ** np.floor(np.log2(np.maximum(np.abs(values), float(info.smallest_normal))))
    return powers * float(info.eps)


def drawn(seed, clients):
    """Return a reference or None, and updates that leave a tensor and some values as they are."""
    rng = np.random.default_rng(seed)
    dtype, has_reference = DTYPES[seed % 4], seed // 4 % 2
    reference, changes = {}, {}
    for name, size in SIZES.items():
        scale = 10 ** rng.uniform(*((-3, 3) if dtype is np.float16 else (-20, 20)))
        reference[name] = (rng.normal(0, scale, size) * has_reference).astype(dtype)
        change = scale * 10 ** rng.uniform(-2 if np.dtype(dtype).itemsize == 2 else -6, 0.5)
        changes[name] = change * (name != "frozen") * (np.arange(size) % 5 > 0)
    updates = [
        {
            name: (old + rng.normal(0, 1, old.size) * changes[name] * factor).astype(dtype)
            for name, old in reference.items()
        }
        for factor in 10 ** rng.uniform(-1, 0, clients)
    ]
    return reference if has_reference else None, updates


def require_promise(result, reference, stated, sent, degrees, *, blurs=False):
    """`stated` are the updates that have set the ranges, and `sent` those that are in the mean."""
    for name, got in result.weights.items():
        arrays, dtype = [update[name] for update in sent], got.dtype
        old = np.zeros(got.size, dtype) if reference is None else reference[name]
        everything = np.array([old, *(update[name] for update in stated)], np.float64)
        magnitude = power_above(np.abs(everything).max())
        change = power_above(np.abs(everything - everything[0]).max())
        precision = 2.0**-49 if dtype == np.float64 else 2.0**-24
        promised = min(precision * magnitude, 2.0**-14 * change)
        exact = exact_mean(arrays, degrees)
        allowed = promised + 0.501 * last_place(np.abs(exact) + promised, dtype)
        if blurs:
            allowed += exact_mean([last_place(x.astype("f8"), dtype) / 2 for x in arrays], degrees)
        errors = np.abs(got.astype(np.float64) - exact)
        assert (errors <= allowed).all(), name
        assert blurs or errors.max() <= result.error_bound, name
        is_unchanged = np.all([array == old for array in arrays], axis=0)
        assert is_unchanged.any()
        assert (
            got[is_unchanged].tobytes()
            == (old + 0 if reference is None else old)[is_unchanged].tobytes()
        )


@pytest.mark.parametrize("seed", range(48))
def test_a_mean_keeps_the_promise_for_any_dtype_magnitude_and_sample_counts(seed):
    rng = np.random.default_rng([seed, 1])
    clients = int(rng.integers(2, 7))
    degrees = (2 ** rng.uniform(0, rng.choice([0, 10, 40]), clients)).astype(int).tolist()
    reference, updates = drawn(seed, clients)
    result = secagg.aggregate(updates, degrees=degrees, reference=reference, threads=1)
    require_promise(result, reference, updates, updates, degrees)


@pytest.mark.parametrize("seed", range(24))
def test_the_promise_holds_when_the_heaviest_clients_state_and_then_drop_out(seed):
    rng = np.random.default_rng([seed, 2])
    degrees = sorted(rng.integers(100, 200, 3).tolist() + rng.integers(200, 2000, 2).tolist())
    reference, updates = drawn(seed, 5)
    parties = Parties(updates[0], 5, 1, reference=reference, max_degree=10**6)
    clients = [parties.client(index) for index in range(5)]
    for client, update, degree in zip(clients, updates, degrees, strict=True):
        parties.deliver(client.statement(update, degree=degree))
    ranges, count = parties.aggregator.settle(parties.asks()), int(rng.integers(3, 6))
    for client, update, degree in list(zip(clients, updates, degrees, strict=True))[:count]:
        parties.deliver(client.upload(update, degree=degree, ranges=ranges))
    result = parties.finish()
    require_promise(result, reference, updates, updates[:count], degrees[:count], blurs=True)


def test_dropouts_cost_no_precision_where_nothing_is_blurred(rng):
    """Whole float32 values have no blur under these counts, so only the promise is allowed."""
    degrees = [100, 100, 100, 250, 250]
    updates = [
        {"w": rng.uniform(-1, 1, 4000).astype("f4") * (np.arange(4000) > 0)} for _ in degrees
    ]
    parties = Parties(updates[0], 5, 1, degrees=degrees)
    clients = [parties.client(index) for index in range(5)]
    for client, update in zip(clients, updates, strict=True):
        parties.deliver(client.statement(update))
    ranges = parties.aggregator.settle(parties.asks())
    for client, update in zip(clients[:3], updates, strict=False):
        parties.deliver(client.upload(update, ranges=ranges))
    result = parties.finish()
    require_promise(result, None, updates, updates[:3], degrees[:3])
    assert result.error_bound <= 2.0**-24 + 3 * 1.01 * 2.0**-25  # the noise, a cast and any blur


@pytest.mark.parametrize("seed", range(8))
def test_a_sum_has_the_precision_of_float64(seed):
    rng = np.random.default_rng([seed, 3])
    sizes = 10 ** rng.uniform(-20, 20, 50)  # statistics of unlike sizes, in one small tensor
    scale = 10 ** rng.uniform(-20, 20)
    updates = [
        {"small": rng.normal(0, 1, 50) * sizes, "large": rng.normal(0, scale, 2**14 + 1)}
        for _ in range(3)
    ]
    result = secagg.aggregate(updates, rule=rules.Sum(), threads=1).weights
    small = exact_mean([update["small"] for update in updates], [1] * 3, 1)
    np.testing.assert_allclose(result["small"], small, rtol=2.0**-50, atol=2.0**-119)
    large = np.array([update["large"] for update in updates])
    exact = np.array(list(map(math.fsum, large.T)))
    assert np.abs(result["large"] - exact).max() <= 3 * 2.0**-49 * np.abs(large).max()


@pytest.mark.parametrize("options", [{}, {"bound": 1.0}, {"rule": rules.GeometricMedian()}])
@pytest.mark.parametrize("has_reference", [False, True])
def test_second_moments_stay_positive_and_zeros_stay_zero(rng, options, has_reference):
    is_zero = np.arange(5000) % 9 == 0
    moments = [(rng.normal(0, 0.1, 5000) ** 6 * ~is_zero).astype("f4") for _ in range(5)]
    reference = np.full(5000, 1e-3, "f4") if has_reference else None
    result = secagg.aggregate(moments, reference=reference, **options).weights.unboxed()
    assert result.min() == 0
    assert not result[is_zero].any()


ROBUST = [
    rules.GeometricMedian(),
    rules.MultiKrum(1),
    rules.NormClip(),
    rules.CentredClipping(),
    rules.CoordinateMedian(1),
]


@pytest.mark.parametrize("rule", ROBUST, ids=repr)
@pytest.mark.parametrize("exponent", [-20, -6, 20])
def test_a_robust_rule_is_precise_at_any_magnitude(rule, exponent):
    rng, scale = np.random.default_rng(exponent + 20), 10.0**exponent
    reference = {name: rng.normal(0, 100 * scale, 2000).astype("f4") for name in ("w", "frozen")}
    is_touched = np.arange(2000) >= 100
    updates = [
        reference | {"w": (reference["w"] + rng.normal(0, scale, 2000) * is_touched).astype("f4")}
        for _ in range(6)
    ]
    result = secagg.aggregate(updates, reference=reference, rule=rule, threads=1)
    assert result.weights["frozen"].tobytes() == reference["frozen"].tobytes()
    assert result.weights["w"][:100].tobytes() == reference["w"][:100].tobytes()
    assert result.error_bound < 1e-4 * scale
    if not isinstance(rule, rules.CoordinateMedian):
        changes = np.array([update["w"].astype("f8") - reference["w"] for update in updates])
        exact = reference["w"] + result.coefficients @ changes
        assert np.abs(result.weights["w"] - exact).max() <= result.error_bound


@pytest.mark.parametrize("factor", [1, 30, 200, 300, 1e4, 1e30])
@pytest.mark.parametrize("clients", [5, 7], ids=["the rule needs it", "the rule can spare it"])
def test_a_hostile_client_blurs_a_robust_round_by_256_times_at_most(rng, factor, clients):
    updates = [rng.normal(0, 1e-3, 3000) for _ in range(clients)]
    median = np.median(np.linalg.norm(updates, axis=1))
    updates[2] = updates[2] * factor
    result = secagg.aggregate(updates, reference=np.zeros(3000), rule=rules.MultiKrum(1))
    assert factor == 1 or 2 not in result.selected
    assert (2 in result.rejected) == (factor > 1000 and clients == 7)
    # The limit has room for a blur, and is a power of two. The bound is twice 8.1 deviations.
    limit = 3 * median * min(1.1 * factor, 256)
    assert result.error_bound < 2 * 8.2 * 2.0**-26 * limit * np.linalg.norm(result.coefficients)
    exact = result.coefficients @ np.array(updates)
    assert np.abs(result.weights.unboxed() - exact).max() <= result.error_bound


def test_a_hostile_minority_cannot_shrink_the_limit(rng):
    updates = [rng.normal(0, size, 300) for size in (1, 1, 1, 1, 1e-30, 0, 0)]
    result = secagg.aggregate(updates, reference=np.zeros(300), rule=rules.MultiKrum(1))
    assert not result.rejected


@pytest.mark.parametrize("rule", [rules.GeometricMedian(), rules.NormClip()], ids=repr)
def test_whole_models_with_no_reference_are_right_or_ask_for_one(rng, rule):
    model = rng.normal(0, 0.05, 50_000).astype("f4")
    near = [model + rng.normal(0, 1e-6, model.size).astype("f4") for _ in range(5)]
    with pytest.raises(RoundError, match="pass the model that they came from as reference="):
        secagg.aggregate(near, rule=rule)
    for updates, reference in (near, model), ([model + 1e3 * (x - model) for x in near], None):
        result = secagg.aggregate(updates, rule=rule, reference=reference)
        base = 0 if reference is None else model
        exact = base + result.coefficients @ (np.array(updates, "f8") - base)
        error = np.linalg.norm(result.weights.unboxed() - exact)
        assert error < 0.005 * np.linalg.norm(exact - model)


def test_a_slow_body_keeps_its_changes_beside_a_fast_head(rng):
    first = {"body": rng.normal(0, 0.02, 4000).astype("f4"), "head": np.zeros(500, "f4")}
    sizes = {"body": 1e-6, "head": 1e-2}
    updates = [
        {
            name: (old + rng.normal(0, sizes[name], old.size)).astype("f4")
            for name, old in first.items()
        }
        for _ in range(5)
    ]
    exact = exact_mean([update["body"] for update in updates], [1] * 5)
    body = secagg.aggregate(updates, reference=first).weights["body"]
    assert np.linalg.norm(body - exact) < 1.1 * np.linalg.norm(exact.astype("f4") - exact)
    with pytest.raises(RangeError, match=r"swamp.* 'body'; leave out bound=.* to 1e-05$"):
        secagg.aggregate(updates, reference=first, bound=64)
    body = secagg.aggregate(updates, reference=first, bound={"body": 1e-5}).weights["body"]
    assert np.linalg.norm(body - exact) < 1.1 * np.linalg.norm(exact.astype("f4") - exact)


def test_a_hessian_of_raw_columns_is_right_and_a_raised_bound_is_an_error(rng):
    tables = [rng.normal([1, 5e4, 60, 0.01], [0, 2e4, 10, 0.003], (500, 4)) for _ in range(4)]
    hessians = [table.T @ table for table in tables]
    total = secagg.aggregate(hessians, rule=rules.Sum()).weights.unboxed()
    np.testing.assert_allclose(total, sum(hessians), rtol=1e-15)
    with pytest.raises(RangeError, match=r"swamp.*leave out bound="):
        secagg.aggregate(hessians, rule=rules.Sum(), bound=1e13)


@pytest.mark.parametrize("size", [3, 300])
def test_a_change_beyond_every_range_is_an_error_that_names_its_tensor(size):
    updates = [{"w": np.full(size, 1e22)}] * 2
    with pytest.raises(RangeError, match=r"tensor 'w' has a value beyond.*pass reference="):
        secagg.aggregate(updates)
    assert secagg.aggregate(updates, reference=updates[0]).weights == secagg.Weights(updates[0])


def test_too_few_bits_are_an_error_that_gives_enough(rng):
    updates = [rng.normal(0, 1, 100).astype("f4") for _ in range(15)]
    with pytest.raises(UsageError, match=r"swamp.*raise bits= to 7"):
        secagg.aggregate(updates, bits=6)
    assert secagg.aggregate(updates, bits=7).error_bound <= 4 / 4


def test_an_outvoted_client_cannot_bury_whole_models_unnoticed(rng):
    model = rng.normal(0, 1, 5000)
    updates = [model + rng.normal(0, 2e-3, model.size) for _ in range(6)]
    assert secagg.aggregate(updates, rule=rules.MultiKrum(1)).error_bound < 1e-4
    with pytest.raises(RoundError, match="reference="):
        secagg.aggregate([*updates, 200 * model], rule=rules.MultiKrum(1))


def test_equal_updates_need_no_reference(rng):
    model = rng.normal(0, 1, 20_000)
    result = secagg.aggregate([model] * 4 + [-model], rule=rules.MultiKrum(1))
    assert np.abs(result.weights.unboxed() - model).max() <= result.error_bound < 1e-4
