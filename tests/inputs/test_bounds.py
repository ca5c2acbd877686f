"""Values of very unlike sizes in one round: statistics, and masks."""

import warnings

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer
from support import Parties, mean64, refused

from secagg import Weights, aggregate, rules
from secagg.errors import LimitWarning, PrecisionWarning, RangeError, UsageError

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


def test_a_bound_for_each_name_gives_every_variance():
    total = aggregate(BY_COLUMN, rule=rules.Sum(), bound=TIGHTEST).weights
    n = len(TABLE)
    variances = [total[f"square {k}"] / n - (total[f"sum {k}"] / n) ** 2 for k in range(30)]
    np.testing.assert_allclose(variances, TABLE.var(axis=0), rtol=2e-5)


def test_under_one_bound_a_warning_names_each_swamped_sum():
    with pytest.warns(PrecisionWarning, match="its own bound=") as caught:
        result = aggregate(BY_COLUMN, rule=rules.Sum(), bound=max(TIGHTEST.values()))
    [message] = (str(warning.message) for warning in caught)
    exact = {name: sum(update[name] for update in BY_COLUMN) for name in TIGHTEST}
    wrong = [name for name in exact if abs(result.weights[name] / exact[name] - 1) > 0.012]
    assert len(wrong) > 9
    assert [name for name in wrong if repr(name) not in message] == []
    assert "'square 23'" not in message  # the largest


def test_small_sums_beside_large_ones_in_one_tensor_are_named():
    updates = [{"sums": part.sum(0), "squares": (part**2).sum(0)} for part in PARTS]
    bound = {name: max(update[name].max() for update in updates) for name in updates[0]}
    with pytest.warns(PrecisionWarning, match="swamps tensor 'squares'"):
        aggregate(updates, rule=rules.Sum(), bound=bound)
    parties = Parties(updates[0], rule=rules.Sum(), bound=bound["squares"]).send(updates)
    with pytest.warns(PrecisionWarning, match="swamps .*'squares'") as caught:
        assert parties.finish() is parties.finish()
    assert len(caught) == 1


def test_a_swamped_mean_is_named_and_zeros_are_not():
    updates = [{"large": [50.0], "small": [1e-7], "zeros": [0.0]}] * 3
    with pytest.warns(PrecisionWarning, match="swamps tensor 'small':"):
        aggregate(updates)
    sparse = [{"counts": np.r_[np.zeros(99), 50], "zeros": [0.0]}] * 3
    with warnings.catch_warnings(action="error"):
        aggregate(sparse, rule=rules.Sum())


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
        assert error <= min(1.02 * 2**-26 * bound, result.error_bound)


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


@pytest.mark.parametrize("rule", [None, rules.NormBound(9)])
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_mask_comes_back_unchanged_and_costs_no_precision(kind_of_round, rule, mask):
    def run(**more):
        updates = [{"w": np.float32([k, 1])} | more for k in (1, 2, 3)]
        reference = {"w": np.float32([0, 0])} | more
        return aggregate(updates, reference=reference, rule=rule, **kind_of_round)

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


@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize(
    "mask",
    [[0.0, 0.0], [np.inf, 0.0], [-np.inf, -np.inf], [np.nan, 0.0], [-np.inf, np.nan]],
    ids=str,
)
def test_another_infinity_than_the_references_is_refused(mask, clip):
    reference = {"mask": [-np.inf, 0.0]}
    with pytest.raises(RangeError, match="in update 1, tensor 'mask' holds NaN or infinity"):
        aggregate([reference, {"mask": mask}], reference=reference, clip=clip)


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
