"""Modules that are wrapped, quantized, lazy, sparse or reparametrised by hooks."""

import copy

import pytest
import torch
from committee import Committee
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from secagg import aggregate
from secagg.errors import MismatchError, UsageError
from secagg.torch import TorchModel, get_gradients, get_weights, set_gradients, set_weights

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1))


def assert_alike(first, second):
    torch.testing.assert_close(
        list(first.parameters()), list(second.parameters()), atol=1e-5, rtol=0
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize("layer", [lambda: nn.Linear(3, 3), lambda: nn.LSTM(3, 3)])
def test_packed_weights_are_refused_by_name(layer, dtype):
    model = torch.ao.quantization.quantize_dynamic(
        nn.Sequential(nn.LayerNorm(3), layer()), dtype=dtype
    )
    tensors = {name: x for name, x in model.state_dict().items() if isinstance(x, torch.Tensor)}
    for use in (get_weights, lambda model: set_weights(model, tensors)):
        with pytest.raises(UsageError, match=r"'1\._(packed|all_weight).* quantized or packed"):
            use(model)
    with pytest.raises(UsageError, match=r"tensor '1\._"):
        aggregate([model.state_dict()] * 2)
    set_weights(model, trainable := get_weights(model, trainable_only=True), trainable_only=True)
    assert list(trainable) == ["0.weight", "0.bias"]


def compiled_inside(model):
    model[2] = torch.compile(model[2], backend="eager")
    return model


WRAPPERS = [
    lambda model: torch.compile(model, backend="eager"),
    nn.DataParallel,
    compiled_inside,
    lambda model: torch.compile(nn.DataParallel(compiled_inside(model)), backend="eager"),
]


@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_wrapped_module_works_beside_a_plain_one(wrap):
    plain, inner, expected = network(), network(), network()
    ours, theirs = plain.state_dict(), inner.state_dict()
    expected.load_state_dict({name: (ours[name] + theirs[name]) / 2 for name in ours})
    wrapped = wrap(inner)
    updates = [get_weights(wrapped), plain.state_dict()]
    for result in (aggregate(updates), Committee(ours, 2, min_clients=2).send(updates).finish()):
        assert list(result.weights) == list(ours)
        set_weights(wrapped, result.weights)
        assert_alike(wrapped, expected)
    set_weights(plain, wrapped.state_dict())
    assert_alike(plain, expected)
    plain(torch.ones(3)).backward()
    set_gradients(wrapped, get_gradients(plain))
    assert all(
        a.grad.equal(b.grad) for a, b in zip(wrapped.parameters(), plain.parameters(), strict=True)
    )


def test_a_lazy_module_loads_as_it_does_in_torch():
    source = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    source(torch.randn(5, 3))
    lazy = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    with pytest.raises(MismatchError):
        set_weights(lazy, source.state_dict() | {"1.num_batches_tracked": torch.ones(2)})
    assert nn.parameter.is_lazy(lazy[0].weight)
    set_weights(lazy, get_weights(source))
    assert lazy.eval()(x := torch.randn(4, 3)).equal(source.eval()(x))


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize("way", ["aggregate", "client", "cipher"])
def test_sparse_adam_steps_only_the_rows_that_were_used(layer, way, cipher):
    ours = layer(50, 4, sparse=True)
    theirs, gradients = copy.deepcopy(ours), []
    for rows in (torch.tensor([[1, 2]]), torch.tensor([[2, 7]])):
        (site := copy.deepcopy(ours))(rows).sum().backward()
        gradients.append(get_gradients(site))
        (theirs(rows).sum() / 2).backward()
    if way == "client":
        (parties := Committee(gradients[0], 2, min_clients=2)).send(gradients).finish()
        mean = parties.client(0).result(parties.aggregator.release())
    elif way == "cipher":
        mean = (sum(each.encrypted(cipher) for each in gradients) / 2).decrypted(cipher)
    else:
        mean = aggregate(gradients).weights
    set_gradients(ours, mean)
    assert ours.weight.grad.coalesce().indices().tolist() == [[1, 2, 7]]
    for model in (ours, theirs):
        torch.optim.SparseAdam(model.parameters(), 0.1).step()
    assert_alike(ours, theirs)


def test_a_sparse_embedding_whose_gradient_is_dense_gets_a_dense_one():
    tied = nn.Sequential(nn.Embedding(5, 2, sparse=True), nn.Linear(2, 5))
    tied[1].weight = tied[0].weight
    had_one = nn.Embedding(5, 2, sparse=True)
    had_one.weight.grad = torch.ones(5, 2)
    for model in (tied, had_one):
        set_gradients(model, get_gradients(model))
        assert not next(model.parameters()).grad.is_sparse


def loader(count, **options):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(count))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 8, **options)


def recipe(model_fn):
    torch.manual_seed(0)
    return TorchModel(model_fn, nn.MSELoss, lambda parameters: torch.optim.SGD(parameters, 0.05))


def test_fit_trains_hook_style_weight_norm_as_it_does_the_new_style():
    old, new = (
        recipe(lambda norm=norm: norm(nn.Linear(3, 1))).fit([loader(32), loader(40)], rounds=3)
        for norm in (nn.utils.weight_norm, nn.utils.parametrizations.weight_norm)
    )
    assert old["train_loss"] == pytest.approx(new["train_loss"], rel=1e-3)
    assert old["train_loss"][-1] < old["train_loss"][0] / 2


@pytest.mark.parametrize("degrees", [{}, {"degrees": [16, 5, 48]}])
@pytest.mark.parametrize("empty", [[], loader(0), loader(5, drop_last=True)])
def test_fit_leaves_an_empty_loader_out_and_lists_it(empty, degrees):
    history = recipe(network).fit([loader(16), empty, loader(48)], **degrees)
    assert history["rejected"] == [{1: "its degree is 0, so it is left out"}]
    assert_alike(history.model, recipe(network).fit([loader(16), loader(48)]).model)


def test_the_adapters_flags_are_true_or_false():
    for use in (get_weights, lambda model, **flag: set_weights(model, {}, **flag)):
        with pytest.raises(UsageError, match="trainable_only must be True or False"):
            use(network(), trainable_only="false")
    with pytest.raises(UsageError, match="list of sample counts"):
        recipe(network).fit([loader(8)] * 2, degrees={1: 8, 2: 8})
