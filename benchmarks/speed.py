"""secagg beside its peers, in one run: one thread, kernels warm, the best of a few repeats."""

import argparse
import os
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import peers
from rounds import random_updates, timed_round

import secagg

SLICE = 2**18  # of values, on which the encrypted peers are timed
PLAIN, ROBUST, F = 10, 20, 4


def best(repeats, measure):
    runs = [measure() for _ in range(repeats)]
    return {key: min(run[key] for run in runs) for key in runs[0]}


def ours(updates, engine, **options):
    seconds, result = timed_round(updates, engine, **options)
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
        "decrypt": ns["key holder"],
        "bytes": result.upload_bytes / values,
        "servers": sum(ns.values()) - ns["clients"],
        "round": sum(ns.values()),
    }


def whole(updates, **options):
    return peers.timed(lambda: secagg.aggregate(updates, **options))[0] / len(updates[0])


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
    parser.add_argument("--repeats", type=int, default=3)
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
    for engine in ("native", "seal"):
        for warm in (None, rule):
            secagg.aggregate(random_updates(11, 10), rule=warm, engine=engine)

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
    costs["secagg, seal"] = seal = ours(plain, "seal")
    costs["secagg, native"] = native = best(repeats, lambda: ours(plain, "native"))
    robust = best(repeats, lambda: ours(updates, "native", rule=rule))
    krum = min(peers.flower_multi_krum(updates, F)[0] for _ in range(repeats))
    product = min(peers.lazy_inner_product(piece) for _ in range(repeats))

    print(
        f"{options.values:,} values; TenSEAL and OpenFHE on {SLICE:,}, and scaled. "
        "Times in ns a value.\n"
    )
    print(
        "| | Encrypt and serialise | Load and add | Decrypt | Bytes a value "
        "|\n|---|---|---|---|---|"
    )
    for name, cost in (costs | {"secagg, native, Multi-Krum": robust}).items():
        cells = (
            f"{cost[key]:,.1f}" if key in cost else ""
            for key in ("encrypt", "add", "decrypt", "bytes")
        )
        print(f"| {name} | {' | '.join(cells)} |")

    stock = costs["stock TenSEAL"]
    stock_round = PLAIN * (stock["encrypt"] + stock["add"]) + stock["decrypt"]
    lazy_round = (
        ROBUST * (stock["encrypt"] + stock["add"])
        + ROBUST * (ROBUST + 1) / 2 * product
        + stock["decrypt"]
    )
    print("\n| Work | secagg | Peer | Times as fast | Target | |\n|---|---|---|---|---|---|")
    for work, own, peer, target in [
        ("Client, `native`, against stock TenSEAL", native["encrypt"], stock["encrypt"], 40),
        ("Client, `native`, against Flower's masking", native["encrypt"], masking["encrypt"], 1),
        ("Client, `seal`, against stock TenSEAL", seal["encrypt"], stock["encrypt"], 2),
        ("Aggregator, one plain upload taken in and added", native["add"], stock["add"], 12),
        (f"Plain round of {PLAIN}, `native`", native["round"], stock_round, 25),
        (f"Plain round of {PLAIN}, `seal`", seal["round"], stock_round, 2),
        (f"Multi-Krum round of {ROBUST}, against lazy TenSEAL", robust["round"], lazy_round, 20),
        ("Its two servers, against Flower's plaintext Multi-Krum", robust["servers"], krum, 0.2),
    ]:
        verdict = "met" if peer / own >= target else "missed"
        print(
            f"| {work} | {own:,.1f} | {peer:,.0f} | {peer / own:.3g} | {target} | {verdict} |",
            flush=True,
        )

    print("\n| `aggregate()` | One thread | Two | Gain |\n|---|---|---|---|")
    for name, given, count, settings in [
        ("Plain, no options", plain, repeats, {}),
        ("Plain, `native`", plain, repeats, {"engine": "native"}),
        ("Plain, `seal`", plain, 1, {"engine": "seal"}),
        (
            "Multi-Krum, `native`, which spools to disk if large",
            updates,
            1,
            {"engine": "native", "rule": rule},
        ),
    ]:
        one, two = (min(whole(given, threads=t, **settings) for _ in range(count)) for t in (1, 2))
        print(f"| {name} | {one:,.0f} | {two:,.0f} | {one / two:.2f} |", flush=True)
    draw(costs, options.chart)
    print(f"\nThe chart is in {options.chart}")


if __name__ == "__main__":
    main()
