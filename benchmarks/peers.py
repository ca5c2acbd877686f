"""Times the other libraries, each on one thread. Times are in nanoseconds a value."""

import json
import os
import subprocess
import time
from pathlib import Path

import numpy as np
import tenseal as ts

os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")

SETTINGS = {
    "stock TenSEAL": (8192, [60, 40, 40, 60], ts.ENCRYPTION_TYPE.ASYMMETRIC),
    "TenSEAL as in NVFlare": (8192, [60, 40, 40], ts.ENCRYPTION_TYPE.SYMMETRIC),
    "lean TenSEAL": (4096, [60, 49], ts.ENCRYPTION_TYPE.ASYMMETRIC),
}


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return (time.perf_counter() - start) * 1e9, result


def context_of(name):
    degree, bits, kind = SETTINGS[name]
    context = ts.context(
        ts.SCHEME_TYPE.CKKS, degree, coeff_mod_bit_sizes=bits, encryption_type=kind, n_threads=1
    )
    context.global_scale = 2**40
    return context, degree // 2


def tenseal(name, values):
    context, slots = context_of(name)
    pieces = np.split(values, range(slots, len(values), slots))
    encrypt, sent = timed(lambda: [ts.ckks_vector(context, piece).serialize() for piece in pieces])
    totals = [ts.ckks_vector_from(context, data) for data in sent]
    add, _ = timed(
        lambda: [t.add_(ts.ckks_vector_from(context, d)) for t, d in zip(totals, sent, strict=True)]
    )
    summed = [total.serialize() for total in totals]
    decrypt, result = timed(
        lambda: [ts.ckks_vector_from(context, data).decrypt() for data in summed]
    )
    np.testing.assert_allclose(np.concatenate(result), 2 * values, atol=1e-4)
    figures = {"encrypt": encrypt, "add": add, "decrypt": decrypt, "bytes": sum(map(len, sent))}
    return {key: figure / len(values) for key, figure in figures.items()}


def lazy_inner_product(values):
    """Time the encrypted inner product of one pair of updates, computed as cheaply as possible.

    It does not relinearise, rescale or rotate, since those are needed only once at the end.
    """
    context, slots = context_of("stock TenSEAL")
    context.auto_relin = context.auto_rescale = False
    first, *rest = (
        ts.ckks_vector(context, piece) for piece in np.split(values, len(values) // slots)
    )
    total = first * first
    cost, _ = timed(lambda: [total.add_(x * y) for x, y in zip(rest, rest[::-1], strict=True)])
    return cost / (len(rest) * slots)


def flower_masking(values, neighbours=9):
    """Time what SecAgg+'s client does to its update, with Flower's own functions and defaults."""
    from flwr.common import ndarray_to_bytes
    from flwr.common.secure_aggregation import ndarrays_arithmetic as arithmetic
    from flwr.common.secure_aggregation.quantization import quantize
    from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen

    def mask():
        arrays = quantize(arithmetic.parameters_multiply([values], 0.5), 8.0, 2**22)
        for _ in range(1 + neighbours):
            arrays = arithmetic.parameters_addition(
                arrays, pseudo_rand_gen(os.urandom(32), 2**32, [values.shape])
            )
        return ndarray_to_bytes(arithmetic.parameters_mod(arrays, 2**32)[0])

    cost, sent = timed(mask)
    return {"encrypt": cost / len(values), "bytes": len(sent) / len(values)}


def flower_multi_krum(updates, f):
    from flwr.server.strategy.aggregate import aggregate_krum

    cost, [result] = timed(
        aggregate_krum, [([update], 1) for update in updates], f, len(updates) - f
    )
    return cost / len(result), result


def openfhe(python):
    """Time OpenFHE in the interpreter `python`, or return None if it does not run there.

    Each of OpenFHE's wheels is built for one Python, which may not be the one that runs secagg.
    """
    script = Path(__file__).with_name("peer_openfhe.py")
    done = subprocess.run(
        [python, script], capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    return json.loads(done.stdout) if done.returncode == 0 else None
