"""The adapters, `fit` and the site API on a GPU. Without one, these are skipped."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import distributed, nn
from trial import Trial

import secagg
from secagg.roles.fingerprints import outvoted
from secagg.torch import TorchModel, get_gradients, get_weights, set_gradients, set_weights
from secagg.torch.frozen import FrozenBase

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def network(seed, dtype=torch.float32, device="cuda"):
    """It has running statistics, a tie, and a kernel that is not contiguous."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 20, 3), nn.BatchNorm2d(20), nn.Flatten(), *(nn.Linear(20, 20),) * 2
    return nn.Sequential(*layers).to(device, dtype, memory_format=torch.channels_last)


def doubles(module):
    return {name: x.double().cpu().numpy() for name, x in module.state_dict().items()}


def assert_mean(module, states, dtype=torch.float32):
    for name, found in doubles(module).items():
        expected = np.mean([state[name] for state in states], axis=0)
        np.testing.assert_allclose(found, expected, atol=4 * torch.finfo(dtype).eps, err_msg=name)


@DTYPES
@pytest.mark.parametrize("read", [get_weights, nn.Module.state_dict])
def test_modules_are_averaged_and_stay_on_the_gpu(dtype, read):
    modules, target = [network(seed, dtype) for seed in range(3)], network(9, dtype)
    set_weights(target, secagg.aggregate(list(map(read, modules))).weights)
    assert_mean(target, list(map(doubles, modules)), dtype)
    assert all(p.is_cuda and p.dtype == dtype for p in target.parameters())


def test_gradients_arrive_on_the_gpu():
    source, target = network(0), network(1)
    source(torch.randn(4, 3, 3, 3, device="cuda")).square().sum().backward()
    set_gradients(target, get_gradients(source))
    for ours, theirs in zip(target.parameters(), source.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


def test_fit_on_the_gpu_follows_fit_on_the_cpu():
    torch.manual_seed(0)
    loaders = [[(torch.randn(8, 3, 3, 3), torch.randint(20, (8,)))] for _ in range(3)]

    def fitted(device):
        recipe = TorchModel(
            lambda: network(0, torch.float64, device),
            nn.CrossEntropyLoss,
            lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        )
        wide = [[(x.double(), y) for x, y in loader] for loader in loaders]
        return recipe.fit(wide, rounds=2, validation=wide[0]).model

    assert_mean(fitted("cuda"), [doubles(fitted("cpu"))])


def test_a_frozen_base_is_the_same_on_the_gpu_and_the_cpu():
    modules = network(0), network(0, device="cpu"), network(0, torch.bfloat16), network(1)
    found = [FrozenBase().fingerprints(module.requires_grad_(False)) for module in modules]
    assert found[0] == found[1]
    assert list(outvoted(dict(enumerate(found)))) == [3]


@pytest.mark.system
@DTYPES
def test_sites_train_on_the_gpu(tmp_path, dtype):
    def train(name):
        module, state = modules[name], None
        for current in trial.connect(name).rounds(module):
            optimiser = torch.optim.SGD(module.parameters(), lr=0.1)
            module(torch.randn(4, 3, 3, 3, device="cuda", dtype=dtype)).mean().backward()
            optimiser.step()
            assert current.submit(module, degree=10)
            state = doubles(module)
        return state

    with Trial(tmp_path, network(9, dtype).state_dict(), rounds=2, holders="sites") as trial:
        modules = {name: network(seed, dtype) for seed, name in enumerate(trial.sites)}
        with ThreadPoolExecutor(3) as pool:
            states = list(pool.map(train, trial.sites))
    for module in modules.values():
        assert_mean(module, states, dtype)


@pytest.mark.parametrize("version", [1, 2])
def test_a_module_under_fsdp_on_the_gpu(version):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    def plain():
        return nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)).cuda()

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        source, x = plain(), torch.randn(5, 4, device="cuda")
        module = (FullyShardedDataParallel if version == 1 else fully_shard)(plain())
        set_weights(module, get_weights(source))
        assert get_weights(module) == get_weights(source)
        assert torch.allclose(module(x), source(x))
    finally:
        distributed.destroy_process_group()
