"""The five sites of docs/guides/study.md, which train a linear classifier on real digits.

Each site is a thread here, and would be a program at its own hospital. In one round, one site
trains on faulty data, so that the study's report has something to show.
"""

import argparse
import time
from pathlib import Path
from threading import Thread

import datasets
import numpy as np

import secagg

SHARES = [0.55, 0.15, 0.12, 0.1, 0.08]  # each site's part of the data
BAD_SITE, BAD_ROUND = 2, 4
SLOW_ROUND = 5  # the sites keep this round open until the coordinator has paused the study


def probabilities(model, x):
    logits = x @ model["weight"] + model["bias"]
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def measure(model, x, y):
    p = probabilities(model, x)
    loss = -np.log(p[np.arange(len(y)), y] + 1e-12).mean()
    return {"loss": loss, "accuracy": (p.argmax(axis=1) == y).mean()}


def train(model, x, y, steps=5, rate=0.05):
    for _ in range(steps):
        errors = probabilities(model, x)
        errors[np.arange(len(y)), y] -= 1
        model["weight"] -= rate * x.T @ errors / len(y)
        model["bias"] -= rate * errors.mean(axis=0)


def run_site(folder, number, x, y, held_out_x, held_out_y):
    model = {}
    with secagg.connect(folder / "federation.toml", identity=folder / f"site-{number}.key") as site:
        for round in site.rounds(model):
            metrics = measure(model, held_out_x, held_out_y)
            if (number, round.number) == (BAD_SITE, BAD_ROUND):
                train(model, 40 * x, (y + 1) % 10)  # data in the wrong units, with wrong labels
            else:
                train(model, x, y)
            while round.number == SLOW_ROUND and not site.status()["paused"]:
                time.sleep(0.5)
            round.submit(model, degree=len(y), metrics=metrics)
        means = site.evaluate(measure(model, held_out_x, held_out_y), degree=len(y))
    if number == 1:
        print(f"The last model has an accuracy of {means['accuracy']:.0%} on the held-out digits.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that `secagg init` has made")
    folder = parser.parse_args().folder
    cuts = np.cumsum(SHARES)[:-1]
    parts = [np.split(each, np.rint(cuts * len(each)).astype(int)) for each in datasets.digits()]
    sites = [
        Thread(target=run_site, args=(folder, number, *data))
        for number, data in enumerate(zip(*parts, strict=True), 1)
    ]
    for site in sites:
        site.start()
    for site in sites:
        site.join()


if __name__ == "__main__":
    main()
