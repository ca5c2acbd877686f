"""Nodes that are slow or lost, and rounds that cannot release a result."""

import logging
import time

import pytest
from flower_grid import HOLDER, START, Setting, Small, released, shift, step_of


@pytest.fixture
def told():
    """The lines of Flower's log, whose logger passes nothing on to pytest's."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("flwr").addHandler(handler)
    yield lines
    logging.getLogger("flwr").removeHandler(handler)


@pytest.mark.parametrize("how", ["silent", "lost"])
@pytest.mark.parametrize("nodes", [[2], [HOLDER], [1, 2, HOLDER]])
def test_a_node_that_misses_its_hello_is_greeted_again(tmp_path, monkeypatch, nodes, how):
    waits = iter(range(20))  # and no more, so that a run which would hang fails
    monkeypatch.setattr(time, "sleep", lambda _: next(waits))
    monkeypatch.setattr("flwr.serverapp.strategy.strategy_utils.sleep", time.sleep)
    setting, misses = Small(tmp_path), {n: iter([True] * 2) for n in nodes}
    setattr(setting.grid, how, lambda m: next(misses.get(m.metadata.dst_node_id, iter(())), False))
    assert shift(setting.run()) == 0.14 / 6


def test_a_node_that_stays_silent_holds_up_a_round_once(tmp_path):
    setting = Small(tmp_path, 4)
    setting.grid.silent = lambda message: message.metadata.dst_node_id == 3
    setting.run(2, evaluates=True)
    assert [step_of(m) for m in setting.grid.sent if m.metadata.dst_node_id == 3] == ["hello"] * 2


def test_a_sample_whose_degrees_hide_nobody_is_skipped(tmp_path, monkeypatch, told):
    setting, samples = Small(tmp_path, 4), iter([[1, 2, 3], [2, 3, 4]])
    monkeypatch.setattr("random.sample", lambda *_: next(samples))
    degrees = setting.agree_on_degrees(1, 5000, 4000, 5000)
    result = setting.run(2, degrees=degrees, fraction_train=0.5)
    assert released(result) == [0, 1]
    assert shift(result) == 0.03
    assert any("round 1 is skipped" in line and "Client 1 is node 2" in line for line in told)


def test_without_any_release_the_result_is_the_first_model(tmp_path):
    setting = Setting(tmp_path)
    setting.configs[1]["fault"] = "raises"
    result = setting.run(2)
    assert {name: array.numpy().tolist() for name, array in result.arrays.items()} == {
        name: values.tolist() for name, values in START.items()
    }


@pytest.mark.parametrize(
    ("node", "step", "words"),
    [
        (3, "hello", "node 3 has missed its hello"),
        (3, "train", "from node 3"),
        (3, "evaluate", "from node 3"),
        (HOLDER, "answer", "its node says: Error: Node Unavailable"),
    ],
)
def test_the_superlinks_errors_name_the_right_node(tmp_path, told, node, step, words):
    setting = Small(tmp_path, 4)
    setting.grid.lost = lambda m: m.metadata.dst_node_id == node and step_of(m) == step
    setting.run(evaluates=True)
    assert any(words in line for line in told)
    assert not any("node 1" in line for line in told)


def test_a_bound_that_would_swamp_the_changes_is_refused(tmp_path, told):
    setting = Setting(tmp_path)
    setting.agree(bound=1e9)
    assert released(setting.run(bound=1e9)) == [0]
    assert "does not suit the round's limit" in setting.errors()[1]
    assert any("noise would swamp" in line and "leave out the strategy's" in line for line in told)
