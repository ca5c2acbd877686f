"""Time `site.sum` over HTTP and TLS on 127.0.0.1, with a process for each party."""

import logging
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np

import secagg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from trial import Trial

SITES = 5
REPEATS = {10: 30, 1000: 30, 65_536: 5, 1_000_000: 3}  # by the number of values


def values_of(site, size):
    return np.random.default_rng(site).normal(size=size)


def run_site(folder, index):
    """Return the seconds of each call, by size. A call ends at all sites at nearly one time."""
    logging.disable(logging.WARNING)  # sites try again while the aggregator starts
    times = {size: [] for size in REPEATS}
    with secagg.connect(folder / "federation.toml", identity=folder / f"site-{index}.key") as site:
        site.sum(0, name="everyone has started")
        for size, repeats in REPEATS.items():
            own = values_of(index, size)
            expected = sum(values_of(each, size) for each in range(1, SITES + 1))
            for repeat in range(repeats):
                start = time.perf_counter()
                total = site.sum(own, name=f"{size} values, {repeat}")
                times[size].append(time.perf_counter() - start)
                assert np.abs(total - expected).max() < 1e-14
    return times


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        Trial(folder, [0.0], SITES, start=(), holders="sites") as trial,
        ProcessPoolExecutor(SITES, get_context("spawn")) as pool,
    ):
        trial.serve("aggregator", stderr=subprocess.DEVNULL)
        runs = list(pool.map(run_site, [trial.folder] * SITES, range(1, SITES + 1)))
    print("| Values | Seconds, median | Slowest | `aggregate`, in one process |\n|---|---|---|---|")
    for size in REPEATS:
        times = [seconds for run in runs for seconds in run[size]]
        updates, local = [values_of(site, size) for site in range(SITES)], []
        for _ in range(3):
            start = time.perf_counter()
            secagg.aggregate(updates, rule=secagg.rules.Sum(), key_holders=SITES)
            local.append(time.perf_counter() - start)
        print(f"| {size:,} | {median(times):.2f} | {max(times):.2f} | {median(local):.2f} |")
