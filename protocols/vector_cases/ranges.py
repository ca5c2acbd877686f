"""Sections 3 and 12: a round that sets its own ranges, as its client and key holders see it."""

import struct

import numpy as np
from reference import encoding, ranges, shares
from reference.fields import ZERO, flags
from reference.layout import DTYPES
from reference.messages import RANGES, SHARES, sign

from .holding import ROLE, Held, refused
from .opening import offered
from .private import noisy
from .repeats import TOPIC, remember, served
from .rounds import (
    ALONE,
    AUTOMATIC,
    MANY,
    ROBUST,
    SERVER,
    STATED,
    SUITE,
    Round,
    agreeing,
    edit,
    extension,
    tensors,
)
from .safeguards import holding, topic_of
from .suite import OTHER, patch, step

SINGLE, DOUBLE, STATISTIC, COUNTS = (2, 0), (3, 0), (2, 1), (8, 3)  # each a dtype and a kind
NORM = ROBUST | {"limit": 0.0}


def referred(*values, **changes):
    """Return a round's changes and a party's setup, for a reference with these float32 values."""
    data = struct.pack(f"<{len(values)}f", *values)
    return holding(data, topic=topic_of(data), **ALONE | changes)


def formats():
    def content(data):
        return {"extensions": b"\2" + extension(3, bytes(38)) + extension(4, data)}

    def many(n, bits):
        return {"roster": MANY[:n], "bits": bits}

    def large(count, form=SINGLE):
        return AUTOMATIC | tensors(*[(*form, 257)] * count)

    unhashed = extension(3, bytes(37) + struct.pack("<BI", 1, 2)) + extension(4, b"\3\0")
    unhashed = ROBUST | {"extensions": b"\2" + unhashed}
    bounds = tensors((*SINGLE, 1), (*SINGLE, 1)) | {"limit": 0.0}
    bounds["described"] = b"\1" + struct.pack("<HI2d", 1, 16, 0.5, 64)
    for labels, name, changes, code in [
        ("F1 F1", "a format without bits", content(b"\2"), "truncated"),
        ("F2 F2", "a byte after the bits", content(b"\2\0\0"), "malformed"),
        ("P16 P16", "no format", {"extensions": b"\1" + extension(3, bytes(38))}, "version"),
        ("P16 P16", "no hash", content(b"\2\0"), "version"),
        ("P16 P16", "no hash, and a count of 2", unhashed, "version"),
        *(("P19 P19", f"hash {x!r}", {"hash": bytes(x)}, "malformed") for x in ([], [2], [1, 0])),
        ("P3 P3", "a limit of 0", AUTOMATIC, None),
        ("P3 P3", "a limit of −0", {"limit": -0.0}, "malformed"),
        ("P13 P13", "private without a limit", noisy(limit=0.0), "malformed"),
        *(("P18 P18", f"{r} primes", {"primes": r}, "malformed") for r in (0, 1, 4)),
        ("P18 P18", "robust with two primes", ROBUST | {"primes": 2}, "malformed"),
        *(("P18 P18", f"{w} bits", {"bits": w}, None) for w in (6, 32)),
        *(("P18 P18", f"{w} bits", {"bits": w}, "malformed") for w in (5, 33)),
        ("P18 P18", "robust with bits", ROBUST | {"bits": 8}, "malformed"),
        ("P18 P18", "private with bits", noisy(bits=8), "malformed"),
        ("- P18", "6 bits for 11 clients", many(11, 6), None),
        ("P18 P18", "6 bits for 12 clients", many(12, 6), "malformed"),
        ("- A11", "bounds without a limit", bounds, "malformed"),
        ("- A4", "three primes for float32", large(1) | {"primes": 3}, "malformed"),
        ("- A4", "two primes for float64", large(1, DOUBLE), "malformed"),
        ("- A4", "three primes for float64", large(1, DOUBLE) | {"primes": 3}, None),
        ("- A4", "two primes for float64 with bits", large(1, DOUBLE) | {"bits": 32}, None),
        ("- A4", "statements of 45 bits", large(496) | {"roster": MANY[:32]}, None),
        ("- A4", "statements of 46 bits", large(497) | {"roster": MANY[:32]}, "malformed"),
    ]:
        offered(labels, name, changes, code, **({} if code else agreeing(changes)))
    offered("- A9", "no limit, where it has one", {"limit": 0.0}, "policy")
    offered("- A9", "a limit, where it has none", {}, "policy", limit=0.0)
    offered("- A9", "bits that it has not set", {"bits": 8}, "policy")
    offered("- A9", "other bits", {"bits": 8}, "policy", bits=9)


def lengths(params):
    """Return the length of each message of an upload or a statement at this stage."""
    sizes = [encoding.length(params, x) for x in params.segments]
    sizes.append(sum(shares.bundle_lengths(params)) if sizes else 8)
    return [114 + size + shares.FIELDS.size + 64 for size in sizes]


class Stating(Round):
    """A round whose client has stated an update. Each tensor begins with one of the `firsts`."""

    def __init__(self, firsts, setup=(), **changes):
        super().__init__(**ALONE | changes)
        self.setup |= dict(setup)
        pairs = zip(self.params.stored, firsts, strict=True)
        values = [np.array([first] + [0] * (x.size - 1), DTYPES[x.dtype]) for x, first in pairs]
        self.update = b"".join(x.tobytes() for x in sorted(values, key=lambda x: -x.itemsize))

    def stated(self, levels=None):
        expected = lengths(self.params.stating()) if self.params.has_statements else []
        return step(
            "statement", self.update, lengths=expected, **{"levels": levels} if levels else {}
        )

    def ranges(self, levels, widths=(), clients=(0, 1, 2), total=None):
        body = flags(clients, self.params.n) + struct.pack("<Q", total or len(clients))
        return sign(SERVER, RANGES, body + bytes(levels) + bytes(widths), self.params.id)

    def taken(self, message, spoiled=False):
        stage = self.params.under(ranges.read(self.params, message))
        return step("ranges", message, lengths=lengths(stage), spoiled=spoiled)

    def case(self, label, name, message, code=None, spoiled=False):
        last = step("ranges", message, code=code) if code else self.taken(message, spoiled)
        self.add(label, name, "client", self.stated(), last)


def statements():
    one, unequal = AUTOMATIC | tensors((*SINGLE, 257)), {"degrees": [1, 2, 2, 2]}
    kinds = AUTOMATIC | tensors(*[(*SINGLE, 257)] * 4, (*STATISTIC, 257), (*COUNTS, 257))
    moved, held = referred(1000, *[0] * 32, limit=0.0, bits=8)
    half = AUTOMATIC | tensors((0, 0, 257))
    for name, r, levels in [
        (
            "each kind",
            Stating([1, -1.5, 2**-140, 2**72, 9, 0], **kinds),
            [128, 129, 1, 200, 1, 0],
        ),
        ("a change from the reference", Stating([1000.25], held, **moved), [126]),
        ("float32 leaves no room for its blur", Stating([1], **one | unequal), [128]),
        ("a small float16 leaves room", Stating([2**-20], **half | unequal), [109]),
        ("float16 with equal weights", Stating([2**-20], **half), [108]),
        ("a norm of 1.25", Stating([1.25], **NORM), [129]),
        ("a norm of 1.5", Stating([1.5], **NORM), [130]),
        ("a norm of 0", Stating([0], **NORM), [0]),
    ]:
        r.add("G1", f"levels, {name}", "client", r.stated(levels))
    for name, size, changes in [
        ("a mean", 256, {}),
        ("a sum", 2**14, {"mode": 1}),
        ("a mean with bits", 32, {"bits": 8}),
    ]:
        for count, more in (size, {}), (size + 1, {"primes": 2 + ("mode" in changes)}):
            r = Stating([1], **AUTOMATIC | tensors((*SINGLE, count)) | changes | more)
            assert r.params.has_statements == (count > size)
            r.add("G1", f"{name} of {count} values", "client", r.stated())


def messages():
    r = Stating([0, 1], **AUTOMATIC)
    good = r.ranges([0], [0])
    faults = [*SUITE.envelope_faults(good)]
    faults += [
        ("F3", "flag of 2", edit(good, body=patch(good[114:-64], 3, b"\2")), "malformed"),
        ("E6", "a stage's id", edit(good, round=r.params.stating().id), "wrong-round"),
    ]
    for label, name, bad, code in faults:
        r.case(label, f"ranges, {name}", bad, code)
    below = step("ranges", r.ranges([0], [0], [0]), code="malformed")
    r.add("G5", "below the quorum, and then not", "client", r.stated(), below, r.taken(good))
    r.case("G5", "another total", r.ranges([0], [0], total=4), "malformed")
    r.case("G8", "not counted", r.ranges([0], [0], [1, 2]), "round")
    r = Stating([0, 1], {"degree": 3}, **AUTOMATIC | STATED)
    for label, total, code in [
        ("G5", 1, "malformed"),
        ("G8", 2, "round"),
        ("G8", 3, None),
        ("G5", 10_000, None),
        ("G5", 10_001, "malformed"),
    ]:
        r.case(label, f"a total of {total}", r.ranges([0], [0], [0, 1], total), code)
    r = Stating([1], **NORM)
    r.case("G6", "a norm's level of 0", r.ranges([0]), "malformed")
    r.case("G6", "a norm's level of 255", r.ranges([255]))
    r.case("F2", "a width for a norm", r.ranges([129], [20]), "malformed")
    r.case("G8", "a norm at the limit", r.ranges([128]))
    r.case("G8", "a norm above the limit", r.ranges([127]), "round")


def widths():
    r = Stating([1, 1], **AUTOMATIC | tensors((*SINGLE, 257), (*STATISTIC, 257)))
    for name, levels, chosen, code in [
        ("the highest level, and 45 bits", [200, 1], [45, 0], None),
        ("6 bits", [128, 1], [6, 0], None),
        ("level 201", [201, 1], [20, 0], "malformed"),
        ("a statistic's level of 2", [128, 2], [20, 0], "malformed"),
        ("a statistic's width", [128, 1], [20, 20], "malformed"),
        ("a level without a width", [128, 1], [0, 0], "malformed"),
        ("a width without a level", [0, 1], [20, 0], "malformed"),
        ("5 bits", [128, 1], [5, 0], "malformed"),
        ("46 bits under two primes", [128, 1], [46, 0], "malformed"),
    ]:
        r.case("G6", name, r.ranges(levels, chosen), code)
    for name, levels, chosen, spoiled in [
        ("a change at the limit", [128, 1], [20, 0], False),
        ("a change above the limit", [127, 1], [20, 0], True),
        ("a changed parameter is not to be sent", [0, 1], [0, 0], True),
        ("a changed statistic is not to be sent", [128, 0], [20, 0], True),
    ]:
        r.case("G9", name, r.ranges(levels, chosen), spoiled=spoiled)

    sizes = (*DOUBLE, 4097), (*DOUBLE, 300), (*DOUBLE, 3900)
    r = Stating([1, 1, 1], **AUTOMATIC | tensors(*sizes) | {"primes": 3})
    r.case("G6", "three runs, widest first", r.ranges([128] * 3, [21, 10, 74]))
    r.case("G6", "a run that a wider one covers", r.ranges([128] * 3, [57, 46, 20]))
    r.case("G6", "75 bits", r.ranges([128] * 3, [75] * 3), "malformed")
    r = Stating([0], **AUTOMATIC | tensors((*SINGLE, 257)) | {"roster": MANY[:60]})
    r.case("G6", "nothing is sent", r.ranges([0], [0]))
    r.case("G6", "6 bits for 59 clients", r.ranges([128], [6], range(59)))
    r.case("G6", "6 bits for 60 clients", r.ranges([128], [6], range(60)), "malformed")
    r = Stating([0], **AUTOMATIC | tensors((*SINGLE, 257)) | {"roster": MANY[:513]})
    r.case("G6", "45 bits under two primes, for 513 clients", r.ranges([128], [45]), "malformed")
    r = Stating([1, 1], **AUTOMATIC | {"bits": 8})
    for w, code in (7, "policy"), (8, None), (9, "policy"):
        r.case("G7", f"{w} bits in a round of 8", r.ranges([128], [w]), code)


def stages():
    for name, stage, changes, is_allowed in [
        ("statements", ZERO, AUTOMATIC, True),
        ("uploads under ranges", OTHER, AUTOMATIC, True),
        ("no stage without a limit", b"", AUTOMATIC, True),
        ("robust uploads under ranges", OTHER, NORM, True),
        ("statements under a limit", ZERO, {}, False),
        ("ranges under a limit", OTHER, {}, False),
        ("robust statements", ZERO, NORM, False),
        ("31 bytes", OTHER[1:], AUTOMATIC, False),
        ("33 bytes", ZERO + b"\0", AUTOMATIC, False),
    ]:
        if is_allowed:
            Held(stage=stage, **ALONE | changes).case("G2", name)
        else:
            r = Round(**ALONE | changes)
            x = r.staged(r.params.at(stage))
            r.add("G2", name, ROLE, refused(x.request(SHARES, x.shares_body(0, [])), "malformed"))

    first, then, other = (Held(stage=x, **AUTOMATIC) for x in (ZERO, OTHER, OTHER[::-1]))
    stated, summed = first.summed(first.sum()), then.summed(then.sum([0, 1]))
    first.case("H4", "a sum at each stage", stated, then.handed, summed)
    first.case("H4", "other statements after their sum", stated, refused(first.shares([])))
    first.case("H4", "statements after uploads", then.handed, refused(first.shares(first.items)))
    then.case("H4", "other ranges, before a sum", other.handed, other.summed(other.sum()))
    then.case("H4", "other ranges, after a sum", summed, refused(other.shares(other.items)))
    first.case("S1", "another cohort of statements", stated, refused(first.sum([0, 1])))
    stale = refused(first.sum(), "wrong-round")
    first.case("E6", "the sum of the statements, after uploads", stated, then.handed, stale)
    bad = refused([edit(*first.shares(first.items), round=then.params.id)], "wrong-round")
    first.add("H3", "another stage's id", ROLE, bad)
    mixed = first.answered(first.shares([then.items[0], *first.items[1:]]), opened=[1, 2, 3])
    first.add("H5", "an upload's share among statements", ROLE, mixed)
    r = Held(stated=(1, 21), stage=ZERO, **ALONE | AUTOMATIC | STATED)
    r.case("S2", "statements that are no cohort", refused(r.sum([0, 1])))

    first, then = (Held(stage=x, **ALONE | AUTOMATIC | TOPIC) for x in (ZERO, OTHER))
    steps = first.summed(first.sum()), then.handed, then.summed(then.sum([0, 1]))
    first.case("S7", "a sum of statements is not remembered", *steps)
    steps = remember(served([1] * 4)), first.handed, steps[0]
    first.add("S7", "statements have no earlier sums", ROLE, *steps)


SECTIONS = formats, statements, messages, widths, stages
