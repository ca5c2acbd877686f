"""Time rounds over HTTP and TLS on 127.0.0.1, with the aggregator in a process of its own."""

import logging
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from scale import perturbed, resnet18, seconds

import secagg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from trial import Trial

REPEATS = 5


def one_round(trial, sites, train):
    """Time one round, from when every site has joined it. All sites upload at once."""
    rounds = [next(site.rounds()) for site in sites]
    updates = train(rounds[0].number)
    options = {"reference": rounds[0].weights, "key_holders": len(trial.holders)}
    expected = secagg.aggregate(updates, **options)
    local = seconds(lambda: secagg.aggregate(updates, **options))
    start = time.perf_counter()
    with ThreadPoolExecutor(len(sites)) as pool:
        assert all(pool.map(lambda current, update: current.submit(update), rounds, updates))
    uploaded = time.perf_counter() - start
    result, finished = sites[0].fetch(rounds[0].number), time.perf_counter() - start
    slack = 2 * expected.error_bound
    assert all(np.abs(result[name] - expected.weights[name]).max() <= slack for name in result)
    return len(sites) * expected.upload_bytes / 1e6, uploaded, finished, local, finished / local


def compare(title, model, train):
    options = {"rounds": REPEATS + 1, "start": (), "holders": "sites"}
    with (
        tempfile.TemporaryDirectory() as folder,
        Trial(folder, model, len(train(0)), **options) as trial,
    ):
        trial.edit("[[sites]]", "[[sites]]\ndegree = 1")
        trial.serve("aggregator", stderr=subprocess.DEVNULL)
        sites = [trial.connect(name, threads=1) for name in trial.sites]
        runs = [one_round(trial, sites, train) for _ in range(REPEATS)]
    columns = list(zip(*runs, strict=True))
    total, *times, ratio = map(median, columns)
    cells = [title, f"{total:,.0f}", *(f"{value:.1f}" for value in times)]
    spread = f"{ratio:.2f} ({min(columns[-1]):.2f} to {max(columns[-1]):.2f})"
    print("|", " | ".join([*cells, spread]), "|", flush=True)


if __name__ == "__main__":
    print(
        "| Round | MB uploaded | All acknowledged, s | Result fetched, s "
        "| In one process, s | Ratio |\n|---|---|---|---|---|---|"
    )
    logging.disable(logging.WARNING)  # sites try again while the services start
    state = resnet18()

    def trained(number):
        return [perturbed(state, 5 * number + site) for site in range(5)]

    compare("5 sites that hold the keys, ResNet-18", state, trained)
