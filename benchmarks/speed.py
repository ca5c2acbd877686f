"""secagg beside its peers, in one run: one thread, kernels warm, the best of a few repeats."""

import argparse
import os
import sys
from functools import partial
from itertools import product
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import peers
from rounds import random_updates, timed_round

import secagg

SLICE = 2**18  # of values, on which the encrypted peers are timed
PLAIN, ROBUST, F, HOLDERS = 10, 20, 4, 4


def best(repeats, measure):
    runs = [measure() for _ in range(repeats)]
    return {key: min(run[key] for run in runs) for key in runs[0]}


def ours(updates, key_holders, engine="native", **options):
    seconds, result, _ = timed_round(updates, key_holders, engine, **options)
    values, n = len(updates[0]), len(updates)
    exact = sum(
        share * update.astype(float)
        for share, update in zip(result.coefficients, updates, strict=True)
    )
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
    """Seconds for `aggregate()` on one thread and on two, which take turns."""
    return best(
        repeats,
        lambda: {
            threads: peers.timed(partial(secagg.aggregate, updates, threads=threads, **options))[0]
            / 1e9
            for threads in (1, 2)
        },
    )


def verdicts(title, rows):
    """A row has the work, our figure, the one to compare it with, and the least ratio."""
    print(f"\n| {title} | secagg | Against | Ratio | Target | |\n|---|---|---|---|---|---|")
    for work, own, peer, target in rows:
        verdict = "met" if peer / own >= target else "missed"
        cells = work, f"{own:,.1f}", f"{peer:,.1f}", f"{peer / own:.3g}", f"{target:.3g}", verdict
        print(f"| {' | '.join(cells)} |", flush=True)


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
    plain = updates[:PLAIN]
    for holders, engine, warm in product((None, HOLDERS), ("native", "seal"), (None, rule)):
        secagg.aggregate(random_updates(11, 10), rule=warm, engine=engine, key_holders=holders)

    costs = {
        name: best(repeats, lambda name=name: peers.tenseal(name, piece)) for name in peers.SETTINGS
    }
    if peers.openfhe(options.openfhe):
        costs["OpenFHE"] = best(repeats, lambda: peers.openfhe(options.openfhe))
    else:
        print(
            "OpenFHE is left out: it does not import. Set OPENFHE_PYTHON to a Python that has it.\n"
        )
    costs["Flower SecAgg+ masking"] = masking = best(
        repeats, lambda: peers.flower_masking(updates[0])
    )
    costs["secagg 1, seal"] = seal = ours(plain, None, "seal")
    costs["secagg 1"] = first = best(repeats, lambda: ours(plain, None))
    costs["secagg 2, seal"] = ours(plain, HOLDERS, "seal")
    costs["secagg 2"] = second = best(repeats, lambda: ours(plain, HOLDERS))
    first_robust = best(repeats, lambda: ours(updates, None, rule=rule))
    robust = best(repeats, lambda: ours(updates, HOLDERS, rule=rule))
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
    robust_costs = {"secagg 1, Multi-Krum": first_robust, "secagg 2, Multi-Krum": robust}
    for name, cost in (costs | robust_costs).items():
        cells = (
            f"{cost[key]:,.1f}" if key in cost else ""
            for key in ("encrypt", "add", "decrypt", "bytes")
        )
        print(f"| {name} | {' | '.join(cells)} |")

    stock = costs["stock TenSEAL"]
    stock_round = PLAIN * (stock["encrypt"] + stock["add"]) + stock["decrypt"]
    lazy_round = (
        ROBUST * (stock["encrypt"] + stock["add"])
        + ROBUST * (ROBUST + 1) / 2 * pair
        + stock["decrypt"]
    )
    small = whole(random_updates(ROBUST, 25_000), 2 * repeats, rule=rule, key_holders=HOLDERS)
    threaded = {
        "Protocol 2, plain": whole(plain, 2 * repeats, key_holders=HOLDERS),
        "Protocol 2, Multi-Krum": whole(updates, 2, key_holders=HOLDERS, rule=rule),
        "Protocol 1, plain": whole(plain, 2),
        "Protocol 1, Multi-Krum": whole(updates, 1, rule=rule),
    }
    one, two = (1000 * seconds for seconds in threaded["Protocol 2, plain"].values())
    verdicts(
        "Protocol 2",
        [
            ("Plain upload, against 4 bytes a value", second["bytes"], 4, 1),
            ("Robust upload, against 11", robust["bytes"], 11, 1),
            ("Client, against stock TenSEAL", second["encrypt"], stock["encrypt"], 100),
            ("Aggregator, one plain upload taken in and added", second["add"], stock["add"], 20),
            (f"Plain round of {PLAIN}", second["round"], stock_round, 70),
            (
                f"Multi-Krum round of {ROBUST}, against lazy TenSEAL",
                robust["round"],
                lazy_round,
                40,
            ),
            ("Its servers, against Flower's plaintext Multi-Krum", robust["servers"], krum, 1 / 3),
            (f"Multi-Krum, {ROBUST} × 25,000 values, against 200 ms", 1000 * small[1], 200, 1),
            ("Plain `aggregate()` in ms, two threads against one", two, one, 1.6),
        ],
    )
    verdicts(
        "Protocol 1",
        [
            ("Client, against stock TenSEAL", first["encrypt"], stock["encrypt"], 40),
            ("Client, against Flower's masking", first["encrypt"], masking["encrypt"], 1),
            ("Client, `seal`, against stock TenSEAL", seal["encrypt"], stock["encrypt"], 2),
            ("Aggregator, one plain upload taken in and added", first["add"], stock["add"], 12),
            (f"Plain round of {PLAIN}", first["round"], stock_round, 25),
            (f"Plain round of {PLAIN}, `seal`", seal["round"], stock_round, 2),
            ("Multi-Krum round, against lazy TenSEAL", first_robust["round"], lazy_round, 20),
            ("Its servers, against Flower's Multi-Krum", first_robust["servers"], krum, 0.2),
        ],
    )
    print("\n| `aggregate()`, in seconds | One thread | Two | Gain |\n|---|---|---|---|")
    for name, times in threaded.items():
        print(f"| {name} | {times[1]:.2f} | {times[2]:.2f} | {times[1] / times[2]:.2f} |")
    draw(costs, options.chart)
    print(f"\nThe chart is in {options.chart}")


if __name__ == "__main__":
    main()
