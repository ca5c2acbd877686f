"""`TorchModel.fit` with privacy."""

from functools import partial

import pytest
import torch
from gaussian import analytic
from torch import nn

import secagg
from secagg.errors import LimitWarning, UsageError
from secagg.torch import TorchModel

BATCH = torch.ones(4, 150), torch.zeros(4, 150)
TERMS = {"key_holders": 1, "min_clients": 3}


def new_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(150, 150), nn.BatchNorm1d(150))
    model[0].bias.requires_grad = False
    return model


RECIPE = TorchModel(new_model, nn.MSELoss, partial(torch.optim.SGD, lr=1e-9))


@pytest.mark.filterwarnings("ignore:the median update is over")  # by its statistics
def test_sites_of_any_size_weigh_alike_and_no_loss_is_shown():
    privacy = secagg.Privacy(clip_norm=0.01, noise_multiplier=2.0)
    history = RECIPE.fit([[BATCH] * 5, [BATCH], []], rounds=2, privacy=privacy, **TERMS)
    assert history["epsilon"] == pytest.approx([analytic(2, 1), analytic(2, 2)])
    assert history["selected"] == [[0, 1, 2]] * 2
    assert "train_loss" not in history[0]
    first, last = new_model()[0], history.model[0]
    moved = (last.weight - first.weight).std().item()
    assert moved == pytest.approx(0.02 * 1.5**0.5 / 3 * 2**0.5, rel=0.025)
    assert torch.equal(last.bias, first.bias)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(150, 150)
        nn.init.eye_(self.weight)
        self.register_buffer("scale", torch.full((150,), 0.25))
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x):
        self.seen += 1
        return super().forward(x / self.scale)


@pytest.mark.filterwarnings("ignore:a private round adds noise")
def test_buffers_stay_as_they_were_unless_they_are_statistics():
    recipe = TorchModel(Scaled, nn.MSELoss, partial(torch.optim.SGD, lr=1e-3))
    terms = TERMS | {"privacy": secagg.Privacy(clip_norm=2.0, noise_multiplier=0.01)}
    with pytest.warns(LimitWarning, match="training changes 'seen'.*kinds="):
        assert recipe.fit([[BATCH]] * 3, **terms).model.seen == 0
    model = recipe.fit([[BATCH]] * 3, kinds={"seen": "running_mean"}, **terms).model
    assert model.seen.item() == pytest.approx(1, abs=0.05)
    assert (model.scale == 0.25).all()
    assert model.weight.diagonal().mean() != 1


def test_tied_weights_beside_frozen_ones_are_sent_once():
    def tied():
        model = nn.Sequential(new_model()[0], nn.Linear(150, 150))
        model[1].weight = model[0].weight
        return model

    recipe = TorchModel(tied, nn.MSELoss, partial(torch.optim.SGD, lr=1e-9))
    privacy = secagg.Privacy(clip_norm=1.0, noise_multiplier=1.0)
    history = recipe.fit([[BATCH]] * 3, privacy=privacy, server_optimiser="momentum", **TERMS)
    assert history[0]["upload_bytes"] < 2 * 150**2 * 3.5
    assert torch.equal(history.model[0].bias, tied()[0].bias)


def test_unequal_degrees_are_refused():
    privacy = secagg.Privacy(clip_norm=1.0, noise_multiplier=2.0)
    with pytest.raises(UsageError, match="equal weights"):
        RECIPE.fit([[BATCH]] * 3, degrees=[1, 2, 3], privacy=privacy, **TERMS)
