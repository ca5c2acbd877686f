"""Print the BKZ block sizes in security.md, for the primal attack by the 2016 estimate.

An attack with m samples works once σ·√β ≤ δ^(2β - d - 1)·vol^(1/d), where d = n + m + 1. The secret
is scaled to the error's size. A uniform secret is no easier than one drawn like the error.

A collision of the hash takes d numbers within ±2^w. It counts as found once BKZ reaches a vector of
the length 2^w·√d, even though such a vector has larger entries too.
"""

import math

import numpy as np

N = 4096
SEAL_ERROR = 10.5**0.5


Case = tuple[int, int, float, float]  # n, the bits of Q, and the error's and the secret's deviation
# What is left of a robust error, given a sum with equal weights, or with 255 and 254.
EQUAL, UNEQUAL = 2**10 / math.hypot(1, 1), 2**10 / math.hypot(255, 254)
SEALS_LIMIT = N, 109, 3.2, (2 / 3) ** 0.5


def log_delta_of(beta: int) -> float:
    root = (math.pi * beta) ** (1 / beta) * beta / (2 * math.pi * math.e)
    return math.log(root) / (2 * (beta - 1))


def collision_block_size(bits: int, width: int) -> int:
    d = np.arange(N + 1, 16 * N)
    for beta in range(50, 2 * N):
        log_entry = d * log_delta_of(beta) + N * bits * math.log(2) / d - np.log(d) / 2
        if log_entry.min() <= width * math.log(2):
            return beta
    raise ValueError("no block size is enough")


def block_size(n: int, bits: int, error: float, secret: float) -> int:
    samples = np.arange(1, 3 * n)
    d = n + samples + 1
    log_volume = samples * bits * math.log(2) + n * math.log(error / secret)
    for beta in range(50, 2 * n):
        log_delta = log_delta_of(beta)
        if math.log(error * beta**0.5) <= ((2 * beta - d - 1) * log_delta + log_volume / d).max():
            return beta
    raise ValueError("no block size is enough")


def uniform(bits: int, error: float, n: int = N) -> Case:
    return n, bits, error, error


def after_leak(rank: int, entries: int, error: float) -> Case:
    """Return the problem that is left after a query has leaked so many entries.

    Each entry's 87 bits buy whole coefficients of e, and each of those removes one dimension.
    """
    entropy = math.log2(error * math.sqrt(2 * math.pi * math.e))
    return uniform(87, error, int(rank * N - 87 * entries / entropy))


if __name__ == "__main__":
    for name, case in {
        "SEAL's limit for 128 bits, with its ternary key": SEALS_LIMIT,
        "Linear, one prime": uniform(29, SEAL_ERROR / 2**0.5),
        "Linear, two primes": uniform(58, SEAL_ERROR / 2**0.5),
        "Linear, three primes": uniform(87, SEAL_ERROR / 2**0.5),
        "Robust upload, or u; equal weights": uniform(87, EQUAL),
        "The same; any weights": uniform(87, UNEQUAL),
        "Pairs of 32 clients; any weights": after_leak(1, 32 + 1, UNEQUAL),
        "Pairs of 198, at rank 2; any weights": after_leak(2, 198 + 1, UNEQUAL),
        "Pairs of 1,024, at rank 7; any weights": after_leak(7, 1024 + 1, UNEQUAL),
        "A linear hash, to whoever has the key": uniform(87, (63 / 12 / 2) ** 0.5, 2 * N),
    }.items():
        print(f"| {name} | {case[0]:,} | {case[1]} | {case[2]:.3g} | {block_size(*case)} |")
    for name, (bits, width) in {
        "Linear, one prime": (29, 25),
        "Linear, two primes": (58, 54),
        "Linear, three primes": (87, 83),
        "Robust": (87, 58),
    }.items():
        print(f"| {name} | {bits} | {width} | {collision_block_size(bits, width)} |")
