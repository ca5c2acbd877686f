"""A tensor that no update has changed comes back exactly, so that a frozen one does not drift."""

import numpy as np
import pytest
from support import Parties

import secagg
from secagg import rules


def updates_of(reference, count=3):
    return [reference | {"trained": reference["trained"] + step} for step in range(1, count + 1)]


@pytest.fixture
def reference(rng):
    return {"frozen": rng.normal(0, 0.01, 5000).astype(np.float32), "trained": np.zeros(4, "f4")}


@pytest.mark.parametrize("rule", [None, rules.NormClip(9)], ids=["linear", "robust"])
def test_a_frozen_tensor_is_the_references(reference, rule):
    result = secagg.aggregate(updates_of(reference), reference=reference, rule=rule)
    np.testing.assert_array_equal(result.weights["frozen"], reference["frozen"])
    np.testing.assert_allclose(result.weights["trained"], 2, atol=result.error_bound)


@pytest.mark.parametrize(
    "options",
    [{}, {"bound": 64}, {"rule": rules.NormClip(9)}, {"rule": rules.NormClip(9), "max_norm": 9}],
    ids=["linear", "bound", "robust", "max_norm"],
)
def test_a_separate_aggregator_keeps_it_too_and_rows_that_nobody_touched(reference, options):
    reference["rows"] = reference["frozen"].reshape(100, 50)
    rows = reference["rows"] + np.float32(0.01) * (np.arange(100) == 7)[:, None]
    updates = [update | {"rows": rows} for update in updates_of(reference)]
    parties = Parties(reference, reference=reference, degrees=[3, 4, 5], **options)
    result = parties.send(updates).finish().weights
    np.testing.assert_array_equal(result["frozen"], reference["frozen"])
    assert np.flatnonzero((result["rows"] != reference["rows"]).any(axis=1)).tolist() == [7]


def test_one_update_that_changes_it_is_enough(reference):
    *updates, last = updates_of(reference)
    updates.append(last | {"frozen": reference["frozen"] + np.float32(0.003)})
    result = secagg.aggregate(updates, reference=reference)
    np.testing.assert_allclose(result.weights["frozen"], reference["frozen"] + 0.001, atol=1e-8)


def test_zeros_add_up_to_zeros():
    updates = updates_of({"zeros": np.zeros(5000), "trained": np.zeros(4)})
    assert not secagg.aggregate(updates, rule=rules.Sum()).weights["zeros"].any()


def test_a_private_round_keeps_its_noise(reference):
    pytest.importorskip("dp_accounting")
    privacy = secagg.Privacy(clip_norm=9, noise_multiplier=1)
    result = secagg.aggregate(updates_of(reference), reference=reference, privacy=privacy)
    assert np.std(result.weights["frozen"] - reference["frozen"]) > 1
