"""The strategy and the mod, through a grid in this process and on a real SuperLink."""

import subprocess
import sys

import numpy as np
import pytest
from flower_grid import HOLDER, START, Grid, Setting, Small, arrays, released, shift
from flwr.app import Message, RecordDict
from flwr.serverapp.strategy import FedAvg
from support import ROOT

from secagg import Identity, rules
from secagg.errors import UsageError
from secagg.flower import SecureFedAvg


@pytest.mark.parametrize("holders", ["sites", 3, 1])
def test_the_linear_result_is_stock_fedavgs_and_no_reply_is_plaintext(tmp_path, holders):
    setting = Setting(tmp_path, holders=holders)
    ours = setting.run(2, evaluates=True)
    stock = FedAvg().start(Grid({k: {"k": k} for k in (1, 2, 3)}, ()), arrays(START), 2)
    bound = sum(metrics["secagg-error-bound"] for metrics in ours.train_metrics_clientapp.values())
    assert bound < 5e-6
    np.testing.assert_allclose(
        ours.arrays["w"].numpy(), stock.arrays["w"].numpy(), atol=bound + 2.4e-7, rtol=0
    )
    np.testing.assert_allclose(
        ours.arrays["bn.running_var"].numpy(), stock.arrays["bn.running_var"].numpy(), rtol=3e-7
    )
    assert ours.train_metrics_clientapp[2]["loss"] == pytest.approx(
        stock.train_metrics_clientapp[2]["loss"], rel=0.006
    )
    assert dict(ours.evaluate_metrics_clientapp[2]) == pytest.approx(
        dict(stock.evaluate_metrics_clientapp[2]), rel=0.006
    )
    sent = [
        a
        for r in setting.grid.replies
        for record in r.content.array_records.values()
        for a in record.values()
    ]
    assert len(sent) >= 12
    for array in sent:
        assert not any(
            (START["w"][:4] + np.float32(k / 100)).tobytes() in array.data for k in (1, 2, 3)
        )
        with pytest.raises(TypeError):
            array.numpy()


@pytest.mark.parametrize("holders", [1, "sites"])
def test_a_poisoner_is_outvoted_and_a_nan_rejected(tmp_path, holders):
    setting = Small(tmp_path, 6, holders=holders)
    setting.agree(rule="Multi Krum(f = 1)")
    setting.configs[2]["fault"], setting.configs[5]["fault"] = "poisons", "nan"
    result = setting.run(rule=rules.MultiKrum(1), evaluates=True)
    metrics = result.train_metrics_clientapp[1]
    assert sorted(metrics["secagg-selected"]) == [1, 3, 4, 6]
    assert (metrics["secagg-outvoted"], metrics["secagg-rejected"]) == ([2], [5])
    assert result.evaluate_metrics_clientapp[1]["score"] == pytest.approx(0.035, abs=1e-4)
    assert shift(result) == 0.035  # a robust round ignores the stated sample counts


def test_degrees_from_the_server_weigh_a_robust_round(tmp_path):
    setting = Small(tmp_path)
    setting.agree(rule="norm-bound(limit=100)")
    degrees = setting.agree_on_degrees(2, 1, 1)
    assert shift(setting.run(rule=rules.NormBound(100), degrees=degrees)) == 0.0175


def test_nodes_that_fail_time_out_or_do_not_belong_do_not_stop_the_round(tmp_path):
    setting = Small(tmp_path, 9)
    setting.configs[3]["fault"] = "raises"
    setting.grid.silent = lambda m: m.metadata.dst_node_id == 4 and "arrays" in m.content
    setting.configs[5]["secagg-key-holders"] = Identity.generate().public.hex()
    del setting.configs[6]["secagg-identity"]
    Identity.generate().save(tmp_path / "stranger.key")
    setting.configs[7]["secagg-identity"] = str(tmp_path / "stranger.key")
    result = setting.run()
    assert sorted(result.train_metrics_clientapp[1]["secagg-selected"]) == [1, 2, 8, 9]
    assert shift(result) == (10 * 0.01 + 20 * 0.02 + 80 * 0.08 + 90 * 0.09) / 200
    assert "agree on secagg-key-holders" in setting.errors()[5]


def test_sampling_never_picks_the_key_holder(tmp_path):
    result = Small(tmp_path, 6).run(3, fraction_train=0.5)
    for metrics in result.train_metrics_clientapp.values():
        assert len(metrics["secagg-selected"]) == 3
        assert HOLDER not in metrics["secagg-selected"]


def test_a_round_that_cannot_release_keeps_the_model_and_the_next_runs(tmp_path):
    setting, lost = Setting(tmp_path), iter([True])
    setting.grid.silent = lambda m: (
        m.content.get("secagg", {}).get("step") == "answer" and next(lost, False)
    )
    result = setting.run(2)
    assert released(result) == [0, 1]
    assert shift(result) == 0.14 / 6


def test_a_server_that_brings_its_own_key_holder_gets_no_upload(tmp_path):
    setting, accomplice = Small(tmp_path), Identity.generate()
    accomplice.save(tmp_path / "accomplice.key")
    setting.configs[HOLDER]["secagg-identity"] = str(tmp_path / "accomplice.key")
    setting.configs[HOLDER]["secagg-key-holders"] = accomplice.public.hex()
    assert released(setting.run(key_holders=[accomplice.public])) == [0]
    assert all("agree on secagg-key-holders" in setting.errors()[node] for node in (1, 2, 3))


def test_mistakes_in_the_set_up_are_named(tmp_path):
    setting = Small(tmp_path)
    with pytest.raises(TypeError, match="key_holders"):
        SecureFedAvg(identity=setting.options["identity"])
    for config in setting.configs.values():
        config["secagg-key-holder"] = config.pop("secagg-key-holders")
    with pytest.raises(UsageError, match="lacks secagg-key-holders; add it"):
        setting.run()


@pytest.mark.system
@pytest.mark.long
def test_the_example_runs_on_a_real_superlink():
    command = [sys.executable, ROOT / "examples" / "flower" / "run.py", "--rounds", "1", "--poison"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            output = process.communicate(timeout=400)[0]
        finally:
            process.terminate()
    assert process.returncode == 0, output
    words = output.splitlines()[-1].replace(",", "").split()
    assert float(words[3]) > 0.75
    assert float(words[5]) < 0.1  # the poisoner's share


def test_flower_options_that_cannot_work(tmp_path):
    setting = Small(tmp_path)
    with pytest.raises(UsageError, match="a sum cannot"):
        setting.run(rule=rules.Sum())
    with pytest.raises(UsageError, match="lacks the identity"):
        setting.run(degrees={bytes(32): 1})


def test_the_strategy_checks_its_options_at_once_and_has_no_passphrase_argument(tmp_path):
    setting = Small(tmp_path)
    with pytest.raises(UsageError, match="bound must be"):
        SecureFedAvg(**setting.options, bound=0)
    Identity.generate().save(tmp_path / "sealed.key", "a passphrase")
    with pytest.raises(UsageError, match="set SECAGG_PASSPHRASE"):
        SecureFedAvg(**setting.options | {"identity": tmp_path / "sealed.key"})


def test_the_degree_of_a_site_that_is_never_sampled_is_never_read(tmp_path):
    setting = Small(tmp_path)
    degrees = setting.agree_on_degrees(1, 1, 1)
    assert shift(setting.run(degrees=degrees | {bytes(32): 0})) == 0.02


def test_an_upload_from_a_node_that_was_never_greeted_is_rejected(tmp_path):
    setting = Setting(tmp_path, 4)

    def relabelled(replies):
        for reply in replies:
            if reply.metadata.src_node_id == 3 and "secagg.messages" in reply.content:
                reply = Message(reply.content, reply_to=Message(RecordDict(), 99, "train"))
            yield reply

    setting.grid.arriving = relabelled
    metrics = setting.run().train_metrics_clientapp[1]
    assert (sorted(metrics["secagg-selected"]), metrics["secagg-rejected"]) == ([1, 2, 4], [99])
