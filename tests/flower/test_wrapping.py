"""Flower's own strategies inside `Secure`, against their stock selves."""

import numpy as np
import pytest
from flower_grid import START, Grid, Setting, arrays, shift
from flwr.serverapp import strategy as stock

from secagg import rules
from secagg.errors import UsageError
from secagg.flower import Secure, SecureFedAvg

# Not in the order of their names, which FedAvgM would mix up.
MODEL = {"w": START["w"][::25], "b": START["w"][::-25] / 2}
STRATEGIES = {
    "FedAvg": ({}, 1),
    "FedProx": ({"proximal_mu": 0.5}, 1),
    "FedAvgM": ({"server_momentum": 0.9, "server_learning_rate": 0.7}, 2),
    # An adaptive step divides by a change's size plus tau, so it can stretch an error by eta / tau.
    "FedAdam": ({"eta": 0.1, "tau": 0.01}, 10),
    "FedYogi": ({"eta": 0.1, "tau": 0.01}, 10),
    "FedAdagrad": ({"eta": 0.1, "tau": 0.01}, 10),
}


def towards_own_optimum(content, k):
    """As a torch module does, this replies in float32 whatever it is sent."""
    rate = 0.3 / (1 + content["config"].get("proximal-mu", 0))
    values = {name: array.numpy().astype(np.float32) for name, array in content["arrays"].items()}
    return {
        name: x + np.float32(rate) * (np.sin(k * MODEL[name]) - x) for name, x in values.items()
    }


def training(setting, trains=towards_own_optimum):
    for config in setting.configs.values():
        config["trains"] = trains
    return setting


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_wrapped_strategy_equals_its_stock_self(tmp_path, name):
    (options, stretch), kind = STRATEGIES[name], getattr(stock, name)
    options, setting = options | {"fraction_evaluate": 0}, Setting(tmp_path)
    setting.agree(server_optimiser=stretch > 1)
    secure = training(setting).secure(kind(**options))
    ours = secure.start(setting.grid, arrays(MODEL), 3)
    unencrypted = Grid({k: {"k": k, "trains": towards_own_optimum} for k in (1, 2, 3)}, ())
    theirs = kind(**options).start(unencrypted, arrays(MODEL), 3)
    bound = sum(metrics["secagg-error-bound"] for metrics in ours.train_metrics_clientapp.values())
    assert bound < 1e-6
    assert list(ours.arrays) == list(MODEL)
    for key, array in ours.arrays.items():
        error = np.abs(array.numpy() - theirs.arrays[key].numpy()).max()
        assert error <= stretch * (bound + 3 * 2**-23)  # the stock mean has a rounding error too
        assert array.dtype == "float32"
    if name != "FedAvg":  # which shows that the comparison can tell them apart
        average = stock.FedAvg(fraction_evaluate=0).start(unencrypted, arrays(MODEL), 3)
        assert np.abs(ours.arrays["w"].numpy() - average.arrays["w"].numpy()).max() > 0.01


def test_an_optimiser_leaves_a_model_that_the_next_round_can_start_from(tmp_path):
    model = {"bn.running_var": np.float32([0.01, 5]), "bn.num_batches_tracked": np.array(7)}

    def trains(content, k):
        variance, count = (array.numpy() for array in content["arrays"].values())
        return dict(zip(model, (variance / 2, count + 3), strict=True))

    setting = training(Setting(tmp_path), trains)
    setting.agree(server_optimiser=True)
    secure = setting.secure(stock.FedAdagrad(eta=0.9, fraction_evaluate=0))
    result = secure.start(setting.grid, arrays(model), 2)
    variance, count = result.arrays.to_numpy_ndarrays()
    assert variance[0] == pytest.approx(0.0025, rel=1e-3)  # the stock step ends below zero
    assert 3 < variance[1] < 4
    assert (count.dtype, count) == (np.int64, 9)


@pytest.mark.parametrize(
    ("strategy", "dtype", "start", "sent", "expected"),
    [
        (lambda: stock.FedAvgM(server_learning_rate=0.5), np.uint8, 10, 12, 11),
        (stock.FedAdam, np.uint8, 10, 8, 10),
        (stock.FedAdam, np.int32, 0, 50_000, 0),
        (lambda: stock.FedAvgM(server_learning_rate=2.0), np.int8, 100, 120, 120),  # not 140
        (lambda: stock.FedAvgM(server_learning_rate=0.9), np.bool_, 0, 1, 1),
        (lambda: stock.FedAvgM(server_learning_rate=2.0), np.bool_, 1, 0, 0),  # not -1
    ],
)
def test_no_integer_wraps_in_an_optimiser(tmp_path, strategy, dtype, start, sent, expected):
    setting = training(Setting(tmp_path), lambda *_: {"w": np.array([sent], dtype)})
    (own := strategy()).fraction_evaluate = 0
    result = setting.secure(own).start(setting.grid, arrays({"w": np.array([start], dtype)}), 1)
    [values] = result.arrays.to_numpy_ndarrays()
    assert (values.dtype, values.tolist()) == (dtype, [expected])


def test_a_subclass_that_weighs_the_replies_anew_is_refused(tmp_path):
    class Alike(stock.FedAvg):
        def aggregate_train(self, server_round, replies):
            for reply in replies:
                reply.content["metrics"]["num-examples"] = 1
            return super().aggregate_train(server_round, replies)

    setting = Setting(tmp_path, holders="sites")
    with pytest.raises(UsageError, match="Alike changes the replies' weights"):
        setting.secure(Alike()).start(setting.grid, arrays(START), 1)
    assert not list(tmp_path.glob("**/state.sqlite"))  # a run that fails deletes its keys too


def test_a_robust_rule_goes_with_an_optimiser(tmp_path):
    setting = Setting(tmp_path, 5)
    setting.agree(rule="multi-krum(f=1)")
    setting.configs[2]["fault"] = "poisons"
    setting.agree(server_optimiser=True)
    secure = setting.secure(stock.FedAvgM(server_learning_rate=2.0), rule=rules.MultiKrum(1))
    assert shift(secure.start(setting.grid, arrays(START), 1)) == 2 * 0.13 / 4


def test_a_subclass_keeps_its_methods_and_its_attributes(tmp_path):
    class Counting(stock.FedAvg):
        def start(self, *arguments):
            self.seen = []
            return super().start(*arguments)

        def aggregate_train(self, server_round, replies):
            self.seen += [reply.content["metrics"]["num-examples"] for reply in replies]
            return super().aggregate_train(server_round, replies)

    setting, own = Setting(tmp_path), Counting()
    secure = setting.secure(own)
    assert isinstance(secure, Secure)
    assert shift(secure.start(setting.grid, arrays(START), 1)) == 0.14 / 6
    assert sorted(own.seen) == [10, 20, 30]


@pytest.mark.parametrize(
    ("strategy", "words"),
    [
        (stock.Krum, r"rules\.Krum"),
        (stock.MultiKrum, r"rules\.MultiKrum"),
        (stock.Bulyan, r"rules\.Bulyan"),
        (stock.FedMedian, r"rules\.CoordinateMedian"),
        (stock.FedTrimmedAvg, r"rules\.TrimmedMean"),
        (lambda: stock.QFedAvg(0.1), "QFedAvg needs single updates"),
        (stock.FedXgbBagging, "needs single updates"),
        (stock.FedXgbCyclic, "needs single updates"),
        (
            lambda: stock.DifferentialPrivacyServerSideFixedClipping(stock.FedAvg(), 1, 1, 3),
            r"privacy=secagg\.Privacy.*rules\.NormClip\(\) .* no noise",
        ),
        (
            lambda: stock.DifferentialPrivacyClientSideFixedClipping(stock.FedAvg(), 1, 1, 3),
            "is not a FedAvg",
        ),
        (lambda: stock.FedAdam, r"Secure\(FedAdam\(\)"),
    ],
)
def test_a_strategy_that_needs_single_updates_is_refused(tmp_path, strategy, words):
    with pytest.raises(UsageError, match=words):
        Setting(tmp_path).secure(strategy())


@pytest.mark.parametrize("reads", [True, False])
def test_a_subclass_that_aggregates_by_itself_is_refused(tmp_path, reads):
    class Own(stock.FedAvg):
        def aggregate_train(self, server_round, replies):
            return replies[0].content["arrays"] if reads else None, None

    setting = Setting(tmp_path)
    with pytest.raises(UsageError, match="Own needs single updates"):
        setting.secure(Own()).start(setting.grid, arrays(START), 1)


def test_mistakes_in_the_wrapping_are_named(tmp_path):
    setting = Setting(tmp_path)
    with pytest.raises(UsageError, match="no keyword fraction_train; pass it to the strategy"):
        setting.secure(stock.FedAvg(), fraction_train=0.5)
    with pytest.raises(UsageError, match="secure already"):
        setting.secure(setting.secure(stock.FedAvg()))


def test_a_mixin_is_right_or_refused(tmp_path):
    for name in ("FedAdam", "FedAvgM", "FedYogi", "FedAdagrad"):
        with pytest.raises(UsageError, match=rf"write Secure\({name}\("):
            type("X", (SecureFedAvg, getattr(stock, name)), {})
    with pytest.raises(UsageError, match="CoordinateMedian"):
        type("X", (stock.FedMedian, SecureFedAvg), {})
    setting, proximal = Setting(tmp_path), type("X", (SecureFedAvg, stock.FedProx), {})
    strategy = proximal(**setting.options, proximal_mu=0.25, fraction_evaluate=0)
    assert shift(strategy.start(setting.grid, arrays(START), 1)) == 0.14 / 6
    assert any(m.content.get("config", {}).get("proximal-mu") == 0.25 for m in setting.grid.sent)
