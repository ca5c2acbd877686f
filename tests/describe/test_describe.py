"""Declared layouts, and the logistic regression that is built on them."""

import copy

import logistic_regression as example
import numpy as np
import pytest
from datasets import digits
from sklearn.linear_model import LogisticRegression

import secagg
from secagg import describe
from secagg.describe import Biases, Dimension, Gradient, Input, Moment, Output, Synapses
from secagg.errors import MismatchError, RangeError, UsageError


def fields():
    return {
        "n_in": Dimension("Inputs"),
        "n_out": Dimension("Outputs", infer=lambda x, y: y.max() + 1),
        "x": Input("Records", (None, "n_in")),
        "y": Output("Labels", (None,)),
        "w": Synapses("Weights", lambda m: (m.n_in, m.n_out), init=lambda shape: np.eye(*shape)),
        "b": Biases("Offsets", ("n_out",), init=0.5, dtype="float32"),
        "d_w": Gradient("w"),
        "v": Moment("Velocity", ("n_in", "n_out")),
    }


Affine = type("Affine", (describe.Model,), fields())


@describe.attributes(**fields())
class Decorated(describe.Model):
    pass


@pytest.mark.parametrize("cls", [Affine, Decorated])
def test_arrays_are_views_on_one_buffer_that_is_allocated_late(cls):
    model = cls(n_in=7)
    model.n_in, model.n_out = 3, 2
    assert model._flat is None
    view = model.w
    assert np.array_equal(view, np.eye(3, 2))
    assert (model.b.tolist(), model.b.dtype) == ([0.5, 0.5], np.float32)
    assert all(np.shares_memory(getattr(model, n), model._flat.buffer) for n in ("w", "b", "d_w"))
    twin = copy.deepcopy(model)
    model.w = np.full((3, 2), 4)
    model.w -= 1
    assert (view == 3).all()
    assert not model.d_w.any()
    assert not model.v.any()
    assert np.array_equal(twin.w, np.eye(3, 2))
    assert cls.descriptions()["v"] == "Velocity"
    with pytest.raises(MismatchError, match="'n_in' is 3"):
        model.n_in = 4


def test_the_first_data_sets_dimensions_and_later_data_is_checked():
    model = Affine()
    with pytest.raises(MismatchError, match=r"'y' \(Labels\) has shape"):
        model.observe(np.ones((4, 9)), np.ones((4, 1)))
    model.observe(np.ones((4, 5)), np.array([0, 2, 1, 0]))  # the refused data set nothing
    model.observe(np.ones((1, 5)), np.array([0]))
    assert (model.x, model.w.shape) == ((None, 5), (5, 3))
    with pytest.raises(MismatchError, match="dimension 'n_in' is 5"):
        model.observe(np.ones((4, 6)))


def test_weights_and_gradients_pass_through_a_round_and_moments_stay():
    sites = [Affine(n_in=2, n_out=2) for _ in range(2)]
    for value, site in zip((1, 3), sites, strict=True):
        site.w, site.d_w, site.v = value, -value, 10 * value
    model = sites[0]
    assert list(model.get_weights()) == ["w", "b"]
    assert list(model.get_gradients()) == ["w"]

    def mean(read):
        return secagg.aggregate(list(map(read, sites))).weights

    model.set_weights(mean(Affine.get_weights))
    model.set_gradients(mean(Affine.get_gradients))
    assert [model.w[0, 1], model.d_w[0, 1], model.v[0, 1]] == pytest.approx([2, -2, 10], abs=1e-4)
    model.set_weights(mean(lambda site: site.get_weights(moments=True)), moments=True)
    assert model.v[0, 1] == pytest.approx(20, abs=1e-4)


def test_errors_name_their_cause_and_change_nothing():
    with pytest.raises(UsageError, match=r"dimension 'n_out' \(Outputs\) is not set"):
        Affine(n_in=2).get_weights()
    with pytest.raises(UsageError, match="'n_hidden', which is not a dimension"):
        Affine(n_hidden=2)
    with pytest.raises(UsageError, match="'n_in' must be a whole number"):
        Affine(n_in=0)
    model = Affine(n_in=2, n_out=2)
    before = model.get_weights()
    with pytest.raises(MismatchError, match=r"'w' has shape \(2, 2\), and was given shape \(2,\)"):
        model.w = np.ones(2)
    with pytest.raises(MismatchError, match="'b' has shape"):
        model.set_weights({"w": np.ones((2, 2)), "b": np.ones(3)})
    with pytest.raises(MismatchError, match="'v' is not expected"):
        model.set_weights(model.get_weights(moments=True))
    with pytest.raises(RangeError, match="'b' does not fit"):
        model.b = 1e300
    assert model.get_weights() == before


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"d_z": Gradient("z")}, "'d_z' is paired with 'z'"),
        ({"again": Gradient("w")}, "share 'w'"),
        ({"z": Biases("Z", ("n_z",))}, "'n_z', which is not a dimension"),
        ({"z": Biases("Z", (2,), init=np.ones(3))}, "'z' has shape"),
        ({"z": Affine.w}, "cannot declare 'z'"),
        ({"observe": Dimension("Hides a method")}, "cannot declare 'observe'"),
    ],
)
def test_faulty_declarations_are_named(extra, message):
    with pytest.raises(UsageError, match=message):
        type("Faulty", (Affine,), extra)(n_in=1, n_out=1).get_gradients()


def test_subclasses_inherit_fields_and_hooks_and_leave_their_parent_alone():
    calls = []

    @describe.on_init(lambda model: calls.append("parent"))
    class Parent(Affine):
        @describe.on_data
        def seen(self, x, y):
            calls.append(self.n_in)

    @describe.on_init(lambda model: calls.append("child"))
    @describe.attributes(gain=Biases("Gain", (), init=2))
    class Child(Parent):
        n_out = Dimension("Outputs", default=4)

    child = Child()
    child.observe(np.ones((1, 3)), np.array([0]))
    assert calls == ["parent", "child", 3]
    assert child.get_weights()["w"].shape == (3, 4)
    assert child.gain == 2
    assert list(Parent(n_in=1, n_out=1).get_weights()) == ["w", "b"]
    assert calls[3:] == ["parent"]
    with pytest.raises(UsageError, match="subclass"):
        describe.attributes(n=Dimension("N"))(describe.Model)


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [8, pytest.param(60, marks=pytest.mark.long)])
def test_logistic_regression_matches_its_plaintext_run_and_scikit_learn(rounds):
    x, y, test_x, test_y = digits()
    x, y = x[:1500].astype(float), y[:1500]
    encrypted = example.train([(x[:400], y[:400]), (x[400:], y[400:])], 10, rounds)
    pooled = example.LogisticRegression(features=784, classes=10)
    for _ in range(rounds):
        pooled.backward(x, y, example.DECAY)
        pooled.step()
    assert 0 < np.abs(encrypted.w - pooled.w).max() < 1e-5
    theirs = LogisticRegression(C=1 / (example.DECAY * len(y)), max_iter=300).fit(x, y)
    gap = np.mean(encrypted.predict(test_x) == test_y) - theirs.score(test_x, test_y)
    assert abs(gap) <= (0.01 if rounds == 60 else 0.1)
