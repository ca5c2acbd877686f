"""Rounds over HTTP and TLS on loopback, with the services in processes of their own."""

import logging
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
from rounds import random_updates
from scale import perturbed, resnet18, seconds

import secagg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from trial import ROLES, Trial, wait_for

REPEATS = 5


def one_round(trial, sites, train):
    """Every site has the open round, and then all encrypt and upload at once."""
    rounds = [next(site.rounds()) for site in sites]
    updates, options = train(rounds[0].number), {"reference": rounds[0].weights}
    if trial.holders == trial.sites:
        options["key_holders"] = len(sites)
    expected = secagg.aggregate(updates, **options)
    local = seconds(lambda: secagg.aggregate(updates, **options))
    start = time.perf_counter()
    with ThreadPoolExecutor(len(sites)) as pool:
        assert all(pool.map(lambda current, update: current.submit(update), rounds, updates))
    uploaded = time.perf_counter() - start
    wait_for(lambda: sites[0].records(rounds[0].number))
    result, finished = sites[0].fetch(), time.perf_counter() - start
    slack = 2 * expected.error_bound if "key_holders" in options else 0  # protocol 1 is exact
    assert all(np.abs(result[name] - expected.weights[name]).max() <= slack for name in result)
    return len(sites) * expected.upload_bytes / 1e6, uploaded, finished, local, finished / local


def compare(title, model, train, holders=None):
    options = {"rounds": REPEATS + 1, "start": (), "holders": holders}
    with (
        tempfile.TemporaryDirectory() as folder,
        Trial(folder, model, len(train(0)), **options) as trial,
    ):
        trial.edit("[[sites]]", "[[sites]]\ndegree = 1")
        for role in ["aggregator"] if holders else ROLES:
            trial.serve(role, stderr=subprocess.DEVNULL)
        sites = [trial.connect(name, threads=1) for name in trial.sites]
        runs = [one_round(trial, sites, train) for _ in range(REPEATS)]
    columns = list(zip(*runs, strict=True))
    total, *times, ratio = map(median, columns)
    cells = [title, 2 if holders else 1, f"{total:,.0f}", *(f"{value:.1f}" for value in times)]
    spread = f"{ratio:.2f} ({min(columns[-1]):.2f} to {max(columns[-1]):.2f})"
    print("|", " | ".join(map(str, [*cells, spread])), "|", flush=True)


if __name__ == "__main__":
    print(
        "| Round | Protocol | MB uploaded | All acknowledged, s | Result fetched, s "
        "| In process, s | Ratio |\n|---|---|---|---|---|---|---|"
    )
    logging.disable(logging.WARNING)  # sites try again while the services start
    state = resnet18()

    def trained(number):
        return [perturbed(state, 5 * number + site) for site in range(5)]

    def many(number):
        return [{"w": update * (-1) ** number} for update in random_updates(100, 250_000)]

    compare("5 sites that hold the keys, ResNet-18", state, trained, "sites")
    compare("5 sites, ResNet-18", state, trained)
    compare("100 sites at once, 250,000 values", {"w": np.zeros(250_000, np.float32)}, many)
