"""Rounds over HTTP and TLS on loopback, with both services in processes of their own."""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from rounds import random_updates
from scale import perturbed, resnet18, seconds

import secagg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from trial import ROLES, Trial


def compare(title, model, updates):
    """Every site has the open round, and then all encrypt and upload at once."""
    n = len(updates)
    with tempfile.TemporaryDirectory() as folder, Trial(folder, model, n, start=()) as trial:
        trial.path.write_text(trial.path.read_text().replace("[[sites]]", "[[sites]]\ndegree = 1"))
        for role in ROLES:
            trial.serve(role)
        sites = [
            secagg.connect(trial.path, identity=trial.identities[name], threads=1)
            for name in trial.sites
        ]
        rounds = [next(site.rounds()) for site in sites]
        options = {"reference": model}
        local = min(seconds(lambda: secagg.aggregate(updates, **options)) for _ in range(2))
        start = time.perf_counter()
        with ThreadPoolExecutor(n) as pool:
            assert all(pool.map(lambda current, update: current.submit(update), rounds, updates))
        uploaded = time.perf_counter() - start
        result, finished = trial.result(), time.perf_counter() - start
    expected = secagg.aggregate(updates, **options)
    assert all(np.array_equal(result[name], expected.weights[name]) for name in result)
    total = n * expected.upload_bytes / 1e6
    print(f"| {title} | {total:,.0f} | {uploaded:.1f} | {finished:.1f} | {local:.1f} |", flush=True)


if __name__ == "__main__":
    print("| Round | MB uploaded | All acknowledged, s | Result fetched, s | In process, s |")
    print("|---|---|---|---|---|")
    many = [{"w": update} for update in random_updates(100, 250_000)]
    compare("100 sites at once, 250,000 values", {"w": np.zeros(250_000, np.float32)}, many)
    state = resnet18()
    compare("5 sites, ResNet-18", state, [perturbed(state, seed) for seed in range(5)])
