"""BatchNorm's buffers through a round."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from secagg import Weights, aggregate, rules
from secagg.torch import get_weights, set_weights


@pytest.mark.parametrize("rule", [rules.MultiKrum(2), rules.GeometricMedian()], ids=repr)
@pytest.mark.parametrize("attack", ["flipped parameters", "negative variance", "shifted mean"])
@pytest.mark.slow
def test_a_batchnorm_model_survives(rule, attack):
    torch.manual_seed(0)
    x = torch.randn(10, 64, 6) * 30
    y = (x[..., 0] + x[..., 1] > 0).long()
    model = nn.Sequential(
        nn.Linear(6, 16), nn.BatchNorm1d(16, momentum=0.5), nn.ReLU(), nn.Linear(16, 2)
    )

    def trained(site):
        local = copy.deepcopy(model).train()
        for _ in range(10):
            local.zero_grad()
            nn.functional.cross_entropy(local(x[site]), y[site]).backward()
            torch.optim.SGD(local.parameters(), lr=0.2).step()
        update = get_weights(local)
        if site < 2 and attack == "flipped parameters":
            update["3.weight"][:] *= -10
        elif site < 2 and attack == "negative variance":
            update["1.running_var"][0] = -1e4
        elif site < 2:
            update["1.running_mean"][:] += 1e3
        return update

    def accuracy(weights):
        set_weights(tested := copy.deepcopy(model).eval(), weights)
        outputs = tested(x[9])
        return ((outputs.argmax(1) == y[9]) & outputs.isfinite().all(1)).float().mean()

    for _ in range(3):
        updates = [trained(site) for site in range(9)]
        result = aggregate(updates, reference=get_weights(model), rule=rule)
        set_weights(model, result.weights)
    assert accuracy(result.weights) > 0.85
    assert accuracy(sum(updates) / 9) < 0.7


@pytest.mark.parametrize(
    ("counters", "expected"), [((1, 2), 2), ((1, 2, 2), 2), ((2, 3), 2), ((-1, -2), -2)]
)
def test_a_batchnorm_counter_is_rounded_and_keeps_its_type(cipher, counters, expected):
    states = [
        torch.nn.BatchNorm1d(1).state_dict() | {"num_batches_tracked": torch.tensor(n)}
        for n in counters
    ]
    shared = (sum(Weights(s).encrypted(cipher) for s in states) / len(states)).decrypted(cipher)
    for mean in aggregate(states).weights, shared:
        counter = mean["num_batches_tracked"]
        assert (counter.shape, counter.dtype, int(counter)) == ((), np.int64, expected)


def test_clients_that_differ_only_in_a_running_mean():
    states = [
        torch.nn.BatchNorm1d(1).state_dict() | {"running_mean": torch.tensor([m])}
        for m in (1.0, 4.0)
    ]
    assert aggregate(states).weights["running_mean"] == [2.5]
