"""Measure the robust rules.

`table` prints each rule's accuracy under the worst strength of each attack, and logs every run to
standard error. `limit` counts how often a robust round rejects an honest update whose norm is
exactly at the limit.
"""

import argparse
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import secagg

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import byzantine

STRENGTHS = {
    "sign-flip": [-10, 1.5, 10],
    "gaussian": [0.001, 1],
    "alie": [-1.5, 1, 1.5, 3],
    "ipm": [-2, 0.5, 2, 10],
}
MAJORITY = byzantine.CLIENTS // 2 + 1  # a federation's default min_clients
BUCKETS = {"trimmed-mean": 2, "bulyan": 1}  # twenty clients are too few for buckets of three


class Run(NamedTuple):
    accuracy: float  # 0 if the model has diverged
    refused: int  # rounds that released nothing, and so left the model as it was
    is_even: bool  # whether a min_clients of MAJORITY would have changed no round


@cache
def arrays(data):
    return byzantine.DATA[data][0]()


def plaintext_step(updates, options):
    """Return a round's result without encryption, and its coefficients.

    A rule without buckets sees only inner products. So it gets twenty short vectors that have the
    same ones as the updates, which is much faster.
    """
    exact = updates.astype(float)
    squares, axes = np.linalg.eigh(exact @ exact.T)
    short = list(axes * np.sqrt(squares.clip(0)))
    coefficients = secagg.aggregate(short, plaintext=True, **options).coefficients
    return (coefficients @ exact).astype(np.float32), coefficients


@cache
def run(data, encrypted, rule, min_clients, attack, strength, seed):
    if min_clients == MAJORITY and not encrypted:
        usual = run(data, encrypted, rule, 2, attack, strength, seed)
        if usual.is_even:
            return usual
    options = byzantine.RULES[rule] | {"min_clients": min_clients, "threads": 1}
    protection = {"key_holders": byzantine.KEY_HOLDERS} if encrypted else {"plaintext": True}
    refused, is_even = 0, True

    def combine(updates):
        nonlocal refused, is_even
        try:
            if encrypted or rule == "mean" or rule in BUCKETS:
                return secagg.aggregate(list(updates), **options, **protection).weights.unboxed()
            step, coefficients = plaintext_step(updates, options)
        except secagg.errors.RoundError:
            refused, is_even = refused + 1, False
            return np.zeros_like(updates[0])
        is_even &= coefficients.max() < 2 * np.sort(coefficients)[-MAJORITY]
        return step

    _, rounds, rate = byzantine.DATA[data]
    try:
        *_, model = byzantine.descend(arrays(data), combine, attack, strength, rounds, rate, seed)
        accuracy = byzantine.accuracy(model, arrays(data))
    except (secagg.errors.RangeError, np.linalg.LinAlgError):
        accuracy = 0
    print(
        f"{rule}, min_clients {min_clients}, {attack} at {strength}, seed {seed}: "
        f"{accuracy:.1f}%, {refused} rounds refused",
        file=sys.stderr,
    )
    return Run(accuracy, refused, is_even)


def worst(options, rule, min_clients, attack):
    """Find the attack's worst strength with the first seed, and describe it over all seeds."""
    setting = options.data, options.encrypted, rule, min_clients, attack
    strengths = (options.strength or STRENGTHS[attack]) if attack in STRENGTHS else [None]
    strength = min(strengths, key=lambda each: run(*setting, each, options.seeds[0]).accuracy)
    scores, refused, _ = zip(*(run(*setting, strength, s) for s in options.seeds), strict=True)
    cell = f"{np.mean(scores):.1f}" if all(scores) else "diverges"
    if all(scores) and np.ptp(scores) > 3:
        cell += f" ({min(scores):.0f}–{max(scores):.0f})"
    if strength is not None:
        cell += f" at {strength:g}".replace("-", "−")
    return cell + f", {np.mean(refused):.0f} rounds refused" * any(refused)


def table(options):
    torch.set_num_threads(1)
    print("| Rule | `min_clients` |", " | ".join(options.attack), "|")
    print("|---|---|" + "---|" * len(options.attack))
    for rule in options.rule:
        sizes = options.min_clients or ([BUCKETS[rule]] if rule in BUCKETS else [2, MAJORITY])
        rows = {}
        for min_clients in sizes:
            cells = " | ".join(worst(options, rule, min_clients, each) for each in options.attack)
            rows.setdefault(cells, []).append(str(min_clients))
        for cells, alike in rows.items():
            print(f"| {rule} | {' or '.join(alike)} | {cells} |", flush=True)


def limit(options):
    rejected = 0
    for seed in range(options.rounds):
        x = np.random.default_rng(seed).normal(size=(5, 5000))
        x[1, 1:], x[2] = 0, 1  # one update is a single spike, and one is constant
        x = (256 * x / np.linalg.norm(x, axis=1, keepdims=True)).astype(np.float32)
        result = secagg.aggregate(list(x), rule=secagg.rules.GeometricMedian(), max_norm=256)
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
    command.add_argument("--strength", type=float, nargs="+", help="in place of each attack's own")
    command.add_argument("--min-clients", type=int, nargs="+")
    command.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    command.add_argument("--encrypted", action="store_true")
    command.set_defaults(run=table)
    command = commands.add_parser("limit")
    command.add_argument("--rounds", type=int, default=1000)
    command.set_defaults(run=limit)
    chosen = parser.parse_args()
    chosen.run(chosen)
