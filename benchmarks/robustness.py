"""Measure the robust rules.

`table` prints each rule's accuracy under each attack. `limit` counts how often a robust round
rejects an honest update whose norm is exactly at the limit.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch

import secagg

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import byzantine


def final(arrays, data, rule, attack, seed, plaintext):
    _, rounds, rate = byzantine.DATA[data]
    return list(byzantine.train(arrays, rule, attack, rounds, rate, seed, plaintext))[-1]


def table(options):
    torch.set_num_threads(1)
    arrays = byzantine.DATA[options.data][0]()
    print("| Rule |", " | ".join(options.attack), "|\n|---|" + "---|" * len(options.attack))
    for rule in options.rule:
        cells = []
        for attack in options.attack:
            run = arrays, options.data, rule, attack
            scores = [final(*run, seed, not options.encrypted) for seed in options.seeds]
            spread = f" ({min(scores):.0f}–{max(scores):.0f})" if np.ptp(scores) > 3 else ""
            cells.append("diverges" if np.isnan(scores).any() else f"{np.mean(scores):.1f}{spread}")
        print(f"| {rule} |", " | ".join(cells), "|", flush=True)


def limit(options):
    rejected = 0
    for seed in range(options.rounds):
        x = np.random.default_rng(seed).normal(size=(5, 5000))
        x[1, 1:], x[2] = 0, 1  # one update is a single spike, and one is constant
        x = (256 * x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32)
        result = secagg.aggregate(list(x), rule=secagg.rules.GeometricMedian(), key_holders=4)
        rejected += len(result.rejected)
    print(f"{rejected} of {5 * options.rounds:,} updates at the limit were rejected")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("table")
    command.add_argument("--data", choices=byzantine.DATA, default="fashion")
    command.add_argument(
        "--rule", choices=byzantine.RULES, nargs="+", default=list(byzantine.RULES)
    )
    command.add_argument(
        "--attack", choices=byzantine.ATTACKS, nargs="+", default=list(byzantine.ATTACKS)
    )
    command.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    command.add_argument("--encrypted", action="store_true")
    command.set_defaults(run=table)
    command = commands.add_parser("limit")
    command.add_argument("--rounds", type=int, default=1000)
    command.set_defaults(run=limit)
    chosen = parser.parse_args()
    chosen.run(chosen)
