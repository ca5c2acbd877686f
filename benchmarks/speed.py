"""Time secagg beside other libraries in one run, and print the tables of docs/performance.md.

Each figure is the best of a few repeats, with the kernels already compiled. All run on one thread,
except in the last table.
"""

import argparse
import os
import sys
from functools import partial
from itertools import product
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import peers
from rounds import fine_tuned, random_updates, timed_round

import secagg

SLICE = 2**18  # how many values TenSEAL and OpenFHE are timed on
LINEAR, ROBUST = 10, 20  # the clients in each kind of round
F, HOLDERS = 4, 4  # the bad clients that Multi-Krum allows for, and the key holders
SMALL = 25_000  # the values of the small rounds


def best(repeats, measure):
    runs = [measure() for _ in range(repeats)]
    return {key: min(run[key] for run in runs) for key in runs[0]}


def ours(updates, engine="native", **options):
    """Run a round and check its result. Return its costs, in nanoseconds or bytes a value."""
    seconds, result, _ = timed_round(updates, HOLDERS, engine, **options)
    values, n = len(updates[0]), len(updates)
    exact = sum(
        share * update.astype(float)
        for share, update in zip(result.coefficients, updates, strict=True)
    )
    if result.epsilon is None:
        assert np.abs(result.weights.unboxed() - exact).max() <= result.error_bound
    ns = {party: spent * 1e9 / values for party, spent in seconds.items()}
    return {
        "encrypt": ns["clients"] / n,
        "add": (ns["intake"] + ns["aggregator"]) / n,
        "decrypt": ns["key holders"],
        "bytes": result.upload_bytes / values,
        "servers": sum(ns.values()) - ns["clients"],
        "round": sum(ns.values()),
    }


def whole(updates, repeats, **options):
    """Return the seconds of `aggregate()` on one thread and on two, timed alternately."""
    aggregate = partial(secagg.aggregate, updates, key_holders=HOLDERS, **options)
    return best(
        repeats,
        lambda: {
            threads: peers.timed(partial(aggregate, threads=threads))[0] / 1e9 for threads in (1, 2)
        },
    )


def compare(rows):
    """Print rows of the work, secagg's time, the other library, and that library's time."""
    print("\n| Work | secagg | Compared with | Its time | Ratio |\n|---|---|---|---|---|")
    for work, own, peer, theirs in rows:
        print(f"| {work} | {own:,.1f} | {peer} | {theirs:,.1f} | {theirs / own:.3g} |", flush=True)


def draw(costs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3), layout="constrained")
    names = sorted(costs, key=lambda name: costs[name]["encrypt"], reverse=True)
    colours = ["tab:blue" if "secagg" in name else "silver" for name in names]
    titles = {"encrypt": "client: ns a value", "bytes": "upload: bytes a value"}
    for axes, key in zip(figure.subplots(1, 2, sharey=True), titles, strict=True):
        axes.bar_label(
            axes.barh(names, [costs[n][key] for n in names], color=colours),
            fmt="{:,.1f}" if key == "bytes" else "{:,.0f}",
            padding=3,
        )
        axes.set(title=titles[key], xticks=[])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--values", type=int, default=4_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", type=Path, default=Path("speed.png"))
    parser.add_argument(
        "--openfhe",
        default=os.environ.get("OPENFHE_PYTHON", sys.executable),
        help="a Python that has openfhe",
    )
    options = parser.parse_args()
    repeats, rule = options.repeats, secagg.rules.MultiKrum(F)
    updates, [piece] = random_updates(ROBUST, options.values), random_updates(1, SLICE)
    linear = updates[:LINEAR]
    for engine, warm in product(("native", "seal"), (None, rule)):
        secagg.aggregate(random_updates(11, 10), rule=warm, engine=engine, key_holders=HOLDERS)

    costs = {
        name: best(repeats, lambda name=name: peers.tenseal(name, piece)) for name in peers.SETTINGS
    }
    if peers.openfhe(options.openfhe):
        costs["OpenFHE"] = best(repeats, lambda: peers.openfhe(options.openfhe))
    else:
        print(
            "OpenFHE is left out: it does not import. Set OPENFHE_PYTHON to a Python that has it.\n"
        )
    costs["Flower SecAgg+ masking"] = best(repeats, lambda: peers.flower_masking(updates[0]))
    costs["secagg, seal"] = ours(linear, "seal")
    costs["secagg, whole values"] = plain = best(repeats, lambda: ours(linear))
    tuned, stated = fine_tuned(LINEAR, options.values)
    costs["secagg, fine-tuning"] = tuning = best(repeats, lambda: ours(tuned, **stated))
    privacy = {"privacy": secagg.Privacy(clip_norm=30, noise_multiplier=1), "min_clients": LINEAR}
    private = best(repeats, lambda: ours(linear, **privacy))
    robust = best(repeats, lambda: ours(updates, rule=rule))
    krum = min(peers.flower_multi_krum(updates, F)[0] for _ in range(repeats))
    pair = min(peers.lazy_inner_product(piece) for _ in range(repeats))

    print(
        f"{options.values:,} values; TenSEAL and OpenFHE on {SLICE:,}, and scaled. "
        "Times in ns a value.\n"
    )
    print(
        "| | Encrypt and serialise | Load and add | Decrypt, or key holders | Bytes a value "
        "|\n|---|---|---|---|---|"
    )
    for name, cost in (costs | {"secagg, private": private, "secagg, Multi-Krum": robust}).items():
        cells = (
            f"{cost[key]:,.1f}" if key in cost else ""
            for key in ("encrypt", "add", "decrypt", "bytes")
        )
        print(f"| {name} | {' | '.join(cells)} |")

    stock = costs["stock TenSEAL"]
    stock_round = LINEAR * (stock["encrypt"] + stock["add"]) + stock["decrypt"]
    lazy_round = (
        ROBUST * (stock["encrypt"] + stock["add"])
        + ROBUST * (ROBUST + 1) / 2 * pair
        + stock["decrypt"]
    )
    compare(
        [
            (f"Fine-tuning round of {LINEAR}", tuning["round"], "stock TenSEAL", stock_round),
            (f"Round of {LINEAR}, whole values", plain["round"], "stock TenSEAL", stock_round),
            (f"Private round of {LINEAR}", private["round"], "that round", plain["round"]),
            (f"Multi-Krum round of {ROBUST}", robust["round"], "lazy TenSEAL", lazy_round),
            (
                "The aggregator's and key holders' part of that",
                robust["servers"],
                "Flower's unencrypted Multi-Krum",
                krum,
            ),
        ]
    )
    small = random_updates(ROBUST, SMALL)
    threaded = {
        f"Linear, {LINEAR} × {options.values:,} values": whole(linear, 2 * repeats),
        f"Multi-Krum, {ROBUST} × {options.values:,} values": whole(updates, 2, rule=rule),
        f"Linear, {ROBUST} × {SMALL:,} values": whole(small, 2 * repeats),
        f"Multi-Krum, {ROBUST} × {SMALL:,} values": whole(small, 2 * repeats, rule=rule),
    }
    print("\n| `aggregate()`, in seconds | One thread | Two | Gain |\n|---|---|---|---|")
    for name, times in threaded.items():
        print(f"| {name} | {times[1]:.3f} | {times[2]:.3f} | {times[1] / times[2]:.2f} |")
    draw(costs, options.chart)
    print(f"\nThe chart is in {options.chart}")


if __name__ == "__main__":
    main()
