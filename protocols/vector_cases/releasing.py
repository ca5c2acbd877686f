"""Section 7: a release, as a client verifies it. As in `asking`, each client's key is zero."""

import math
import struct

import numpy as np
from reference import release
from reference.fields import flags
from reference.messages import RANGES, UPLOAD, sign
from reference.primitives import log, pack
from reference.ring import N

from .asking import remainders
from .ranges import SINGLE
from .rounds import (
    ALONE,
    AUTOMATIC,
    CLIENTS,
    MEAN,
    ROBUST,
    SERVER,
    STATED,
    SUITE,
    THREE,
    Round,
    W,
    edit,
    tensors,
)
from .statements import NORM, ONE, ranges_of, referring
from .suite import OTHER, patch, step

ROLE, FALSE = "client", "false-result"
PAIR = {0: 1, 1: 1}  # the sample counts of the listed clients, by client index


def linear_sum(r, rows=(), degrees=PAIR, *, hashed=None, key=0, check=(), commitment=None):
    """Return a sum whose segments begin with these rows of numbers, and then are 0.

    The first client has signed the hash of those or of the rows `hashed`, and the others zeros.
    Each transformed value of the sum of the keys is `key`.
    """
    params, signed = r.params, {}
    for client, degree in degrees.items():
        own = r.hashed(hashed or rows, check) if not signed else r.hashed()
        signed[client] = (commitment or r.commitment(client, degree, hashed=own)) + own
        commitment = None
    data = flags(degrees, params.n) + b"".join(signed.values()) + pack(np.full((params.r, N), key))
    for segment, row in zip(params.checked(), [check, *rows, *[()] * 9], strict=False):
        data += r.numbers(segment, row, segment.w + log(params.n))
    return data


def robust_sum(r, rows, weights, *, hashed=None, key=0, width=40, clients=(0, 1)):
    """The same in a robust round, where `weights` has each key's W and scale.

    The first client has signed the hash of the rows `hashed`, which are its m.
    """
    params, hashes = r.params, [r.hashed(hashed or rows), *[r.hashed()] * (len(clients) - 1)]
    data = flags(clients, params.n)
    data += b"".join(bytes(each) + struct.pack("<d", scale) for each, scale in weights)
    data += b"".join(r.commitment(i, hashed=x) + x for i, x in zip(clients, hashes, strict=True))
    data += pack(np.full((params.keys * params.R, 3, N), key))
    for segment, row in zip(params.segments, rows, strict=True):
        y = np.zeros(segment.ciphertexts * N, int)
        y[: len(row)] = row
        data += bytes([width]) + (release.signed_rows(y, width) if width else b"")
    return data


def under(r, degrees, levels, widths=()):
    """Return the round at the stage of these ranges, and their message."""
    chosen = ranges_of(r, degrees, levels, widths)
    return r.staged(r.whole.under(chosen)), sign(SERVER, RANGES, chosen.body, r.whole.id)


def series(r, *bodies, ranges=b""):
    return release.series(SERVER, r.whole.id, ranges, bodies)


def case(r, label, name, data, outcome=FALSE, ranges=b""):
    """`outcome` is an error code, or the values."""
    expect = {"code" if isinstance(outcome, str) else "values": outcome}
    bodies = data if isinstance(data, list) else [data]
    r.add(label, name, ROLE, step("release", *series(r, *bodies, ranges=ranges), **expect))


def parts():
    """Under the reducer median, the values are in the release as they are."""
    whole = Round(**ALONE | NORM | {"reducer": 1})
    (r, ranges), values = under(whole, {0: 1, 1: 1, 2: 1}, [128]), {"w": [0.5, -2]}

    def listing(*clients, signers=None):
        commitments = b"".join(map(r.commitment, signers or clients))
        return flags(clients, 4) + commitments + struct.pack("<2f", 0.5, -2)

    good = series(r, data := listing(0, 2), ranges=ranges)
    other = {
        "part, body cut in a field": ("E9", "missing"),
        "part, byte after the body": ("V1", "malformed"),
    }
    faults = [
        (other[name][0], name, bad, other[name][1]) if name in other else (label, name, bad, code)
        for label, name, bad, code in SUITE.series_faults(*good)
    ]
    r.refuse_each(ROLE, [], step("release", *good, values=values), faults)
    for label, name, bodies, outcome in [
        ("V1", "parts that are cut inside fields", [data[:1], data[1:-3], data[-3:]], values),
        ("V1", "an empty part", [data[:9], b"", data[9:]], "malformed"),
        ("E8", "a part after the last field", [data, b"\0"], "order"),
        ("F3", "a listing's flag of 2", patch(data, 1, b"\2"), "malformed"),
        ("V2", "one client, under a reducer", listing(0), FALSE),
        ("V2", "a client that the ranges do not count", listing(0, 3), FALSE),
        ("V3", "another client's commitment", listing(0, 2, signers=(0, 1)), FALSE),
    ]:
        case(r, label, name, bodies, outcome, ranges)
    case(r, "F1", "a release without its ranges", data, "truncated")
    case(r, "G6", "a release with a level of 0", data, "malformed", under(r, PAIR, [0])[1])
    case(r, "V3", "an upload under other ranges", data, FALSE, under(r, {0: 1, 2: 1}, [128])[1])


def linear():
    """Two of four clients are listed, so a Y of 15·2^17 stands for 1."""
    r, rows = Round(**ALONE, tensors=[W]), [[15 * 2**16, -(15 * 2**18)]]
    good, values = linear_sum(r, rows), {"w": [0.5, -2]}
    commitment = r.commitment(0, hashed=r.hashed(rows))
    wrapped = [[rows[0][0] + 2**29, rows[0][1]]]
    case(r, "V6", "a linear sum", good, values)
    case(r, "V1", "a head with a body", good, "malformed", b"\0")
    case(r, "E9", "a sum without its last byte", good[:-1], "missing")
    for label, name, data in [
        ("V2", "one client", linear_sum(r, rows, {0: 1})),
        (
            "V3",
            "a hash that is not the signed one",
            linear_sum(r, rows, commitment=r.commitment(0)),
        ),
        ("V5", "a wrong sum of keys", linear_sum(r, rows, key=1)),
        ("V5", "a key check of ten steps", linear_sum(r, check=[10])),
        ("V5", "padding of two steps", linear_sum(r, [[0, 0, 2]])),
        ("V5", "a sum above the limit", linear_sum(r, [[15 * 2**23 + 1]])),
        ("V6", "one step more", linear_sum(r, [[15 * 2**16 + 1, rows[0][1]]], hashed=rows)),
        ("V6", "a listed client is left out", linear_sum(r, hashed=rows)),
        ("V6", "the same modulo 2^w", linear_sum(r, wrapped, hashed=rows)),
    ]:
        case(r, label, name, data)
    for name, bad in {
        "that is not signed": commitment[:-64] + bytes(64),
        "of another round": edit(commitment, round=OTHER),
        "of another subject": edit(commitment, subject=UPLOAD),
        "of another client": edit(commitment, key=CLIENTS[2]),
        "with a degree not allowed": r.commitment(0, 2, hashed=r.hashed(rows)),
    }.items():
        case(r, "V3", f"a commitment {name}", linear_sum(r, rows, commitment=bad))
    x = Round(**ALONE | STATED, tensors=[W])
    case(x, "V4", "a client dominates", linear_sum(x, (), {0: 1, 1: 21}))
    x = Round(**ALONE, tensors=[W], quorum=3)
    case(x, "V4", "below the quorum", linear_sum(x))
    x = Round(**ALONE | STATED, tensors=[W], quorum=3)
    data = linear_sum(x, (), {0: 21, 1: 21, 2: 1})
    case(x, "V4", "dominance goes by min_clients, and not by the quorum", data, {"w": [0, 0]})
    x = Round(**ALONE, tensors=[W], bits=6, degrees=[1, 1, 1, 25])
    case(x, "V5", "6 bits, without 25 samples of 28", linear_sum(x))
    x = Round(**ALONE, mode=1, tensors=[(b"w", 0, 0, 0, (1,)), (b"x", 4, 3, 1, ())])
    wider = linear_sum(x, [[15 * 2**23], remainders(x, 1, 2 << 20)])
    case(x, "V5", "a sum has wider dtypes", wider, {"w": [128], "x": [2]})
    case(x, "V5", "off the grid of group 1", linear_sum(x, [[], [0, 2]]))


def ranged():
    """The clients have stated the level 128, for which the width is 27."""
    whole, rows = Round(**ALONE | STATED | AUTOMATIC | tensors((*SINGLE, 257))), [[15 * 2**21]]
    stating = whole.staged(whole.params.stating())
    stated, values = linear_sum(stating, [ONE]), {"0": [0.5] + [0] * 256}
    for label, name, first, chosen, degrees, outcome in [
        ("V7", "ranges that follow", stated, (PAIR, [128], [27]), PAIR, values),
        ("V7", "a higher level", stated, (PAIR, [129], [27]), PAIR, FALSE),
        ("V7", "a lower width", stated, (PAIR, [128], [26]), PAIR, FALSE),
        ("V7", "a client that has not stated", stated, (PAIR | {2: 1}, [128], [27]), PAIR, FALSE),
        ("V7", "another sample count", stated, (PAIR, [128], [27]), {0: 1, 1: 2}, FALSE),
        ("V2", "an upload without a statement", stated, (PAIR, [128], [27]), {0: 1, 2: 1}, FALSE),
        (
            "V6",
            "statements that are not the signed ones",
            linear_sum(stating, [[0, *ONE]], hashed=[ONE]),
            (PAIR, [129], [27]),
            PAIR,
            FALSE,
        ),
    ]:
        r, ranges = under(whole, *chosen)
        case(r, label, name, first + linear_sum(r, rows, degrees), outcome, ranges)
    three = PAIR | {2: 1}
    r, ranges = under(whole, three, [128], [27])
    data = linear_sum(stating, [ONE], three) + linear_sum(r, [[50]])
    case(r, "V5", "within 50 times the noise, without a client", data, FALSE, ranges)


def robust():
    """Client 0 has sent (3, −4), in steps of 256 / 2^36, and the others zeros."""
    r, m, mean = Round(**ALONE | ROBUST), [[3 << 28, -4 << 28]], [([1, 1], 0.5)]
    double, values = [[6 << 28, -8 << 28]], {"w": [1.5, -2]}
    for label, name, data, outcome in [
        ("V6", "unequal weights", robust_sum(r, double, [([2, 1], 0.25)], hashed=m), values),
        ("V6", "other weights than stated", robust_sum(r, double, mean, hashed=m), FALSE),
        ("V6", "one more in y", robust_sum(r, [[*m[0], 1]], mean, hashed=m), FALSE),
        ("V6", "a wrong robust sum of keys", robust_sum(r, m, mean, key=1), FALSE),
        ("V8", "a weight under half", robust_sum(r, m, [([1, 3], 0.25)]), FALSE),
        ("V8", "no positive weight", robust_sum(r, m, [([0, 0], 0.25)]), FALSE),
        ("V8", "a total of 64", robust_sum(r, m, [([1, 1], 32)]), {"w": [96, -128]}),
        *(
            ("V8", f"a scale of {scale}", robust_sum(r, m, [([1, 1], scale)]), FALSE)
            for scale in (0, -0.5, 32.04, 1e308, math.nan)
        ),
        ("V9", "58 bits", robust_sum(r, m, mean, width=58), values),
        ("V9", "1 bit", robust_sum(r, [[]], mean, width=1), {"w": [0, 0]}),
        *(("V9", f"{w} bits", robust_sum(r, m, mean, width=w), "malformed") for w in (0, 59)),
    ]:
        case(r, label, name, data, outcome)
    r = Round(**ALONE | ROBUST | THREE | {"keys": 2, "tensors": [W, MEAN]})
    rows, options = [*m, [2**32]], {"clients": range(4)}
    weights = [([1, 1, 0, 1], 0.5), ([1, 0, 1, 1], 0.25)]
    values = values | {"x.running_mean": [math.sinh(0.25)]}
    case(r, "V6", "two keys", robust_sum(r, rows, weights, **options), values)
    data = robust_sum(r, [*m, [2**33]], weights, hashed=rows, **options)
    case(r, "V6", "another y under the second key", data)
    data = robust_sum(r, rows, [weights[0], ([1, 0, 0, 1], 0.5)], **options)
    case(r, "V8", "too few weights under the second key", data)
    data = robust_sum(r, rows, [weights[0]] * 2, **options)
    case(r, "V8", "a listed client without a weight", data)
    r = referring(1, 2, **ROBUST | {"tensors": [W]})
    case(r, "V6", "a reference", robust_sum(r, m, mean), {"w": [2.5, 0]})


SECTIONS = parts, linear, ranged, robust
