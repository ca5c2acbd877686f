"""The noise on values that a sum under unequal weights would show too precisely."""

import ml_dtypes
import numpy as np
import pytest
from committee import Committee
from support import Parties, mean64

import secagg
from secagg import rules
from secagg.encoding.changes import Changes

BF16, SIZE, COUNTS = np.dtype(ml_dtypes.bfloat16), 40_000, [45, 20, 15, 11]


def noise_of(values, reference=None, trained_as=None, start=0):
    """Return the blur of all the values, and of those from `start` on."""
    update = secagg.Weights({"w": values})._flat()
    reference = None if reference is None else secagg.Weights({"w": reference})._flat()
    changes = Changes(update, reference, trained_as)

    def written(first, blurred):
        out = np.empty(len(values) - first)
        changes.write("w", slice(first, len(values)), out, blurred=blurred)
        return out

    return [written(first, True) - written(first, False) for first in (0, start)]


@pytest.mark.parametrize(
    ("value", "dtype", "place"),
    [
        (0.75, BF16, 2.0**-8),
        (-1, BF16, 2.0**-8),  # the neighbour toward zero is the nearer one
        (3, np.float16, 2.0**-9),
        (2.0**-20, np.float16, 2.0**-24),
        (3, np.float32, 2.0**-22),
        (7, np.int64, 1),
        (True, bool, 1),
    ],
)
def test_the_noise_is_uniform_over_one_last_place(value, dtype, place):
    noise, _ = noise_of(np.full(SIZE, value, dtype))
    assert 0.495 * place < np.abs(noise).max() < 0.5 * place
    assert noise.std() == pytest.approx(place / 12**0.5, rel=0.02)
    assert abs(noise.mean()) < 0.01 * place


def test_the_noise_depends_on_the_position_and_the_upload_alone():
    values = np.ones(SIZE, BF16)
    whole, part = noise_of(values, start=1237)
    assert np.array_equal(whole[1237:], part)
    assert not np.array_equal(whole, noise_of(values)[0])


def test_unchanged_values_and_zeros_get_none():
    values = np.array([1, 0, -np.inf, 2], BF16)
    noise, _ = noise_of(values, np.array([1, 3, -np.inf, 3], np.float32))
    assert list(noise != 0) == [False, False, False, True]


def test_a_narrower_client_blurs_by_its_own_last_place_what_it_has_changed():
    values, reference = np.float32([0.5, 0.75] * 500), np.full(1000, 0.5001, np.float32)
    noise, _ = noise_of(values, reference, {"w": BF16})
    assert not noise[::2].any()  # 0.5 is the reference as the client has loaded it
    assert 0.9 * 2.0**-9 < np.abs(noise[1::2]).max() < 2.0**-9


def sample(dtype=BF16):
    rng = np.random.default_rng(0)
    start = {"w": rng.uniform(0.55, 0.95, SIZE), "frozen": rng.uniform(0.1, 4, 100)}
    moved = (start["w"] + rng.normal(0, 0.01, SIZE) for _ in COUNTS)
    sent = [{"w": w.astype(dtype), "frozen": start["frozen"].astype(dtype)} for w in moved]
    return {name: values.astype(dtype) for name, values in start.items()}, sent


@pytest.mark.parametrize("has_reference", [True, False])
@pytest.mark.parametrize("rule", [rules.Mean(), rules.NormBound()])
def test_a_blurred_mean_is_within_a_last_place_and_keeps_a_frozen_layer(rule, has_reference):
    (start, sent), counts = sample(), [20, 20, 15, 11]
    options = {"reference": start if has_reference else None, "rule": rule, "degrees": counts}
    result = Parties(start, 4, 3, **options).send(sent).finish()
    error = result.weights["w"].astype(float) - mean64(sent, "w", counts)
    assert 2.0**-9 < np.abs(error).max() <= min(2.0**-8 * 1.01, result.error_bound)
    assert np.array_equal(result.weights["frozen"], start["frozen"])


def test_equal_weights_and_one_process_have_no_blur():
    start, sent = sample()
    for result, counts in (
        (Parties(start, 4, 3, reference=start).send(sent).finish(), None),
        (secagg.aggregate(sent, reference=start, degrees=COUNTS), COUNTS),
    ):
        error = result.weights["w"].astype(float) - mean64(sent, "w", counts)
        assert np.abs(error).max() <= 2.0**-9 + 2e-6


def test_values_at_the_bound_stay_within_it():
    sent = [{"w": np.full(SIZE, 4, BF16)}] * 4
    result = Parties(sent[0], 4, 3, degrees=COUNTS, bound=4).send(sent).finish()
    assert np.array_equal(result.weights["w"], sent[0]["w"])


@pytest.mark.parametrize(
    ("dtype", "bound", "place"),
    [
        (BF16, None, 2.0**-8),
        (BF16, {"w": 0.125}, 2.0**-8),
        (np.float32, 0.125, 2.0**-24),  # under this bound, a step is finer than a last place
        (np.float32, 2.0**20, 0),
    ],
)
def test_a_client_blurs_what_the_sum_would_show_too_precisely(dtype, bound, place):
    start, sent = sample(dtype)
    start, sent = {"w": start["w"]}, [{"w": update["w"]} for update in sent]
    options = {"reference": start, "degrees": COUNTS, "bound": bound}
    parties = Committee(start, 4, 3, **options).ready(sent)
    encoding = parties.scheme.encoding
    checked = encoding.check(Changes(secagg.Weights(sent[0])._flat(), encoding.reference))
    values = checked.values(parties.scheme.blocks[0]) * encoding.ranges["w"].limit
    noise = values - (sent[0]["w"].astype(float) - start["w"].astype(float))
    assert 0.99 * place / 2 <= np.abs(noise).max() <= place / 2


def test_a_tensor_that_the_role_widens_leaves_the_others_as_coarse_as_they_were_trained():
    start = {"half": np.zeros(5, "f4"), "wide": np.zeros(3, "f8")}
    client = Committee(start, 4, 3, reference=start, degrees=COUNTS, bound=4).client_role(0)
    changes = client._changes(start | {"wide": np.ones(3, "f4")}, {"half": np.dtype("f2")})
    assert [changes._dtype(name) for name in start] == ["f2", "f4"]
