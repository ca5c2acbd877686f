"""Server optimisers, against Flower's strategies."""

import copy
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch
from flower_grid import Grid, arrays, flower_task
from flwr.serverapp import strategy as stock
from studying import COORDINATOR, Study
from support import refused

import secagg
from secagg.errors import UsageError
from secagg.rules import optimisers
from secagg.torch import TorchModel

ORACLES = {
    "momentum": (stock.FedAvgM, {"server_momentum": 0.9}),
    "Momentum(lr=0.7, beta=0.5)": (
        stock.FedAvgM,
        {"server_momentum": 0.5, "server_learning_rate": 0.7},
    ),
    "adam": (stock.FedAdam, {}),
    "adam(lr=0.3,beta_1=0.5,beta_2=0.8,tau=0.1)": (
        stock.FedAdam,
        {"eta": 0.3, "beta_1": 0.5, "beta_2": 0.8, "tau": 0.1},
    ),
    "yogi": (stock.FedYogi, {}),
    "yogi(lr=0.5, beta_2=0.5)": (stock.FedYogi, {"eta": 0.5, "beta_2": 0.5}),
}
FIRST = {"w": np.linspace(-1, 1, 7)}


def trained(model):
    return {name: x + 0.3 * (np.sin(3 * x) + 0.5 - x) for name, x in model.items()}


def flowers(text, first, rounds, train=trained):
    """The model after Flower's own strategy, where every node trains alike."""

    def trains(content, k):
        return train({name: array.numpy() for name, array in content["arrays"].items()})

    kind, options = ORACLES[text]
    grid = Grid({k: {"k": k, "trains": trains} for k in (1, 2)}, ())
    with flower_task():
        result = kind(fraction_evaluate=0, **options).start(grid, arrays(first), rounds)
    return {name: array.numpy() for name, array in result.arrays.items()}


@pytest.mark.parametrize("text", ORACLES)
def test_the_steps_are_flowers(text):
    model, state = secagg.Weights(FIRST), None
    for _ in range(6):
        model, state = optimisers.parse(text).step(model, secagg.Weights(trained(model)), state)
    np.testing.assert_allclose(model["w"], flowers(text, FIRST, 6)["w"], rtol=1e-12)


def test_only_parameters_that_have_trained_move():
    first = {
        "w": np.zeros(3, ml_dtypes.bfloat16),
        "frozen": np.float32([1e-3] * 500),
        "mask": np.float32([0, -np.inf]),
        "bn.running_var": np.ones(1),
        "n": np.array(0),
    }
    update = first | {"w": first["w"] + 1, "bn.running_var": np.full(1, 3.0), "n": np.array(9)}
    result = secagg.aggregate([update, update], reference=first, key_holders=1).weights
    model, state = optimisers.parse("yogi(lr=0.5)").step(secagg.Weights(first), result, None)
    assert model == secagg.Weights(update | {"w": np.full(3, 0.5 / 1.01, ml_dtypes.bfloat16)})
    _, again = optimisers.parse("yogi").step(model, result, state)
    _, anew = optimisers.parse("adam").step(model, result, state)
    assert (again["steps"], anew["steps"]) == (2, 1)


@pytest.mark.parametrize(
    ("text", "match"),
    [
        ("adamw", "did you mean 'adam'"),
        ("adam(eta=1)", "option of adam"),
        ("adam(lr=0)", "adam's lr must be a positive"),
        ("adam(lr=nan)", "positive"),
        ("yogi(beta_2=1)", "below 1"),
        ("momentum(0.9)", "option of momentum"),
        (torch.optim.Adam, "must be text"),
    ],
)
def test_a_mistake_is_named(text, match):
    with pytest.raises(UsageError, match=match):
        optimisers.parse(text)


def test_fit_takes_the_same_text():
    torch.manual_seed(0)
    first, batch = (
        torch.nn.Linear(3, 1).double(),
        (torch.randn(8, 3).double(), torch.randn(8, 1).double()),
    )

    def train(model):
        own = copy.deepcopy(first)
        own.load_state_dict({name: torch.tensor(x) for name, x in model.items()})
        torch.nn.functional.mse_loss(own(batch[0]), batch[1]).backward()
        return {name: (p - 0.1 * p.grad).detach().numpy() for name, p in own.named_parameters()}

    recipe = TorchModel(
        lambda: copy.deepcopy(first), torch.nn.MSELoss, lambda p: torch.optim.SGD(p, 0.1)
    )
    ours = recipe.fit(
        [[batch]] * 2, rounds=3, server_optimiser="adam", key_holders=1, bound=1
    ).model
    theirs = flowers("adam", {n: x.numpy() for n, x in first.state_dict().items()}, 3, train)
    for name, values in ours.state_dict().items():
        np.testing.assert_allclose(values, theirs[name], atol=1e-5)


def test_fit_moves_no_buffer():
    class Counting(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    recipe = TorchModel(Counting, torch.nn.MSELoss, lambda p: torch.optim.SGD(p, 0.1))
    loaders = [[(torch.ones(2, 1), torch.full((2, 1), 9.0))]] * 2
    assert recipe.fit(loaders, rounds=3, server_optimiser="momentum").model.calls == pytest.approx(
        3, abs=1e-4
    )


@pytest.mark.system
@pytest.mark.parametrize(("rule", "text"), [("mean", "adam"), ("geometric-median", "momentum")])
def test_the_state_outlasts_a_restart_and_follows_a_rollback(tmp_path, run, rule, text):
    limit = {"bound" if rule == "mean" else "max_norm": 4}
    with Study(tmp_path, FIRST, rounds=3, rule=rule, server_optimiser=text, **limit) as study:

        def train():
            for current in (rounds := study.opened()):
                assert current.weights == study.site(0).fetch()
                assert current.submit(trained(current.weights), degree=100)
            study.ended(rounds[0].number)

        train(), study.play(1, 1, 1)
        run(f"rollback {COORDINATOR} --to 1")
        train()
        study.stop("aggregator"), study.start("aggregator")
        (own := tmp_path / "own.toml").write_text(study.path.read_text().replace(text, "yogi"))
        with (
            secagg.connect(own, identity=study.identities["site-1"]) as site,
            refused("policy", "yogi"),
        ):
            next(site.rounds())
        train()
        np.testing.assert_allclose(
            study.site(0).fetch()["w"], flowers(text, FIRST, 3)["w"], atol=1e-5
        )
        assert run(f"verify {COORDINATOR} --json")["models"] == list(range(6))


@pytest.mark.system
def test_an_edited_state_is_not_used(tmp_path, run):
    with Study(tmp_path, rounds=3, server_optimiser="momentum") as study:
        study.play(1, 1, 1), study.play(9, 9, 9)
        study.store.put("models/2/state", study.store.get("models/1/state"))
        assert "state of round 2 is changed" in study.play(1, 1, 1)["reason"]
        run(f"rollback {COORDINATOR} --to 1")
        assert study.level() == pytest.approx(1, abs=1e-4)


@pytest.mark.system
def test_a_step_that_does_not_fit_fails_the_round_and_keeps_the_model(tmp_path):
    with Study(tmp_path, server_optimiser="momentum") as study:
        with mock.patch.object(optimisers.Momentum, "_move", return_value=1e39):
            assert "'w' does not fit its dtype; lower its lr" in study.play(1, 1, 1)["reason"]
        assert study.level() == 0
