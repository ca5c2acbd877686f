"""Section 6: the sums that have been served on a topic, and whom they expose together.

A served sum is its name's bytes, and its pairs of an identity and a weight in ascending order.
Python then orders such sums as [R4] does.
"""

import math
import struct
from itertools import pairwise

from .fields import ZERO, blob, need
from .parameters import TOTAL
from .primitives import D, H

LINEAR, BY_KEY = b"linear", (b"parameters", b"statistics")


def topic(params, reference):
    """Return the topic that a client with this reference, or with None, computes."""
    if params.noise:
        return ZERO
    if params.mode == TOTAL:
        return D("statistics", params.aggregator)
    if reference is None:
        return ZERO
    return D("topic", b"".join(sorted({H(reference[x.name][1]) for x in params.stored})))


def served(params, key, weights):
    """Return one of this round's sums. `weights` maps client indices to positive weights."""
    pairs = sorted((params.roster[client], weight) for client, weight in weights.items())
    return BY_KEY[key] if params.robust else LINEAR, tuple(pairs)


def sums_field(sums):
    data = struct.pack("<I", len(sums))
    for name, pairs in sums:
        data += blob(name) + struct.pack("<I", len(pairs))
        data += b"".join(struct.pack("<32sQ", *pair) for pair in pairs)
    return data


def read_sums(r):
    sums = []
    for _ in range(r.uint(4)):
        name = r.take(r.uint(4))
        need(name.decode(errors="ignore").encode() == name, "malformed", "R4")
        pairs = tuple((r.take(32), r.uint(8)) for _ in range(r.uint(4)))
        ascending = all(a < b for (a, _), (b, _) in pairwise(pairs))
        need(pairs and ascending and all(weight for _, weight in pairs), "malformed", "R4")
        sums.append((name, pairs))
    need(all(a < b for a, b in pairwise(sums)), "malformed", "R4")
    return set(sums)


def classes(sums):
    by_column, rows = {}, [dict(pairs) for _, pairs in sums]
    for client in set().union(*rows):
        column = [weights.get(client, 0) for weights in rows]
        divisor = math.gcd(*column)
        by_column.setdefault(tuple(x // divisor for x in column), set()).add(client)
    return by_column.values()


def is_even(weights, least):
    return sum(2 * weight >= max(weights) for weight in weights) >= least


def is_hidden(params, members, sums):
    b = min(params.min_clients, 3)
    return all(
        params.is_cohort(weights, b) if name == LINEAR else is_even(weights, b)
        for name, pairs in sums
        if (weights := [weight for client, weight in pairs if client in members])
    )


def exposed(params, earlier, own):
    """Return the clients that [S8] finds, for a request with these earlier sums and its own."""
    found = set()
    for key_name in BY_KEY:
        before, now = ({x for x in sums if x[0] in (LINEAR, key_name)} for sums in (earlier, own))
        if before and now:
            sums = before | now
            found.update(*(x for x in classes(sums) if not is_hidden(params, x, sums)))
    return found - params.waived()
