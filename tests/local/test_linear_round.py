"""`aggregate` under the mean and the sum, against NumPy in float64."""

import gc
import re
import threading
import weakref

import ml_dtypes
import numpy as np
import psutil
import pytest
from support import batchnorm_like, mean64, perturbed, seeded, verifying_bytes

from secagg import Weights, aggregate, rules
from secagg.errors import LimitWarning, MismatchError, RangeError, UsageError
from secagg.local import held

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


@pytest.mark.parametrize("engine", [pytest.param("seal", marks=pytest.mark.slow), "native"])
def test_a_model_with_resnets_ranges_averages_with_the_defaults(rng, engine):
    state = batchnorm_like(rng, 200_000)
    updates = [perturbed(state, rng) for _ in range(10)]
    result = aggregate(updates, engine=engine)
    error = np.abs(result.weights["conv.weight"] - mean64(updates, "conv.weight")).max()
    assert error <= result.error_bound < 2e-6
    for name in ("bn.running_mean", "bn.running_var"):
        np.testing.assert_allclose(result.weights[name], mean64(updates, name), rtol=2**-24)
    assert result.weights["bn.num_batches_tracked"] == np.rint(
        mean64(updates, "bn.num_batches_tracked")
    )
    assert result.upload_bytes <= 4.5 * result.weights.layout.size + 2 * verifying_bytes(10)
    assert (result.selected, result.rejected) == (list(range(10)), {})


@seeded(8)
def test_under_a_bound_the_error_bound_holds_for_any_roster_shapes_and_dtypes(seed):
    rng = np.random.default_rng(seed)
    n = [2, 200][seed] if seed < 2 else int(np.exp(rng.uniform(np.log(2), np.log(200))))
    bound, summing = float(2.0 ** rng.integers(-6, 12) * rng.choice([1, 1.5])), seed % 5 == 4
    degrees = (
        None if summing else rng.integers(1, rng.choice([2, 10, 900]), n) * rng.choice([1, 997])
    )
    shapes = [tuple(rng.integers(1, 18, rng.integers(0, 4))) for _ in range(3)]
    dtypes = [FLOATS[(seed + k * (seed % 3)) % 4] for k in range(3)]

    def tensor(shape, dtype):
        values = rng.uniform(-bound, bound, shape)
        edge = np.resize([bound, -bound, 0], shape)  # the same edge for every client
        return np.where(np.resize([1, 1, 1, 0, 0], shape), edge, values).astype(dtype)

    updates = [Weights(list(map(tensor, shapes, dtypes))) for _ in range(n)]
    rule = rules.Sum() if summing else None
    result = aggregate(updates, degrees=degrees, bound=bound, rule=rule)
    for name, values in result.weights.items():
        exact = mean64(updates, name, degrees) * (n if summing else 1)
        assert values.shape == updates[0][name].shape
        assert summing or values.dtype == updates[0][name].dtype
        assert np.abs(values.astype(float) - exact).max() <= result.error_bound


def test_sample_counts_weigh_and_a_reference_recentres(rng):
    reference = {"w": rng.normal(1e6, 1, 100), "n": np.array([2**50])}
    updates = [
        {"w": reference["w"] + rng.normal(size=100), "n": np.array([2**50 + k])}
        for k in (0, 10, 20)
    ]
    result = aggregate(updates, degrees=[600, 100, 300], reference=reference)
    assert (
        np.abs(result.weights["w"] - mean64(updates, "w", [6, 1, 3])).max()
        <= result.error_bound
        < 1e-6
    )
    assert result.weights["n"] == [2**50 + 7]
    assert result.coefficients == pytest.approx([0.6, 0.1, 0.3])


def test_a_sum_is_exact_on_integers_and_widens_what_would_overflow():
    update = {
        "i": np.int8([127, -128]),
        "b": np.array([True]),
        "big": [2**40 - 1],
        "h": np.float16([6e4]),
    }
    total = aggregate([update] * 7, rule=rules.Sum(), bound=6e4).weights
    assert [total[name].tolist() for name in ("i", "b", "big")] == [
        [889, -896],
        [7],
        [7 * (2**40 - 1)],
    ]
    assert total["h"] == pytest.approx([42e4])


@pytest.mark.parametrize(
    ("value", "bound"), [(64.001, 64), (-65, 64), (np.nan, None), (np.inf, None), (1e22, None)]
)
def test_one_value_out_of_range_names_its_tensor_and_client(value, bound):
    good, bad = ({"a": np.zeros(9000), "b": np.array([0.5, v])} for v in (0.0, value))
    with pytest.raises(RangeError, match="update 1, tensor 'b'"):
        aggregate([good, bad], bound=bound)


def test_clipping_happens_only_on_request_and_hides_no_nan():
    options = {"bound": 64, "clip": True}
    with pytest.warns(LimitWarning):
        assert aggregate([[100.0], [0.0]], **options).weights.unboxed() == pytest.approx([32])
    for value in (np.nan, np.inf):
        with pytest.raises(RangeError, match="NaN or infinity"):
            aggregate([[value], [0.0]], **options)
    with pytest.raises(RangeError, match="'running_var' has a value beyond"):
        aggregate([{"running_var": [2.0**73]}] * 2, **options)


@pytest.mark.parametrize("degrees", [None, [1, 2, 3, 4]])
def test_an_iterator_is_read_one_update_at_a_time(degrees):
    made = []

    def updates():
        for value in range(4):
            assert all(earlier() is None for earlier in made)
            made.append(weakref.ref(update := Weights([float(value)])))
            yield update
            del update

    result = aggregate(updates(), degrees=degrees)
    assert result.weights.unboxed() == pytest.approx(
        [np.average(range(4), weights=degrees)], abs=1e-6
    )
    assert len(result.coefficients) == 4
    assert result.error_bound < 1e-6


@pytest.mark.parametrize("in_memory", [0, 10**6])
def test_an_iterators_updates_are_kept_as_copies_and_never_on_disk_in_clear(
    tmp_path, monkeypatch, in_memory
):
    monkeypatch.setattr(held, "_IN_MEMORY", in_memory)
    update, stored = Weights(np.zeros(301, np.float32)), []

    def updates():
        for value in (1, 2, 6):
            update[0][:] = value
            yield update
        stored.extend(path.read_bytes() for path in tmp_path.glob("*/*"))

    assert aggregate(updates(), spool=tmp_path).weights[0] == pytest.approx(3, abs=1e-6)
    assert len(stored) == (0 if in_memory else 3)
    assert not any(np.float32([v] * 2).tobytes() in b"".join(stored) for v in (1, 2, 6))
    assert not list(tmp_path.iterdir())


def test_progress_shows_on_request(capfd):
    aggregate([[1.0], [2.0]], progress=True)
    assert "2/2" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("rule", "option"), [(None, "bound"), (rules.GeometricMedian(), "max_norm")]
)
def test_a_limit_that_swamps_the_updates_is_an_error_whose_remedies_work(rng, rule, option):
    updates = list(rng.normal(0, 1e-6, (3, 300)))
    with pytest.raises(RangeError, match=f"swamp.*leave out {option}=") as caught:
        aggregate(updates, rule=rule, **{option: 64})
    advised = float(re.search(f"set {option}= to (.*)", str(caught.value))[1])
    for limit in (advised, None):
        result = aggregate(updates, rule=rule, **{option: limit})
        error = np.abs(result.weights.unboxed() - result.coefficients @ updates).max()
        assert error <= result.error_bound < 1e-10


def test_a_few_small_updates_under_a_limit_are_no_error():
    result = aggregate([[1e-9], [3.0], [6.0]], bound=64)
    assert result.weights.unboxed() == pytest.approx([3], abs=result.error_bound)


@pytest.mark.parametrize(
    ("updates", "options", "match"),
    [
        ([], {}, "no updates"),
        ({"w": [1.0]}, {}, "list or an iterator"),
        ([[1.0]], {}, "at least 2 clients"),
        ([[1.0]] * 2, {"degrees": [1]}, "1 degrees for 2"),
        (iter([[1.0]] * 2), {"degrees": [1, 1, 1]}, "3 degrees for 2"),
        (iter([[1.0]] * 3), {"degrees": [1, 1]}, "more updates than the 2"),
        (iter([[1.0]] * 3), {"degrees": [1, 1], "bound": 1}, "more updates"),
        ([[1.0]] * 2, {"degrees": [1, -1]}, "degree must be"),
        ([[1.0]] * 2, {"degrees": [1, 0]}, "not 1 with a degree above 0"),
        ([[1.0]] * 2, {"degrees": [0, 0]}, "no updates with a degree above 0"),
        ([[1.0]] * 2, {"degrees": [0.5, 0.5]}, "degree must be"),
        ([[1.0]] * 2, {"bound": -1}, "bound must be"),
        ([[1.0]] * 2, {"bits": 5}, "bits must be"),
        ([[1.0]] * 2, {"engine": "fast"}, "'seal' or 'native'"),
        ([[1.0]] * 2, {"threads": 0}, "threads"),
        ([[1.0]] * 2, {"rule": rules.Mean}, "not a rule"),
        ([[1.0]] * 2, {"rule": rules.Sum(), "degrees": [1, 2]}, "not weighted"),
        ([[1.0]] * 2, {"rule": rules.Sum(), "reference": [1.0]}, "no reference"),
        ([[1.0]] * 2, {"reference": [np.nan]}, "of the reference holds NaN"),
        ([{str(k): 0.0 for k in range(2**16 + 1)}] * 2, {}, "exceed the limits"),
    ],
)
def test_misuse_is_refused_with_its_cause(updates, options, match):
    with pytest.raises(UsageError, match=match):
        aggregate(updates, **options)


def test_a_mismatched_update_is_named():
    with pytest.raises(MismatchError, match=r"update 1.*'w'.*shape"):
        aggregate([{"w": [1.0]}, {"w": [1.0, 2.0]}])


@pytest.mark.slow
@pytest.mark.long
def test_fifty_rounds_leave_memory_threads_and_files_flat(rng):
    updates, process = list(rng.normal(size=(3, 140_000))), psutil.Process()

    def usage(rounds):
        for number in range(rounds):
            aggregate(updates, engine="native" if number % 10 else "seal", threads=2)
        gc.collect()
        return np.array([process.memory_info().rss, threading.active_count(), process.num_fds()])

    before = usage(10)
    growth = usage(50) - before
    assert growth[0] < 30 * 2**20
    assert (growth[1:] <= 0).all()
