"""A head or an adapter counts only on the frozen base that the others have."""

import numpy as np
import pytest
import torch
from torch import nn

import secagg
from secagg import rules
from secagg.errors import MismatchError, UsageError
from secagg.roles.fingerprints import outvoted
from secagg.torch import get_weights
from secagg.torch.frozen import FrozenBase


def network(seed, width=30, dtype=torch.float32):
    torch.manual_seed(seed)
    base = nn.Linear(width, width).requires_grad_(False).to(dtype)
    return nn.ModuleDict({"base": base, "head": nn.Linear(width, 2)})


def heads(modules, **options):
    return [get_weights(module, trainable_only=True, **options) for module in modules]


def odd_ones(*modules):
    return list(outvoted({i: FrozenBase().fingerprints(m) for i, m in enumerate(modules)}))


@pytest.mark.parametrize("form", [list, iter])
@pytest.mark.parametrize("width", [4, 30])
def test_heads_on_different_bases_are_refused(form, width):
    updates = heads(network(seed, width) for seed in (0, 0, 1))
    with pytest.raises(MismatchError, match=r"update 2 .* 'base.weight'.*local=") as caught:
        secagg.aggregate(form(updates))
    assert caught.value.party == 2


@pytest.mark.parametrize("local", [["base"], "base", ["base.weight", "base.bias"]])
def test_a_base_that_is_marked_as_local_may_differ(local):
    updates = heads(map(network, range(3)), local=local)
    expected = np.mean([update["head.weight"].astype("f8") for update in updates], axis=0)
    np.testing.assert_allclose(secagg.aggregate(updates).weights["head.weight"], expected, 1e-6)


def test_local_must_name_something():
    with pytest.raises(UsageError, match=r"local has 'bas', .* 'base.weight'"):
        heads([network(0)], local=["bas"])


def test_a_robust_round_rejects_the_few_on_another_base():
    updates = heads(network(seed) for seed in (0, 1, 0, 0))
    result = secagg.aggregate(updates, rule=rules.NormBound(99), max_norm=10)
    assert result.selected == [0, 2, 3]
    assert "the frozen tensor 'base.weight'" in result.rejected[1]


def test_one_base_in_three_dtypes_and_under_a_wrapper_is_the_same():
    half, brain = (network(0, dtype=dtype) for dtype in (torch.float16, torch.bfloat16))
    assert not odd_ones(network(0), half, brain, nn.DataParallel(network(0)))
    assert odd_ones(network(0), half, nn.DataParallel(network(1, dtype=torch.bfloat16))) == [2]


def test_one_changed_value_of_a_large_base_shows():
    modules = [network(0, 500) for _ in range(3)]
    modules[1].base.weight[0, 1] *= 1.001  # it is not among the values that are sampled
    assert odd_ones(*modules) == [1]


def test_a_layer_that_the_site_has_trained_is_never_compared():
    trainable, changed = network(0), network(1)
    trainable.base.requires_grad_(True)
    for module in (trainable, changed):
        (base := FrozenBase()).fingerprints(module)
        module.base.requires_grad_(False)
        for parameter in changed.base.parameters():
            parameter.data += 0.1
        assert base.fingerprints(module) == base.fingerprints(module) == {}


def test_a_tensor_that_could_be_guessed_has_no_digest():
    guessable = torch.tensor([0.3, 0.7]), torch.eye(100), torch.arange(1000.0) % 7
    module = nn.ParameterList(guessable).requires_grad_(False)
    assert FrozenBase().fingerprints(module) == {}
    assert len(FrozenBase().fingerprints(network(0, 4))) == 1  # the weight's values, and no signs
