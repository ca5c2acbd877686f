"""Modules whose `state_dict` does not hold their own tensors: FSDP, hooks and offloading."""

import pytest
import torch
from torch import distributed, nn

from secagg import Weights, aggregate
from secagg.errors import MismatchError, UsageError
from secagg.net.site.loading import Loader, update_of
from secagg.torch import TorchModel, get_gradients, get_weights, set_gradients, set_weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
X = torch.linspace(-1, 1, 12).reshape(3, 4)


def network(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 3))
    model[2].weight = model[0].weight
    model[1].running_mean.normal_()
    return model.eval()


@pytest.fixture
def world():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    yield lambda size, rank=0: distributed.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=size
    )
    distributed.destroy_process_group()


def flat(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model[3] = FullyShardedDataParallel(model[3], device_id=torch.device("cpu"), **options)
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


def original(model):
    return flat(model, use_orig_params=True)


def second(model):
    from torch.distributed.fsdp import fully_shard

    mesh = distributed.device_mesh.init_device_mesh("cpu", (distributed.get_world_size(),))
    fully_shard(model[3], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def parameters_only(module, weights):
    module[1].running_mean.copy_(torch.tensor(weights["1.running_mean"]))
    set_weights(module, {n: weights[n] for n, _ in network(0).named_parameters()})


@pytest.mark.parametrize("shard", [flat, original, second])
@pytest.mark.parametrize("load", [set_weights, parameters_only, lambda m, w: Loader(m).load(w)])
def test_an_fsdp_module_is_loaded_and_read(world, shard, load):
    world(1)
    module, target = shard(network(0)), network(1)
    with torch.no_grad():
        module(X)  # which leaves gathered copies in the module
        load(module, weights := get_weights(target))
        assert module(X).equal(target(X))
    assert get_weights(module) == Weights(update_of(module, weights.layout)) == weights


@pytest.mark.parametrize("shard", [flat, original, second])
def test_one_of_two_processes_loads_its_shard_and_cannot_act_for_a_site(world, shard):
    world(2, rank=1)
    module, expected, weights = shard(network(0)), shard(network(1)), get_weights(network(1))
    set_weights(module, weights)
    for ours, theirs in zip(module.parameters(), expected.parameters(), strict=True):
        assert ours.to_local().equal(theirs.to_local()) if shard is second else ours.equal(theirs)
    assert get_weights(module) == get_weights(expected)  # a fake group gathers no true values
    for use in (Loader, lambda model: update_of(model, weights.layout)):
        for model in (module, module.state_dict()) if shard is second else (module,):
            with pytest.raises(UsageError, match=r"over 2 processes.*set_weights"):
                use(model)


def test_a_state_dict_of_dtensors_is_loaded_and_submitted_and_elsewhere_refused(world):
    world(1)
    module, weights = second(network(0)), get_weights(network(1))
    Loader(state := module.state_dict()).load(weights)
    assert get_weights(module) == Weights(update_of(state, weights.layout)) == weights
    with pytest.raises(UsageError, match=r"'0\.weight' is sharded; .*get_weights"):
        aggregate([state] * 2)


@pytest.mark.parametrize("shard", [original, second])
def test_gradients_under_fsdp_are_those_that_the_optimiser_uses(world, shard):
    world(1)
    module, plain = shard(network(0)), network(0)
    for model in (module, plain):
        model(X).sum().backward()
    gradients = get_gradients(module)
    assert gradients == get_gradients(plain)
    for model in (module, plain):
        with torch.no_grad():
            model(X)  # which leaves gathered copies in the module
        set_gradients(model, gradients * -2)
        torch.optim.SGD(model.parameters(), 1).step()
    assert get_weights(module) == get_weights(plain)


def test_what_fsdp_cannot_do_is_refused(world):
    world(1)
    with pytest.raises(UsageError, match="use_orig_params=True"):
        get_gradients(flat(network(0)))
    with pytest.raises(UsageError, match=r"'0\.weight'; set it after backward"):
        set_gradients(original(network(0)), get_gradients(network(0)))
    with pytest.raises(UsageError, match="without FSDP"):
        TorchModel(lambda: second(network(0)), nn.MSELoss, torch.optim.SGD).fit([[(X, X)]] * 2)


def hooked(seed, saves, loads=None):
    def rewrite(change, state):
        entries = [change(name, tensor) for name, tensor in state.items()]
        state.clear()
        state.update(entries)

    model = network(seed)
    model.register_state_dict_post_hook(lambda _, state, *rest: rewrite(saves, state))
    if loads:
        model.register_load_state_dict_pre_hook(lambda _, state, *rest: rewrite(loads, state))
    return model


def floats(change):
    return lambda name, x: (name, change(x) if x.is_floating_point() else x)


HOOKS = {
    "clones": (floats(torch.clone),),
    "casts": (floats(torch.Tensor.half),),
    "renames": (lambda name, x: (f"net.{name}", x),),
    "transposes": (floats(torch.t),),
    "renames clones": (lambda n, x: (f"net.{n}", x.clone()), lambda n, x: (n[4:], x)),
    "scales": (floats(lambda x: x * 3), floats(lambda x: x / 3)),
}


@pytest.mark.parametrize("hooks", HOOKS)
@pytest.mark.parametrize("load", [set_weights, lambda module, new: Loader(module).load(new)])
def test_a_module_is_loaded_whatever_its_hooks_do(hooks, load):
    module, source = hooked(0, *HOOKS[hooks]), hooked(1, *HOOKS[hooks])
    for _ in range(2):
        load(module, get_weights(source))
        torch.testing.assert_close(module(X), source(X), atol=2e-3, rtol=0)


def test_a_hook_that_casts_rounds_neither_what_is_loaded_nor_what_is_kept():
    module, new = hooked(0, *HOOKS["casts"]), network(1)[3].weight
    set_weights(module, {"3.weight": new}, partial=True)
    assert module[3].weight.equal(new)
    assert module[3].bias.equal(network(0)[3].bias)


@pytest.mark.parametrize("hooks", ["renames clones", "scales"])
@pytest.mark.parametrize("change", [1.0, 3e-7])
def test_a_hook_that_nothing_undoes_is_refused_and_changes_nothing(hooks, change):
    module = hooked(0, HOOKS[hooks][0])
    weights = {n: x + change if x.ndim == 2 else x for n, x in module.state_dict().items()}
    with pytest.raises(UsageError, match=r"hook computes tensor '(net\.)?0\.weight'"):
        set_weights(module, weights)
    assert module(X).equal(network(0)(X))


def test_a_tensor_in_the_extra_state_is_loaded():
    class Scaled(nn.Linear):
        scale = 1.0

        def get_extra_state(self):
            return torch.tensor(self.scale)

        def set_extra_state(self, state):
            self.scale = state.item()

    module = Scaled(1, 1)
    set_weights(module, module.state_dict() | {"_extra_state": 2.5})
    assert module.scale == 2.5


def test_offloaded_tensors_are_refused_unless_they_are_left_out():
    from accelerate import cpu_offload

    module, weights = network(0), get_weights(network(1))
    cpu_offload(module[3], torch.device("cpu"))
    for use in (
        lambda: set_weights(module, weights),
        lambda: Loader(module).load(weights),
        lambda: Loader(module.state_dict()).load(weights),
        lambda: update_of(module, weights.layout),
        lambda: get_weights(module),
        lambda: set_gradients(module, get_gradients(network(1))),
    ):
        with pytest.raises(UsageError, match=r"'3\.weight' is on the meta device"):
            use()
    assert module(X).equal(network(0)(X))
    set_weights(module, {"0.bias": weights["0.bias"]}, partial=True)
    assert module[0].bias.equal(network(1)[0].bias)


def test_the_shared_part_loads_on_request_as_in_fedbn():
    module, source = network(0), network(1)
    shared = {name: x for name, x in source.state_dict().items() if not name.startswith("1.")}
    with pytest.raises(MismatchError, match=r"'1\.bias', .* are missing .* partial=True"):
        set_weights(module, shared)
    for weights, words in (({}, "are missing"), (shared | {"x": [1]}, "'x' is not expected")):
        with pytest.raises(MismatchError, match=words):
            set_weights(module, weights, partial=True)
    set_weights(module, shared, partial=True)
    source[1] = network(0)[1]
    assert module(X).equal(source(X))


def test_two_copies_of_a_tie_may_differ_by_a_rounds_noise():
    state = network(1).state_dict()
    state["2.weight"] = state["2.weight"].nextafter(torch.tensor(9.0))
    set_weights(module := network(0), state)
    assert module(X).equal(network(1)(X))
