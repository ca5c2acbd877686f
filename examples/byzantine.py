"""Twenty clients train a network under encryption, while four of them attack it.

In each round, every client sends one step of SGD with momentum, and the model moves by the
aggregate. The script trains once with each rule, and draws the test accuracy by round. The mean
has no defence against the attackers, while a robust rule gives them little or no weight.
"""

import argparse
from pathlib import Path

import datasets
import numpy as np
import torch
from torch.func import functional_call, grad, vmap
from tqdm import tqdm

import secagg
from secagg import rules

CLIENTS, ATTACKERS, KEY_HOLDERS, BATCH, MOMENTUM = 20, 4, 4, 32, 0.9
# Each data set's loader, number of rounds and learning rate.
DATA = {"digits": (datasets.digits, 100, 0.3), "fashion": (datasets.fashion, 300, 0.1)}
# The keywords that each rule adds to `secagg.aggregate`.
RULES = {
    "mean": {},
    "multi-krum": {"rule": rules.MultiKrum(ATTACKERS)},
    "geometric-median": {"rule": rules.GeometricMedian()},
    "mixing+median": {
        "rule": rules.NearestNeighbourMixing(ATTACKERS, then=rules.GeometricMedian())
    },
    "centred-clipping": {"rule": rules.CentredClipping()},
    "norm-bound": {"rule": rules.NormBound()},
    "trimmed-mean": {"rule": rules.TrimmedMean(ATTACKERS)},
    "bulyan": {"rule": rules.Bulyan(ATTACKERS), "min_clients": 1},
}
# What an attacker sends at strength s, given its own honest update and those of the honest clients.
# ALIE is from Baruch et al. 2019, and IPM is from Xie et al. 2019.
ATTACKS = {
    "none": lambda s, own, honest, rng: own,
    "sign-flip": lambda s, own, honest, rng: -s * own,
    "gaussian": lambda s, own, honest, rng: s * rng.standard_normal(own.shape, np.float32),
    "alie": lambda s, own, honest, rng: honest.mean(0) + s * honest.std(0),
    "ipm": lambda s, own, honest, rng: -s * honest.mean(0),
    "label-flip": lambda s, own, honest, rng: own,  # `descend` gives it the label 9 - y
}
STRENGTHS = {"sign-flip": 10, "gaussian": 1, "alie": 1.5, "ipm": 2}


def split(labels, rng):
    """Return each client's rows. Its mix of classes is drawn from a Dirichlet(0.5)."""
    owners = np.empty(len(labels), int)
    for label in range(10):
        shares, among = rng.dirichlet([0.5] * CLIENTS), labels == label
        owners[among] = rng.choice(CLIENTS, among.sum(), p=shares)
    return [np.flatnonzero(owners == client) for client in range(CLIENTS)]


def descend(arrays, combine, attack, strength, rounds, rate, seed):
    """Yield the model after each round. `combine` turns the clients' updates into one step."""
    x, y = map(torch.from_numpy, arrays[:2])
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Linear(784, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    parameters, shards = dict(model.requires_grad_(False).named_parameters()), split(y.numpy(), rng)
    flat = torch.nn.utils.parameters_to_vector(parameters.values())
    torch.nn.utils.vector_to_parameters(flat, parameters.values())  # they become views of `flat`
    momenta = torch.zeros(CLIENTS, len(flat))

    def loss(parameters, x, y):
        return torch.nn.functional.cross_entropy(functional_call(model, parameters, x), y)

    for number in range(rounds):
        batches = torch.from_numpy(np.array([rng.choice(shard, BATCH) for shard in shards]))
        labels = y[batches]
        if attack == "label-flip":
            labels[:ATTACKERS] = 9 - labels[:ATTACKERS]
        gradients = vmap(grad(loss), (None, 0, 0))(parameters, x[batches], labels)  # by client
        momenta.lerp_(torch.cat([each.flatten(1) for each in gradients.values()], 1), 1 - MOMENTUM)
        updates = momenta.numpy() * np.float32(-rate * (0.2 if number >= 0.8 * rounds else 1))
        own, honest = updates[:ATTACKERS], updates[ATTACKERS:]
        updates[:ATTACKERS] = ATTACKS[attack](strength, own, honest, rng)
        flat += torch.from_numpy(combine(updates))
        yield model


def accuracy(model, arrays):
    x, y = map(torch.from_numpy, arrays[2:])
    return 100 * (model(x).argmax(1) == y).float().mean().item()


def train(arrays, rule, attack, rounds, rate, seed=0, plaintext=False):
    """Yield the test accuracy after each round."""
    protection = {"plaintext": True} if plaintext else {"key_holders": KEY_HOLDERS}

    def combine(updates):
        return secagg.aggregate(list(updates), **protection, **RULES[rule]).weights.unboxed()

    models = descend(arrays, combine, attack, STRENGTHS.get(attack), rounds, rate, seed)
    for number in range(rounds):
        try:
            yield accuracy(next(models), arrays)
        except (secagg.errors.RangeError, secagg.errors.RoundError):
            yield from [np.nan] * (rounds - number)  # the model has diverged out of range
            return


def draw(curves, title, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        scores = np.array(curve)
        [line] = axes.plot(
            np.arange(1, len(scores) + 1), scores, label=f"{name}: {outcome(curve[-1])}"
        )
        if (last := np.isfinite(scores).sum()) < len(scores):
            axes.plot(last, scores[last - 1], "x", color=line.get_color())
    axes.set(title=title, xlabel="round", ylabel="test accuracy (%)", ylim=(0, 100))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def outcome(score):
    return "diverges" if np.isnan(score) else f"{score:.1f}%"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=DATA, default="digits")
    parser.add_argument("--rule", choices=RULES, nargs="+", default=list(RULES)[:3])
    parser.add_argument("--attack", choices=ATTACKS, default="gaussian")
    parser.add_argument("--rounds", type=int, help="default: 100 on digits, 300 on fashion")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plaintext", action="store_true", help="skip the encryption")
    parser.add_argument("--output", type=Path, default=Path("byzantine.png"))
    options = parser.parse_args(arguments)
    load, rounds, rate = DATA[options.data]
    rounds, arrays, curves = options.rounds or rounds, load(), {}
    torch.set_num_threads(1)
    for rule in options.rule:
        run = train(arrays, rule, options.attack, rounds, rate, options.seed, options.plaintext)
        curves[rule] = list(tqdm(run, f"{rule:>16}", rounds, unit="round"))
    mode = "in plaintext" if options.plaintext else "under encryption"
    title = f"{ATTACKERS} of {CLIENTS} clients attack ({options.attack}, {options.data}), {mode}"
    print(title, *(f"{rule:>16}: {outcome(curve[-1])}" for rule, curve in curves.items()), sep="\n")
    draw(curves, title, options.output)
    print(f"The picture is in {options.output}")
    return curves


if __name__ == "__main__":
    main()
