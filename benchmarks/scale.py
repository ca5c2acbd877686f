"""Small rounds, growth, real models and memory. Name the parts to run; by default, all."""

import multiprocessing
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from rounds import random_updates, timed_round
from safetensors.numpy import load_file

import secagg
from secagg import rules


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def small():
    updates = random_updates(20, 25_000)
    for threads in (1, 2):
        options = {"rule": rules.MultiKrum(4), "threads": threads}
        best = min(seconds(lambda o=options: secagg.aggregate(updates, **o)) for _ in range(8))
        print(f"Multi-Krum, 20 clients, 25,000 values, threads={threads}: {best * 1000:.0f} ms")
    for rule in ("None", "secagg.rules.GeometricMedian()"):
        command = [
            sys.executable,
            "-c",
            f"import secagg; secagg.aggregate([[1.0], [2.0], [3.0]], rule={rule})",
        ]
        best = min(seconds(lambda c=command: subprocess.run(c, check=True)) for _ in range(4))
        print(f"A new process to its first result, rule={rule}: {best:.2f} s")


def growth():
    print("| Round | Clients | Values | Seconds | ns a value and client |\n|---|---|---|---|---|")
    for rule, sizes in [
        (None, [(10, 4e6), (10, 4e7), (10, 1e6), (100, 1e6), (1000, 1e6)]),
        (rules.NormClip(), [(10, 1e6), (100, 1e6)]),
        (rules.MultiKrum(1), [(10, 4e6), (10, 4e7), (10, 1e6), (100, 1e6)]),
    ]:
        timed_round(random_updates(5, 10), rule=rule)
        for clients, values in sizes:
            updates = random_updates(2, int(values)) * (clients // 2)
            with tempfile.TemporaryDirectory() as folder:
                spent = timed_round(updates, rule=rule, spool=folder)[0].total()
            name, each = type(rule).__name__ if rule else "plain", spent * 1e9 / values / clients
            print(
                f"| {name} | {clients:,} | {values:,.0f} | {spent:.1f} | {each:.0f} |", flush=True
            )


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
    print(
        "| Round | Seconds | Largest error | `error_bound` | Bytes a value |\n|---|---|---|---|---|"
    )
    for name, options in {
        "plain, `seal`": {"engine": "seal"},
        "plain, `native`": {},
        "Multi-Krum, `native`": {
            "rule": rules.MultiKrum(2),
            "reference": state,
        },
    }.items():
        start, result = time.perf_counter(), secagg.aggregate(updates, **options)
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


def _party(role, pipes, folder, rule):
    """One role in a process of its own. It reports its peak resident memory, which needs Linux."""
    names = "aggregator", "key holder", *"abc"
    server, holder, *sites = (secagg.Identity.load(Path(folder, name)) for name in names)
    roster = [site.public for site in sites]
    state = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    state = {name: array for name, array in state.items() if not name.endswith(".attn.bias")}
    reference = secagg.Weights(state)
    model = state if role == "client" else None
    del state
    Path("/proc/self/clear_refs").write_text("5")  # loading's own peak does not count

    def send(pipe, messages):
        for message in messages:
            pipe.send_bytes(message)
        pipe.send_bytes(b"")

    def received(pipe):
        return iter(pipe.recv_bytes, b"")

    if role == "aggregator":
        to_holder, to_client = pipes
        aggregator = secagg.Aggregator(
            server,
            key_holder=holder.public,
            roster=roster,
            reference=reference,
            rule=rule,
            spool=folder,
        )
        to_holder.send_bytes(aggregator.proposal)
        aggregator.open(announcement := to_holder.recv_bytes())
        to_client.send_bytes(announcement)
        for _ in sites:
            for segment in received(to_client):
                aggregator.receive(segment)
        aggregator.finish(lambda request: send(to_holder, request) or received(to_holder))
    elif role == "key holder":
        key_holder = secagg.KeyHolder(
            holder,
            pipes[0].recv_bytes(),
            aggregator=server.public,
            roster=roster,
            reference=reference,
        )
        pipes[0].send_bytes(key_holder.announcement)
        while key_holder.phase != "released":
            send(pipes[0], key_holder.answer(received(pipes[0])))
    else:
        announcement = pipes[0].recv_bytes()
        for site in sites:
            client = secagg.Client(
                site, announcement, key_holder=holder.public, reference=reference
            )
            send(pipes[0], client.upload(model))
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    size = 4 * reference.layout.size / 1e6
    own = "model" if model else "result"
    print(
        f"  {role}: {peak - 2 * size:.0f} MB beyond the {own} and the reference, "
        f"of {size:.0f} MB each",
        flush=True,
    )


def memory():
    context = multiprocessing.get_context("spawn")
    for rule in (None, rules.GeometricMedian()):
        print(
            f"distilgpt2, three clients, {rule or 'plain'}; Python and the libraries count too",
            flush=True,
        )
        with tempfile.TemporaryDirectory() as folder:
            for name in ("aggregator", "key holder", *"abc"):
                secagg.Identity.generate().save(Path(folder, name))
            (a, b), (c, d) = context.Pipe(), context.Pipe()
            roles = {"aggregator": [a, c], "key holder": [b], "client": [d]}
            processes = [
                context.Process(target=_party, args=(*role, folder, rule)) for role in roles.items()
            ]
            for process in processes:
                process.start()
            for end in (a, b, c, d):
                end.close()
            for process in processes:
                process.join()


if __name__ == "__main__":
    parts = {part.__name__: part for part in (small, growth, resnet, memory)}
    for name in sys.argv[1:] or parts:
        parts[name]()
        print(flush=True)
