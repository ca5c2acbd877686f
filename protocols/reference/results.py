"""Section 7: from a decrypted sum to the result. The aggregator and a verifier both do this."""

from itertools import accumulate, pairwise

import numpy as np

from . import encoding, ranges
from .fields import need
from .layout import DTYPES, INTEGER, RUNNING_VARIANCE
from .parameters import TOTAL

BFLOAT16_MAX = 255 * 2.0**120


def decrypted(params, b, s, clients):
    """Return each segment's Y and ν. `b` has the key check's Σb, and then each segment's."""
    pairs = zip(params.checked(), b, strict=True)
    Y, nu = encoding.decrypt(params, *next(pairs), s, clients)
    need((abs(Y) <= 4 * clients + nu).all(), "round", "D5")
    return [encoding.decrypt(params, *pair, s, clients) for pair in pairs]


def linear_ranges(params, parts, degrees, reference):
    """Return the ranges that follow from the statements. `degrees` is by client index."""
    levels = ranges.highest(params, np.concatenate([Y for Y, _ in parts]), parts[0][1])
    return ranges.for_linear(params, degrees, levels, reference)


def is_swamped(params, degrees):
    """Return whether these sample counts fail the first part of [G10]."""
    if not (params.bits and params.sizes[0]):
        return False
    w = params.segments[0].w
    nu = params.rounding(w) * len(degrees)
    return 2 * nu * params.S > params.amplitude(w, params.n0) * sum(degrees)


def linear_changes(params, parts, degrees):
    """Return each group's changes, and the bound on the noise in each."""
    groups, clear = [[np.zeros((2, 0))] for _ in params.groups], []
    for x, (Y, nu) in zip(params.segments, parts, strict=True):
        groups[x.group].append(encoding.decode(params, x, Y, nu, degrees))
        clear.append(abs(Y) > (min(nu, (3 * len(degrees)) ** 0.5) if params.bits else 50 * nu))
    if params.stage and len(degrees) < params.n0:
        ends = accumulate((x.size for x in params.groups[0]), initial=0)
        clear = np.concatenate(clear)
        need(all(clear[a:b].any() for a, b in pairwise(ends)), "round", "G10")
    return [np.concatenate(each, axis=1) for each in groups]


def robust_changes(params, key, y, W, scale):
    """Return one group's z, and the bound on the noise in each."""
    unit, c = params.norms[key] / 2**36, np.array(W) * scale
    z = y[: params.sizes[key]].astype(float) * scale * unit
    return z, np.full(len(z), (8.1 * 2**10 * np.linalg.norm(c) + 0.51 * c.sum()) * unit)


def statistic(params, tensor, z, reference):
    """Invert the robust encoding of a running statistic."""
    x0 = encoding.old(tensor, reference)
    if tensor.kind != RUNNING_VARIANCE:
        return x0 + encoding.deviation(params, tensor, reference) * np.sinh(z)
    x0 = x0 if reference else 1
    return x0 + (x0 + encoding.EPSILON) * np.expm1(z)


def values(params, groups, reference):
    """Return each tensor's values in float64. Noise alone moves nothing."""
    found = {x.name: encoding.old(x, reference) for x in params.stored}
    for group, (changes, noises) in enumerate(groups):
        at = 0
        for tensor in params.groups[group]:
            x0, own = found[tensor.name], slice(at, at := at + tensor.size)
            change, noise = changes[own], noises[own]
            x = x0 + change
            if params.robust and group:
                x = statistic(params, tensor, change * (abs(change) > noise), reference)
            elif not (params.bits or params.noise):
                x[abs(x) <= noise + abs(x0) / 2**50] = 0
                x = np.where((abs(change) <= noise) | np.isinf(x0), x0, x)
            found[tensor.name] = x
    return found


def stored(params):
    """Return the result's stored tensors."""
    if params.mode != TOTAL:
        return params.stored
    return [x._replace(dtype=8 if x.kind == INTEGER else max(x.dtype, 2)) for x in params.stored]


def rounded(tensor, x):
    """Return the bytes of these values, clamped and rounded to the tensor's dtype."""
    dtype = DTYPES[tensor.dtype]
    x = np.maximum(x, 0) if tensor.kind == RUNNING_VARIANCE else x
    if tensor.kind == INTEGER:
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.array([min(max(round(v), low), high) for v in x.tolist()], dtype).tobytes()
    most = BFLOAT16_MAX if tensor.dtype == 1 else float(np.finfo(dtype).max)
    x = np.where(np.isinf(x), x, np.clip(x, -most, most))
    if tensor.dtype != 1:
        return x.astype(dtype).tobytes()
    place = 2.0 ** (np.maximum(np.frexp(x)[1], -125) - 8)
    return ((np.rint(x / place) * place).astype("<f4").view("<u4") >> 16).astype(dtype).tobytes()


def model(params, values):
    return {x.name: (x.dtype, rounded(x, values[x.name])) for x in stored(params)}
