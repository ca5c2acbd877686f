"""What a site hands to `rounds` and `submit`."""

import threading
import tracemalloc
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch
from support import model, refused
from torch import nn
from trial import Trial, wait_for

from secagg import Weights
from secagg.errors import LimitWarning, MismatchError, RangeError, UsageError
from secagg.net.http.link import Link
from secagg.net.site.loading import Loader, update_of
from secagg.torch import get_weights
from secagg.weights.weights import flat_of

system = pytest.mark.system


def at_every_site(trial, loop):
    threads = [threading.Thread(target=loop, args=job) for job in enumerate(trial.sites, 1)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))


@system
def test_a_state_dict_is_loaded_in_place_so_the_module_trains_on(tmp_path):
    modules = {1: nn.Linear(2, 1), 2: nn.DataParallel(nn.Linear(2, 1).double())}

    def loop(k, name):
        state = modules[k].state_dict() | {"own": {"epoch": 3}}
        with trial.connect(name) as site:
            for current in site.rounds(state):
                with torch.no_grad():
                    for parameter in modules[k].parameters():
                        parameter += k
                current.submit(state, degree=1000)

    first = {"weight": np.zeros((1, 2), "f4"), "bias": np.zeros(1, "f4")}
    with Trial(tmp_path, first, 2, rounds=2) as trial:
        at_every_site(trial, loop)
    for module in modules.values():
        assert [
            *torch.nn.utils.parameters_to_vector(module.parameters()).tolist()
        ] == pytest.approx([3] * 3, abs=1e-4)


def test_a_learners_own_arrays_are_written_and_its_numbers_replaced():
    coefficients = np.zeros(2)
    Loader(state := [coefficients, 0.0]).load(Weights([np.float32([1, 2]), 3.0]))
    assert state[0] is coefficients
    assert (coefficients.tolist(), state[1], type(state[1])) == ([1, 2], 3, float)


def test_a_list_of_tensors_of_one_shape_is_loaded_tensor_by_tensor():
    tensors = [torch.zeros(2), torch.zeros(2)]
    Loader({"layers": list(tensors)}).load(Weights({"layers": [np.ones(2), np.full(2, 2)]}))
    assert [tensor.tolist() for tensor in tensors] == [[1, 1], [2, 2]]


def test_weights_with_labels_are_matched_or_refused():
    layout = Weights({"c": [0, 0]}).layout
    assert update_of(Weights({"c": pd.Series([3, 1], [1, 0])}), layout)["c"].tolist() == [1, 3]
    with pytest.raises(MismatchError, match="has pandas labels"):
        update_of(Weights({"c": pd.Series([3, 1], ["A", "B"])}), layout)


@system
def test_only_a_site_can_sit_a_round_out(tmp_path):
    with Trial(tmp_path, model(0, 5)) as trial:
        trial.send(1, 2)
        link = Link(trial.federation.aggregator, trial.identities["holder-1"], 5)
        with closing(link), refused("stranger", "only a site"):
            link.call("POST", "/v1/rounds/1/abstention")


def test_arrays_that_cannot_take_the_values_are_replaced():
    frozen, shared = np.zeros(1), np.zeros(1)
    frozen.flags.writeable = False
    state = {"nest": {"frozen": frozen}, "a": shared, "b": shared, "short": np.zeros(0)}
    names = ["nest.frozen", "a", "b", "short", "new"]
    Loader(state).load(Weights({name: [float(k)] for k, name in enumerate(names, 1)}))
    assert {name: values.item() for name, values in Weights(state).items()} == {
        n: k for k, n in enumerate(names, 1)
    }
    assert frozen == shared == 0


def test_an_array_that_the_loop_has_put_there_is_not_overwritten():
    loader = Loader(state := {"w": np.zeros(1)})
    state["w"] = kept = np.ones(1)
    loader.load(Weights({"w": [5.0]}))
    assert (kept, state["w"]) == (1, 5)


def test_what_cannot_be_loaded_is_refused_before_anything_changes():
    tensor, weights = torch.zeros(1), Weights({"0": [1.0], "1": [2.0]})
    with pytest.raises(MismatchError, match="'1' is missing from the model"):
        Loader({"0": tensor}).load(weights)
    with pytest.raises(UsageError, match="'1' is in a tuple"):
        Loader((tensor, 0.0)).load(weights)
    with pytest.raises(UsageError, match="a dict or a list of arrays"):
        Loader("model.pt")
    assert tensor == 0


def test_an_update_may_have_more_keys_but_no_fewer():
    layout = Weights({"w": np.float32([0])}).layout
    update = Weights(update_of({"module.w": [0.5], "note": "text", "more": None}, layout))
    assert update == Weights({"w": np.float32([0.5])})
    with pytest.raises(MismatchError, match="'w' is missing from the update"):
        update_of({"v": [0.5]}, layout)
    with pytest.raises(MismatchError, match="'1' is not expected"):  # places would be a guess
        update_of([np.ones(1), np.ones(1)], Weights([np.ones(1)]).layout)


def wide(dtype=torch.bfloat16):
    """A module that is nearly all one tensor, of 8 million values."""
    module = nn.Linear(2**12, 2**11, device="meta", dtype=dtype).to_empty(device="cpu")
    module.load_state_dict({name: torch.zeros_like(x) for name, x in module.state_dict().items()})
    return module


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "form", [lambda m: m, nn.Module.state_dict, get_weights, lambda m: get_weights(m).unboxed()]
)
def test_a_site_loads_and_hands_on_its_model_without_a_copy(form, dtype):
    own, new = form(wide(dtype)), get_weights(wide(torch.float32))
    new["weight"][-1] = 3
    flat_of(new, "").buffer.flags.writeable = False
    tracemalloc.start()  # it sees what NumPy allocates, and so every cast
    try:
        Loader(own).load(new)
        update = update_of(own, new.layout)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < new["weight"].nbytes / 4
    assert Weights(update) == new
    assert not isinstance(own, nn.Module) or update.own["weight"] is own.weight


@pytest.mark.parametrize("form", [dict, Weights, lambda x: {n: torch.tensor(x[n]) for n in x}])
def test_a_value_that_does_not_fit_is_found_before_the_first_write(form):
    own = form({name: np.zeros(1, "f2") for name in "abc"})
    with pytest.raises(RangeError, match="'b' does not fit"):
        Loader(own).load(Weights({"a": [1.0], "b": [1e9], "c": [1.0]}))
    assert own["a"] == own["c"] == 0


@system
def test_a_site_with_no_samples_is_listed_and_not_waited_for(tmp_path):
    with Trial(tmp_path, model(0, 5), min_clients=2) as trial:
        trial.submit("site-3", model(50, 5), degree=0)
        trial.stop("aggregator")
        trial.start("aggregator")
        with trial.connect("site-3") as site:
            wait_for(lambda: site.status()["phase"] == "open")
            assert not site.status()["seated"]
        trial.send(1, 2)
        assert trial.mean() == 1.5
        last = trial.record(1)["sites"][2]
    assert (last["outcome"], last["reason"]) == ("rejected", "its degree is 0, so it is left out")


@system
def test_a_degree_of_zero_in_the_file_leaves_a_site_out(tmp_path):
    trial = Trial(tmp_path, model(0, 5), min_clients=2)
    for name, degree in zip(trial.sites, (10, 0, 30), strict=True):
        trial.edit(f'name = "{name}"', f'name = "{name}"\ndegree = {degree}')
    with trial:
        trial.send(1, np.nan, 2)
        assert trial.mean() == 1.75
        assert trial.record(1)["sites"][1]["outcome"] == "rejected"


@system
def test_a_federation_takes_bounds_kinds_and_a_mask(tmp_path, caplog):
    def state(small, variance):
        values = {"fc.small": [small], "2": [variance], "mask": [-np.inf, 0]}
        return {name: np.float32(value) for name, value in values.items()}

    trial = Trial(tmp_path, state(0, 1), 2, rounds=2, max_norm=1)
    options = 'bound = {fc.small = 1e-6}\nkinds = {2 = "running_var"}'
    trial.edit("[round]", f"[round]\n{options}")
    with trial, trial.connect("site-1") as site:
        current = next(site.rounds())
        with pytest.raises(RangeError, match=r"'fc\.small' has a value beyond ±1e-06"):
            current.submit(state(2e-6, 900), degree=10**6)
        with pytest.raises(UsageError, match="clip must be True or False"):
            current.submit(state(2e-6, 900), degree=10**6, clip="no")
        with pytest.warns(LimitWarning) as caught:
            current.submit(state(2e-6, 900), degree=10**6, clip=True)
        last = next(trial.connect("site-2").rounds())
        trial.edit('kinds = {2 = "running_var"}', "")  # which the next round must forget
        trial.force()
        last.submit(state(0, 1), degree=10**6)
        result = trial.result()
        for name in trial.sites:
            trial.submit(name, result.unboxed(), degree=10**6)
        assert trial.result(2)["mask"].tolist() == [-np.inf, 0]
    unused, cut = (str(warning.message) for warning in caught)
    assert "max_norm has no effect" in unused
    assert "'fc.small' in the update" in cut
    assert "the update equals round 1's model" in caplog.text
    assert [*result["fc.small"], *result["2"]] == pytest.approx([5e-7, 450.5], rel=1e-6)


@system
def test_a_loop_that_submits_nothing_is_warned(tmp_path, caplog):
    with Trial(tmp_path, model(0, 5), 3, rounds=3) as trial:
        rounds = trial.connect("site-1").rounds()
        assert next(rounds).submit(model(1, 5), degree=1)
        trial.submit("site-2", model(1, 5)), trial.submit("site-3", model(1, 5))
        assert next(rounds).number == 2
        assert "submitted nothing" not in caplog.text
        trial.pass_the_deadline(2)
        assert next(rounds).number == 3
        assert "submitted nothing to round 2" in caplog.text
