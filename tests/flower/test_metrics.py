"""The handlers' metrics, whose weighted means come out of the encrypted sum."""

import numpy as np
import pytest
from flower_grid import HOLDER, START, Setting, Small, arrays, released, step_of
from flwr.app import MetricRecord
from flwr.serverapp.strategy import FedAvg

from secagg import rules
from secagg.errors import UsageError
from secagg.flower import secagg_mod

NEAR = 0.006  # a mean has three digits


def reporting(setting, metrics_of):
    """Have both handlers of node k return these metrics."""

    def mod(message, context, call_next):
        reply = call_next(message, context)
        reply.content["metrics"] = MetricRecord(metrics_of(context.node_config["k"]))
        return reply

    setting.grid.mods = dict.fromkeys(setting.configs, (secagg_mod, mod))
    return setting


def both(result):
    return result.train_metrics_clientapp[1], result.evaluate_metrics_clientapp[1]


def test_numbers_and_lists_have_their_weighted_means(tmp_path):
    def metrics_of(k):
        return {"n": k, "a:b": -k, "recall": [k / (i + 1) for i in range(12)], "one": [k]}

    setting = reporting(Small(tmp_path), metrics_of)
    setting.agree(weighted_by="n")
    mean = np.average([1, 2, 3], weights=[1, 2, 3])
    for means in both(setting.run(weighted_by_key="n", evaluates=True)):
        assert {name for name in means if "secagg" not in name} == {"a:b", "recall", "one"}
        assert means["a:b"] == pytest.approx(-mean, rel=NEAR)
        assert means["recall"] == pytest.approx(mean / np.arange(1, 13), rel=NEAR)
        assert means["one"] == pytest.approx([mean], rel=NEAR)


def test_what_cannot_be_sent_or_hidden_is_left_out_and_logged(tmp_path, caplog):
    def metrics_of(k):
        unfit = {"long": [1.0] * 40, "nan": [1.0, np.nan], f"own-{k}": 1}
        return {"num-examples": 5, **unfit, "ragged": [2.0] * k}

    for means in both(reporting(Small(tmp_path), metrics_of).run(evaluates=True)):
        assert {name: x for name, x in means.items() if "secagg" not in name} == {"ragged": [2]}
    for words in ("32 at most", "not one finite number", "node 1 has left out", "has no mean"):
        assert words in caplog.text


def test_a_robust_round_has_the_selected_nodes_metrics_and_needs_no_counts(tmp_path):
    def metrics_of(k):
        return {"loss": k} | ({"num-examples": k} if k != 1 else {})

    setting = reporting(Small(tmp_path, 6), metrics_of)
    setting.agree(rule="multi-krum(f=1)")
    setting.configs[2]["fault"] = "poisons"
    trained, _ = both(setting.run(rule=rules.MultiKrum(1), evaluates=True))
    assert sorted(trained["secagg-selected"]) == [1, 3, 4, 5, 6]
    assert trained["loss"] == pytest.approx(
        np.average([3, 4, 5, 6], weights=[3, 4, 5, 6]), rel=NEAR
    )


def test_fixed_sample_counts_weigh_the_training_metrics_only(tmp_path):
    setting = reporting(Small(tmp_path), lambda k: {"num-examples": k, "loss": k})
    trained, evaluated = both(
        setting.run(degrees=setting.agree_on_degrees(3, 2, 1), evaluates=True)
    )
    assert (trained["loss"], evaluated["loss"]) == pytest.approx((10 / 6, 14 / 6), rel=NEAR)


def test_one_name_serves_an_evaluation_and_the_next_rounds_training(tmp_path):
    """Both are about the same model, and have other nodes."""
    setting = reporting(Small(tmp_path, 4), lambda k: {"num-examples": 1, "loss": k})
    setting.grid.lost = lambda m: m.metadata.dst_node_id == 4 and step_of(m) == "evaluate"
    result = setting.run(2, evaluates=True)
    assert result.evaluate_metrics_clientapp[1]["loss"] == 2
    assert result.train_metrics_clientapp[2]["loss"] == 2.5


@pytest.mark.parametrize(("holders", "has_means"), [(4, True), (1, False)])
def test_the_metrics_do_without_a_key_holder_if_they_can(tmp_path, caplog, holders, has_means):
    setting, asked = Small(tmp_path, holders=holders), []

    def first_of_the_panel(message):
        asked.extend([message.metadata.dst_node_id] * (step_of(message) == "metrics"))
        return step_of(message) == "metrics" and message.metadata.dst_node_id == asked[0] >= HOLDER

    setting.grid.lost = first_of_the_panel
    result = setting.run()
    assert released(result) == [1]
    assert ("loss" in result.train_metrics_clientapp[1]) == has_means
    assert ("there are no train metrics" in caplog.text) != has_means


def test_a_node_cannot_send_anothers_metrics_or_garbage(tmp_path, caplog):
    setting = Small(tmp_path, 5)

    def swapped(replies):
        sent = {r.metadata.src_node_id: r.content.get("secagg", {}) for r in replies}
        if "metrics" in sent.get(1, ()):
            sent[4]["metrics"], sent[5]["metrics"] = sent[1]["metrics"], b"garbage"
        return replies

    setting.grid.arriving = swapped
    assert setting.run().train_metrics_clientapp[1]["loss"] == pytest.approx(14 / 6, rel=NEAR)
    assert all(f"the metrics of node {node} are left out" in caplog.text for node in (4, 5))


@pytest.mark.parametrize("option", ["train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"])
def test_a_function_of_single_nodes_metrics_is_refused(tmp_path, option):
    setting = Small(tmp_path)
    with pytest.raises(UsageError, match=f"{option}= needs single nodes' metrics"):
        setting.run(**{option: lambda records, key: MetricRecord()})
    assert not setting.grid.sent


def test_a_subclass_that_reads_single_nodes_metrics_is_refused(tmp_path):
    class Worst(FedAvg):
        def aggregate_evaluate(self, server_round, replies):
            return MetricRecord({"score": min(r.content["metrics"]["score"] for r in replies)})

    setting = Setting(tmp_path)
    with pytest.raises(UsageError, match="Worst needs single updates or metrics"):
        setting.secure(Worst()).start(setting.grid, arrays(START), 1)
