"""Nodes as key holders, what nodes must agree on, and what a node keeps on its disk."""

import os
from contextlib import nullcontext
from unittest import mock

import pytest
from flower_grid import HOLDER, START, Setting, Small, arrays, released, replies_to, shift, step_of
from flwr.app import ConfigRecord

from secagg import Identity, rules
from secagg.errors import MessageError, RoundError, UsageError
from secagg.flower import SecureFedAvg, records, rounds, secagg_mod
from secagg.protocol.messages.shares import ShareCommitment
from secagg.roles import AggregatorRole, Phase, UploadJournal


def test_separate_key_holders_get_no_model_and_never_train(tmp_path):
    setting = Setting(tmp_path, holders=3)
    assert shift(setting.run(evaluates=True)) == 0.14 / 6
    to_holders = [m for m in setting.grid.sent if m.metadata.dst_node_id >= HOLDER]
    assert {step_of(m) for m in to_holders} == {"hello", "announce", "answer", "metrics", "abort"}
    assert not any("arrays" in m.content for m in to_holders)


STEPS = ["hello", "offer", "statement", "its shares", "their sum", "upload", "shares"]


@pytest.mark.parametrize("last_step", range(1, len(STEPS) + 1), ids=STEPS)
def test_a_linear_round_outlives_a_node_that_holds_a_key(tmp_path, last_step):
    setting = Setting(tmp_path, 4, holders="sites")
    grid = setting.grid

    def is_dead(message):
        own = [m for m in grid.sent if m.metadata.dst_node_id == 4]
        return message.metadata.dst_node_id == 4 and len(own) > last_step

    grid.lost = is_dead
    result = setting.run()
    has_uploaded = (
        "upload" in [step_of(m) for m in grid.sent if m.metadata.dst_node_id == 4][:last_step]
    )
    assert shift(result) == (0.3 / 10 if has_uploaded else 0.14 / 6)


def test_key_holders_that_train_raise_min_clients(tmp_path):
    setting = Small(tmp_path, 7, holders="sites")  # two of seven may collude
    metrics = setting.run(fraction_train=0.1).train_metrics_clientapp[1]
    assert len(metrics["secagg-selected"]) == 4
    assert released(setting.run(min_clients=3)) == [0]
    assert "secagg-min-clients" in setting.errors()[1]


@pytest.mark.parametrize(
    ("rule", "text", "count"),
    [(None, "mean", 3), (rules.MultiKrum(2), "multi-krum(f=2)", 7)],
)
def test_the_smallest_sample_depends_on_the_rule_and_not_on_the_roster(tmp_path, rule, text, count):
    (setting := Small(tmp_path, 10)).agree(rule=text)
    result = setting.run(rule=rule, fraction_train=0.1, fraction_evaluate=0.1)
    steps = [step_of(message) for message in setting.grid.sent]
    assert (steps.count("train"), steps.count("evaluate")) == (count, 3)
    assert released(result) == [1]
    assert "score" in result.evaluate_metrics_clientapp[1]


def test_a_round_needs_a_majority_of_its_nodes(tmp_path):
    setting = Small(tmp_path, 6)
    for node in (4, 5, 6):
        setting.configs[node]["fault"] = "raises"
    assert released(setting.run()) == [0]


def test_two_sites_must_ask_for_it(tmp_path):
    setting = Small(tmp_path, 2)
    with pytest.raises(UsageError, match=r"needs 3 sites.*min_clients="):
        setting.run()
    setting.agree(min_clients=2)
    assert shift(setting.run(min_clients=2)) == 0.05 / 3


def test_a_dominant_node_needs_everyones_consent(tmp_path, caplog):
    setting = Small(tmp_path)
    setting.configs[3]["k"] = 100
    assert released(result := setting.run(evaluates=True)) == [0]
    assert not result.evaluate_metrics_clientapp
    assert "allow_dominance=" in caplog.text
    assert " is node 3" in caplog.text
    assert released(setting.run(allow_dominance=True, evaluates=True)) == [0]
    assert "secagg-allow-dominance" in setting.errors()[HOLDER]
    setting.configs[HOLDER]["secagg-allow-dominance"] = True
    assert released(setting.run(allow_dominance=True, evaluates=True)) == [0]
    assert "secagg-allow-dominance" in setting.errors()[1]
    setting.agree(allow_dominance=True)
    assert shift(result := setting.run(allow_dominance=True, evaluates=True)) == 100.05 / 103
    assert "score" in result.evaluate_metrics_clientapp[1]


def test_a_repeat_without_a_node_needs_the_key_holders_consent(tmp_path):
    setting = Small(tmp_path, 4)
    assert released(setting.run()) == released(setting.run()) == [1]
    setting.configs[4]["fault"], gone = "raises", setting.roster[3]
    assert released(setting.run(may_reveal=gone)) == [0]
    assert "secagg-may-reveal" in setting.errors()[HOLDER]
    setting.configs[HOLDER]["secagg-may-reveal"] = gone
    assert shift(result := setting.run(may_reveal=[bytes.fromhex(gone)])) == 0.14 / 6
    assert "loss" in result.train_metrics_clientapp[1]


def test_a_key_holder_that_opens_no_share_is_left_out_and_logged(tmp_path, caplog):
    def unable(message, context, call_next):
        with mock.patch.object(ShareCommitment, "open", side_effect=MessageError("altered", "no")):
            return call_next(message, context)

    setting = Small(tmp_path, holders=4)
    setting.grid.mods[HOLDER] = [unable, secagg_mod]
    assert shift(setting.run()) == 0.14 / 6
    name = setting.identities["holder-1"].public.hex()[:8]
    assert f"does without key holder {name}" in caplog.text


def test_a_node_that_holds_no_key_keeps_to_its_own_min_clients(tmp_path):
    setting = Small(tmp_path, 4)
    setting.configs[4]["secagg-min-clients"] = 4
    assert shift(setting.run()) == 0.14 / 6
    assert "secagg-min-clients" in setting.errors()[4]


@pytest.mark.parametrize(
    ("server", "words"),
    [
        ({"rule": rules.GeometricMedian()}, "'geometric-median', and this node expects"),
        ({"bound": 8}, "bound= and the nodes' secagg-bound"),
        ({"bits": 16}, "bits= and the nodes' secagg-bits"),
        ({"max_degree": 99}, "secagg-max-degree"),
        ({"colluding": 0}, "secagg-colluding"),
    ],
)
def test_a_node_refuses_parameters_that_are_not_its_own(tmp_path, server, words):
    setting = Small(tmp_path, holders="sites" if "colluding" in server else 1)
    assert released(setting.run(**server)) == [0]
    assert words in setting.errors()[1]
    setting.agree(**server | ({"rule": "geometric-median"} if "rule" in server else {}))
    assert released(setting.run(**server)) == [1]


def test_a_node_tells_rules_apart_that_measure_the_same(tmp_path):
    setting = Small(tmp_path, 5)
    setting.agree(rule="geometric-median")
    assert released(setting.run(rule=rules.MultiKrum(1))) == [0]
    assert released(setting.run(rule=lambda gram: gram.shares)) == [0]
    setting.agree(rule="custom")
    assert shift(setting.run(rule=lambda gram: gram.shares)) == 0.03
    assert released(setting.run(rule=rules.GeometricMedian())) == [0]


def test_nodes_check_the_servers_degrees(tmp_path):
    setting = Small(tmp_path)
    public = setting.roster
    degrees = dict(zip(public, (2, 1, 1), strict=True))
    for text, words in [
        (", ".join(f"{identity}: 1" for identity in public), "agree on secagg-degrees"),
        (f"{public[0]}:2", "lacks the identity"),
        (f"{public[0]}=2", "must look like"),
    ]:
        setting.agree(degrees=text)
        assert released(setting.run(degrees=degrees)) == [0]
        assert words in setting.errors()[1]
    setting.agree(degrees="".join(f"{identity}:{n}, " for identity, n in degrees.items()))
    assert shift(setting.run(degrees=degrees)) == 0.07 / 4


def configured(setting):
    strategy = SecureFedAvg(**setting.options)
    return strategy, lambda: strategy.configure_train(
        1, arrays(START), ConfigRecord(), setting.grid
    )


def test_a_node_trains_for_one_announcement_of_a_round(tmp_path):
    setting = Setting(tmp_path, holders="sites")
    _, configure = configured(setting)
    assert all(reply.has_content() for reply in setting.grid.send_and_receive(configure()))
    for reply in setting.grid.send_and_receive(configure()):
        assert "has joined another announcement" in reply.error.reason


class Seeds(UploadJournal):
    """Aggregators that share this journal propose the same round."""

    def __init__(self):
        self.seeds = {}

    def read(self, name):
        return self.seeds.get(name, b"") if "seed" in name else b""

    def write(self, name, data):
        self.seeds[name] = data

    def keeping(self, receipt, segment):
        return nullcontext()


@pytest.mark.parametrize("holders", [1, "sites"])
def test_a_pin_holds_though_flower_loses_the_nodes_state(tmp_path, monkeypatch, holders):
    """The grid keeps no `context.state`. A twin of the aggregator asks for a sum of fewer sites."""
    twins, seeds = [], Seeds()

    def with_a_twin(*arguments, **options):
        twins.extend(AggregatorRole(*arguments, **options, journal=seeds) for _ in range(2))
        return twins[0]

    def deliver(replies):
        for reply in replies:
            for segment in records.carried(reply.content):
                twins[1].receive(segment)

    monkeypatch.setattr(rounds, "AggregatorRole", with_a_twin)
    setting = Setting(tmp_path, 4, holders=holders)
    strategy, configure = configured(setting)
    replies = setting.grid.send_and_receive(configure())
    (twin := twins[1]).reopen(twins[0].announcement)
    deliver(replies)
    set_ranges = twins[0]._set_ranges
    twins[0]._set_ranges = lambda ranges: (set_ranges(ranges), twin._set_ranges(ranges))
    assert strategy.aggregate_train(1, replies)[1]["secagg-released"] == 1
    twin.phase = Phase.OPEN
    deliver(replies_to(setting, "upload")[1:])
    twin.close()
    with pytest.raises(RoundError, match="answered another request"):
        strategy._rounds._poll("answer", twin.panel, twin.request, twin.accept)
    assert twin.result is None


def test_keys_leave_the_disk_with_their_run_and_runs_do_not_meet(tmp_path):
    setting = Setting(tmp_path, holders="sites")

    def runs():
        return sorted(path.parts[-3] for path in tmp_path.glob("site-1.state/**/state.sqlite"))

    strategy, configure = configured(setting)
    replies = setting.grid.send_and_receive(configure())
    setting.grid.run_id = 2
    assert released(setting.run()) == [1]
    assert runs() == ["1"]
    setting.grid.run_id = 1
    assert strategy.aggregate_train(1, replies)[1]["secagg-released"] == 1
    os.utime(next(tmp_path.glob("site-1.state/**/state.sqlite")), (0, 0))  # it was cut off long ago
    setting.grid.run_id = 3
    assert released(setting.run()) == [1]
    assert runs() == []


@pytest.mark.parametrize(
    ("stricter", "words"),
    [
        (lambda setting: {"secagg-min-clients": 4}, "secagg-min-clients"),
        (lambda setting: {"secagg-roster": ",".join(setting.roster[1:])}, "not on the roster"),
    ],
    ids=["min-clients", "roster"],
)
def test_a_key_holder_that_restarts_stricter_leaves_the_open_round(tmp_path, stricter, words):
    setting = Setting(tmp_path)
    strategy, configure = configured(setting)
    replies = setting.grid.send_and_receive(configure())
    setting.configs[HOLDER] |= stricter(setting)
    assert strategy.aggregate_train(1, replies)[1]["secagg-released"] == 0
    assert words in setting.errors()[HOLDER]


def test_a_nodes_files_keep_their_names(tmp_path):
    """A node that is upgraded must still find the rounds that it has joined."""
    setting = Setting(tmp_path, holders="sites")
    _, configure = configured(setting)
    setting.grid.send_and_receive(configure())
    own, server = (setting.identities[name].public.hex()[:8] for name in ("site-1", "aggregator"))
    run = tmp_path / "site-1.state" / f"{own}-{server}" / "flower" / "1"
    assert (run / "key" / "state.sqlite").exists()
    assert len(list(run.glob("joined/[0-9]*.1"))) == 1


def test_the_state_can_be_moved(tmp_path):
    (setting := Small(tmp_path, holders="sites")).agree(state=str(tmp_path / "disk"))
    assert released(setting.run()) == [1]
    assert not list(tmp_path.glob("*.state"))
    setting.agree(state=str(tmp_path / "aggregator.key"))
    assert released(setting.run()) == [0]
    assert "choose another folder with secagg-state" in setting.errors()[1]


def test_committees_that_cannot_work_are_named(tmp_path):
    setting = Small(tmp_path, holders="sites")
    own, other = setting.identities["aggregator"].public, Identity.generate().public
    for options, words in [
        ({"key_holders": [own]}, "could read every update"),
        ({"key_holders": other}, "a list of public identities"),
        ({"key_holders": None}, "a list of public identities"),
        ({"key_holders": [other], "colluding": 1}, "no honest one"),
        ({"key_holders": [own, other], "rule": rules.GeometricMedian()}, "needs 3 key holders"),
    ]:
        with pytest.raises(UsageError, match=words):
            SecureFedAvg(**setting.options | options)
    with pytest.raises(UsageError, match="needs 5 sites, and the key holders' secagg-roster has 3"):
        setting.run(rule=rules.MultiKrum(1))
