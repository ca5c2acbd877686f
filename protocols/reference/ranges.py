"""Section 12: levels, statements, and the ranges that the aggregator makes of them."""

import math
import struct
from collections import namedtuple

import numpy as np

from . import encoding
from .fields import Reader, flags, need, read_flags
from .layout import PARAMETER, numbers
from .messages import RANGES, envelope
from .parameters import LEVELS
from .primitives import uniform

Ranges = namedtuple("Ranges", "clients total levels widths body")


def level(size):
    if not size:
        return 0
    fraction, exponent = math.frexp(size)
    return max(1, 128 + exponent - (fraction == 0.5))


def levels_of(params, model, reference):
    """Return the levels that a client states for this update."""
    if params.robust:
        changes = (encoding.changes(x, model, reference) for x in params.groups[0])
        return [level(1.5 * math.hypot(*map(np.linalg.norm, changes)))]
    levels = []
    for tensor in params.stated:
        change, place = encoding.peaks(tensor, model, reference)
        room = place / 2 if params.blurs and place > change / 2**9 else 0
        levels.append(min(level(change + room), LEVELS if tensor.kind == PARAMETER else 1))
    return levels


def statement(params, levels, random):
    """Return the y of a linear round's statement."""
    reached = (np.arange(LEVELS) < np.c_[levels]).ravel()
    return uniform(reached.size, random) * reached * 2.0 ** params.segments[0].w


def highest(params, Y, nu):
    """Return the levels of [G12], from the decrypted sum of the statements."""
    rows = (abs(Y) > nu).reshape(-1, LEVELS) * np.arange(1, LEVELS + 1)
    pairs = zip(params.stated, rows.max(axis=1).tolist(), strict=True)
    return [top if tensor.kind == PARAMETER else min(top, 1) for tensor, top in pairs]


def make(params, degrees, levels, widths=()):
    """`degrees` maps the clients that count to their sample counts."""
    total = sum(degrees.values())
    body = flags(degrees, params.n) + struct.pack("<Q", total) + bytes(levels) + bytes(widths)
    return Ranges(sorted(degrees), total, levels, widths, body)


def for_linear(params, degrees, levels, reference):
    """Choose the widths that the specification requires."""
    counts, widths, widest = sorted(degrees.values()), [], params.served(params.r)
    worst = params.quorum * sum(counts) / sum(counts[: params.quorum])
    for tensor, own in zip(params.stated, levels, strict=True):
        if not own or tensor.kind != PARAMETER:
            widths.append(0)
            continue
        old = abs(numbers(reference, tensor.name).astype(float)) if reference else np.zeros(1)
        old = old[np.isfinite(old)].max(initial=0)
        magnitude = max(level(old), own - 1) if old else own
        promised = max((53 if params.is_double(tensor) else 24) - magnitude + own, 14)
        enough = (
            w
            for w in range(6, widest)
            if 2.001 * params.rounding(w) * worst <= params.amplitude(w, len(counts)) / 2**promised
        )
        widths.append(params.bits or next(enough, widest))
    return make(params, degrees, levels, widths)


def for_robust(params, stated):
    """Choose the limit that the specification recommends. `stated` maps clients to levels."""
    lowest = min(filter(None, stated.values()), default=1)
    most = sorted(max(x, lowest) for x in stated.values())[len(stated) // 2] + 8
    usual = {client: x for client, x in stated.items() if x <= most}
    return make(params, {i: params.degrees[i] for i in usual}, [max(1, *usual.values())])


def read(params, data):
    """Return the ranges in a message, checked up to [G7]."""
    m, count = envelope(data, [RANGES], [params.aggregator], params.id), len(params.stated)
    with Reader(m.body) as r:
        clients, total = read_flags(r, params.n), r.uint(8)
        levels, widths = list(r.take(1 if params.robust else count)), list(r.take(count))
    most = sum(params.degrees[client] for client in clients)
    least = len(clients) if params.declared else most
    need(len(clients) >= params.quorum and least <= total <= most, "malformed", "G5")
    need(not params.robust or levels[0], "malformed", "G6")
    for tensor, own, w in zip(params.stated, levels, widths, strict=False):
        need(own <= (LEVELS if tensor.kind == PARAMETER else 1), "malformed", "G6")
        if own and tensor.kind == PARAMETER:
            need(6 <= w <= params.served(params.r), "malformed", "G6")
            need(params.amplitude(w, len(clients)) > 0, "malformed", "G6")
            need(params.bits in (0, w), "policy", "G7")
        else:
            need(w == 0, "malformed", "G6")
    return Ranges(clients, total, levels, widths, m.body)
