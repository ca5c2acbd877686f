"""Measure peak resident memory: of each role with distilgpt2, and of 1,000 robust clients.

This reads /proc, so it needs Linux.
"""

import multiprocessing
import tempfile
import time
from functools import partial
from itertools import chain
from pathlib import Path

from huggingface_hub import hf_hub_download
from rounds import random_updates
from safetensors.numpy import load_file

import secagg
from secagg import rules

SPAWN = multiprocessing.get_context("spawn")


def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def distilgpt2():
    state = load_file(hf_hub_download("distilbert/distilgpt2", "model.safetensors"))
    return {name: array for name, array in state.items() if not name.endswith(".attn.bias")}


def send(pipe, messages):
    for message in messages:
        pipe.send_bytes(message)
    pipe.send_bytes(b"")


def received(pipe):
    return iter(pipe.recv_bytes, b"")


def ask(pipe, request):
    send(pipe, request)
    return received(pipe)


def party(role, pipes, folder, rule, report):
    """Play one role in this process. `role` is "aggregator", "client" or a key holder's index."""
    server, *others = (secagg.Identity.load(path) for path in sorted(Path(folder).glob("*.key")))
    sites, holders = others[:3], others[3:]
    roster, publics = [site.public for site in sites], [holder.public for holder in holders]
    is_holder = isinstance(role, int)
    reference = None if is_holder else secagg.Weights(distilgpt2())
    model = distilgpt2() if role == "client" else {}
    for array in model.values():
        array *= 1.01  # in place, since the allocator would keep what a copy leaves free
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak that loading has caused
    options = {"key_holders": publics, "reference": reference, "rule": rule}
    if role == "aggregator":
        to_client, *to_holders = pipes
        aggregator = secagg.Aggregator(server, roster=roster, spool=folder, **options)
        for pipe in to_holders:
            pipe.send_bytes(aggregator.proposal)
        aggregator.open([pipe.recv_bytes() for pipe in to_holders])
        to_client.send_bytes(aggregator.announcement)
        asks = {
            holder: partial(ask, pipe) for holder, pipe in zip(publics, to_holders, strict=True)
        }
        for segment in received(to_client):
            aggregator.receive(segment)
        to_client.send_bytes(aggregator.settle(asks))
        for segment in received(to_client):
            aggregator.receive(segment)
        aggregator.finish(asks)
        for pipe in to_holders:
            pipe.send_bytes(b"")
    elif role == "client":
        announcement = pipes[0].recv_bytes()
        # Each `Client` is made anew, so that the process holds one client's copy at a time.
        client = partial(
            secagg.Client, announcement=announcement, aggregator=server.public, **options
        )
        send(pipes[0], chain.from_iterable(client(site).statement(model) for site in sites))
        ranges = pipes[0].recv_bytes()
        uploads = (client(site).upload(model, ranges=ranges) for site in sites)
        send(pipes[0], chain.from_iterable(uploads))
    else:
        parties = {"aggregator": server.public, "roster": roster, "key_holders": publics}
        holder = secagg.KeyHolder(holders[role], pipes[0].recv_bytes(), **parties)
        pipes[0].send_bytes(holder.offer)
        while head := pipes[0].recv_bytes():
            send(pipes[0], holder.answer(chain([head], received(pipes[0]))))
    report.put((role, peak() - (0 if is_holder else 2 * 4 * reference.layout.size / 1e6)))


def roles(rule):
    """Return the peak MB of a client, the aggregator and a key holder.

    The first two exclude two copies of the model: the reference, and the update or the result.
    """
    names, report = ["client", *range(4)], SPAWN.SimpleQueue()
    near, far = zip(*(SPAWN.Pipe() for _ in names), strict=True)
    pipes = {"aggregator": near} | {name: [end] for name, end in zip(names, far, strict=True)}
    with tempfile.TemporaryDirectory() as folder:
        for number in range(3 + len(names)):
            secagg.Identity.generate().save(Path(folder, f"{number}.key"))
        processes = [
            SPAWN.Process(target=party, args=(*role, folder, rule, report))
            for role in pipes.items()
        ]
        for process in processes:
            process.start()
        for end in (*near, *far):
            end.close()
        for process in processes:
            process.join()
    assert not any(process.exitcode for process in processes)
    peaks = dict(report.get() for _ in processes)
    return peaks.pop("client"), peaks.pop("aggregator"), max(peaks.values())


def crowd():
    updates, start = random_updates(1000, 25_000), time.perf_counter()
    result = secagg.aggregate(updates, rule=rules.MultiKrum(100), key_holders=4)
    assert len(result.selected) == 900
    spent = time.perf_counter() - start
    print(f"\nMulti-Krum, 1,000 clients, all roles in one process: {peak():,.0f} MB, {spent:.0f} s")


if __name__ == "__main__":
    print("| Round | Client | Aggregator | Key holder |\n|---|---|---|---|")
    for rule in (None, rules.GeometricMedian()):
        cells = " | ".join(f"{each:.0f}" for each in roles(rule))
        print(f"| {'Robust' if rule else 'Linear'} | {cells} |", flush=True)
    crowd()
