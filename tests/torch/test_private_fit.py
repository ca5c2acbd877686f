"""`TorchModel.fit` with privacy."""

from functools import partial

import pytest
import torch
from gaussian import analytic
from torch import nn

import secagg
from secagg.errors import UsageError
from secagg.torch import TorchModel

BATCH = torch.ones(4, 150), torch.zeros(4, 150)
TERMS = {"key_holders": 1, "min_clients": 3}


def new_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(150, 150), nn.BatchNorm1d(150))
    model[0].bias.requires_grad = False
    return model


RECIPE = TorchModel(new_model, nn.MSELoss, partial(torch.optim.SGD, lr=1e-9))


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


def test_unequal_degrees_are_refused():
    privacy = secagg.Privacy(clip_norm=1.0, noise_multiplier=2.0)
    with pytest.raises(UsageError, match="equal weights"):
        RECIPE.fit([[BATCH]] * 3, degrees=[1, 2, 3], privacy=privacy, **TERMS)
