"""Values of very unlike sizes in one round: statistics, and masks."""

import re

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from support import Parties, mean64, refused

from secagg import Weights, aggregate, rules
from secagg.errors import LimitWarning, RangeError, UsageError

TABLE = load_breast_cancer().data
PARTS = np.array_split(TABLE, 3)
BY_COLUMN = [
    {
        f"{name} {k}": (part[:, k] ** power).sum()
        for name, power in (("sum", 1), ("square", 2))
        for k in range(30)
    }
    for part in PARTS
]
TIGHTEST = {name: max(abs(update[name]) for update in BY_COLUMN) for name in BY_COLUMN[0]}


@pytest.mark.parametrize(("bound", "rtol"), [(None, 1e-12), (TIGHTEST, 2e-5)], ids=["own", "given"])
def test_sums_of_unlike_sizes_give_every_variance(bound, rtol):
    total = aggregate(BY_COLUMN, rule=rules.Sum(), bound=bound).weights
    n = len(TABLE)
    variances = [total[f"square {k}"] / n - (total[f"sum {k}"] / n) ** 2 for k in range(30)]
    np.testing.assert_allclose(variances, TABLE.var(axis=0), rtol=rtol)


def test_a_bound_that_swamps_a_sum_is_an_error_with_one_that_does_not():
    updates = [{name: each[name] for name in ("square 14", "square 23")} for each in BY_COLUMN]
    bounds = dict.fromkeys(updates[0], TIGHTEST["square 23"])
    with pytest.raises(RangeError, match=r"swamp .* 'square 14'; leave out bound=") as caught:
        aggregate(updates, rule=rules.Sum(), bound=bounds)
    bounds[caught.value.tensor] = float(re.search("bound= to (.*)", str(caught.value))[1])
    total = aggregate(updates, rule=rules.Sum(), bound=bounds).weights
    assert total["square 14"] == pytest.approx((TABLE[:, 14] ** 2).sum(), rel=1e-6)


def test_small_sums_beside_large_ones_in_one_tensor_need_the_rounds_own_ranges():
    updates = [{"squares": (part**2).sum(0)} for part in PARTS]
    options = {"rule": rules.Sum(), "bound": max(each["squares"].max() for each in updates)}
    for start in (
        lambda: aggregate(updates, **options),
        lambda: Parties(updates[0], **options).upload(0, updates[0]),
    ):
        with pytest.raises(RangeError, match=r"swamp .* 'squares'; leave out bound=.* ranges$"):
            start()
    total = Parties(updates[0], rule=rules.Sum()).send(updates).finish().weights
    np.testing.assert_allclose(total["squares"], (TABLE**2).sum(0), rtol=1e-14)


def test_a_small_mean_beside_a_large_one_is_exact_and_zeros_are_never_swamped():
    update = {"large": [50.0], "small": [1e-7], "zeros": [0.0]}
    assert aggregate([update] * 3).weights == Weights(update)
    sparse = [{"counts": np.r_[np.zeros(99), 50], "zeros": [0.0]}] * 3
    total = aggregate(sparse, rule=rules.Sum(), bound=64).weights
    assert total["counts"].tolist() == [0] * 99 + [pytest.approx(150)]


@pytest.mark.parametrize("plaintext", [False, True])
def test_each_tensor_has_the_precision_of_its_own_bound(rng, plaintext):
    bounds = {"a": 1e9, "b": 1e-9, "c": 64}  # the last is the default
    reference = {name: rng.uniform(-b, b, 150_000) for name, b in bounds.items()}
    updates = [
        {n: reference[n] + rng.uniform(-b, b, 150_000) for n, b in bounds.items()} for _ in "123"
    ]
    options = {"degrees": [1, 2, 3], "plaintext": plaintext}
    result = aggregate(updates, bound={"a": 1e9, "b": 1e-9}, reference=reference, **options)
    for name, bound in bounds.items():
        error = abs(result.weights[name] - mean64(updates, name, [1, 2, 3])).max()
        assert error <= min(2.2 * 2**-26 * bound, result.error_bound)


def test_each_tensor_is_held_to_its_own_bound():
    updates, options = [{"a": [5.0], "b": [5.0]}] * 2, {"bound": {"b": 2}}
    with pytest.raises(RangeError, match="'b' has a value beyond ±2"):
        aggregate(updates, **options)
    with pytest.warns(LimitWarning, match="values of 'b' in"):
        result = aggregate(updates, clip=True, **options)
    assert [*result.weights["a"], *result.weights["b"]] == pytest.approx([5, 2], abs=1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bound": {"A": 1}}, "bound has 'A', and the model has no such tensor"),
        ({"bound": {"a": 0}}, "the bound of 'a' must be a positive number"),
        ({"bound": {"a": "1"}}, "the bound of 'a' must be a positive number"),
        ({"bound": {"1": 1, -1: 2}}, "two values for tensor '1'"),
        ({"bound": {0: 2}}, "bound has 0, and the model has no such"),
    ],
)
def test_a_bad_mapping_of_bounds_is_refused(options, words):
    with pytest.raises(UsageError, match=words) as caught:
        aggregate([{"a": [1.0], "1": [1.0]}] * 2, **options)
    assert caught.value.option == "bound"


def test_a_client_keeps_to_its_own_bounds():
    parties = Parties({"a": [0.0], "b": [0.0]}, bound={"b": 2})
    with refused("policy", "bounds tensor 'b' by 2, and this party's configuration by 64"):
        parties.client(0, bound=64)


def causal(low, high, dtype):
    return np.where(np.tri(20, dtype=bool), high, low).astype(dtype)


MASKS = {
    "-inf": causal(-np.inf, 0, "f4"),
    "-1e9": causal(-1e9, 0, "f4"),
    "the least float": causal(np.finfo("f4").min, 0, "f4"),
    "half": causal(-np.inf, 0, "f2"),
    "zeros and ones": causal(0, 1, "f4"),
    "one number": np.float32(-1e4),
}


@pytest.mark.parametrize(
    "options", [{}, {"bound": 64}, {"rule": rules.NormBound(9)}], ids=["linear", "bound", "robust"]
)
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_comes_back_unchanged_and_costs_no_precision(kind_of_round, options, mask):
    def run(**more):
        updates = [{"w": np.float32([k, 1])} | more for k in (1, 2, 3)]
        reference = {"w": np.float32([0, 0])} | more
        return aggregate(updates, reference=reference, **options, **kind_of_round)

    result = run(mask=mask)
    assert result.weights["mask"].tobytes() == mask.tobytes()
    assert result.weights["w"] == pytest.approx([2, 1], abs=result.error_bound)
    assert result.error_bound == pytest.approx(run().error_bound, rel=0.2)


def test_a_mask_that_trains_keeps_its_infinities_and_moves(kind_of_round):
    updates = [{"bias": np.float32([-np.inf, k])} for k in (1, 3)]
    result = aggregate(updates, reference={"bias": np.float32([-np.inf, 0])}, **kind_of_round)
    assert result.weights["bias"].tolist() == [-np.inf, pytest.approx(2, abs=1e-5)]
    assert result.error_bound < 1e-5


def test_a_large_tensor_that_moves_counts_in_the_error_bound():
    updates = [np.float32([2**20 + k / 8]) for k in (0, 1)]
    result = aggregate(updates, reference=np.float32([2**20 - 1]))
    assert 0.06 < abs(float(result.weights[0][0]) - (2**20 + 1 / 16)) <= result.error_bound


def test_a_move_that_the_cast_takes_back_counts_too(kind_of_round):
    start = np.float16([1e4])
    result = aggregate([start, start, start + 8], reference=start, **kind_of_round)
    assert result.weights[0] == start
    assert result.error_bound >= 8 / 3


@pytest.mark.parametrize("options", [{}, {"bound": 64, "clip": True}], ids=["default", "clip"])
@pytest.mark.parametrize(
    "mask",
    [[0.0, 0.0], [np.inf, 0.0], [-np.inf, -np.inf], [np.nan, 0.0], [-np.inf, np.nan]],
    ids=str,
)
def test_another_infinity_than_the_references_is_refused(mask, options):
    reference = {"mask": [-np.inf, 0.0]}
    with pytest.raises(RangeError, match="in update 1, tensor 'mask' holds NaN or infinity"):
        aggregate([reference, {"mask": mask}], reference=reference, **options)


def test_without_a_reference_a_mask_is_told_to_get_one():
    with pytest.raises(RangeError, match="if it is a mask, pass a reference="):
        aggregate([[-np.inf]] * 2)


@pytest.mark.parametrize("reference", [{"w": [np.nan]}, {"running_mean": [np.inf]}], ids=str)
def test_only_a_parameter_of_the_reference_may_be_infinite(reference):
    with pytest.raises(RangeError, match="of the reference holds NaN"):
        aggregate([reference] * 2, reference=reference)


def test_clients_get_the_mask_back_too():
    reference = Weights({"w": [0.0], "mask": MASKS["-inf"]})
    updates = [{"w": [k], "mask": MASKS["-inf"]} for k in (1.0, 2.0, 3.0)]
    parties = Parties(reference, reference=reference)
    parties.send(updates).finish()
    result = parties.client(0).result(parties.aggregator.release())
    assert result["mask"].tobytes() == MASKS["-inf"].tobytes()
