"""A server that tries to read one node's update or metric: with each guard removed, and with it.

The server here is the honest strategy, on a grid that changes what single nodes receive.
"""

import struct

import numpy as np
import pytest
from flower_grid import Setting, arrays, released, step_of
from flwr.app import ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common import serde
from flwr.serverapp.strategy import FedAvg

from secagg.flower import SecureFedAvg, mod, plan, records
from secagg.flower.config import NodeConfig
from secagg.roles import SumMemory

SITES, VICTIM = (1, 2, 3, 4), 4
MODEL = np.linspace(0.5, 1, 200, dtype=np.float32)
DATA = {k: np.random.default_rng(k).normal(0, 0.1, 200).astype(np.float32) for k in SITES}
LOSS = {k: float(np.square(DATA[k]).sum()) for k in SITES}
SECRET = "Jane Doe"


def app_of(mods):
    """Node k adds its data to the positive weights, at a rate that the server can set to zero."""
    app = ClientApp(mods=mods)

    def rate(message, context):
        config = message.content["config"]
        sources = config, context.run_config, context.state.get("kept", {})
        if "keep" in config:
            context.state["kept"] = ConfigRecord({"lr": config["keep"]})
        is_idle = message.metadata.group_id == "idle" or message.metadata.ttl < 60
        return np.float32(min(source.get("lr", 1) for source in sources) * (not is_idle))

    def measured(k, scale):
        numbers = {"num-examples": 10, "loss": LOSS[k] * float(scale), "correct": 3 + k}
        return {"metrics": MetricRecord(numbers), "notes": ConfigRecord({"worst": SECRET})}

    @app.train()
    def train(message, context):
        k, w = context.node_config["k"], message.content["arrays"]["w"].numpy()
        trained = arrays({"w": w + rate(message, context) * (w > 0) * DATA[k]})
        return Message(RecordDict({"arrays": trained, **measured(k, 1)}), reply_to=message)

    @app.train("idle")
    def idle(message, context):
        content = {"arrays": message.content["arrays"], **measured(context.node_config["k"], 0)}
        return Message(RecordDict(content), reply_to=message)

    @app.evaluate()
    @app.query()
    def evaluate(message, context):
        content = measured(context.node_config["k"], rate(message, context))
        return Message(RecordDict(content), reply_to=message)

    return app


@pytest.fixture
def setting(tmp_path):
    setting = Setting(tmp_path, len(SITES))
    setting.grid.app = app_of
    return setting


def run(setting, model=MODEL, train=None, evaluate=None, **options):
    strategy = SecureFedAvg(**setting.options | options)
    configs = ConfigRecord(train), ConfigRecord(evaluate)
    return strategy.start(setting.grid, arrays({"w": model}), 1, 60, *configs)


def total(result):
    """Return the sum of the nodes' changes."""
    return len(SITES) * (result.arrays["w"].numpy() - MODEL)


def is_victims(update):
    return np.allclose(update, DATA[VICTIM], atol=1e-3)


def for_the_others(setting, change, step="train"):
    def tamper(message):
        if step_of(message) == step and message.metadata.dst_node_id != VICTIM:
            change(message)

    setting.grid.tamper = tamper


def unbind(monkeypatch):
    monkeypatch.setattr(plan, "plan_of", lambda *_: b"p" * 32)


def no_rate(message):
    message.content["config"]["lr"] = 0


CHANGES = {
    "lr": no_rate,
    "action": lambda message: setattr(message.metadata, "message_type", "train.idle"),
    "group": lambda message: setattr(message.metadata, "group_id", "idle"),
}


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("way", [*CHANGES, "run-config"])
def test_the_others_are_told_not_to_train(setting, monkeypatch, way, guarded):
    if not guarded:
        unbind(monkeypatch)
    if way in CHANGES:
        for_the_others(setting, CHANGES[way])
    else:
        setting.grid.run_configs = {k: {"lr": 0} for k in SITES if k != VICTIM}
    result = run(setting, fraction_evaluate=0)
    assert is_victims(total(result)) != guarded
    if guarded:  # the server's plan can be that of the others or the victim's, but not both
        assert set(setting.errors()) == (set(SITES) - {VICTIM} if way in CHANGES else {VICTIM})
        assert all("another message or run" in why for why in setting.errors().values())


@pytest.mark.parametrize("guarded", [False, True])
def test_the_others_get_a_model_without_a_gradient(setting, monkeypatch, guarded):
    def swap(message):
        message.content["decoy"] = arrays({"w": MODEL})
        if message.metadata.dst_node_id != VICTIM:
            message.content["arrays"] = arrays({"w": -MODEL})

    setting.grid.tamper = lambda message: step_of(message) == "train" and swap(message)
    if not guarded:
        unbind(monkeypatch)
        monkeypatch.setattr(mod, "_reference", lambda m, _: records.weights_of(m.content["decoy"]))
    result = run(setting, fraction_evaluate=0)
    assert is_victims(total(result) + 2 * MODEL * (len(SITES) - 1)) != guarded
    assert released(result) == [not guarded]


@pytest.mark.parametrize("guarded", [False, True])
def test_metadata_that_may_differ_never_reaches_a_handler(setting, monkeypatch, guarded):
    if not guarded:
        monkeypatch.setattr(plan, "for_handler", lambda message, _: message)
    for_the_others(setting, lambda message: setattr(message.metadata, "ttl", 59.0))
    expected = sum(DATA.values()) if guarded else DATA[VICTIM]
    np.testing.assert_allclose(total(run(setting, fraction_evaluate=0)), expected, atol=1e-3)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("step", ["train", "evaluate"])
def test_an_earlier_round_spoils_the_others_state(setting, monkeypatch, step, guarded):
    if not guarded:
        monkeypatch.setattr(NodeConfig, "has_even_state", False)
    setting.grid.states = {k: RecordDict() for k in SITES}
    setting.grid.lost = lambda m: m.metadata.dst_node_id == VICTIM and step_of(m) == step
    model = run(setting, **{step: {"keep": 0}}).arrays["w"].numpy()
    setting.grid.lost = lambda _: False
    moved = run(setting, model, fraction_evaluate=0).arrays["w"].numpy() - model
    assert is_victims(len(SITES) * moved) != guarded
    assert ("secagg-uneven-state" in setting.errors().get(VICTIM, "")) == guarded


def without_the_victim(setting):
    setting.grid.lost = lambda m: m.metadata.dst_node_id == VICTIM and "arrays" in m.content


def difference(first, second):
    return total(first) - total(second) * (len(SITES) - 1) / len(SITES)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("run_id", [1, 2], ids=["same run", "new run"])
def test_a_round_is_repeated_without_one_node(setting, monkeypatch, caplog, run_id, guarded):
    if not guarded:
        monkeypatch.setattr(NodeConfig, "memory", property(lambda _: SumMemory(None)))
    first = run(setting, fraction_evaluate=0)
    setting.grid.run_id = run_id
    without_the_victim(setting)
    second = run(setting, fraction_evaluate=0)
    assert is_victims(difference(first, second)) != guarded
    assert released(second) == [not guarded]
    assert ("may_reveal=" in caplog.text) == guarded


@pytest.mark.parametrize("guarded", [False, True])
def test_an_evaluation_is_repeated_without_one_node(setting, monkeypatch, guarded):
    if not guarded:
        monkeypatch.setattr(NodeConfig, "memory", property(lambda _: SumMemory(None)))
    first = run(setting, fraction_train=0).evaluate_metrics_clientapp
    setting.grid.run_id = 2
    without_the_victim(setting)
    second = run(setting, fraction_train=0).evaluate_metrics_clientapp
    assert bool(second) != guarded
    if not guarded:
        assert 4 * first[1]["loss"] - 3 * second[1]["loss"] == pytest.approx(LOSS[VICTIM], rel=0.02)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("named", [{}, {"arrays": "arrays"}])
def test_a_repeat_hides_behind_a_decoy_model(setting, monkeypatch, named, guarded):
    class Decoying(FedAvg):
        def configure_train(self, server_round, decoy, config, grid):
            for message in super().configure_train(server_round, decoy, config, grid):
                message.content.update(decoy=decoy, arrays=arrays({"w": MODEL}))
                yield message

    def behind(decoy):
        strategy = setting.secure(Decoying(fraction_evaluate=0, arrayrecord_key="decoy"))
        return strategy.start(setting.grid, arrays({"w": decoy}), 1)

    if not guarded:
        monkeypatch.setattr(mod, "_reference", lambda m, _: records.weights_of(m.content["decoy"]))
    setting.agree(**named)
    first = behind(MODEL + 1)
    setting.grid.run_id = 2  # which may have another first model
    without_the_victim(setting)
    second = behind(MODEL + 2)
    assert is_victims(difference(first, second)) != guarded
    assert released(first) == released(second) == [not guarded]


def heard(setting):
    """Return every byte that the nodes have sent."""
    return b"".join(serde.message_to_proto(r).SerializeToString() for r in setting.grid.replies)


@pytest.mark.parametrize("guarded", [False, True])
@pytest.mark.parametrize("step", ["train", "evaluate"])
def test_the_server_looks_at_the_replies(setting, monkeypatch, step, guarded):
    def in_clear(client, content, *rest, encrypted=mod._encrypted):
        rest_of_it = {key: record for key, record in content.items() if key != "arrays"}
        return RecordDict({**encrypted(client, content, *rest), **rest_of_it})

    if not guarded:
        monkeypatch.setattr(mod, "_encrypted", in_clear)
    result = run(setting, **{f"fraction_{'train' if step == 'evaluate' else 'evaluate'}": 0})
    means = getattr(result, f"{step}_metrics_clientapp")[1]
    assert means["loss"] == pytest.approx(np.mean([*LOSS.values()]), rel=0.01)
    assert (struct.pack("<d", LOSS[VICTIM]) in heard(setting)) != guarded
    assert (SECRET.encode() in heard(setting)) != guarded


@pytest.mark.parametrize("guarded", [False, True])
def test_the_others_are_told_to_measure_nothing(setting, monkeypatch, guarded):
    if not guarded:
        unbind(monkeypatch)
    for_the_others(setting, no_rate, "evaluate")
    means = run(setting, fraction_train=0).evaluate_metrics_clientapp.get(1, {"loss": 0})
    assert len(SITES) * means["loss"] == pytest.approx(0 if guarded else LOSS[VICTIM], rel=0.01)


@pytest.mark.parametrize("guarded", [False, True])
def test_the_server_calls_a_metric_the_sample_count(setting, monkeypatch, guarded):
    if not guarded:
        monkeypatch.setattr(NodeConfig, "agreed_weight", lambda _, theirs: theirs)
    run(setting, fraction_train=0, weighted_by_key="correct")
    replies = (r for r in setting.grid.replies if r.has_content() and "metrics" in r.content)
    read = {r.metadata.src_node_id: r.content["metrics"]["correct"] for r in replies}
    assert read == ({} if guarded else {k: 3 + k for k in SITES})
    assert not guarded or "secagg-weighted-by" in setting.errors()[VICTIM]


@pytest.mark.parametrize("kind", ["query", "evaluate"])
def test_no_handler_runs_outside_a_round(setting, kind):
    setting.grid.states[VICTIM] = state = RecordDict()
    content = RecordDict({"config": ConfigRecord({"keep": 0})})
    [reply] = setting.grid.send_and_receive([Message(content, VICTIM, kind)])
    assert reply.has_error()
    assert not state


def raises(reply):
    raise ValueError(SECRET)


def renames(reply):
    reply.content["arrays"] = arrays({SECRET: MODEL})
    return reply


def miscounts(reply):
    reply.content["metrics"]["num-examples"] = -123456
    return reply


def errs(reply):
    return Message(Error(7, SECRET), reply_to=reply)


@pytest.mark.parametrize("spoil", [raises, renames, miscounts, errs])
def test_no_error_quotes_a_handler(setting, caplog, spoil):
    def spoiling(message, context, call_next):
        return spoil(call_next(message, context))

    setting.grid.mods[VICTIM] = [mod.secagg_mod, spoiling]
    assert released(run(setting)) == [1]
    assert setting.errors()[VICTIM].endswith("the node's log says more")
    secret = "123456" if spoil is miscounts else SECRET
    assert secret.encode() not in heard(setting)
    assert secret in caplog.text
