"""Fuzz every parser with atheris, under a memory cap: python fuzz/run.py [SECONDS_EACH] [TARGET...]

It needs `pip install atheris`. The corpus and any findings go to out/fuzz/.
"""

import os
import sys
from pathlib import Path

import atheris

OUT = Path(__file__).parents[1] / "out" / "fuzz"
MEMORY_MB = 2048
# Numba cannot compile instrumented functions. The modules left out are kernels, and parse nothing.
KERNELS = (
    "arithmetic asymmetric compiler discrete dots floats hashing modular ntt packing products "
    "randomness rounded samplers shamir simd symmetric unrounded"
)

with atheris.instrument_imports(
    include=["secagg"], exclude=[f"secagg.ring.{m}" for m in KERNELS.split()]
):
    import targets


def fuzz(name, seconds):
    function, seeds = targets.TARGETS[name]
    (corpus := OUT / name).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = {
        "max_total_time": seconds,
        "rss_limit_mb": MEMORY_MB,
        "timeout": 20,
        "max_len": 2 * max(map(len, seeds)),
        "artifact_prefix": f"{OUT}/{name}-",
        "verbosity": 0,
        "print_final_stats": 1,
    }
    atheris.Setup(
        [name, str(corpus), *(f"-{key}={value}" for key, value in flags.items())], function
    )
    atheris.Fuzz()


if __name__ == "__main__":
    seconds, failed = int(sys.argv[1]) if sys.argv[1:] else 40, []
    for name in sys.argv[2:] or targets.TARGETS:
        print(f"== {name}", flush=True)
        if (child := os.fork()) == 0:  # libFuzzer ends its process
            fuzz(name, seconds)
        if os.waitpid(child, 0)[1]:
            failed.append(name)
    sys.exit(f"findings in: {', '.join(failed)}" if failed else 0)
