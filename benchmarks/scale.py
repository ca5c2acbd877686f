"""Measure start-up, upload sizes, growth, a key holder's work, and a real model.

The arguments name the parts to run: startup, sizes, growth, holder and resnet. Without any, all
run.
"""

import subprocess
import sys
import tempfile
import time

import numpy as np
from huggingface_hub import hf_hub_download
from rounds import fine_tuned, random_updates, timed_round
from safetensors.numpy import load_file

import secagg
from secagg import rules


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def startup():
    for rule in ("None", "secagg.rules.GeometricMedian()"):
        command = [
            sys.executable,
            "-c",
            f"import secagg; secagg.aggregate([[1.0], [2.0], [3.0]], rule={rule}, key_holders=3)",
        ]
        best = min(seconds(lambda c=command: subprocess.run(c, check=True)) for _ in range(4))
        print(f"A new process to its first result, rule={rule}: {best:.2f} s")


def sizes(values=4_000_000):
    tuned, near = fine_tuned(5, values)
    whole, stated = random_updates(10, values), {"max_degree": 1_000_000}
    privacy = {"privacy": secagg.Privacy(clip_norm=30, noise_multiplier=1), "min_clients": 10}
    uneven, even = list(range(1000, 11_000, 1000)), list(range(1000, 2000, 100))
    print("| Round | Bytes a value |\n|---|---|")
    for name, updates, options in [
        ("Fine-tuning, 5 sites with 1,000 to 1,400 samples", tuned, near),
        ("The same with 40 to 12,000", tuned, near | {"counts": [40, 250, 800, 3000, 12_000]}),
        ("Whole values, 10 sites with 1,000 to 1,900 samples", whole, stated | {"counts": even}),
        ("The same with 1,000 to 10,000", whole, stated | {"counts": uneven}),
        ("The same with `bits=8`", whole, stated | {"counts": uneven, "bits": 8}),
        ("The same with `bound=64`", whole, stated | {"counts": uneven, "bound": 64}),
        ("Private, 10 sites", whole, privacy),
        ("Robust", whole, {"rule": rules.GeometricMedian()}),
    ]:
        size = timed_round(updates, **options)[1].upload_bytes / values
        print(f"| {name} | {size:.2f} |", flush=True)


def growth():
    print("| Round | Clients | Values | Seconds | ns a value and client |\n|---|---|---|---|---|")
    for rule, sizes in [
        (None, [(10, 4e6), (10, 4e7), (10, 1e6), (100, 1e6), (1000, 1e6)]),
        (rules.NormClip(), [(10, 1e6), (100, 1e6)]),
        (rules.MultiKrum(1), [(10, 4e6), (10, 4e7), (10, 1e6), (100, 1e6), (1000, 1e5)]),
    ]:
        timed_round(random_updates(5, 10), rule=rule)
        for clients, values in sizes:
            updates = random_updates(2, int(values)) * (clients // 2)
            with tempfile.TemporaryDirectory() as folder:
                spent = timed_round(updates, rule=rule, spool=folder)[0].total()
            name, each = type(rule).__name__ if rule else "Linear", spent * 1e9 / values / clients
            print(
                f"| {name} | {clients:,} | {values:,.0f} | {spent:.2f} | {each:.0f} |", flush=True
            )


def holder():
    print("| Round | Values | Busiest key holder, bytes | Each, ms |\n|---|---|---|---|")
    for rule in (None, rules.GeometricMedian()):
        for values in (1, 82_000_000):
            updates, runs = random_updates(3, values), []
            for _ in range(3):
                with tempfile.TemporaryDirectory() as folder:
                    spent, _, traffic = timed_round(updates, rule=rule, spool=folder)
                runs.append(1000 * spent["key holders"] / 4)
            name = "Robust" if rule else "Linear"
            print(f"| {name} | {values:,} | {traffic:,} | {min(runs):.1f} |", flush=True)


def resnet18():
    return load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def perturbed(state, seed):
    rng = np.random.default_rng(seed)

    def nudged(name, value):
        if value.dtype.kind == "i":
            return value + rng.integers(100)
        noise = rng.standard_normal(value.shape, np.float32) / 100
        return value * np.exp(noise) if name.endswith("running_var") else value + noise

    return {name: nudged(name, value) for name, value in state.items()}


def resnet():
    state = resnet18()
    updates = [perturbed(state, seed) for seed in range(10)]
    robust = {"rule": rules.MultiKrum(2), "reference": state}
    print(
        "| Round | Seconds | Largest error | `error_bound` | Bytes a value |\n|---|---|---|---|---|"
    )
    for name, options in {"Linear": {}, "Multi-Krum": robust}.items():
        start, result = time.perf_counter(), secagg.aggregate(updates, key_holders=4, **options)
        spent, layout, error = time.perf_counter() - start, result.weights.layout, 0
        for tensor in layout.values():
            stacked = np.array([update[tensor.name] for update in updates], float)
            exact = (
                np.average(stacked, 0, result.coefficients) if result.groups else stacked.mean(0)
            )
            if tensor.kind == "parameter":
                error = max(error, np.abs(result.weights[tensor.name] - exact).max())
            elif not result.groups:
                exact = np.rint(exact) if tensor.kind == "integer" else exact
                np.testing.assert_allclose(
                    result.weights[tensor.name], exact, rtol=1e-7, atol=2e-10
                )
        assert not result.rejected
        size = result.upload_bytes / layout.size
        print(
            f"| {name} | {spent:.1f} | {error:.2e} | {result.error_bound:.2e} | {size:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (startup, sizes, growth, holder, resnet)}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print(flush=True)
