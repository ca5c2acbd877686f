"""Differential privacy under Flower."""

import numpy as np
import pytest
from flower_grid import START, Setting, arrays, shift
from flwr.app import Message, RecordDict
from flwr.serverapp.strategy import FedAdam
from gaussian import analytic

import secagg
from secagg.errors import UsageError

PRIVACY = secagg.Privacy(clip_norm=1.0, noise_multiplier=2.0)
OPTIONS = {"privacy": PRIVACY, "min_clients": 3}


@pytest.fixture
def setting(tmp_path):
    setting = Setting(tmp_path, holders="sites")
    setting.agree(clip_norm=1.0, noise_multiplier=2, budget=3, min_clients=3)
    return setting


def test_the_noise_the_epsilon_and_no_metrics(setting):
    result = setting.run(2, evaluates=True, **OPTIONS)
    moved = result.arrays["w"].numpy() - START["w"]
    assert moved.std() == pytest.approx(2 * 1.5**0.5 / 3 * 2**0.5, rel=0.05)
    epsilons = [row["secagg-epsilon"] for row in result.train_metrics_clientapp.values()]
    assert epsilons == pytest.approx([analytic(2, 1), analytic(2, 2)])
    assert not result.evaluate_metrics_clientapp
    assert not setting.errors()
    assert not any(reply.content.metric_records for reply in setting.grid.replies)


def test_a_nodes_budget_lasts_from_run_to_run(setting):
    setting.run(2, **OPTIONS)
    setting.grid.run_id = 2
    result = setting.secure(FedAdam(), **OPTIONS).start(setting.grid, arrays(START), 1)
    assert shift(result) == 0
    assert len(errors := setting.errors()) == 3
    assert "past its budget of 3" in errors[1]
    assert "secagg-budget in the node's configuration" in errors[1]


def test_a_node_refuses_a_server_that_asks_for_no_noise(setting):
    assert shift(setting.run(min_clients=3)) == 0
    reasons = [reply.error.reason for reply in setting.grid.replies if reply.has_error()]
    assert sum("the round adds no noise" in reason for reason in reasons) == 3


def test_a_node_that_has_been_private_sends_nothing_without_noise(setting):
    setting.run(**OPTIONS)
    for config in setting.configs.values():
        for option in ("clip-norm", "noise-multiplier", "budget"):
            del config[f"secagg-{option}"]
    assert shift(setting.run(min_clients=3)) == 0
    assert "would void their epsilon" in setting.errors()[1]


def test_a_private_node_refuses_a_cap_on_stated_sample_counts(setting):
    setting.configs[1]["secagg-max-degree"] = 50
    setting.run(**OPTIONS)
    assert "privacy does not hold" in setting.errors()[1]


def test_a_private_node_does_not_evaluate(setting):
    message = Message(RecordDict({"arrays": arrays(START)}), 1, "evaluate")
    [reply] = setting.grid.send_and_receive([message])
    assert "only trains" in reply.error.reason


@pytest.mark.parametrize(
    "fault",
    [{"fault": "raises"}, {"fault": "nan"}, {"trains": lambda *_: {"w": np.zeros(1234)}}],
    ids=["raises", "nan", "shape"],
)
def test_a_node_that_fails_still_sends_and_only_its_log_tells(setting, fault, caplog):
    setting.configs[1] |= fault
    moved = setting.run(**OPTIONS).arrays["w"].numpy() - START["w"]
    assert moved.std() == pytest.approx(2 * 1.5**0.5 / 3, rel=0.05)
    assert not setting.errors()
    assert "zero plus noise" in caplog.text


def test_a_node_needs_a_budget(setting):
    del setting.configs[1]["secagg-budget"]
    setting.run(**OPTIONS)
    assert "secagg-budget" in setting.errors()[1]


@pytest.mark.parametrize(
    "options", [{"rule": secagg.rules.NormClip()}, {"max_degree": 50}], ids=["robust", "stated"]
)
def test_the_strategy_refuses_what_would_void_epsilon(setting, options):
    with pytest.raises(UsageError, match="privacy does not hold"):
        setting.run(**OPTIONS, **options)
