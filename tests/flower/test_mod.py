"""What a node refuses, and what becomes of one that misbehaves."""

import pytest
from flower_grid import HOLDER, START, Setting, Small, arrays, released, step_of
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from support import refused

from secagg import Identity
from secagg.federation.label import Label
from secagg.flower import records, secagg_mod


def altering(change):
    """Return a mod, outside or inside ours, that changes the reply's content."""

    def mod(message, context, call_next):
        reply = call_next(message, context)
        change(reply.content)
        return reply

    return mod


def test_flower_nodes_that_misbehave_are_left_out(tmp_path, caplog):
    setting = Setting(tmp_path, 7)
    setting.agree(min_clients=3)

    def claim(content):
        if "identity" in content.get("secagg", ()):
            content["secagg"]["identity"] = setting.identities["site-1"].public

    def plaintext(content):
        if records.MESSAGES in content:
            content[records.MESSAGES] = arrays(START)

    setting.grid.mods |= {
        3: [altering(claim), secagg_mod],
        4: [altering(plaintext), secagg_mod],
        5: [secagg_mod, altering(lambda content: content.update(more=arrays(START)))],
        6: [secagg_mod, altering(lambda content: content.update(metrics=MetricRecord()))],
    }
    result = setting.run(min_clients=3)
    assert sorted(result.train_metrics_clientapp[1]["secagg-selected"]) == [1, 2, 7]
    assert result.train_metrics_clientapp[1]["secagg-rejected"] == [4, 5, 6]
    assert "exactly one ArrayRecord" in caplog.text
    assert "must return the metric 'num-examples'" in caplog.text
    with refused("plaintext"):
        records.carried(RecordDict({records.MESSAGES: arrays(START)}))


@pytest.mark.parametrize(
    ("node", "control", "words"),
    [
        (1, {"step": "announce"}, "not among its own secagg-key-holders"),
        (HOLDER, {"step": "answer"}, "holds no round's key"),
        (1, {"step": "train"}, "has no announcement"),
        (1, {"step": "train", "announcement": b"x"}, "has no model"),
    ],
)
def test_a_flower_node_keeps_to_its_role(tmp_path, node, control, words):
    content = RecordDict({"secagg": ConfigRecord(control)})
    if control["step"] != "train":
        content[records.MESSAGES] = records.carrying([b"x"])
    assert words in Small(tmp_path).grid.call(Message(content, node, "train")).error.reason


def test_the_mod_never_falls_back_to_plaintext(tmp_path):
    setting = Setting(tmp_path)
    del setting.configs[HOLDER]
    assert not FedAvg().start(setting.grid, arrays(START), 1).arrays
    forged = ConfigRecord({"step": "train", "weighted-by": "num-examples", "announcement": b"SAMG"})
    setting.grid.send_and_receive(
        [Message(RecordDict({"arrays": arrays(START), "secagg": forged}), 2, "train")]
    )
    errors = [reply.error.reason for reply in setting.grid.replies if reply.has_error()]
    assert len(errors) == len(setting.grid.replies) == 7
    assert sum("must use SecureFedAvg" in reason for reason in errors) == 6


def test_a_quoted_false_does_not_turn_clipping_on(tmp_path):
    setting = Setting(tmp_path, 4)
    setting.agree(bound=1)
    setting.configs[3] |= {"secagg-clip": "false", "fault": "poisons"}
    assert sorted(setting.run(bound=1).train_metrics_clientapp[1]["secagg-selected"]) == [1, 2, 4]
    assert "without quotes" in setting.errors()[3]


def test_a_nodes_remedies_name_flowers_settings(tmp_path, caplog):
    setting = Setting(tmp_path, 5)
    setting.agree(bound=1)
    setting.configs[3]["fault"] = "poisons"
    setting.configs[4]["secagg-engine"] = "fast"
    Identity.generate().save(tmp_path / "sealed.key", "a passphrase")
    setting.configs[5]["secagg-identity"] = str(tmp_path / "sealed.key")
    setting.run(bound=1)
    told = setting.errors()
    assert {node: reason.partition("; ")[2] for node, reason in told.items()} == {
        3: "the node's log says more",
        4: "check secagg-engine in the node's configuration",
        5: "set SECAGG_PASSPHRASE",
    }
    assert "bound= and the nodes' secagg-bound, or accept secagg-clip=true in" in caplog.text


@pytest.mark.parametrize("step", ["train", "upload"])
def test_a_node_that_sends_anothers_statement_or_upload_is_rejected(tmp_path, step):
    setting, seen = Setting(tmp_path, 4), []

    def swap(content):
        if records.MESSAGES in content and step_of(setting.grid.sent[-1]) == step:
            seen.append(content[records.MESSAGES])
            content[records.MESSAGES] = seen[0]

    setting.grid.mods |= {node: [altering(swap), secagg_mod] for node in (1, 2)}
    setting.grid.arriving = reversed  # so that the copy is not merely a duplicate
    metrics = setting.run().train_metrics_clientapp[1]
    order = [m.metadata.dst_node_id for m in setting.grid.sent if step_of(m) == step]
    owner, copier = (node for node in order if node in (1, 2))
    assert sorted(metrics["secagg-selected"]) == [owner, 3, 4]
    assert metrics["secagg-rejected"] == [copier]


def test_a_key_holder_that_is_not_on_the_roster_does_not_train(tmp_path):
    setting = Small(tmp_path)
    setting.run()
    order = next(message for message in setting.grid.sent if step_of(message) == "train")
    reply = setting.grid.call(Message(order.content, HOLDER, "train"))
    assert "is not on this round's roster" in reply.error.reason


@pytest.mark.parametrize(
    ("label", "words"),
    [
        (b"round 1: mean", "is not a Flower round's"),
        (b"flower round 1.1: mean; adam", "runs the rule 'mean; adam'"),
        (b"flower round 01.1: mean", "label is not"),  # it would be a second name for round 1.1
    ],
)
def test_a_node_refuses_a_label_that_is_not_its_rounds(tmp_path, monkeypatch, label, words):
    monkeypatch.setattr(Label, "to_bytes", lambda _: label)
    setting = Small(tmp_path)
    assert released(setting.run()) == [0]
    assert words in setting.errors()[1]


@pytest.mark.parametrize(
    ("node", "option", "words"),
    [
        (3, "aggregator", "announcement message comes from"),
        (3, "key-holders", "agree on secagg-key-holders"),
        (HOLDER, "aggregator", "proposal message comes from"),
    ],
)
def test_a_node_refuses_other_parties_than_its_own(tmp_path, node, option, words):
    setting = Small(tmp_path)
    setting.configs[node][f"secagg-{option}"] = Identity.generate().public.hex()
    setting.run()
    assert words in setting.errors()[node]
