"""`aggregate` over updates that differ in their float widths, or in ties and untrained tensors."""

import numpy as np
import pytest
import torch

from secagg import aggregate, rules
from secagg.errors import LimitWarning, MismatchError

UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
BASE = "wte.base_layer.weight"
ROBUST = {"rule": rules.NormBound(1e3), "plaintext": True}


def table(k):
    return torch.arange(6.0).reshape(2, 3) + k


def tied(k):
    return dict.fromkeys(["wte.weight", "lm_head.weight"], table(k))


def copied(k):
    return {name: tensor.clone() for name, tensor in tied(k).items()}


def headless(k):
    return {"wte.weight": table(k)}


def assert_has(result, expected):
    assert sorted(result.weights) == sorted(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(result.weights[name], values, atol=1e-4)


@pytest.mark.parametrize(
    ("dtypes", "wide"),
    [
        ((torch.float16, torch.bfloat16), "f4"),
        ((torch.bfloat16, torch.float32), "f4"),
        ((torch.float32, torch.float64), "f8"),
    ],
)
@pytest.mark.parametrize(
    "options", [{}, {"bound": 2.0**18}, {"reference": {"w": torch.zeros(2).half()}}, ROBUST]
)
def test_floats_of_two_widths_give_their_mean(dtypes, wide, options):
    values = [1 + 2.0**-7, 300.0], [2.0, 400.0 if options is ROBUST else 2.0**17]
    updates = [{"w": torch.tensor(x, dtype=d)} for x, d in zip(values, dtypes, strict=True)]
    for given in (updates, reversed(updates)):
        result = aggregate(given, **options)
        assert result.weights["w"].dtype == wide
        assert np.abs(result.weights["w"] - np.mean(values, 0)).max() <= result.error_bound < 1


@pytest.mark.parametrize("reference", [None, tied, copied, headless])
@pytest.mark.parametrize("forms", [(headless, headless), (tied, headless), (headless, copied)])
def test_any_side_may_lack_a_tied_head(reference, forms):
    updates = (form(k) for form, k in zip(forms, (1, 3), strict=True))
    result = aggregate(updates, reference=reference and reference(0), plaintext=True)
    names = reference(0) if reference else forms[0](0) | forms[1](0)
    assert_has(result, dict.fromkeys(names, table(2)))


def test_the_bias_of_a_head_like_berts_follows_its_twin():
    names = ["cls.predictions.bias", "cls.predictions.decoder.bias"]
    reference = {name: torch.zeros(2) for name in names}
    result = aggregate([{names[0]: torch.ones(2)}] * 2, reference=reference, plaintext=True)
    assert_has(result, dict.fromkeys(names, 1))


def test_each_side_may_keep_another_name_of_a_tie():
    assert_has(aggregate([headless(1), {"lm_head.weight": table(3)}], reference=tied(0)), tied(2))


@pytest.mark.parametrize("name", [UNUSED, BASE, "pooler.weight"])
def test_the_result_keeps_what_only_the_reference_has_or_nobody_changed(name):
    spare = {name: table(0.1) * -1}
    rounded = {name: spare[name].bfloat16()}
    for updates in ([tied(1), headless(3)], [headless(1) | rounded, headless(3)]):
        result = aggregate(updates, reference=spare | headless(0))
        assert_has(result, spare | headless(2))
        assert list(result.weights) == [name, "wte.weight"]
        assert np.array_equal(result.weights[name], spare[name])


@pytest.mark.parametrize("reference", [None, headless(0)])
def test_a_frozen_base_that_the_others_lack_is_left_out(reference):
    base = {BASE: -table(0)}
    updates = [headless(1) | base, headless(2), headless(3) | base]
    assert_has(aggregate(updates, reference=reference, plaintext=True), headless(2))
    with pytest.warns(LimitWarning, match="only one update has 'wte.base_layer") as caught:
        aggregate(updates[:2], reference=reference, plaintext=True)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("updates", "reference", "words"),
    [
        ([headless(1) | {"b": table(9)}] * 2, headless(0), "'b' is not expected"),
        ([headless(1) | {"b": table(9)}, headless(1)], {"b": table(8)} | headless(0), "'b' is mis"),
        ([headless(1) | {BASE: table(k)} for k in (8, 9)], headless(0), "weight' has been trained"),
        ([headless(1), copied(1) | {"lm_head.weight": table(1.01)}], headless(0), "'lm_head.we"),
        ([{"a": table(1)}] * 2, {"a": table(0), "b": table(0)}, "'b', which equals 'a'"),
        ([{"net.a": table(1)}] * 2, {"a": table(0)}, r"remove the prefix 'net\.'"),
        ([{"a": table(1)}] * 2, {"net.a": table(0)}, r"add the prefix 'net\.'"),
        ([{"a": [1], "q": [2], "r": [2]}] * 2, {"a": [0], "query": [0]}, "'query' is.*same names"),
        ([[table(1)]] * 2, [table(0), table(5)], "'1' is"),
    ],
)
def test_nothing_that_a_site_may_have_trained_is_dropped(updates, reference, words):
    with pytest.raises(MismatchError, match=words):
        aggregate(updates, reference=reference, plaintext=True)


@pytest.mark.parametrize(
    ("odd", "usual"),
    [({UNUSED: table(50)}, {}), ({BASE: table(50)}, {BASE: table(7)}), ({"x": table(4)}, {})],
)
def test_one_odd_update_cannot_have_a_robust_round_reject_the_others(odd, usual):
    updates = [headless(9) | odd, *(headless(k) | usual for k in (1, 2, 3))]
    result = aggregate(updates, reference=headless(0) | {UNUSED: -table(0)}, **ROBUST)
    assert list(result.rejected) == [0]
    assert_has(result, headless(2) | {UNUSED: -table(0)})
