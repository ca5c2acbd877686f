import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import secagg
from secagg import Weights, rules
from secagg.errors import MismatchError, RangeError, UsageError
from secagg.torch import (
    BaseModule,
    TorchModel,
    get_gradients,
    get_weights,
    set_gradients,
    set_weights,
    update_weights,
)


class Mixed(BaseModule):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.half_, self.brain = nn.Linear(2, 2).half(), nn.Linear(2, 2).bfloat16()
        self.conv = nn.Conv2d(2, 2, 2).double().to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("mask", torch.tensor([True, False, seed > 0]))
        self.register_buffer("count", torch.tensor(10 * seed, dtype=torch.int32))


def test_every_dtype_and_tie_survives_a_round():
    modules, target = [Mixed(seed) for seed in range(3)], Mixed(9)
    result = secagg.aggregate([module.get_weights() for module in modules])
    target.set_weights(result.weights)
    for name, tensor in target.state_dict().items():
        exact = torch.stack([module.state_dict()[name].double() for module in modules]).mean(0)
        assert tensor.dtype == modules[0].state_dict()[name].dtype
        torch.testing.assert_close(
            tensor,
            (exact if tensor.is_floating_point() else exact.round()).to(tensor.dtype),
            atol=2e-6,
            rtol=0.008 * (tensor.itemsize == 2),
        )
    assert target.head.weight is target.embed.weight
    assert result.weights.layout.size == sum(t.numel() for t in target.state_dict().values()) - 20


def test_ties_must_hold_by_value():
    module = Mixed(0)
    untied = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    secagg.aggregate([module.state_dict(), untied])
    untied["head.weight"] += 1
    with pytest.raises(MismatchError, match="tied"):
        secagg.aggregate([module.state_dict(), untied])
    with pytest.raises(MismatchError, match="ties"):
        set_weights(module, untied)
    total = get_weights(module) + untied
    np.testing.assert_allclose(total["head.weight"] - total["embed.weight"], 1, atol=1e-6)


def test_a_trainable_subset_leaves_the_rest_alone():
    source, target = (
        nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 2)) for _ in "ab"
    )
    frozen, subset = target[0].weight.clone(), get_weights(source, trainable_only=True)
    assert list(subset) == ["1.weight", "1.bias"]
    with pytest.raises(MismatchError, match=r"'0\.bias'"):
        set_weights(target, subset, trainable_only=False)
    set_weights(target, subset)
    assert torch.equal(target[1].weight, source[1].weight)
    assert torch.equal(target[0].weight, frozen)


def test_ordered_arrays_load_and_share_no_memory():
    source, target = Mixed(1), Mixed(2)
    arrays = source.get_weights(return_numpy=True)
    target.update_weights(arrays)
    for array in arrays:
        array[...] = 0
    assert target.get_weights() == source.get_weights() == Mixed(1).get_weights()
    with pytest.raises(MismatchError, match="2 arrays"):
        update_weights(target, arrays[:2])


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"norm.bias": np.zeros(3)}, MismatchError),
        ({"x": [1]}, MismatchError),
        ({"brain.bias": [1e39, 0]}, RangeError),
    ],
)
def test_a_refused_load_changes_nothing(change, error):
    target = Mixed(2)
    with pytest.raises(error, match=next(iter(change))):
        set_weights(target, dict(Mixed(1).get_weights()) | change)
    assert target.get_weights() == Mixed(2).get_weights()


@pytest.mark.parametrize("rule", [None, rules.GeometricMedian()])
def test_adam_does_not_move_a_parameter_that_no_site_has_a_gradient_for(rule):
    *sites, model = (nn.Linear(1, 500) for _ in range(4))
    for index, site in enumerate(sites):
        site.weight.grad = torch.arange(500.0)[:, None] / 100 + index
    mean = secagg.aggregate(map(get_gradients, sites), rule=rule).weights
    set_gradients(model, mean)
    assert np.array_equal(model.weight.grad, mean["weight"])
    before = model.bias.clone()
    torch.optim.Adam(model.parameters()).step()
    assert model.bias.equal(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_gradients_come_back_assignable_even_if_missing(dtype):
    modules = [nn.Linear(1, 1, dtype=dtype) for _ in range(3)]
    modules[0].weight.grad = torch.full((1, 1), 3.0, dtype=dtype)
    modules[1].weight.grad = torch.full((1, 1), 2.0, dtype=dtype)
    result = secagg.aggregate(map(get_gradients, modules[:2]))
    set_gradients(modules[2], result.weights)
    assert modules[2].weight.grad.dtype == dtype
    assert modules[2].weight.grad.item() == pytest.approx(2.5, abs=2e-6)
    assert modules[2].bias.grad.item() == 0
    set_gradients(modules[2], {"weight": None, "bias": [1.0]})
    assert modules[2].weight.grad is None


def test_sparse_gradients_and_lazy_modules():
    embedding = nn.Embedding(3, 1, sparse=True)
    embedding(torch.tensor([1, 1])).sum().backward()
    assert get_gradients(embedding)["weight"].ravel().tolist() == [0, 2, 0]
    with pytest.raises(UsageError, match="run the module"):
        get_weights(nn.LazyLinear(2))


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))


def loader(size):
    x = torch.randn(size, 4, generator=torch.Generator().manual_seed(size))
    return DataLoader(TensorDataset(x, (x[:, 0] > 0).long()), batch_size=20)


def recipe(metrics=()):
    return TorchModel(new_model, nn.CrossEntropyLoss, lambda p: torch.optim.SGD(p, lr=0.2), metrics)


@pytest.mark.parametrize("options", [{}, {"key_holders": 4, "colluding": 1}])
def test_fit_equals_federated_averaging_written_by_hand(options):
    loaders = [loader(size) for size in (40, 160)]
    history, states = recipe().fit(loaders, **options), []
    for batches in loaders:
        model = new_model()
        for x, y in batches:
            model.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            torch.optim.SGD(model.parameters(), lr=0.2).step()
        states.append(model.state_dict())
    for name, tensor in history.model.state_dict().items():
        expected = 0.2 * states[0][name] + 0.8 * states[1][name]
        torch.testing.assert_close(
            tensor, expected if tensor.ndim else torch.tensor(7), atol=2e-6, rtol=0
        )


@pytest.mark.parametrize("rule", [None, rules.GeometricMedian()])
@pytest.mark.slow
def test_fit_learns_and_reports_metrics(rule):
    metrics = {
        "accuracy": lambda: torchmetrics.Accuracy("multiclass", num_classes=2),
        "by hand": lambda: lambda outputs, y: (outputs.argmax(1) == y).float().mean(),
    }
    loaders = [loader(size) for size in (100, 120, 140)]
    history = recipe(metrics).fit(loaders, rounds=5, validation=loader(210), rule=rule)
    assert history["round"] == [1, 2, 3, 4, 5]
    assert history["accuracy"] == pytest.approx(history["by hand"])
    assert history[-1]["accuracy"] > 0.9
    assert history[-1]["train_loss"] < history[0]["train_loss"]
    assert list(recipe([metrics["accuracy"]]).evaluate(history.model, loader(9))) == [
        "loss",
        "MulticlassAccuracy",
    ]


def test_fit_refuses_what_it_cannot_repeat():
    with pytest.raises(UsageError, match="list of data loaders"):
        recipe().fit([iter(loader(20))] * 2)
    with pytest.raises(UsageError, match="model_fn"):
        TorchModel(new_model(), nn.MSELoss, torch.optim.SGD)


ONES = [[1.0]] * 2


LINEAR = torch.nn.Linear(1, 1)


RECIPE = TorchModel(lambda: LINEAR, torch.nn.MSELoss, torch.optim.SGD)


MISUSES = {
    "state_dict": lambda: Weights(LINEAR),
    "expected a torch.nn.Module": lambda: get_weights({}),
    "not supported": lambda: set_weights(torch.nn.Linear(1, 1, False, dtype=torch.cfloat), [[[1]]]),
    "a Result's": lambda: set_weights(LINEAR, secagg.aggregate(ONES, plaintext=True)),
    "batches of": lambda: RECIPE.evaluate(LINEAR, [torch.ones(1)]),
    "is empty": lambda: RECIPE.evaluate(LINEAR, []),
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse_is_refused_with_its_cause(words):
    with pytest.raises(UsageError, match=words):
        MISUSES[words]()


def test_fit_offers_only_the_options_that_it_takes():
    with pytest.raises(RangeError, match=r"; leave out bound=, raise bound=, or accept clip=True$"):
        recipe().fit([loader(20), loader(20)], bound=1e-9)
