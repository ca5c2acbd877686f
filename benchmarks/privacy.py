"""Measure accuracy against ε on real digits, for three ways to add the noise.

With secagg, each client adds a share of the noise under encryption. The two baselines are a
trusted server that adds it all, and clients that each add the full amount.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # the runs are in parallel

import numpy as np

import secagg

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import datasets

CLIP_NORMS = [2.0**power for power in range(-6, 2)]
RATE = 2.0
MORE = 10  # a baseline is cheap, so it gets this many times as many runs


def ours(updates, privacy, rng):
    """Aggregate with one key holder, since more would take longer and add the same noise."""
    options = {"key_holders": 1, "min_clients": len(updates), "threads": 1}
    return secagg.aggregate(list(updates), privacy=privacy, **options).weights.unboxed()


def clipped(updates, privacy):
    norms = np.linalg.norm(updates, axis=(1, 2), keepdims=True)
    return updates * np.minimum(1, privacy.clip_norm / norms)


def trusted_server(updates, privacy, rng):
    noise = rng.normal(0, privacy.noise_multiplier * privacy.clip_norm, updates.shape[1:])
    return (clipped(updates, privacy).sum(axis=0) + noise) / len(updates)


def at_each_client(updates, privacy, rng):
    noise = rng.normal(0, privacy.noise_multiplier * privacy.clip_norm, updates.shape)
    return (clipped(updates, privacy) + noise).mean(axis=0)


def no_noise(updates, privacy, rng):
    return clipped(updates, privacy).mean(axis=0)


METHODS = {
    "secagg": ours,
    "Trusted server": trusted_server,
    "Full noise at each client": at_each_client,
}


@cache
def data():
    """Return the digits, averaged over 2 × 2 pixels and with each picture's mean subtracted."""

    def features(pixels):
        small = pixels.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(-1, 196)
        return small - small.mean(axis=1, keepdims=True)

    x, y, test_x, test_y = datasets.digits()
    return features(x), y, features(test_x), test_y


def train(method, privacy, clients, rounds, seed):
    """Return a linear classifier's accuracies on the training and the test digits."""
    (x, y, test_x, test_y), rng = data(), np.random.default_rng(seed)
    each = len(y) // clients
    own_x = x[: clients * each].reshape(clients, each, -1)
    own_y, model = np.eye(10)[y[: clients * each]].reshape(clients, each, 10), np.zeros((196, 10))
    for _ in range(rounds):
        logits = own_x @ model
        powers = np.exp(logits - logits.max(axis=2, keepdims=True))
        errors = own_y - powers / powers.sum(axis=2, keepdims=True)
        model += method(RATE * own_x.swapaxes(1, 2) @ errors / each, privacy, rng)
    return [100 * np.mean((a @ model).argmax(axis=1) == b) for a, b in ((x, y), (test_x, test_y))]


def scores(method, epsilon, options):
    """Return each run's test accuracy, at the clipping norm that fits the training digits best.

    secagg uses the norm that is best for the trusted server.
    """
    z = secagg.multiplier_for(epsilon, rounds=options.rounds)
    choices = [secagg.Privacy(clip_norm=norm, noise_multiplier=z) for norm in CLIP_NORMS]
    tuned, sizes = trusted_server if method is ours else method, (options.clients, options.rounds)
    best = max(choices, key=lambda p: sum(train(tuned, p, *sizes, seed)[0] for seed in range(3)))
    runs = options.runs * (1 if method is ours else MORE)
    return [train(method, best, *sizes, 3 + run)[1] for run in range(runs)]


def draw(path, options, table, ceiling):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(ceiling, color="grey", linestyle=":", label="No noise")
    for (name, runs), style in zip(table.items(), ("o-", "x--", "s-"), strict=True):
        [line] = axes.plot(options.epsilon, runs.mean(axis=1), style, label=name)
        low, high = np.percentile(runs, [5, 95], axis=1)
        axes.fill_between(options.epsilon, low, high, color=line.get_color(), alpha=0.12)
    axes.set(xscale="log", ylim=(0, 100), ylabel="Test accuracy, %")
    axes.set_xticks(options.epsilon, [f"{epsilon:g}" for epsilon in options.epsilon])
    axes.minorticks_off()
    axes.set_xlabel(f"ε of {options.rounds} rounds, at δ = 1e-5")
    axes.set_title(f"Digits, {options.clients} clients: mean and middle 90% of the runs")
    axes.legend(loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=100)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--runs", type=int, default=40)
    parser.add_argument("--epsilon", type=float, nargs="+", default=[1, 2, 4, 8, 16])
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args(arguments)
    with ProcessPoolExecutor() as pool:
        jobs = {
            name: [pool.submit(scores, method, epsilon, options) for epsilon in options.epsilon]
            for name, method in METHODS.items()
        }
        ceiling = np.mean(pool.submit(scores, no_noise, 1, options).result())
        table = {name: np.array([job.result() for job in row]) for name, row in jobs.items()}
    print("| ε |", " | ".join(f"{epsilon:g}" for epsilon in options.epsilon), "|")
    print("|---|" + "---|" * len(options.epsilon))
    for name, runs in table.items():
        errors = runs.std(axis=1, ddof=1) / runs.shape[1] ** 0.5
        cells = map("{:.1f} ± {:.1f}".format, runs.mean(axis=1), errors)
        print(f"| {name} |", " | ".join(cells), "|")
    gap = abs(table["secagg"].mean(axis=1) - table["Trusted server"].mean(axis=1)).max()
    print(f"No noise: {ceiling:.1f}. secagg is within {gap:.2f} points of the trusted server's.")
    if options.chart:
        draw(options.chart, options, table, ceiling)


if __name__ == "__main__":
    main()
