"""Building and calling plans, against eager torch."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW, RMSprop

from secagg import Weights
from secagg.errors import MismatchError, UsageError
from secagg.torch import Plan, get_weights
from secagg.torch.plan import plan as plan_module


def loss_of(model, x, y):
    return F.cross_entropy(model(x), y)


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.ReLU(), nn.Linear(8, 3))


def convnet():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.2), nn.Linear(36, 3))


def tied():
    model = nn.Sequential(mlp(), nn.Linear(3, 3), nn.LayerNorm(3), nn.GELU(), nn.Linear(3, 3))
    model[4].weight = model[1].weight
    model[0][1].requires_grad_(False)
    return model


def attention():
    layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(64, 3))


def batches(*sizes):
    return [(torch.randn(n, 1, 8, 8), torch.randint(3, (n,))) for n in sizes]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("make", "optimizer", "tolerance"),
    [
        (mlp, partial(SGD, lr=0.1), 0),
        (convnet, partial(SGD, lr=0.1, momentum=0.9, weight_decay=0.01), 0),
        (attention, partial(SGD, lr=0.01), 1e-6),
        (mlp, partial(Adam, lr=0.01), 1e-6),
        (tied, partial(AdamW, lr=0.01), 1e-6),
        (mlp, partial(RMSprop, lr=0.01, momentum=0.5), 1e-6),
    ],
)
@pytest.mark.slow
def test_a_reloaded_plan_trains_as_eager_torch_does(tmp_path, make, optimizer, tolerance):
    model, data = make(), batches(8, 8, 20, 3, 1)
    before = get_weights(model)
    Plan(loss_of, model, optimizer=optimizer).build(*data[0], trace_autograd=True).save(tmp_path)
    assert get_weights(model) == before
    assert all(parameter.grad is None for parameter in model.parameters())

    model = make()  # other weights than those in the plan
    start, run = get_weights(model), Plan.load(tmp_path).start(get_weights(model))
    torch.manual_seed(1)
    losses = [run(x, y) for x, y in data]
    torch.manual_seed(1)
    eager = optimizer([p for p in model.parameters() if p.requires_grad])
    for (x, y), traced in zip(data, losses, strict=True):
        eager.zero_grad()
        loss = loss_of(model, x, y)
        loss.backward()
        eager.step()
        assert traced.item() == pytest.approx(loss.item(), abs=1e-5)
    assert run.state != start
    assert run.state.layout == start.layout
    for name, expected in get_weights(model).items():
        np.testing.assert_allclose(run.state[name], expected, rtol=0, atol=tolerance)


def test_a_function_may_take_its_own_step_on_a_dict_of_tensors():
    def step(state, x, y):
        loss = ((x @ state["w"] - y) ** 2).sum() / x.shape[0]
        loss.backward()
        state["w"] = state["w"] - 0.1 * state["w"].grad
        return loss

    x, y = np.random.default_rng(0).normal(size=(6, 2)), np.arange(6.0)
    plan = Plan(step, state={"w": np.zeros(2)}).build(x, y, trace_autograd=True)
    given = Weights({"w": np.ones(2)})
    _, new = plan(x[:4], y[:4], state=given)
    np.testing.assert_allclose(new["w"], 1 - 0.1 * 2 * x[:4].T @ (x[:4].sum(1) - y[:4]) / 4)
    assert given["w"].tolist() == [1, 1]
    assert plan.state["w"].tolist() == [0, 0]
    with pytest.raises(MismatchError, match="'w' of the state has shape"):
        plan(x, y, state={"w": np.ones(3)})
    with pytest.raises(UsageError, match="trace_autograd=True"):
        plan.build(x, y)
    assert plan(x, y)[0] == pytest.approx((y**2).mean())  # a failed build loses nothing


def nested(pair, options):
    a, b = pair
    total = (a + b * options["scale"]) * torch.tensor([1.0, 2.0])
    return {"sum": total.view(-1), "rest": [(a.shape[0], total.clamp(max=torch.inf)), None]}


@pytest.fixture(scope="module")
def nested_plan():
    plan = Plan(nested).build([torch.ones(4, 2), torch.ones(4, 2)], {"scale": 3})
    return Plan.from_bytes(plan.to_bytes())


def test_arguments_and_results_nest(nested_plan):
    args = (torch.randn(2, 5).T, torch.randn(5, 2)), {"scale": 3}
    expected = nested([t.contiguous() for t in args[0]], args[1])
    result = nested_plan(*args)
    torch.testing.assert_close(result, expected)
    assert [type(result["rest"]), type(result["rest"][0])] == [list, tuple]


ROWS = torch.ones(3, 2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (([ROWS, ROWS],), "args must be a list or tuple of 2"),
        (([ROWS, 1.0], {"scale": 3}), r"args\[0\]\[1\] must be a tensor"),
        (([ROWS, ROWS], {"size": 3}), "keys"),
        (([ROWS, ROWS], {"scale": 4}), "only tensors can vary"),
        (([ROWS, ROWS.double()], {"scale": 3}), r"args\[0\]\[1\] is float64"),
        (([ROWS, ROWS[:1]], {"scale": 3}), r"takes float32 \(3, 2\)"),
        (([ROWS[:, :1], ROWS], {"scale": 3}), r"args\[0\]\[0\] is float32 \(3, 1\)"),
        (([ROWS[:0], ROWS[:0]], {"scale": 3}), "batches of 1 or more"),
    ],
)
def test_calls_are_checked(nested_plan, args, message):
    with pytest.raises(MismatchError, match=message):
        nested_plan(*args)


def test_building_again_resets_the_plan():
    plan = Plan(lambda x: x * 2)
    with pytest.raises(UsageError, match="not built"):
        plan(ROWS)
    first = plan.build(ROWS).digest
    assert plan.build(torch.ones(1, 5)).digest != first
    assert plan(torch.ones(4, 5)).sum() == 40
    assert plan.build(ROWS * 7).digest == first


@pytest.mark.parametrize(
    "fn", [lambda x: x if x.sum() > 0 else -x, lambda x: x * x.max().item(), lambda x: x[x > 0]]
)
def test_data_dependent_control_flow_is_refused(fn):
    with pytest.raises(UsageError, match="depend on the values in a tensor"):
        Plan(fn).build(ROWS)


def test_an_unlisted_operation_is_refused_at_the_build():
    with pytest.raises(UsageError, match=r"function uses aten\.lgamma"):
        Plan(torch.lgamma).build(ROWS)


@pytest.mark.parametrize("fn", [lambda x: x / len(x), lambda x: x if x.shape[0] > 2 else -x])
def test_a_plan_that_depends_on_the_batch_size_takes_no_other(fn):
    with pytest.warns(UserWarning, match="only batches of 3"):
        plan = Plan(fn).build(ROWS)
    assert torch.equal(plan(ROWS), fn(ROWS))
    with pytest.raises(MismatchError):
        plan(ROWS[:2])


def test_batch_sizes_that_the_trace_does_not_cover_are_refused():
    plan = Plan(lambda x: x if 1 < x.shape[0] < 9 else -x).build(ROWS)
    for size in (1, 9):
        with pytest.raises(MismatchError, match="batches of 2 to 3"):
            plan(torch.ones(size, 2))


def test_what_a_trace_would_silently_miss_is_refused():
    model, (batch,) = mlp(), batches(4)
    outside, counter = SGD(model.parameters(), lr=0.1), torch.zeros(3)

    def steps_outside(model, x, y):
        loss_of(model, x, y).backward()
        outside.step()

    def build(fn, state=model, **options):
        Plan(fn, state, **options).build(*batch, trace_autograd=True)

    with pytest.raises(UsageError, match="made outside"):
        build(steps_outside)
    with pytest.raises(UsageError, match="trains a tensor outside"):
        build(lambda x, y: loss_of(model, x, y).backward(), None)
    assert all(parameter.grad is None for parameter in model.parameters())
    with pytest.raises(UsageError, match="changes a tensor outside"):
        build(lambda x, y: counter.add_(x.sum()), None)
    assert not counter.any()
    draws = iter(range(9))
    with pytest.raises(UsageError, match="does not give the function's results"):
        build(lambda x, y: x + next(draws), None)
    with pytest.raises(UsageError, match="first step unlike"):
        build(loss_of, optimizer=partial(SGD, lr=0.1, momentum=0.9, dampening=0.5))
    with pytest.raises(UsageError, match="scalar loss"):
        build(lambda model, x, y: model(x), optimizer=SGD)


def test_a_failed_step_changes_nothing_and_single_calls_cannot_lose_moments():
    ((x, y),) = batches(4)
    plan = Plan(loss_of, convnet(), optimizer=partial(SGD, momentum=0.9))
    run = plan.build(x, y, trace_autograd=True).start()
    with pytest.raises(UsageError, match="out of bounds"):
        run(x, y + 3)  # after BatchNorm has updated its statistics
    assert run.state == plan.state == Plan.from_bytes(plan.to_bytes()).state
    with pytest.raises(UsageError, match=r"plan\.start"):
        plan(x, y)


def test_translators(monkeypatch):
    def broken(document, tensors):
        document["actions"].clear()
        tensors[2].zero_()
        raise KeyError("no")

    monkeypatch.setattr(plan_module, "_TRANSLATORS", copy.copy(plan_module._TRANSLATORS))
    Plan.register_translator("broken", broken)
    Plan.register_translator("count", lambda document, _: len(document["actions"]))
    model, data = mlp(), batches(4, 3, 2)
    plan = Plan(loss_of, model, optimizer=partial(SGD, lr=0.1, momentum=0.9))
    with pytest.warns(UserWarning, match="translator 'broken' failed"):
        plan.build(*data[0], trace_autograd=True)
    assert plan.translations.keys() == {"listing", "fx", "count"}
    assert plan.state == get_weights(model)
    listing = plan.translations["listing"]
    assert "v2: float32[8, 64]  # state 1.weight" in listing
    assert listing.count(" = ") == plan.translations["count"] > 0
    run = plan.start()
    for batch in data:
        assert plan.translations["fx"](*batch) == run(*batch)
    assert np.array_equal(plan.translations["fx"].v2, run.state["1.weight"])
