"""A round that sets its own ranges: its two messages, and the update that waits between them."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from flower_grid import HOLDER, START, Setting, arrays, released, replies_to, shift, step_of
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import serde
from torch import nn

from secagg import rules
from secagg.flower import SecureFedAvg, records
from secagg.protocol.schemes import statements
from secagg.torch import get_weights, set_weights


def steps_to(setting, node):
    return [step_of(m) for m in setting.grid.sent if m.metadata.dst_node_id == node]


def waiting(folder):
    """Return the files of the updates that wait for their ranges."""
    return sorted(folder.glob("*.state/**/update/*"))


def stated(setting):
    """Let the nodes train. Return a function that goes on with the round, and returns its mean."""
    strategy = SecureFedAvg(**setting.options)
    messages = strategy.configure_train(1, arrays(START), ConfigRecord(), setting.grid)
    replies = setting.grid.send_and_receive(messages)
    return lambda: strategy.aggregate_train(1, replies)[0]


def training(setting, trains):
    for config in setting.configs.values():
        config["trains"] = lambda content, k: trains(records.weights_of(content["arrays"]), k)


def trained(setting, first, rounds=1, **options):
    strategy = SecureFedAvg(**setting.options | {"fraction_evaluate": 0} | options)
    return records.weights_of(strategy.start(setting.grid, arrays(first), rounds).arrays)


@pytest.mark.parametrize(
    ("limit", "steps"),
    [({}, ["train", "upload"]), ({"bound": 1}, ["train"])],
)
def test_only_training_without_a_limit_takes_a_second_message(tmp_path, limit, steps):
    (setting := Setting(tmp_path)).agree(**limit)
    assert shift(setting.run(evaluates=True, **limit)) == 0.14 / 6
    assert steps_to(setting, 1) == ["hello", *steps, "verify", "evaluate"]
    assert not any("arrays" in m.content for m in setting.grid.sent if step_of(m) == "upload")
    assert not waiting(tmp_path)


def test_the_update_waits_in_no_place_in_clear(tmp_path):
    setting = Setting(tmp_path)
    setting.grid.states = {node: RecordDict() for node in setting.configs}
    go_on = stated(setting)
    assert len(waiting(tmp_path)) == 3
    seen = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    seen += [serde.message_to_proto(reply).SerializeToString() for reply in setting.grid.replies]
    for k in (1, 2, 3):
        assert (START["w"][:4] + np.float32(k / 100)).tobytes() not in b"".join(seen)
    assert not any(setting.grid.states.values())
    assert go_on()["w"].numpy() - START["w"] == pytest.approx(0.14 / 6, abs=3e-7)


def test_an_update_is_uploaded_once_and_only_to_its_own_round(tmp_path):
    setting = Setting(tmp_path)
    setting.run()
    old = next(m for m in setting.grid.sent if step_of(m) == "upload")
    again = Message(old.content, 1, "train")
    assert "has no update for the round" in setting.grid.call(again).error.reason
    go_on = stated(setting)
    assert "has no update for the round" in setting.grid.call(again).error.reason
    assert go_on() is not None


def test_ranges_that_are_not_the_rounds_get_no_upload(tmp_path, caplog):
    setting = Setting(tmp_path, 4)

    def forge(message):
        if step_of(message) == "upload" and message.metadata.dst_node_id == 4:
            ranges = (control := message.content["secagg"])["ranges"]
            control["ranges"] = ranges[:-1] + bytes([ranges[-1] ^ 1])

    setting.grid.tamper = forge
    assert shift(setting.run()) == 0.14 / 6
    assert "cannot upload under these ranges" in setting.errors()[4]
    assert not waiting(tmp_path)


@pytest.mark.parametrize("how", ["silent", "lost", "loses its disk", "becomes stricter"])
def test_a_round_goes_on_without_a_node_that_has_only_stated(tmp_path, caplog, how):
    setting = Setting(tmp_path, 4)
    go_on = stated(setting)
    if how == "loses its disk":
        waiting(tmp_path)[3].unlink()
    elif how == "becomes stricter":
        setting.configs[4]["secagg-min-clients"] = 4
    else:
        setattr(setting.grid, how, lambda message: message.metadata.dst_node_id == 4)
    assert go_on()["w"].numpy() - START["w"] == pytest.approx(0.14 / 6, abs=3e-7)
    assert "node 4 has trained, and has not uploaded" in caplog.text


@pytest.mark.parametrize("until", ["its next round", "the run ends", "its round has expired"])
def test_an_update_that_nobody_fetches_is_deleted(tmp_path, until):
    setting = Setting(tmp_path, 4)
    if until == "the run ends":
        setting.grid.silent = lambda m: step_of(m) == "upload" and m.metadata.dst_node_id == 4
        assert released(setting.run()) == [1]
        assert [steps_to(setting, node)[-1] for node in (3, 4)] == ["verify", "abort"]
        assert not waiting(tmp_path)
        return
    stated(setting)
    old, *others = waiting(tmp_path)
    if until == "its round has expired":
        os.utime(old, (0, 0))
        setting.grid.run_id = 2
    setting.run(fraction_train=0, evaluates=True)
    assert waiting(tmp_path) == ([] if until == "its next round" else others)


def test_a_round_that_fails_before_its_ranges_leaves_no_update(tmp_path):
    setting = Setting(tmp_path)
    go_on = stated(setting)
    setting.grid.lost = lambda message: message.metadata.dst_node_id == HOLDER
    assert go_on() is None
    assert not waiting(tmp_path)


def test_a_node_that_cannot_keep_its_update_states_nothing(tmp_path, caplog):
    setting = Setting(tmp_path, 4)
    own, server = (setting.identities[name].public.hex()[:8] for name in ("site-4", "aggregator"))
    (run := tmp_path / "site-4.state" / f"{own}-{server}" / "flower" / "1").mkdir(parents=True)
    (run / "update").touch()
    assert shift(setting.run()) == 0.14 / 6
    assert "cannot keep its update" in setting.errors()[4]
    assert "choose another folder with secagg-state" in caplog.text


def test_no_reply_shows_which_updates_are_beyond_too_small_ranges(tmp_path, monkeypatch, caplog):
    """The server halves the range, so that only node 3's change of 0.03 is beyond it."""

    def halved(*arguments, honest=statements.linear_ranges):
        ranges = honest(*arguments)
        return replace(ranges, levels=tuple(level - 1 for level in ranges.levels))

    monkeypatch.setattr(statements, "linear_ranges", halved)
    setting = Setting(tmp_path)
    training(
        setting, lambda model, k: {**model, "w": model["w"] + np.float32(0.005 + 0.025 * (k > 2))}
    )
    assert released(setting.run()) == [0]
    assert not setting.errors()
    replies = replies_to(setting, "upload")
    shapes = {(*reply.content, *map(len, records.carried(reply.content))) for reply in replies}
    assert (len(replies), len(shapes)) == (3, 1)
    told = [r for r in caplog.records if r.name == "flwr" and "has sent noise" in r.getMessage()]
    assert len(told) == 1


def test_a_huge_update_in_a_robust_round_is_rejected_without_an_upload(tmp_path):
    setting = Setting(tmp_path, 4)
    setting.agree(rule="geometric-median")
    setting.configs[4]["k"] = 10**4
    result = setting.run(rule=rules.GeometricMedian())
    assert result.train_metrics_clientapp[1]["secagg-rejected"] == [4]
    assert 0.015 < shift(result).expected < 0.025
    assert steps_to(setting, 4) == ["hello", "train", "abort"]
    assert not waiting(tmp_path)


def test_bits_shrink_the_upload_and_add_no_bias(tmp_path):
    first, setting = {"w": np.zeros(2**16, "f4")}, Setting(tmp_path)
    setting.agree(bits=8)
    mean = trained(setting, first, bits=8)["w"]
    assert mean.mean() == pytest.approx(0.14 / 6, abs=5e-6)
    assert 1e-5 < mean.std() < 3e-4
    sent = sum(map(len, records.carried(replies_to(setting, "upload")[0].content)))
    assert 2**16 < sent < 2**16 + 55_000  # the key check and the hash have a fixed size


def test_what_a_torch_model_has_not_trained_comes_back_bit_for_bit(tmp_path):
    """Adam's second moments travel beside the model, and must serve for a further step."""

    def new_model():
        torch.manual_seed(0)
        frozen = nn.Linear(20, 20).requires_grad_(False)
        return nn.Sequential(nn.Embedding(30, 20), frozen, nn.Linear(20, 20))

    def trains(weights, k):
        set_weights(model := new_model(), {name: weights[name] for name in first_model})
        optimiser = torch.optim.Adam([model[0].weight], 1e-3)
        optimiser.state[model[0].weight] = state = {
            "step": torch.tensor(1.0),
            "exp_avg": torch.zeros(30, 20),
            "exp_avg_sq": torch.tensor(weights["squares"]),
        }
        (model(torch.tensor([k, 9])) * 10.0 ** -torch.tensor([[k], [9]])).sum().backward()
        optimiser.step()
        return {**get_weights(model), "squares": state["exp_avg_sq"].numpy(), "mask": mask}

    first_model, mask = get_weights(new_model()), np.tile(np.float32([-np.inf, 0]), 150)
    first = {**first_model, "squares": np.zeros((30, 20), "f4"), "mask": mask}
    training(setting := Setting(tmp_path), trains)
    last = trained(setting, first, rounds=2)
    assert not setting.errors()  # a negative moment would have made round 2's updates NaN
    moved = {name for name in first if first[name].tobytes() != last[name].tobytes()}
    assert moved == {"0.weight", "squares"}
    rows = (first["0.weight"] != last["0.weight"]).any(axis=1)
    assert np.flatnonzero(rows).tolist() == [1, 2, 3, 9]
    assert last["squares"].min() == 0 == last["squares"][~rows].max() < last["squares"].max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_small_changes_of_16_bit_nodes_add_up(tmp_path, dtype):
    """Only the node with a sixth of the samples moves its values, by one last place a round."""

    def new_model():
        return nn.Linear(1000, 1, bias=False, dtype=dtype).requires_grad_(False)

    def trains(weights, k):
        set_weights(model := new_model(), weights)
        model.weight += place * (k == 1)
        return get_weights(model)

    place, first = torch.finfo(dtype).eps, new_model()
    first.weight.fill_(1.25)
    training(setting := Setting(tmp_path), trains)
    last = trained(setting, get_weights(first), rounds=2)["weight"]
    assert last.dtype == np.float32
    assert (last.mean(dtype="f8") - 1.25) / place == pytest.approx(2 / 6, abs=0.02)
