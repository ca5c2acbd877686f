"""Models as other libraries have them: nested, labelled, positional or wrapped."""

import pickle
import sys
import types

import numpy as np
import pandas as pd
import pytest
import torch
from support import Parties, refused

import secagg
from secagg import Payload, Weights, aggregate, rules
from secagg.errors import MismatchError, RangeError, UsageError
from secagg.weights.names import counterparts


def flax_like(k):
    dense = {"kernel": np.full((2, 3), k, "f4"), "bias": np.full(3, -k, "f4")}
    return {
        "params": {"Dense_0": dense, "layers": [np.full(1, k), (np.full(2, k), None)]},
        "empty": {},
    }


def assert_same(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, dict):
        assert list(found) == list(wanted)
        found, wanted = list(found.values()), list(wanted.values())
    if isinstance(wanted, list | tuple):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif wanted is not None:
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


STRUCTURES = {
    "flax": flax_like,
    "scikit-learn": lambda k: [np.full(3, k), k],
    "two layers": lambda k: [[np.full((2, 2), k), np.full(2, k)], [np.full(4, k), k]],
    "keys that are numbers": lambda k: {"state": {0: {"step": k}, 1: {"step": -k}}},
}


@pytest.mark.parametrize("make", STRUCTURES.values(), ids=STRUCTURES)
def test_the_same_structure_comes_back(make, kind_of_round):
    assert_same(aggregate([make(1.0), make(3.0)], **kind_of_round).weights.unboxed(), make(2.0))
    total = aggregate([make(1.0), make(3.0)], rule=rules.Sum(), **kind_of_round)
    assert_same(total.weights.unboxed(), make(4.0))


@pytest.mark.parametrize("make", STRUCTURES.values(), ids=STRUCTURES)
def test_a_structure_outlasts_arithmetic_payloads_and_the_roles(make, cipher):
    sent = Weights(make(1.0)).encrypted(cipher).for_remote().to_bytes()
    assert_same((2 * Payload.from_bytes(sent).weights).decrypted(cipher).unboxed(), make(2.0))
    assert_same(pickle.loads(pickle.dumps(Weights(make(1.0)) + make(2.0))).unboxed(), make(3.0))
    parties = Parties(make(0.0))
    parties.deliver((client := parties.client(2)).upload(make(3.0)))
    assert_same(parties.send([make(1.0), make(2.0)]).finish().weights.unboxed(), make(2.0))
    assert_same(client.result(parties.aggregator.release()).unboxed(), make(2.0))


def test_nested_keys_match_by_name_in_any_order():
    updates = [{"a": {"x": [1.0], "y": [10.0]}}, {"a": {"y": [30.0], "x": [3.0]}}]
    assert_same(aggregate(updates).weights.unboxed(), {"a": {"x": np.r_[2.0], "y": np.r_[20.0]}})


def test_options_by_tensor_may_be_nested_like_the_model():
    updates = [{"a": {"var": [900.0], "w": [100.0]}}] * 2
    options = {"kinds": {"a": {"var": "running_var"}}, "bound": {"a": {"w": 100}}}
    result = aggregate(updates, **options)
    assert_same(result.weights.unboxed(), {"a": {"var": np.r_[900.0], "w": np.r_[100.0]}})


def test_a_reference_may_have_a_tied_tensor_under_one_name():
    shared, reference = torch.ones(2), {"wte": np.zeros(2, "f4")}
    result = aggregate([{"head": shared, "wte": shared}] * 2, reference=reference)
    assert_same(result.weights.unboxed(), {"wte": np.ones(2, "f4")})
    with pytest.raises(MismatchError, match="'head' is not expected"):
        aggregate([{"head": shared.clone(), "wte": shared}] * 2, reference=reference)


def test_what_was_one_tensor_stays_one():
    assert Weights({"w": [np.ones(2), np.ones(2)]})["w"].shape == (2, 2)
    assert Weights([1.0, 2.0]).unboxed().shape == (2,)


def test_a_bad_nest_is_refused_by_name():
    with pytest.raises(UsageError, match=r"two tensors would have the name 'a\.b'"):
        Weights({"a": {"b": [1.0]}, "a.b": [2.0]})
    with pytest.raises(UsageError, match=r"tensor 'a\.name' \(str\)"):
        Weights({"a": {"w": [1.0], "name": "x"}})
    loop = {}
    loop["self"] = loop
    with pytest.raises(UsageError, match="holds itself"):
        Weights(loop)


def counts(text):
    return pd.Series(list(text)).value_counts()


def test_counts_are_matched_by_label(kind_of_round):
    result = aggregate([counts("AAAB"), counts("BBBBBA")], rule=rules.Sum(), **kind_of_round)
    assert result.weights.unboxed().tolist() == [4, 6]


def test_tables_are_matched_by_both_labels_in_the_references_order():
    table = pd.DataFrame([[1.0, 2], [3, 4]], index=["r", "s"], columns=["x", "y"])
    turned = table.loc[["s", "r"], ["y", "x"]]
    result = aggregate([{"t": table}, {"t": 3 * turned}], reference={"t": 0 * turned})
    np.testing.assert_allclose(result.weights["t"], 2 * turned, atol=1e-5)


@pytest.mark.parametrize("other", [counts("AAAC"), pd.Series([1, 2], ["A", "A"])])
def test_labels_that_do_not_match_are_refused_and_not_quoted(other):
    with pytest.raises(MismatchError, match=r"in update 1, .* labels .* reindex") as caught:
        aggregate([counts("AAAB"), other], rule=rules.Sum())
    assert "'A'" not in str(caught.value)


def test_arithmetic_matches_labels_or_refuses(cipher):
    first, second = Weights(counts("AAAB")), Weights(counts("BBBBBA"))
    assert (first + second).unboxed().tolist() == [4, 6]
    assert first.binary_op(second, np.add).unboxed().tolist() == [4, 6]
    assert (pickle.loads(pickle.dumps(first)) + second).unboxed().tolist() == [4, 6]
    assert (first.encrypted(cipher) + second).decrypted(cipher).unboxed().tolist() == [4, 6]
    with pytest.raises(MismatchError, match="ciphertexts cannot be reordered"):
        first.encrypted(cipher) + second.encrypted(cipher)
    with pytest.raises(MismatchError, match="a payload does not carry"):
        first.for_remote().to_bytes()


def test_series_in_a_list_are_matched_too():
    updates = [{"c": [counts(text)]} for text in ("AAAB", "BBBBBA")]
    assert_same(aggregate(updates, rule=rules.Sum()).weights.unboxed(), {"c": [np.r_[4, 6]]})


def test_shuffled_positions_are_not_added_to_a_bare_array(cipher):
    shuffled, bare = Weights(counts([1, 1, 1, 0])), Weights([5, 1])
    assert (bare + shuffled).unboxed().tolist() == [6, 4]
    for add in (
        lambda: shuffled + bare,
        lambda: shuffled.encrypted(cipher) + bare.encrypted(cipher),
        lambda: aggregate([shuffled, bare], rule=rules.Sum()),
    ):
        with pytest.raises(MismatchError, match="has pandas labels"):
            add()


def test_a_client_needs_labels_that_all_parties_know():
    with pytest.raises(MismatchError, match="the other side does not know"):
        Parties(counts("AAAB"), rule=rules.Sum()).upload(0, counts("BBBBBA"))
    classes = [counts([1, 1, 1, 0]), counts([0, 0, 1])]  # such labels are positions
    total = Parties(classes[0], 2, min_clients=2, rule=rules.Sum()).send(classes).finish().weights
    assert (total + pd.Series([10, 0])).unboxed().tolist() == [13, 4]
    reference = pd.Series([0.0, 0.0], ["A", "B"])
    parties = Parties(reference, reference=reference, min_clients=2).send(
        [1.0 * counts("AAAB"), 1.0 * counts("BBBBBA")]
    )
    assert parties.finish().weights.unboxed() == pytest.approx([2, 3], abs=1e-5)


def keras_like(variance):
    return [np.float32([0.5]), np.float32([1, 1]), np.float32([variance, 1])]


def test_under_a_bound_kinds_are_offered_for_a_positional_statistic_and_work(kind_of_round):
    updates, options = [keras_like(900), keras_like(1000)], kind_of_round | {"bound": 64}
    assert_same(aggregate(updates, **kind_of_round).weights.unboxed(), keras_like(950))
    with pytest.raises(RangeError, match=r"tensor '2' .* running_var with kinds="):
        aggregate(updates, **options)
    for key in (2, "2", -1):
        result = aggregate(updates, kinds={key: "running_var"}, **options)
        assert_same(result.weights.unboxed(), keras_like(950))
    marked = Weights(keras_like(0), kinds={2: "running_var"})
    assert_same(aggregate(updates, reference=marked, **options).weights.unboxed(), keras_like(950))


def test_the_first_updates_kinds_hold_for_all(kind_of_round):
    plain, marked = keras_like(10), Weights(keras_like(20), kinds={2: "running_var"})
    for updates in ([plain, marked], [marked, plain]):
        assert_same(aggregate(updates, **kind_of_round).weights.unboxed(), keras_like(15))


def test_under_a_max_norm_kinds_are_offered_and_work():
    updates, options = [keras_like(900)] * 3, {"rule": rules.GeometricMedian(), "max_norm": 256}
    assert aggregate(updates, rule=options["rule"]).weights[2] == pytest.approx([900, 1], abs=1e-3)
    with pytest.raises(secagg.errors.RoundError, match="running_var with kinds="):
        aggregate(updates, **options)
    result = aggregate(updates, kinds={2: "running_var"}, **options)
    assert result.weights[2] == pytest.approx([900, 1], rel=1e-4)


def test_the_roles_take_kinds_and_a_client_must_agree():
    kinds, updates = {2: "running_var"}, [keras_like(900), keras_like(1000)]
    parties = Parties(keras_like(0), kinds=kinds, min_clients=2)
    with pytest.raises(MismatchError, match=r"has kind parameter.* the same kinds="):
        parties.client(0, kinds=None).upload(updates[0])
    with refused("policy", "takes tensor '2' for a running_var, and this party for a parameter"):
        parties.client(0, kinds={2: "parameter"})
    assert_same(parties.send(updates).finish().weights.unboxed(), keras_like(950))


def test_the_aggregators_order_does_not_decide_what_a_position_means():
    """Else it could have a parameter measured by itself, as a statistic."""
    parties = Parties({"1": [1.0], "0": [1.0]}, kinds={"0": "running_var"}, rule=rules.NormBound())
    with refused("policy", "takes tensor '1' for a parameter"):
        parties.client(0, kinds={1: "running_var"})


@pytest.mark.parametrize("kinds", [{3: "running_var"}, {2: "variance"}, ["running_var"]], ids=str)
def test_bad_kinds_are_refused(kinds):
    with pytest.raises(UsageError, match=r"^kinds ") as caught:
        aggregate([keras_like(1)] * 2, kinds=kinds)
    assert caught.value.option == "kinds"


@pytest.mark.parametrize(
    "wrapped",
    [
        ("module.a.w", "module.b.w"),
        ("_orig_mod.module.a.w", "_orig_mod.module.b.w"),
        ("a._orig_mod.w", "b.w"),
        ("a.w", "b.module.w"),  # these two change the order of the names
        ("a.w", "_orig_mod.b.w"),
        ("_fsdp_wrapped_module.a._checkpoint_wrapped_module.w", "_fsdp_wrapped_module.b.w"),
    ],
    ids=" ".join,
)
def test_names_match_through_wrappers(wrapped, kind_of_round):
    updates = [dict(zip(wrapped, ([1.0], [10.0]), strict=True)), {"a.w": [3.0], "b.w": [30.0]}]
    for each, options in ((updates, {}), (updates[::-1], {}), (updates, {"reference": updates[1]})):
        result = aggregate(iter(each), degrees=[1, 1], **options, **kind_of_round)
        assert_same(result.weights.unboxed(), {"a.w": np.r_[2.0], "b.w": np.r_[20.0]})


def test_a_layer_that_is_called_module_is_not_taken_for_a_wrapper():
    own = ["w", "module.w"]
    assert counterparts(own, ["module.w", "module.module.w"]) == {n: f"module.{n}" for n in own}
    assert counterparts(["w"], ["a.w", "module.w", "_orig_mod.module.w"]) == {}
    with pytest.raises(MismatchError, match=r"'module\.w' is not expected"):
        aggregate([{"w": [1.0]}, {"w": [1.0], "module.w": [1.0]}])


def test_ciphertexts_that_wrappers_have_reordered_are_not_added(cipher):
    plain = Weights({"a": [1.0], "b": [10.0]}).encrypted(cipher)
    alike = Weights({"module.a": [1.0], "module.b": [10.0]}).encrypted(cipher)
    assert (plain + alike).decrypted(cipher)["b"] == pytest.approx([20])
    with pytest.raises(MismatchError, match="another order"):
        plain + Weights({"a": [1.0], "_orig_mod.b": [10.0]}).encrypted(cipher)


def test_encrypted_plus_plain_is_their_sum_encrypted(cipher):
    ours, plain = {"w": [1.5], "count": [7]}, Weights({"count": [2], "w": [0.25]})
    sealed = Weights(ours).encrypted(cipher.public())
    for total, sign in ((sealed + plain, 1), (plain + sealed, 1), (sealed - plain, -1)):
        assert total.is_encrypted
        total = total.decrypted(cipher)
        assert [*total["w"], *total["count"]] == pytest.approx([1.5 + sign / 4, 7 + 2 * sign])
    assert (plain - sealed / 2).decrypted(cipher)["w"] == pytest.approx([-0.5])
    assert sealed + plain != sealed + plain  # else subtracting `sealed` would show the other


def test_adding_plain_needs_the_public_key_and_keeps_no_secret_one(cipher):
    sealed = Weights([1.0]).encrypted(cipher)
    data = sealed.for_remote().to_bytes()
    with pytest.raises(MismatchError, match="pass cipher= when you read"):
        Payload.from_bytes(data).weights + Weights([2.0])
    for read in (
        sealed,
        Payload.from_bytes(data, cipher=cipher).weights,
        pickle.loads(pickle.dumps(sealed)),
    ):
        assert (read + Weights([2.0])).decrypted(cipher).unboxed() == pytest.approx([3])
        with pytest.raises(UsageError, match="cannot decrypt"):
            read.decrypted(read._store.cipher)


def test_a_library_that_another_thread_is_importing_is_not_touched(monkeypatch):
    for name in ("numpy.ma", "torch", "pandas"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert Weights({"w": np.ones(2)})["w"].tolist() == [1, 1]


def test_a_client_widens_floats_that_are_narrower_than_the_rounds():
    updates = [{"w": np.full(3, x, dtype)} for x, dtype in ((1, "f2"), (2, "f4"), (6, "f8"))]
    result = Parties({"w": np.zeros(3)}).send(updates).finish()
    np.testing.assert_allclose(result.weights["w"], 3)
    with pytest.raises(MismatchError, match="dtype float64"):  # that would lose digits
        Parties({"w": np.zeros(3, "f4")}).send(updates)
