"""Models and options as Flower's users have them."""

import numpy as np
import pytest
from flower_grid import START, Setting, arrays, shift
from flwr.serverapp.strategy import FedAdam, FedAvg
from ml_dtypes import bfloat16

from secagg.errors import LimitWarning, UsageError


@pytest.fixture
def setting(tmp_path):
    return Setting(tmp_path)


def trained(setting, strategy, first, train, rounds=1, **options):
    for config in setting.configs.values():
        config["trains"] = lambda content, k: train(
            {n: a.numpy() for n, a in content["arrays"].items()}, k
        )
    result = setting.secure(strategy, **options).start(setting.grid, arrays(first), rounds)
    return {name: array.numpy() for name, array in result.arrays.items()}


def test_a_node_with_no_examples_is_left_out_and_listed(tmp_path):
    (setting := Setting(tmp_path, 4)).configs[4]["k"] = 0
    result = setting.run()
    assert shift(result) == 0.14 / 6
    assert result.train_metrics_clientapp[1]["secagg-rejected"] == [4]


def test_a_degree_of_zero_leaves_a_node_out(tmp_path):
    setting = Setting(tmp_path, 4)
    result = setting.run(degrees=setting.agree_on_degrees(10, 0, 30, 10))
    assert shift(result) == 0.028
    assert result.train_metrics_clientapp[1]["secagg-rejected"] == [2]
    with pytest.raises(UsageError, match="must map each node's public identity"):
        setting.run(degrees=[10, 0, 30])


def test_wrapped_names_and_kinds(setting, caplog):
    def train(model, k):
        return {f"{'_orig_mod.' * (k == 2)}{name}": values + 900 for name, values in model.items()}

    first, strategy = {"0": np.float32([1])}, FedAvg(fraction_evaluate=0)
    setting.agree(bound=64)  # a running statistic may pass it
    assert trained(setting, strategy, first, train, bound=64)["0"] == 1
    assert "the strategy's kinds= and the nodes' secagg-kinds" in caplog.text
    setting.agree(kinds="0=running_var")
    setting.grid.run_id += 1
    assert trained(setting, strategy, first, train, bound=64, kinds={0: "running_var"})["0"] == 901


@pytest.mark.filterwarnings("ignore:invalid value")  # in Flower's own arithmetic
@pytest.mark.parametrize("kind", [FedAvg, FedAdam])
def test_a_mask_outlasts_the_servers_optimiser(setting, kind):
    setting.agree(server_optimiser=kind is FedAdam)
    first = {"w": np.float32([0]), "mask": np.float32([-np.inf, 0])}
    last = trained(setting, kind(fraction_evaluate=0), first, lambda m, k: m | {"w": m["w"] + 1}, 2)
    assert last["mask"].tolist() == [-np.inf, 0]
    assert last["w"] == pytest.approx(2, abs=1e-4) if kind is FedAvg else last["w"] > 0.1


def test_bounds_by_tensor_and_what_clip_has_cut(setting, caplog):
    setting.agree(bound="w=0.02", clip=True)
    first = START | {"other": np.float32([0])}
    last = trained(
        setting,
        FedAvg(),
        first,
        lambda m, k: {n: x + np.float32(k / 100) for n, x in m.items()},
        bound={"w": 0.02},
    )
    assert (last["w"] - first["w"]).mean() == pytest.approx(1.1 / 60, abs=1e-6)
    assert last["other"] == pytest.approx(1.4 / 60, abs=1e-2)
    assert "clip has cut values of 'w'" in caplog.text
    with pytest.warns(LimitWarning, match="max_norm has no effect"):
        setting.secure(FedAvg(), max_norm=1)


def test_nodes_may_reply_in_different_float_widths(setting):
    def train(model, k):
        return {"w": (model["w"] + k).astype([np.float16, bfloat16, np.float64][k - 1])}

    last = trained(setting, FedAvg(fraction_evaluate=0), {"w": np.float16([1, 2])}, train)
    assert last["w"].dtype == "f4"
    assert last["w"] == pytest.approx(np.add([1, 2], 14 / 6), abs=0.02)  # with bfloat16's blur


def test_a_reply_may_differ_in_ties_and_unused_tensors_but_in_no_others(tmp_path, caplog):
    def train(model, k):
        table = model["wte.weight"] + k
        return {"wte.weight": table} | [{}, {"lm_head.weight": table}, {}, {"x": -table}][k - 1]

    first = {"wte.weight": np.float32([[1, 2]]), "position_ids": np.arange(2)}
    last = trained(Setting(tmp_path, 4), FedAvg(fraction_evaluate=0), first, train)
    assert last["wte.weight"] == pytest.approx(first["wte.weight"] + 14 / 6, abs=1e-4)
    assert last["position_ids"].tolist() == [0, 1]
    assert "tensor 'x' is not expected in the update" in caplog.text
