import copy
import io
import pickle

import ml_dtypes
import numpy as np
import pytest
import tenseal as ts
import torch
from support import batchnorm_like, perturbed

import secagg
from secagg import Kind, Payload, Weights
from secagg.errors import MismatchError, RangeError, UsageError


@pytest.fixture(scope="module")
def stock():
    context = ts.context(ts.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 40, 60])
    context.global_scale = 2**40
    return secagg.TenSEALCipher(context)


@pytest.fixture(params=["plain", "cipher", "stock"])
def form(request):
    """How to wrap arrays, and how to read the result."""
    if request.param == "plain":
        return Weights, lambda weights: weights
    cipher = request.getfixturevalue(request.param)
    public = cipher.public()
    return lambda x: Weights(x).encrypted(public), lambda weights: weights.decrypted(cipher)


def test_containers_come_back_as_they_went_in():
    a, b = np.arange(6.0).reshape(2, 3), np.array(7)
    assert list(Weights({"z": a, "a": b}).unboxed()) == ["z", "a"]
    listed = Weights([a] * 11 + [b])
    assert [x.tolist() for x in listed.unboxed()] == [a.tolist()] * 11 + [7]
    assert listed[-1] == listed["11"] == 7
    np.testing.assert_array_equal(Weights(a.T).unboxed(), a.T)
    assert Weights([1.0, 2.0]).unboxed().tolist() == [1, 2]


def test_tensors_are_views_on_one_buffer_that_is_a_copy():
    source = {"a": np.zeros(3, np.int8), "b": np.zeros(2), "c": np.zeros((0, 4), np.float32)}
    weights = Weights(source)
    weights["b"][0] = 5
    weights.unboxed()["b"][1] = 6
    assert (weights["b"].tolist(), source["b"].tolist()) == ([5, 0], [0, 0])
    assert weights["a"].base is weights["b"].base


def test_kinds_come_from_names_and_dtypes_unless_given(rng):
    state = batchnorm_like(rng)
    assert [tensor.kind for tensor in Weights(state).layout.values()] == list(Kind)
    chosen = Weights(state, kinds={"bn.running_var": "parameter"})
    assert chosen.layout["bn.running_var"].kind == Kind.PARAMETER
    for kinds in ({"nope": "parameter"}, {"conv.weight": "nope"}, {"conv.weight": "integer"}):
        with pytest.raises(UsageError, match="kind"):
            Weights(state, kinds=kinds)


@pytest.mark.parametrize(
    "values",
    [{}, [], None, {"w": "text"}, {"w": [1j]}, {1: [1.0]}, {"w": [[1], [1, 2]]}, torch.nn.ReLU()],
)
def test_what_is_no_model_is_refused(values):
    with pytest.raises(UsageError):
        Weights(values)


OPERATIONS = {
    "add": lambda x, y, z: x + y,
    "subtract": lambda x, y, z: x - y,
    "negate": lambda x, y, z: -x,
    "mean": lambda x, y, z: sum([x, y, z]) / 3,
    "mixed scales": lambda x, y, z: (x + y) * 0.5 + z,
    "awkward scalars": lambda x, y, z: np.float32(0.3) * x - y / np.pi + 1e-3 * z,
}


@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
def test_linear_operations_match_numpy_and_spare_their_operands(form, rng, operation):
    wrap, read = form
    arrays = rng.normal(size=(3, 5000))
    operands = [wrap({"w": array}) for array in arrays]
    before = [x.for_remote().to_bytes() for x in operands]
    np.testing.assert_allclose(read(operation(*operands))["w"], operation(*arrays), atol=2e-6)
    assert [x.for_remote().to_bytes() for x in operands] == before


def test_in_place_forms_change_the_left_operand_only(form):
    wrap, read = form
    x = same = wrap({"w": np.array([1.0, 2.0])})
    y, snapshot = wrap({"w": np.array([10.0, 20.0])}), copy.copy(x)
    x += y
    x *= 2
    x -= y
    x /= 4
    assert x.axpy(0.5, y, inplace=True) is x is same
    assert read(x.axpy(-1, y))["w"] == pytest.approx([-2, -4], abs=1e-4)
    assert read(y)["w"] == pytest.approx([10, 20])
    assert read(snapshot)["w"] == pytest.approx([1, 2])


def test_in_place_arithmetic_keeps_views_alive():
    weights = Weights({"w": np.ones(2)})
    view = weights["w"]
    weights *= 3
    assert view.tolist() == [3, 3]


@pytest.mark.parametrize("form", ["plain", "cipher"], indirect=True)
def test_narrow_dtypes_round_once_and_never_wrap(form):
    wrap, read = form

    def model(n):
        return wrap({"i": np.int8([100, n]), "b": np.array([True]), "h": np.float16([4000])})

    total = model(1) * 20 + model(2) * 20
    mean = read(total / 40)
    assert (mean["i"].tolist(), mean["b"].tolist(), mean["h"].tolist()) == (
        [100, 2],
        [True],
        [4000],
    )
    assert [x.dtype for x in mean.values()] == [np.int8, bool, np.float16]
    for name in "ibh":
        with pytest.raises(RangeError, match=f"'{name}' does not fit"):
            read(total)[name]


def test_integers_that_floats_cannot_hold_are_refused(cipher):
    weights = Weights({"seed": np.array([2**53 + 1])})
    for action in (lambda: weights * 1, lambda: weights.encrypted(cipher)):
        with pytest.raises(RangeError, match="'seed' holds integers beyond"):
            action()


def test_tensors_match_by_name_in_any_order(form):
    wrap, read = form
    total = wrap({"a": [1.0], "b": [2.0]}) + wrap({"b": [20.0], "a": [10.0]})
    assert read(total)["a"] == pytest.approx([11])


@pytest.mark.parametrize(
    ("other", "match"),
    [
        ({"a": np.ones(2), "c": np.ones(1)}, "'b' is missing.*'c' is not expected"),
        ({"a": np.ones((2, 1)), "b": np.ones(1)}, r"'a'.*shape \(2, 1\)"),
        ({"a": np.ones(2), "b": np.ones(1, "f4")}, "'b'.*dtype float32"),
    ],
)
def test_a_mismatch_is_named(form, other, match):
    with pytest.raises(MismatchError, match=match):
        form[0]({"a": np.ones(2), "b": np.ones(1)}) + form[0](other)


def test_keys_and_states_must_agree(cipher, stock):
    plain = Weights(np.ones(2))
    ours = plain.encrypted(cipher)
    for other in (secagg.Cipher.generate(), stock):
        with pytest.raises(MismatchError, match="keys differ"):
            ours + plain.encrypted(other)
        with pytest.raises(MismatchError, match="keys differ"):
            ours.decrypted(other)
    for key in (cipher, stock):
        with pytest.raises(UsageError, match="cannot decrypt"):
            plain.encrypted(key).decrypted(key.public())
    for misuse in (
        lambda: ours[0],
        lambda: ours.map_values(abs),
        lambda: ours.encrypted(cipher),
        lambda: plain.decrypted(cipher),
        lambda: plain.encrypted("key"),
        lambda: ours * ours,
        lambda: ours / 0,
        lambda: ours * np.nan,
        lambda: ours + 1,
    ):
        with pytest.raises(UsageError):
            misuse()


def test_map_values_and_binary_op_spare_their_operands():
    x, y = Weights({"a": [1.0, -2.0], "b": [3.0]}), Weights({"b": [5.0], "a": [0.0, 0.0]})

    def doubled_in_place(array):
        array *= 2
        return array.astype(np.float32)

    assert x.map_values(doubled_in_place) == Weights(
        {"a": np.float32([2, -4]), "b": np.float32([6])}
    )
    assert x.binary_op(y, np.maximum) == Weights({"a": [1.0, 0.0], "b": [5.0]})
    assert x["a"].tolist() == [1, -2]
    assert x.map_values(np.sum, inplace=True) is x
    assert x["a"] == -1


@pytest.mark.parametrize("engine", ["seal", "native"])
@pytest.mark.parametrize("length", [1, 4095, 4096, 4097])
def test_lengths_at_a_ciphertexts_edge_are_right_and_silent(rng, capfd, engine, length):
    cipher, values = secagg.Cipher.generate(engine=engine), rng.uniform(-4096, 4096, length)
    decrypted = Weights(values).encrypted(cipher.public()).decrypted(cipher)
    np.testing.assert_allclose(decrypted.unboxed(), values, rtol=0, atol=5e-8)
    result = secagg.aggregate([values / 64, values / 128], engine=engine)
    np.testing.assert_allclose(result.weights.unboxed(), values * 3 / 256, rtol=0, atol=1e-6)
    assert capfd.readouterr() == ("", "")


def test_buffers_have_a_wide_range_at_full_precision(cipher, rng):
    states = [
        perturbed(batchnorm_like(rng), rng) | {"x.running_var": [0.0, 4e12]} for _ in range(3)
    ]
    weights = 0.2, 0.3, 0.5
    mean = sum(Weights(s).encrypted(cipher) * w for s, w in zip(states, weights, strict=True))
    for name, values in mean.decrypted(cipher).items():
        exact = np.average([np.asarray(s[name], float) for s in states], axis=0, weights=weights)
        slack = 0.5001 if values.dtype.kind == "i" else 1e-7
        np.testing.assert_allclose(values, exact, rtol=1e-7, atol=slack)


def test_noise_makes_no_variance_negative(cipher):
    zeros, ones = (
        Weights({"running_var": np.full(200_000, v)}).encrypted(cipher) for v in (0.0, 1.0)
    )
    assert zeros.decrypted(cipher)["running_var"].min() == 0
    assert (zeros - ones).decrypted(cipher)["running_var"].max() == pytest.approx(-1)


def test_a_hundred_arbitrary_weights_fit(cipher, rng):
    values, weights = rng.normal(size=(100, 50)), rng.uniform(0.1, 1, 100)
    total = sum(Weights(v).encrypted(cipher) * w for v, w in zip(values, weights, strict=True))
    np.testing.assert_allclose(total.decrypted(cipher).unboxed(), weights @ values, atol=1e-5)


@pytest.mark.parametrize("key", ["cipher", "stock"])
@pytest.mark.parametrize(
    "step", [lambda x, y: x * 0.9 + y * 0.1, lambda x, y: x + x, lambda x, y: x * 1e9]
)
def test_a_spent_modulus_is_an_error_and_never_a_wrong_value(request, key, step):
    cipher = request.getfixturevalue(key)
    exact = start = np.full(4096, 4096.0)
    x = y = Weights(start).encrypted(cipher)
    with pytest.raises(RangeError, match="modulus is spent"):  # noqa: PT012
        for _ in range(200):
            x, exact = step(x, y), step(exact, start)
            np.testing.assert_allclose(x.decrypted(cipher).unboxed(), exact, rtol=1e-5)


def test_times_zero_leaves_nothing(cipher):
    x = Weights([1.0, 2.0]).encrypted(cipher)
    assert (x * 0).decrypted(cipher).unboxed().tolist() == [0, 0]
    assert (x * 0 + x).decrypted(cipher).unboxed() == pytest.approx([1, 2])


@pytest.mark.parametrize("value", [4096.5, np.nan, -np.inf])
def test_a_value_out_of_range_names_its_tensor(cipher, value):
    with pytest.raises(RangeError, match="'second'"):
        Weights({"first": [1.0], "second": [0.0, value]}).encrypted(cipher)


def through_torch(item):
    torch.save(item, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize(
    "route", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), through_torch]
)
def test_copies_work_and_carry_no_secret_key(cipher, route):
    plain = Weights({"w": np.array([1.5], ml_dtypes.bfloat16)})
    public, encrypted = route(cipher.public()), route(plain.encrypted(cipher))
    assert not public.can_decrypt
    assert ((encrypted + route(plain).encrypted(public)) / 2).decrypted(cipher) == plain
    secret = cipher._secret.to_bytes()
    for data in map(pickle.dumps, (public, encrypted)):
        assert secret[:16] not in data
        assert secret[64:80] not in data
    with pytest.raises(UsageError, match="never pickled"):
        pickle.dumps(cipher)


def test_reprs_show_no_values(cipher):
    weights = Weights({"w": [0.123456]})
    shown = repr([weights, weights.for_remote(), weights.layout, cipher, weights.encrypted(cipher)])
    assert "123456" not in shown
    assert len(shown) < 300


def test_the_adapter_reads_its_own_payloads_and_needs_its_context(stock, cipher):
    sent = (Weights(np.arange(5000.0) / 2).encrypted(stock.public()) / 2).for_remote().to_segments()
    arrived = Payload.from_segments(sent, cipher=stock.public()).weights
    assert all(isinstance(vector, ts.CKKSVector) for vector in arrived._store.vectors)
    np.testing.assert_allclose(arrived.decrypted(stock).unboxed(), np.arange(5000) / 4, atol=1e-3)
    with pytest.raises(UsageError, match="cipher=TenSEALCipher"):
        Payload.from_segments(sent, cipher=cipher)
    with pytest.raises(UsageError, match="global_scale"):
        secagg.TenSEALCipher(ts.context(ts.SCHEME_TYPE.BFV, 4096, plain_modulus=1032193))


@pytest.mark.parametrize(
    ("other", "aspect"),
    [({"w": np.ones(3)}, "shape"), ({"w": np.ones(2, int)}, "dtype"), ({"v": np.ones(2)}, None)],
)
def test_a_mismatch_says_in_a_field_how_a_tensor_differs(other, aspect):
    with pytest.raises(MismatchError) as caught:
        Weights({"w": np.ones(2)}) + other
    assert caught.value.aspect == aspect
