"""The BKZ block sizes in security-2.md: the primal attack, by the 2016 estimate.

An attack with m samples works once σ·√β ≤ δ^(2β - d - 1)·vol^(1/d), where d = N + m + 1. The secret
is scaled to the error's size. A uniform secret is no easier than one drawn like the error.
"""

import math

import numpy as np

N = 4096
SEAL_ERROR = 10.5**0.5


def block_size(bits: float, error: float, secret: float | None = None) -> int:
    samples = np.arange(1, 3 * N)
    d = N + samples + 1
    log_volume = samples * bits * math.log(2) + N * math.log(error / (secret or error))
    for beta in range(50, 2 * N):
        root = (math.pi * beta) ** (1 / beta) * beta / (2 * math.pi * math.e)
        log_delta = math.log(root) / (2 * (beta - 1))
        if math.log(error * beta**0.5) <= ((2 * beta - d - 1) * log_delta + log_volume / d).max():
            return beta
    raise ValueError("no block size is enough")


CASES = {
    "SEAL's limit for 128 bits": (109, 3.2, (2 / 3) ** 0.5),
    "Plain, two primes, given the sum of two errors": (58, SEAL_ERROR / 2**0.5),
    "Plain, three primes, given the sum of two errors": (87, SEAL_ERROR / 2**0.5),
    "Robust upload, or u": (87, 2**10),
    "The same, given a sum with weights of 255 and 1": (87, 2**10 / math.hypot(255, 1)),
}

if __name__ == "__main__":
    for name, case in CASES.items():
        print(f"| {name} | {case[0]} | {case[1]:.4g} | {block_size(*case)} |")
