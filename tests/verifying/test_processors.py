"""Sites on different processors compute the same bits. This file is the other site too."""

import hashlib
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import secagg
from secagg import roles, rules
from secagg.rules import optimisers

ROUNDS = [
    {},
    {"bits": 12},
    {"bound": 20.0},
    {"privacy": secagg.Privacy(clip_norm=500.0, noise_multiplier=0.01)},
    {"rule": rules.MultiKrum(1)},
]


def digests(rounds):
    """Verify each round, take three steps of each optimiser with its result, and hash all that."""
    for announcement, aggregator, release, start in rounds:
        announced = roles.Announcement.verified(announcement, aggregator)
        computed = [mean := roles.verified_result(announced, release, start, None)]
        for name in ("momentum", "adam", "yogi"):
            model, state = secagg.Weights(start), None
            for _ in range(3):
                model, state = optimisers.parse(name).step(model, mean, state)
            computed += [model, state]
        yield hashlib.sha256(b"".join(w[n].tobytes() for w in computed for n in w)).hexdigest()


@pytest.mark.long
@pytest.mark.system
def test_a_processor_without_vector_extensions_gets_the_same_bits(rng, tmp_path):
    from support import Parties, batchnorm_like, perturbed

    start = batchnorm_like(rng, 30_000) | {"double": rng.normal(size=3000)}
    start["half"] = rng.normal(size=3000).astype(np.float16)
    sent, rounds = [perturbed(start, rng) for _ in range(5)], []
    for options in ROUNDS:
        (parties := Parties(start, 5, 3, reference=start, **options).send(sent)).finish()
        aggregator = parties.aggregator
        rounds.append((aggregator.announcement, parties.server.public, aggregator.release(), start))
    plain = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_CACHE_DIR": str(tmp_path),
        "NPY_DISABLE_CPU_FEATURES": " ".join(np.show_config("dicts")["SIMD Extensions"]["found"]),
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX2,-FMA",
    }
    command, data = [sys.executable, __file__], pickle.dumps(rounds)
    theirs = subprocess.check_output(command, input=data, env=os.environ | plain)
    assert theirs.decode().split() == list(digests(rounds))


if __name__ == "__main__":
    print(*digests(pickle.load(sys.stdin.buffer)))
