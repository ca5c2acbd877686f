"""Apps that do more than the stock one, and how a SuperNode refuses an unapproved one."""

import base64
import hashlib
import json
from unittest import mock

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from flower_grid import START, Grid, Setting, Small, arrays, client_app, released, shift, step_of
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.cli.app_cmd.review import _sign_fab
from flwr.cli.build import build_fab_from_disk
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.fab import Fab
from flwr.supercore.run import Run
from flwr.supernode.start_client_internal import _pull_and_store_message
from support import ROOT

import secagg
from secagg.errors import UsageError
from secagg.flower import secagg_mod


def sending(change):
    """Return a strategy that changes each node's own copy of the train message's content."""

    class Own(FedAvg):
        def configure_train(self, *arguments):
            for message in super().configure_train(*arguments):
                message.content = RecordDict(dict(message.content))
                change(message.content, message.metadata.dst_node_id)
                yield message

    return Own(fraction_evaluate=0)


def test_a_strategy_that_tells_nodes_different_things_is_refused(tmp_path):
    setting = Setting(tmp_path)
    strategy = sending(lambda content, node: content.update(own=ConfigRecord({"lr": node})))
    with pytest.raises(UsageError, match=r"different messages to different nodes.*--node-config"):
        setting.secure(strategy).start(setting.grid, arrays(START), 1)


def test_of_several_array_records_the_node_names_the_model(tmp_path):
    setting = Setting(tmp_path)
    strategy = setting.secure(sending(lambda content, _: content.update(teacher=arrays(START))))
    assert released(strategy.start(setting.grid, arrays(START), 1)) == [0]
    assert "set secagg-arrays" in setting.errors()[1]
    setting.agree(arrays="arrays")
    assert shift(strategy.start(setting.grid, arrays(START), 1)) == 0.14 / 6


def counting(message, context, call_next):
    assert set(context.state) <= {"calls"}
    calls = context.state.setdefault("calls", ConfigRecord({"steps": []}))
    calls["steps"].append(message.metadata.message_type)
    return call_next(message, context)


@pytest.fixture
def stateful(tmp_path):
    setting = Small(tmp_path, 4)
    setting.grid.mods = dict.fromkeys(setting.configs, (secagg_mod, counting))
    setting.grid.states = {node: RecordDict() for node in setting.configs}
    return setting


def selected(result):
    return [len(row["secagg-selected"]) for row in result.train_metrics_clientapp.values()]


def test_an_app_keeps_its_state(stateful):
    assert selected(stateful.run(2, evaluates=True)) == [4, 4]
    assert stateful.grid.states[1]["calls"]["steps"] == ["train", "evaluate"] * 2
    assert [step_of(message) for message in stateful.grid.sent].count("hello") == 5


@pytest.mark.parametrize(
    ("uneven", "counts"), [((), [3, 3]), ((4,), [3, 3]), ((1, 2, 3, 4), [3, 4])]
)
def test_a_node_whose_state_lacks_a_round_needs_all_nodes_consent(stateful, uneven, counts):
    for node in uneven:
        stateful.configs[node]["secagg-uneven-state"] = True
    misses = iter([True])
    stateful.grid.lost = lambda m: (
        m.metadata.dst_node_id == 4 and step_of(m) == "train" and next(misses, False)
    )
    assert selected(stateful.run(2, evaluates=True)) == counts


def test_a_run_goes_on_after_all_replies_of_a_round_are_lost(stateful):
    losses = iter([True])
    stateful.grid.arriving = lambda replies: (
        [] if step_of(stateful.grid.sent[-1]) == "train" and next(losses, False) else replies
    )
    assert released(stateful.run(3, evaluates=True)) == [0, 1, 1]


def test_a_handlers_changes_to_its_configurations_do_not_last(tmp_path):
    def merging(message, context, call_next):
        context.run_config.update(own=context.node_id)
        context.node_config.update(message.content["config"])
        return call_next(message, context)

    setting = Small(tmp_path)
    setting.grid.mods = dict.fromkeys(setting.configs, (secagg_mod, merging))
    setting.grid.run_configs = {node: {"lr": 1} for node in setting.configs}
    assert selected(setting.run(2, evaluates=True)) == [3, 3]
    assert "server-round" not in setting.configs[1]


def failing_lifespan(when):
    def app_of(mods):
        app = client_app(mods)

        @app.lifespan()
        def lifespan(context):
            for moment in ("enter", "exit"):
                if moment == when and context.node_id == 1:
                    raise RuntimeError("no record of Jane Doe")
                if moment == "enter":
                    yield

        return app

    return app_of


@pytest.mark.parametrize("when", ["enter", "exit"])
def test_a_private_node_shows_no_failure_of_its_lifespan(tmp_path, caplog, when):
    setting = Small(tmp_path, 4)
    setting.agree(clip_norm=1.0, noise_multiplier=2, budget=3, min_clients=3)
    setting.grid.app = failing_lifespan(when)
    privacy = secagg.Privacy(clip_norm=1.0, noise_multiplier=2.0)
    assert selected(setting.run(privacy=privacy, min_clients=3)) == [4]
    assert not setting.errors()
    assert "Jane Doe" in caplog.text
    assert ("zero plus noise" in caplog.text) == (when == "enter")


@pytest.mark.parametrize(("when", "count"), [("enter", 3), ("exit", 4)])
def test_no_node_quotes_its_lifespan(tmp_path, when, count):
    setting = Small(tmp_path, 4)
    setting.grid.app = failing_lifespan(when)
    assert selected(setting.run(evaluates=True)) == [count]
    assert "Jane Doe" not in str(setting.errors())


def test_a_node_without_secagg_fails_as_in_stock_flower():
    grid = Grid({1: {"k": 1}}, ())
    grid.app = failing_lifespan("enter")
    assert "Jane Doe" in grid.call(Message(RecordDict(), 1, "train")).error.reason


@pytest.mark.filterwarnings("ignore:GitWildMatchPattern")  # in Flower's own build
@pytest.mark.parametrize(
    ("offer", "runs"),
    [("signed", True), ("unsigned", False), ("signed by another", False), ("changed", False)],
)
def test_a_supernode_runs_only_the_app_that_its_trusted_entity_has_signed(offer, runs):
    """This is the SuperNode's own step, with mocks for its SuperLink and for its storage."""
    key, content = Ed25519PrivateKey.generate(), build_fab_from_disk(ROOT / "examples" / "flower")
    signer = Ed25519PrivateKey.generate() if offer == "signed by another" else key
    signature, signed_at = _sign_fab(content, signer)  # as `flwr app review` does
    review = {"signature": base64.urlsafe_b64encode(signature).decode(), "signed_at": signed_at}
    reviews = {} if offer == "unsigned" else {"valid_license": "Valid", "fpk_1": json.dumps(review)}
    fab = Fab(hashlib.sha256(content).hexdigest(), content + b"#" * (offer == "changed"), reviews)
    public = key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH).decode()
    state = mock.Mock(**{"get_run.return_value": None, "get_run_series_context.return_value": None})
    _pull_and_store_message(
        state=state,
        object_store=mock.Mock(**{"preregister.return_value": []}),
        node_config={},
        receive=lambda: (Message(RecordDict(), 1, "train"), None),
        get_run=Run.create_empty,
        get_fab=lambda *_: fab,
        pull_object=mock.Mock(),
        confirm_message_received=mock.Mock(),
        trusted_entities={"fpk_1": public},
    )
    assert (state.store_fab.called, state.create_task.called) == (runs, runs)
    assert state.store_message.call_args.args[0].has_error() != runs
