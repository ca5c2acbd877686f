"""Measure each party's peak memory, and the aggregator's disk, in rounds over HTTP on 127.0.0.1.

Three sites hold the keys, and every party is a process of its own. Each is measured again with a
model of 100,000 values, and that figure is taken off. This reads /proc, so it needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import safe_open

import secagg

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "helpers"))
from trial import Trial

LAYERS, STEP = 10, 2.0**-10
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
# A child's ru_maxrss begins at its parent's, so each party reports its own peak as it exits.
REPORT = (
    "import atexit, runpy, sys; atexit.register(lambda: open(sys.peak, 'w').write(open("
    "'/proc/self/status').read().split('VmHWM:')[1].split()[0])); sys.peak = sys.argv.pop(1); "
)
COMMAND = REPORT + "runpy.run_module('secagg.cli', run_name='__main__')"
SCRIPT = REPORT + f"runpy.run_path({__file__!r})['train'](*sys.argv[1:])"


def network(values, dtype):
    torch.manual_seed(0)
    layers = (torch.empty(values // LAYERS, dtype=getattr(torch, dtype)) for _ in range(LAYERS))
    return torch.nn.ParameterList(layer.uniform_(-0.05, 0.05) for layer in layers)


def train(name, values, dtype):
    """Be a site that adds its own number of steps to each value, in every round."""
    model, number = network(int(values), dtype), int(name[-1])
    with secagg.connect("federation.toml", identity=f"{name}.key", patience=600) as site:
        for current in site.rounds(model):
            for parameter in model.parameters():
                parameter.data += number * STEP
            assert current.submit(model, degree=100 * number)


def disk_use(folder):
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.stat(Path(parent, name)).st_blocks * 512
    return total


def require_mean(path, first, rounds):
    """Compare with the weighted mean of the sites' steps, up to the sites' own rounding."""
    with safe_open(path, "pt") as file:
        moved = file.get_slice("0")[: len(first)].double() - first.double()
    slack = max(torch.finfo(first.dtype).eps / 16, 1e-5)
    assert (moved - rounds * STEP * 14 / 6).abs().max() <= rounds * slack


def run(values, dtype, rounds, options):
    """Return each party's peak bytes, what `secagg check` forecasts, the disk, and the seconds."""
    state = network(values, dtype).state_dict()
    with (
        tempfile.TemporaryDirectory() as folder,
        Trial(folder, state, 3, rounds, start=(), holders="sites", **options) as trial,
    ):
        first, most, done = state["0"][:10_000].clone(), 0, threading.Event()
        state.clear()

        def start(party, code, *words):
            return trial.spawn("-c", code, f"{party}.peak", *words, **QUIET)

        def watch():
            nonlocal most
            while not done.wait(0.5):
                most = max(most, disk_use(trial.folder / "aggregator.state"))

        check = [sys.executable, "-m", "secagg.cli", "check", trial.path, "--json"]
        forecast = json.loads(subprocess.check_output(check, stderr=subprocess.DEVNULL))["needs"]
        threading.Thread(target=watch, daemon=True).start()
        began, own = time.perf_counter(), (trial.path, "-i", "site-1.key")
        serve = "serve", "aggregator", trial.path, "-i", "aggregator.key"
        aggregator = start("aggregator", COMMAND, *serve)
        sites = [start(name, SCRIPT, name, values, dtype) for name in trial.sites]
        assert not any(site.wait() for site in sites)
        seconds = time.perf_counter() - began
        assert not start("fetch", COMMAND, "fetch", *own, "-o", "last.safetensors").wait()
        assert not start("verify", COMMAND, "verify", *own).wait()
        aggregator.terminate(), aggregator.wait(), done.set()
        if not options:
            require_mean(trial.folder / "last.safetensors", first, rounds)
        peaks = {path.stem: 1024 * int(path.read_text()) for path in trial.folder.glob("*.peak")}
    peaks["site"] = max(peaks.pop(name) for name in trial.sites)
    return peaks, forecast, most, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=float, default=1e8)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--round", type=json.loads, default={}, help="keys of [round], as JSON")
    given = parser.parse_args()
    size = int(given.values) * getattr(torch, given.dtype).itemsize
    idle, *_ = run(100_000, given.dtype, 1, given.round)
    peaks, needs, disk, seconds = run(int(given.values), given.dtype, given.rounds, given.round)
    print("| Party | Peak, MB | With a small model, MB | The rest, in models | Forecast, MB |")
    print("|---|---|---|---|---|")
    for party in ("site", "aggregator", "fetch", "verify"):
        peak, forecast = peaks[party], needs.get(party, needs["reader"])["memory"]
        cells = f"{peak / 1e6:,.0f} | {idle[party] / 1e6:,.0f} | {(peak - idle[party]) / size:.2f}"
        print(f"| {party} | {cells} | {forecast / 1e6:,.0f} |")
    forecast = needs["aggregator"]["disk"]
    print(f"\nThe aggregator's disk: {disk / 1e6:,.0f} MB, of a forecast {forecast / 1e6:,.0f} MB")
    print(f"From the start of the processes until the sites had the last model: {seconds:.0f} s")
