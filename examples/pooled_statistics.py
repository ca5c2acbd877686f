"""Three sites pool each column's mean and variance, standardise with them, and then train.

The table is the Wisconsin breast cancer data (Wolberg, Street and Mangasarian), from scikit-learn.
Each of the two steps is a real federation on 127.0.0.1, so this also needs the `cli` extra. The
first federation adds up the sites' statistics, and the second averages their models.
"""

import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from sklearn.datasets import load_breast_cancer

import secagg

SITES = ["north", "east", "south"]


@contextmanager
def federation(folder, name, rule, rounds, first):
    """Write a federation file, and serve its aggregator. Yield the file's path.

    Each federation gets a new aggregator identity, while the sites use the same keys in all.
    """
    np.savez(folder / f"{name}.npz", **first)
    (aggregator := secagg.Identity.generate()).save(folder / f"{name}.key")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    lines = [f'model = "{name}.npz"', f"rounds = {rounds}", 'key_holders = "sites"']
    lines += ["[round]", f'rule = "{rule}"', "[aggregator]", f'url = "https://127.0.0.1:{port}"']
    lines.append(f'identity = "{aggregator.public.hex()}"')
    for site in SITES:
        public = secagg.Identity.load(folder / f"{site}.key").public
        lines += ["[[sites]]", f'name = "{site}"', f'identity = "{public.hex()}"']
    (file := folder / f"{name}.toml").write_text("\n".join(lines))
    command = ["-m", "secagg.cli", "serve", "aggregator", file, "-i", folder / f"{name}.key"]
    with subprocess.Popen([sys.executable, *command]) as server:
        try:
            yield file
        finally:
            server.terminate()


def statistics(x, y):
    return {
        "classes": np.bincount(y, minlength=2),
        "sums": x.sum(axis=0),
        "squares": np.square(x).sum(axis=0),
    }


def run_site(pooling, training, key, x, y):
    """Take part in both federations, with this site's rows `x` and labels `y`."""
    with secagg.connect(pooling, identity=key) as site:
        for round in site.rounds():
            round.submit(statistics(x, y))
        totals = site.fetch()
    count = totals["classes"].sum()
    mean = totals["sums"] / count
    variance = totals["squares"] / count - mean**2

    x, model = (x - mean) / np.sqrt(variance), {}
    with secagg.connect(training, identity=key) as site:
        for round in site.rounds(model):
            for _ in range(20):
                errors = 1 / (1 + np.exp(-x @ model["w"] - model["b"])) - y
                model["w"] -= 0.2 * x.T @ errors / len(y)
                model["b"] -= 0.2 * errors.mean()
            round.submit(model, degree=len(y))
        right = (x @ model["w"] + model["b"] > 0) == y
        means = site.evaluate({"accuracy": right.mean()}, degree=len(y))
    return totals["classes"], mean, variance, means["accuracy"]


def main():
    x, y = load_breast_cancer(return_X_y=True)
    first = {"w": np.zeros(x.shape[1]), "b": np.zeros(1)}
    with tempfile.TemporaryDirectory() as name:
        keys = [Path(name, f"{site}.key") for site in SITES]
        for key in keys:
            secagg.Identity.generate().save(key)
        with (
            federation(Path(name), "pooling", "sum", 1, statistics(x[:0], y[:0])) as pooling,
            federation(Path(name), "training", "mean", 3, first) as training,
            ThreadPoolExecutor(len(SITES)) as pool,
        ):
            tables = np.split(x, [100, 300]), np.split(y, [100, 300])
            outcome, *_ = pool.map(run_site, [pooling] * 3, [training] * 3, keys, *tables)
    classes, mean, variance, accuracy = outcome
    print(f"classes: {classes}; NumPy has {np.bincount(y)}")
    for what, ours, theirs in (
        ("means", mean, x.mean(axis=0)),
        ("variances", variance, x.var(axis=0)),
    ):
        print(f"{what}: within {np.abs(ours / theirs - 1).max():.0e} of NumPy's, relative")
    print(f"accuracy on the sites' own rows: {accuracy:.1%}")
    return outcome


if __name__ == "__main__":
    main()
