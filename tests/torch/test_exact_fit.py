"""`TorchModel.fit` with no limit: what stays as it was, what adds up, and what `bits` saves."""

from functools import partial

import pytest
import torch
from torch import nn

from secagg import aggregate, rules
from secagg.torch import TorchModel


def embedded():
    torch.manual_seed(0)
    frozen = nn.Linear(20, 20).requires_grad_(False)
    return nn.Sequential(nn.Embedding(30, 20), frozen, nn.Linear(20, 20))


def batch(*rows):
    return torch.tensor(rows), torch.ones(len(rows), 20)


LOADERS = [[batch(1, 9)], [batch(2, 9, 9)], [batch(3)]]


@pytest.mark.parametrize(
    "options",
    [{}, {"rule": rules.GeometricMedian()}, {"server_optimiser": "adam(lr=0.01)"}],
    ids=["mean", "robust", "adam"],
)
def test_frozen_layers_and_untouched_rows_stay_bit_for_bit(options):
    recipe = TorchModel(embedded, nn.MSELoss, partial(torch.optim.SGD, lr=1e-2))
    first, last = embedded(), recipe.fit(LOADERS, rounds=2, **options).model
    assert last[1].weight.equal(first[1].weight)
    assert last[1].bias.equal(first[1].bias)
    assert (last[0].weight != first[0].weight).any(1).nonzero().ravel().tolist() == [1, 2, 3, 9]


def test_adams_mean_second_moments_serve_for_the_next_step():
    def stepped(state, rows):
        optimiser = torch.optim.Adam([(model := embedded())[0].weight])
        optimiser.state[model[0].weight] = state
        (model(torch.tensor(rows)) * 10.0 ** -torch.tensor(rows)[:, None]).sum().backward()
        optimiser.step()
        assert model[0].weight.isfinite().all()
        return state

    mean = aggregate([stepped({}, [k, 9]) for k in (0, 3, 5)], degrees=[1, 2, 3]).weights
    assert mean["exp_avg_sq"].min() == 0 < mean["exp_avg_sq"].max()
    stepped({name: torch.tensor(values) for name, values in mean.items()}, [4])


class Nudge(torch.optim.SGD):
    """Moves each value that has a gradient up by one last place, as it is between 1 and 2."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data += torch.finfo(parameter.dtype).eps * (parameter.grad != 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_small_changes_of_16_bit_sites_add_up(dtype):
    """Each of five sites moves a fifth of the rows, so a round moves them by a fifth of a place."""

    def new_model():
        model = nn.Embedding.from_pretrained(torch.full((6, 50), 1.25, dtype=dtype), freeze=False)
        model.register_buffer("mask", torch.tensor([-torch.inf, 0], dtype=dtype))
        return model

    loaders = [[(torch.tensor([site]), torch.zeros(1, 50, dtype=dtype))] for site in range(5)]
    model = TorchModel(new_model, nn.L1Loss, Nudge).fit(loaders, rounds=9).model
    places = (model.weight.double() - 1.25) / torch.finfo(dtype).eps
    assert model.weight.dtype == dtype
    assert places.tolist() == [[2] * 50] * 5 + [[0] * 50]  # 9/5, rounded
    assert model.mask.tolist() == [-torch.inf, 0]


def test_bits_shrink_the_upload_and_keep_the_change():
    def new_model():
        torch.manual_seed(0)
        return nn.Linear(512, 512)

    recipe = TorchModel(new_model, nn.MSELoss, partial(torch.optim.SGD, lr=0.1))
    loaders = [[tuple(torch.randn(2, 8, 512))] for _ in range(3)]
    exact, coarse = (recipe.fit(loaders, bits=bits) for bits in (None, 8))
    assert coarse[0]["upload_bytes"] < 0.6 * exact[0]["upload_bytes"]
    change = exact.model.weight - new_model().weight
    assert 1e-3 < (coarse.model.weight - exact.model.weight).norm() / change.norm() < 0.1
