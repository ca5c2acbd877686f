"""Sections 7 and 12, for the aggregator: statements, ranges, and the results under those.

As in `asking`, each client's key is zero.
"""

import struct

from reference.client import sealed
from reference.fields import flags
from reference.messages import QUERY, SUM, UPLOAD
from reference.parameters import LEVELS
from reference.ranges import Ranges
from reference.shares import FIELDS

from .asking import REFUSED, ROLE, Closed, linear, numbered, pending, remainders, robust_upload
from .ranges import COUNTS, DOUBLE, NORM, SINGLE, STATISTIC, referred
from .rounds import ALONE, AUTOMATIC, CLIENTS, FRESH, FRESH2, ROBUST, STATED, Round, edit, tensors
from .suite import step

ONE = [0] * 127 + [2]  # a statement of the level 128, which stands for 1


def stating(**changes):
    r = Round(**ALONE | changes)
    return r.staged(r.params.stating())


def referring(*values, **changes):
    """Return a round whose aggregator has a reference with these float32 values."""
    changes, held = referred(*values, **changes)
    r = Round(**changes)
    r.setup |= held
    return r


def ranges_of(r, degrees, levels, widths=()):
    """`degrees` maps the clients that count to their sample counts."""
    total = sum(degrees.values())
    body = flags(degrees, r.params.n) + struct.pack("<Q", total) + bytes(levels) + bytes(widths)
    return Ranges(list(degrees), total, levels, widths, body)


def settled(r, rows, levels, widths, degrees=(1, 1)):
    """Return the round of the uploads. Client 0 has stated these rows, and the others zeros."""
    numbers = [x for row in rows for x in [*row, *[0] * (LEVELS - len(row))]]
    sent = [numbered(r, i, [numbers * (i == 0)], degree=d) for i, d in enumerate(degrees)]
    x = Closed(r, [each for steps in sent for each in steps])
    chosen = ranges_of(r, dict(enumerate(degrees)), levels, widths)
    steps = *x.steps, x.handed(**pending(SUM, x.sum([0]))), x.stating([0], ranges=chosen.body.hex())
    return r.staged(r.whole.under(chosen), *steps)


def norm(r, client, level):
    fields, word = FIELDS.pack(r.params.degrees[client], 0), struct.pack("<Q", level)
    return step("upload", *sealed(r.params, CLIENTS[client], FRESH, fields, [word]), complete=True)


def limited(r, stated, level, rejected=()):
    """Return the robust round of the uploads, after statements of these levels."""
    counted = {i: r.params.degrees[i] for i in range(len(stated)) if i not in rejected}
    chosen = ranges_of(r, counted, [level])
    closed = step("close", ranges=chosen.body.hex(), rejected=[*rejected])
    return r.staged(r.whole.under(chosen), *(norm(r, *x) for x in enumerate(stated)), closed)


def intake():
    r, x = stating(**AUTOMATIC), stating(**NORM)
    then, (message,) = settled(r, [ONE], [128], [27]), norm(x, 0, 128)["messages"]
    for label, name, y, bad, code in [
        ("E6", "the round's own id", r, edit(r.upload(0), round=r.whole.id), "wrong-round"),
        ("E6", "an upload among statements", r, then.upload(0), "wrong-round"),
        ("U2", "a statement's third segment", r, edit(r.upload(0), index=2), "wrong-layout"),
        ("U3", "a statement's degree", r, r.upload(0, degree=2), "degree"),
        ("U5", "an upload's commitment", r, r.upload(0, 1, start=then.commitment(0)), "malformed"),
        ("U2", "a norm's second segment", x, edit(message, index=1), "wrong-layout"),
        (
            "U2",
            "a norm of 9 bytes",
            x,
            edit(message, body=b"\0" + message[114:-64]),
            "wrong-layout",
        ),
        ("G3", "a late statement", then, r.upload(2), "round"),
        ("G3", "before the signature", then, r.upload(2)[:-64] + bytes(64), "round"),
        ("G3", "a late norm", limited(x, [128, 128], 128), norm(x, 2, 1)["messages"][0], "round"),
        (
            "E3",
            "before a late statement",
            then,
            edit(r.upload(2), subject=UPLOAD + 2),
            "unexpected",
        ),
        ("E6", "other ranges", then, settled(r, [[]], [0], [0]).upload(0), "wrong-round"),
        ("G4", "a client that has not stated", then, then.upload(2), "degree"),
    ]:
        y.add(label, name, ROLE, step("upload", bad, code=code))
    whole, closed = r.uploads(0), [*r.uploads(0, 1), step("close")]
    r.add("G1", "a whole statement is replaced", ROLE, *whole, *r.uploads(0, attempt=1))
    other = step("upload", r.upload(0, fresh=FRESH2), code="attempt")
    r.add("U7", "another statement, same attempt", ROLE, *whole, other)
    r.add("U6", "a statement twice", ROLE, *whole, step("upload", r.upload(0), code="duplicate"))
    begun = r.uploads(1, attempt=1)[0]
    r.add("U8", "half a replacement", ROLE, *r.uploads(0, 1), begun, step("close", **REFUSED))
    x.add("U8", "one norm", ROLE, norm(x, 0, 128), step("close", **REFUSED))
    r.add("U1", "while ranging", ROLE, *closed, step("upload", r.upload(2), **REFUSED))
    r.add("T1", "close while ranging", ROLE, *closed, step("close", **REFUSED))
    then = settled(stating(**AUTOMATIC | STATED), [ONE], [128], [27], (3, 5))
    other = step("upload", then.upload(0, degree=5), code="degree")
    then.add("G4", "another sample count", ROLE, other, *then.uploads(0, degree=3))


def levels():
    one = stating(**AUTOMATIC)
    kinds = tensors((*SINGLE, 257), (*DOUBLE, 257), (*STATISTIC, 257), (*COUNTS, 257))
    kinds, summed = stating(**AUTOMATIC | kinds, primes=3), tensors((*SINGLE, 2**14 + 1))
    large, huge = (referring(x, *[0] * 256, limit=0.0) for x in (64, 2**20))
    for name, r, rows, chosen, degrees in [
        ("noise alone", one, [[1, -1] * 100], ([0], [0]), (1, 1)),
        ("the highest beyond the noise", one, [[9, 0, 0, -2, 1]], ([4], [27]), (1, 1)),
        ("the last level", one, [[0] * 199 + [2**33]], ([200], [27]), (1, 1)),
        ("each kind", kinds, [ONE, ONE, ONE, []], ([128, 128, 1, 0], [27, 56, 0, 0]), (1, 1)),
        ("a sum", stating(**AUTOMATIC | summed, mode=1, primes=3), [ONE], ([128], [56]), (1, 1)),
        ("bits", stating(**AUTOMATIC, bits=9), [ONE], ([128], [9]), (1, 1)),
        ("a heavy client", stating(**AUTOMATIC | STATED), [ONE], ([128], [31]), (1, 1, 40)),
        ("a large reference", large.staged(large.params.stating()), [ONE], ([128], [21]), (1, 1)),
        ("a huge reference", huge.staged(huge.params.stating()), [ONE], ([128], [17]), (1, 1)),
    ]:
        settled(r, rows, *chosen, degrees).add("G12", name, ROLE)
    x = linear(one, [0] * LEVELS + [2])
    x.case("D1", "padding of statements", x.handed(), x.stating([0], **REFUSED))
    for label, name, options in [
        ("D5", "the key check of statements", {"check": [10]}),
        ("D6", "a statement's false hash", {"hashed": [ONE]}),
    ]:
        x = linear(one, **options)
        x.case(label, name, x.handed(), x.stating([0], **REFUSED))
    x = Closed(one, one.uploads(0, 1, 2, contents=[bytes(512 * one.params.segments[0].w)]))
    body = ranges_of(one, {0: 1, 2: 1}, [0], [0]).body.hex()
    steps = x.handed(spoiled={0: [1]}), x.stating([0], ranges=body, rejected=[1])
    x.case("G12", "a statement whose share did not open", *steps)

    for name, changes, stated, level, rejected in [
        ("the largest norm", {}, [120, 128, 120], 128, []),
        ("an outlier", {}, [120, 129, 120], 120, [1]),
        ("the higher median", {}, [100, 120, 128, 100], 128, []),
        ("norms of 0", {}, [0, 0, 140], 140, []),
        ("no change at all", {}, [0, 0], 1, []),
        ("a word above 255", {}, [2**64 - 1, 256], 255, []),
    ]:
        limited(stating(**NORM | changes), stated, level, rejected).add("G1", name, ROLE)
    r = stating(**NORM, quorum=3)
    sent = [norm(r, *x) for x in enumerate([120, 129, 120])]
    ended = step("close", **REFUSED), step("upload", *sent[0]["messages"], **REFUSED)
    r.add("G13", "an outlier that the quorum needs", ROLE, *sent, *ended)


def released(r, name, rows, values, degrees=(1, 1), label="D3"):
    """Client 0 sends these numbers in each segment, and the others zeros."""
    sent = [numbered(r, i, rows * (i == 0), degree=d) for i, d in enumerate(degrees)]
    x = Closed(r, [each for steps in sent for each in steps])
    x.case(label, name, x.handed(), x.stating([0], **{"values": values} if values else REFUSED))


def results():
    """At w bits, the amplitude is just under 15·2^(w − 5)."""
    layout = tensors((*SINGLE, 257), (*SINGLE, 257), (*COUNTS, 1), (*SINGLE, 1))
    r = settled(stating(**AUTOMATIC | STATED | layout), [[], ONE], [0, 128], [0, 28], (3, 5, 2))
    rows = [[15 * 2**21, -(15 * 2**20)], remainders(r, 1, 56 << 20), remainders(r, 2, -20 << 120)]
    values = {"0": [0] * 257, "1": [0.3125, -0.15625] + [0] * 255, "2": [7], "3": [-2.5]}
    released(r, "stated counts, and a client that does not upload", rows, values, (3, 5), "G12")
    for name, M, values in ("at", 2**195, {"3": [2**72]}), ("above", 2**195 + 2**160, None):
        released(r, f"{name} the limit of group 2", [[51], [], remainders(r, 2, M)], values, (3, 5))
    released(r, "off the grid of group 2", [[], [], [0] * 8 + [2]], None, (3, 5), "D2")
    released(r, "within 50 times the noise, without a client", [[50, -50]], None, (3, 5), "G10")
    r = settled(stating(**AUTOMATIC | tensors((*SINGLE, 33)), bits=8), [ONE], [128], [8], [1] * 3)
    for Y, values in (1, None), (2, {"0": [3 / 118.497] + [0] * 32}):
        released(r, f"8 bits, {Y} steps, without a client", [[Y]], values, label="G10")
    r = settled(stating(**AUTOMATIC | tensors((*SINGLE, 257))), [[]], [0], [0])
    released(r, "nothing has changed", [], {"0": [0] * 257}, label="D1")
    released(r, "nothing has changed, but the padding", [[2]], None, label="D1")

    r = settled(stating(**AUTOMATIC | tensors((*SINGLE, 33)), bits=8), [ONE], [128], [8])
    values = {"0": [120 / 118.998, 1 / 118.998] + [0] * 31}
    released(r, "8 bits, at the limit and within the noise", [[120, 1]], values)
    released(r, "8 bits, above the limit", [[121]], None)
    r = referring(5, -2.5, -4, limit=15.0 * 2**23)  # a step of the result is 1
    released(r, "a change or a value within the noise", [[1, 2, 2]], {"0": [5, 0, -2]})

    for heavy, expect in (24, {"subject": SUM}), (25, REFUSED):
        r = Round(**ALONE, bits=6, degrees=[1, 1, 1, heavy])
        x = Closed(r, r.uploads(0, 1))
        x.case("G10", f"without {heavy} samples of {heavy + 3}", x.handed(**expect))
    r = settled(stating(**AUTOMATIC | STATED, bits=6), [ONE], [128], [6], (1, 1, 40))
    x = Closed(r, r.uploads(0, 1))
    x.case("G10", "a heavy client states and leaves", x.handed(**REFUSED), x.handed(**REFUSED))


def apart():
    """Two clients send updates with one value each, in steps. The others are zeros."""
    small, wide = ROBUST | tensors((*SINGLE, 64)), ROBUST | tensors((*SINGLE, 2**14 + 1))
    r, own = (
        Round(**ALONE | small),
        limited(stating(**NORM | tensors((*SINGLE, 257))), [131] * 2, 131),
    )
    for name, y, first, second, value in [
        ("as good as equal", r, 2**17, 0, 2**-12),
        ("too near", r, 2**18, 0, None),
        ("far enough apart", r, 2**19, 0, 2**-10),
        ("too near, with a reference", referring(*[0] * 64, **small), 2**18, 0, 2**-11),
        ("large and equal", Round(**ALONE | wide), 2**30, 2**30, None),
        ("too near, under ranges", own, 2**35 + 2**22, 2**35, None),
        ("far enough apart, under ranges", own, 2**35 + 2**23, 2**35, 4 + 2**-11),
        ("equal, and far below the ranges", own, 2**32, 2**32, None),
    ]:
        x = Closed(y, [*robust_upload(y, 0, [first]), *robust_upload(y, 1, [second])])
        expect = {"values": {"0": [value] + [0] * (y.params.sizes[0] - 1)}} if value else REFUSED
        x.case("G11", name, x.handed(subject=QUERY), x.stating([0]), x.stating([0], **expect))


SECTIONS = intake, levels, results, apart
