"""A head or an adapter counts only on the frozen base that the others have."""

import numpy as np
import pytest
import torch
from torch import nn

import secagg
from secagg import rules
from secagg.errors import MismatchError, UsageError
from secagg.roles.fingerprints import outvoted
from secagg.torch import get_weights, set_weights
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


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_a_base_that_was_narrow_on_its_way_is_the_same(narrow):
    widened = [network(seed, dtype=narrow).float() for seed in (0, 0, 1)]
    assert odd_ones(network(0), network(0), *widened) == [4]


def test_a_site_that_is_outvoted_cannot_tie_another_vote():
    right, wrong = (network(seed, dtype=torch.bfloat16) for seed in (0, 1))
    assert odd_ones(network(0), network(0), right, wrong) == [3]


def test_the_classifier_that_peft_has_replaced_is_not_compared():
    import peft

    def adapted(base, head):
        module = network(base)
        module.head = network(head).head
        config = peft.LoraConfig(r=2, target_modules=["base"], modules_to_save=["head"])
        return peft.get_peft_model(module, config)

    assert odd_ones(adapted(0, 1), adapted(0, 2), adapted(0, 3), adapted(4, 4)) == [3]


def loaded(seed):
    """Return a module that has had its head loaded while all of it was trainable."""
    module = network(seed).requires_grad_(True)
    nn.init.zeros_(module.base.bias)
    set_weights(module, heads([network(9)])[0], partial=True)
    return module


def test_a_base_that_is_frozen_or_narrowed_after_the_loading_is_compared():
    modules = [loaded(seed) for seed in (0, 0, 1)]
    for module in modules:
        module.base.requires_grad_(False)
    assert odd_ones(*modules) == odd_ones(*(module.half() for module in modules)) == [2]


def test_a_base_that_is_swapped_between_two_loadings_is_compared():
    module = loaded(0)
    module.load_state_dict(network(1).state_dict())
    set_weights(module, heads([network(9)])[0], partial=True)
    module.base.requires_grad_(False)
    assert odd_ones(network(0), network(0), module) == [2]


@pytest.mark.parametrize("is_loaded", [True, False], ids=["it has changed", "it has gradients"])
def test_a_layer_that_is_trained_and_then_frozen_is_not_compared(is_loaded):
    module = loaded(0) if is_loaded else network(0).requires_grad_(True)
    module.base(torch.randn(8, 30)).square().sum().backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    if is_loaded:
        module.zero_grad()
    module.base.requires_grad_(False)
    assert FrozenBase().fingerprints(module) == {}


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
    guessable = torch.tensor([0.3, 0.7]), torch.eye(100), torch.arange(1000.0) % 7 - 3
    module = nn.ParameterList(guessable).requires_grad_(False)
    assert FrozenBase().fingerprints(module) == {}
    assert len(FrozenBase().fingerprints(network(0, 4))) == 1  # the weight's values, and no signs
