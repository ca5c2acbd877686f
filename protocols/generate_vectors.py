"""Writes the files in vectors/; protocols/conformance.md gives their form.

Protocol 2's vectors are in `vectors_v2`, and protocol 1's here. Their public keys are zero, and so
are most polynomials. That is legal, and it compresses.
"""

import math
import random
import struct
from functools import cache

import numpy as np
import vectors_v2
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from reference import ring, wire
from reference.ring import PRIMES, Q2, Q3, N, P
from reference.wire import ANNOUNCEMENT, PROPOSAL, QUERY, RELEASE, SUM, UPLOAD, VERDICT, ZERO, H
from vector_suite import OTHER, Suite, layout, patch, step, write

SERVER, HOLDER, STRANGER, *CLIENTS = (
    Ed25519PrivateKey.from_private_bytes(H(bytes([i]))) for i in range(7)
)
SEALING, FRESH, FRESH2 = (X25519PrivateKey.from_private_bytes(H(bytes([i]))) for i in (7, 8, 9))
ROSTER = [wire.identity(key) for key in CLIENTS]
SECRET = np.array([byte % 3 - 1 for byte in random.Random(0).randbytes(N)])
S = ring.transform(SECRET, 3)
NO_KEY = bytes(8 * 512 * 29)
W = (b"w", 2, 0, 0, (2,))  # name, dtype, kind, owner, shape
COUNT, MEAN = (b"x", 8, 3, 1, (1,)), (b"x.running_mean", 2, 1, 1, (1,))
ROBUST = {"mode": 2, "limit": 256.0, "all_pairs": 1, "tensors": [W]}
DEFAULTS = {
    "holder": HOLDER, "reference": ZERO, "plan": ZERO, "label": b"", "mode": 0, "limit": 64.0,
    "min_clients": 2, "quorum": 2, "declared": 0, "all_pairs": 0, "rooted": 0, "reducer": 0,
    "f": 0, "degrees": None, "container": 0, "tensors": [W, COUNT], "roster": ROSTER,
}  # fmt: skip
SUITE = Suite(wire.Series, [SERVER, HOLDER, *CLIENTS], STRANGER)
VECTORS, add, edit, refuse_each = SUITE.vectors, SUITE.add, SUITE.edit, SUITE.refuse_each
envelope_faults, series_faults = SUITE.envelope_faults, SUITE.series_faults


def proposal(**changes):
    p = DEFAULTS | changes
    n, choices = len(p["roster"]), "mode limit min_clients quorum declared all_pairs rooted"
    body = wire.identity(p["holder"]) + wire.identity(SEALING) + p["reference"] + p["plan"]
    body += wire.blob(p["label"]) + struct.pack("<BdII3B", *map(p.get, choices.split()))
    body += struct.pack(f"<BII{n}Q", p["reducer"], p["f"], n, *(p["degrees"] or [1] * n))
    body += layout(p["container"], p["tensors"])
    return wire.sign(SERVER, PROPOSAL, body + b"".join(p["roster"]))


def announce(proposal, key=NO_KEY):
    return wire.sign(HOLDER, ANNOUNCEMENT, wire.blob(proposal) + key)


class Round:
    """The valid messages of a round, and the steps that lead each role to its open state."""

    def __init__(self, **changes):
        self.proposal = proposal(**changes)
        self.announcement = announce(self.proposal)
        self.t = wire.announced(self.announcement, wire.identity(HOLDER))
        self.proposed = step("propose", self.proposal)
        self.openings = {
            "client": [step("announcement", self.announcement)],
            "aggregator": [self.proposed, step("announcement", self.announcement)],
            "key-holder": [step("proposal", self.proposal), step("announce", self.announcement)],
        }

    def add(self, label, name, role, *steps):
        add(label, name, role, *self.openings[role], *steps)

    def series(self, subject, head, parts=(), answers=None):
        key, series = (HOLDER, wire.digest(answers)) if answers else (SERVER, ZERO)
        head = wire.sign(key, subject, head, self.t.round, series)
        place = self.t.round, wire.digest(head)
        return [head, *(wire.sign(key, subject, p, *place, i + 1) for i, p in enumerate(parts))]

    def upload(self, client, index=0, degree=1, attempt=0, fresh=FRESH):
        bits = 6 * 29 if self.t.robust else 116 - sum(self.t.dropped)
        body = struct.pack("<QI", degree, attempt) + bytes(512 * bits)
        return wire.sign(CLIENTS[client], UPLOAD, body, self.t.round, wire.identity(fresh), index)

    def uploads(self, *clients, **options):
        last = len(self.t.segments) - 1
        return [
            step("upload", self.upload(client, index, **options), complete=index == last)
            for client in clients
            for index in range(last + 1)
        ]

    def plain_sum(self, *degrees, parts=None):
        parts = parts or [bytes(4 * 512 * 29)] * 2
        return self.series(SUM, struct.pack("<4Q", *degrees), parts)

    def query(self, flags=(1, 1, 1, 1), products=None, probes=None, mask=False):
        """`products` maps (group, i, j), and `probes` (group, number), to what it opens to."""
        parts, k = [], flags.count(1)
        for g in np.flatnonzero(self.t.sizes).tolist():
            pairs = [(products or {}).get((g, i, j), 0) for i, j in self.t.pairs(k)]
            tests = [(probes or {}).get((g, number), 0) for number in range(40 * k)]
            for values, count in ((pairs, 2), (tests, 1)):
                for first in range(0, len(values), 32):
                    a = values[first : first + 32]
                    b = np.zeros((len(a), count, 3, N), "<u4")
                    if mask and not parts:  # b = c = s, so the key matters
                        b[0] = S
                        a[0] -= ring.untransform(S * S % P[:3] * (1 + S[:, ::-1]) % P[:3])[0]
                    scalars = np.array([[x % p for p in PRIMES[:3]] for x in a], "<u4")
                    parts.append(scalars.tobytes() + b.tobytes())
        return self.series(QUERY, bytes(flags), parts)

    def robust_sum(self, rows, matrix=(), parts=None):
        head = struct.pack("<II", len(rows), len(matrix))
        head += (np.array(rows, float) * 2**40).astype("<u8").tobytes()
        parts = parts or [bytes(6 * 512 * 29)] * len(rows)
        return self.series(SUM, head + np.array(matrix, "<f8").tobytes(), parts)


def ciphertext(phase, k):
    """With c1 = 1, so that the key matters."""
    m = np.array([*phase, *[0] * (N - len(phase))], object)
    return ring.pack_full([(ring.transform(m, k) - S[:k]) % P[:k], np.ones((k, N), int)])


def opening():
    r, many = Round(), [i.to_bytes(32, "big") for i in range(4097)]
    for role, kept, name, message in (
        ("key-holder", 0, "proposal", r.proposal),
        ("client", 0, "announcement", r.announcement),
        ("aggregator", 1, "announcement", r.announcement),
    ):
        refuse_each(role, r.openings[role][:kept], step(name, message), envelope_faults(message))

    def shaped(*shapes):
        return {"tensors": [(b"%d" % i, 2, 0, i, shape) for i, shape in enumerate(shapes)]}

    flags = ("declared", "all_pairs", "rooted")
    for label, name, changes in [
        *(
            ("F3", f"{flag} of 2", (ROBUST if flag != "declared" else {}) | {flag: 2})
            for flag in flags
        ),
        ("F3", "mode 3", {"mode": 3}),
        ("F3", "reducer 4", ROBUST | {"reducer": 4}),
        ("F3", "container 3", {"container": 3}),
        ("F3", "dtype 13", {"tensors": [W, (b"x", 13, 3, 1, ())]}),
        ("F3", "kind 4", {"tensors": [W, (b"x", 2, 4, 1, ())]}),
        ("P1", "no tensors", shaped()),
        ("P1", "65,537 tensors", shaped(*[()] * 65537)),
        ("P1", "two tensors in container 2", {"container": 2}),
        ("P1", "a name twice", {"tensors": [W, (b"w", 2, 0, 1, (2,))]}),
        ("P1", "a name not in UTF-8", {"tensors": [W, (b"\xff", 2, 0, 1, ())]}),
        ("P2", "33 axes", shaped((1,) * 33)),
        ("P2", "huge axes beside a zero", shaped((1,), (0, 2**17, 2**17 + 1))),
        ("P2", "too many values in all", shaped((2**34,), (1,))),
        ("P3", "float of kind integer", {"tensors": [W, (b"x", 2, 3, 1, ())]}),
        ("P3", "integer parameter", {"tensors": [W, (b"x", 8, 0, 1, ())]}),
        ("P4", "owner out of range", {"tensors": [W, (b"x", 2, 0, 2, (2,))]}),
        ("P4", "tied owner", {"tensors": [W, (b"x", *W[1:]), (b"y", 2, 0, 1, (2,))]}),
        ("P4", "owner of another shape", {"tensors": [W, (b"x", 2, 0, 0, (1, 2))]}),
        ("P4", "owner of another dtype", {"tensors": [W, (b"x", 3, 0, 0, (2,))]}),
        ("P4", "owner of another kind", {"tensors": [W, (b"x", 2, 1, 0, (2,))]}),
        ("P5", "no values", shaped((0,))),
        ("P5", "robust, no parameters", ROBUST | {"tensors": [(b"w", 2, 1, 0, (2,))]}),
        ("P5", "robust, integers, no reference", ROBUST | {"tensors": [W, (b"x", 8, 3, 1, (1,))]}),
        ("P6", "no clients", {"roster": []}),
        ("P6", "4,097 clients", {"roster": ROSTER + many[4:]}),
        ("P6", "257 robust clients", ROBUST | {"roster": ROSTER + many[4:257]}),
        ("P6", "min_clients of 0", {"min_clients": 0}),
        ("P6", "min_clients above the quorum", {"min_clients": 3}),
        ("P6", "quorum above n", {"quorum": 5}),
        *(("P7", f"limit of {x}", {"limit": x}) for x in (9e-31, 1.1e30, math.nan)),
        *(("P8", f"degree of {d}", {"degrees": [1, 1, 1, d]}) for d in (0, 2**40 + 1)),
        ("P8", "degree of 2 in a sum", {"mode": 1, "degrees": [1, 1, 1, 2]}),
        ("P9", "declared in a sum", {"mode": 1, "declared": 1}),
        ("P9", "declared if robust", ROBUST | {"declared": 1}),
        *(("P9", f"plain with {x}", {x: 1}) for x in ("all_pairs", "rooted", "reducer", "f")),
        ("P10", "a client twice", {"roster": [*ROSTER, ROSTER[0]]}),
        ("P10", "aggregator on the roster", {"roster": [*ROSTER, wire.identity(SERVER)]}),
    ]:
        bad = proposal(**changes)
        add(label, name, "key-holder", step("proposal", bad, code="malformed"))
        add(label, name, "client", step("announcement", announce(bad), code="malformed"))
    bad = step("proposal", proposal(holder=SERVER), code="malformed")
    add("P10", "aggregator as key holder", "key-holder", bad)

    model = {"w": (2, struct.pack("<2f", 1, 2)), "x": (8, struct.pack("<q", 3))}
    held = {"reference": {name: [dtype, data.hex()] for name, (dtype, data) in model.items()}}
    pinned = {"reference": wire.reference_digest(r.t.stored, model)}
    for labels, name, changes, setup, code in [
        ("P11 -", "other key holder", {"holder": STRANGER}, {}, "stranger"),
        ("- A2", "other key holder", {"holder": STRANGER}, {}, "malformed"),
        ("P12 -", "unknown member", {"roster": [*ROSTER, OTHER]}, {}, "policy"),
        ("- A3", "not on the roster", {"roster": ROSTER[1:]}, {}, "stranger"),
        ("P12 A4", "min_clients of 1", {"min_clients": 1}, {}, "policy"),
        ("P13 A5", "the same reference", pinned, held, None),
        ("P13 A5", "other reference", {"reference": OTHER}, held, "mismatch"),
        ("P13 A5", "reference not held", pinned, {}, "mismatch"),
        ("P13 A5", "reference not stated", {}, held, "mismatch"),
        ("- A5", "the same plan", {"plan": OTHER}, {"plan": OTHER.hex()}, None),
        ("- A5", "other plan", {"plan": H(b"")}, {"plan": OTHER.hex()}, "mismatch"),
        ("P2 P2", "32 axes", shaped((1,) * 32), {}, None),
        ("P4 P4", "a tie", {"tensors": [W, (b"x", *W[1:])]}, {}, None),
        ("P8 P8", "degrees of 2^40", {"degrees": [2**40] * 4, "declared": 1}, {}, None),
    ]:
        message, expect = proposal(**changes), {"code": code} if code else {}
        steps = (
            step("proposal", message, **expect),
            step("announcement", announce(message), **expect),
        )
        for label, role, s in zip(labels.split(), ("key-holder", "client"), steps, strict=True):
            if label != "-":
                add(label, name, role, s, **setup)
    for i, p in enumerate(PRIMES):
        key = patch(NO_KEY, i * 512 * 29, struct.pack("<I", p))
        bad = step("announcement", announce(r.proposal, key), code="malformed")
        add("A1", f"a value of p{i}", "client", bad)
    bad = step("announcement", announce(proposal(label=b"other")), code="wrong-round")
    add("A6", "other proposal", "aggregator", r.proposed, bad)


def uploading():
    r, declared, role = Round(), Round(declared=1, degrees=[5000] * 4), "aggregator"
    first, second = r.uploads(0)
    message = r.upload(0)
    faults = [
        *envelope_faults(message),
        ("U2", "no such segment", r.upload(0, 2), "wrong-layout"),
        ("U2", "short", edit(message, body=message[114:-65]), "wrong-layout"),
        ("U2", "long", edit(message, body=message[114:-64] + b"\0"), "wrong-layout"),
        ("U3", "other degree", r.upload(0, degree=2), "degree"),
        ("U4", "zero secret", edit(message, series=ZERO), "malformed"),
    ]
    refuse_each(role, r.openings[role], first, faults)
    for degree in (0, 5001):
        bad = step("upload", declared.upload(0, degree=degree), code="degree")
        declared.add("U3", f"declared degree of {degree}", role, bad)
    late, closed = step("upload", r.upload(2), code="round"), [*r.uploads(0, 1), step("close")]
    add("U1", "before the announcement", role, r.proposed, late)
    r.add("U1", "after the close", role, *closed, late)
    r.add("U1", "after an abort", role, step("abort"), late)
    r.add("U5", "segment twice", role, first, step("upload", message, code="duplicate"), second)
    again = step("upload", r.upload(0, attempt=1), code="duplicate")
    r.add("U5", "second upload", role, first, second, again)
    for name, change in (("series", {"fresh": FRESH2}), ("degree", {"degree": 2})):
        bad = step("upload", declared.upload(0, 1, **change), code="attempt")
        declared.add("U6", f"other {name}, same attempt", role, declared.uploads(0)[0], bad)
    higher = r.uploads(0, attempt=1)
    r.add("U6", "lower attempt", role, higher[0], step("upload", r.upload(0, 1), code="attempt"))
    r.add("U6", "replaced", role, step("upload", r.upload(0, 1), complete=False), *higher)

    refused, head = step("close", code="round"), r.plain_sum(1, 1, 0, 0)[0]
    right = step("close", head=head.hex())
    r.add(
        "T2",
        "below the quorum",
        role,
        *r.uploads(0),
        r.uploads(2)[0],
        refused,
        *r.uploads(1),
        right,
    )
    uneven = *declared.uploads(0), *declared.uploads(1, degree=1001)
    declared.add("T2", "no cohort", role, *uneven, refused)
    r.add("T1", "close twice", role, *closed, refused)
    r.add("T1", "announcement twice", role, step("announcement", r.announcement, code="round"))

    values = {"w": [0.5, -2.0], "x": [7]}
    release = r.series(RELEASE, bytes(8), [struct.pack("<q2f", 7, 0.5, -2)], head)
    other = r.series(RELEASE, bytes(8), [release[1][114:-64]], r.plain_sum(1, 1, 1, 0)[0])
    good = step("answer", *release, values=values)
    refuse_each("client", r.openings["client"], good, series_faults(*release))
    for bound in (-1.0, float("nan")):
        unbounded = r.series(RELEASE, struct.pack("<d", bound), [release[1][114:-64]], head)
        refuse_each(
            "client", r.openings["client"], good, [("R3", f"bound {bound}", unbounded, "malformed")]
        )
    faults = [*series_faults(*release), ("E10", "other request", other, "wrong-round")]
    refuse_each(role, r.openings[role] + closed, good, faults)
    r.add("T1", "release before the close", role, step("answer", *release, code="round"))
    r.add("T1", "release twice", role, *closed, good, step("answer", *release, code="round"))
    r.add("T1", "abort after the release", role, *closed, good, step("abort"))
    total = Round(mode=1, tensors=[(b"w", 0, 0, 0, (2,)), (b"x", 4, 3, 1, ())])
    wide = total.series(RELEASE, bytes(8), [release[1][114:-64]], head)
    total.add("E9", "a sum's wider dtypes", "client", step("answer", *wide, values=values))

    r, head = Round(**ROBUST), Round(**ROBUST).series(QUERY, bytes([1, 1, 0, 1]))[0]
    closed = [*r.uploads(0, 1, 3), step("close", head=head.hex())]

    def verdict(findings=(0, 0, 0), number=0.0, request=head):
        return r.series(
            VERDICT, bytes(findings) + struct.pack("<6d", number, *[0] * 5), (), request
        )

    faults = [
        *series_faults(*verdict()),
        ("E10", "other request", verdict(request=message), "wrong-round"),
        ("V3", "finding of 5", verdict((0, 0, 5)), "malformed"),
        *(("V3", f"number of {x}", verdict(number=x), "malformed") for x in (math.nan, math.inf)),
    ]
    refuse_each(role, r.openings[role] + closed, step("answer", *verdict()), faults)
    failed = (
        step("answer", *verdict(findings), code="round") for findings in ((0, 1, 3), (0,) * 3)
    )
    r.add("V4", "too few without a finding", role, *closed, *failed)


def request(messages, **expect):
    return step("request", *messages, **expect)


def plain_release():
    r, declared, role = Round(), Round(declared=1, degrees=[5000] * 4), "key-holder"
    t, wide = r.t, -14 * 2**36 // r.t.D2
    parts = [
        ciphertext([t.delta * round(x * 2 * t.L / (64 * t.D)) for x in (0.5, -2)], 2),
        ciphertext([Q2 * (wide % m) // m for m in (2**26 - 1, 2**26 - 3, 2**26 - 5)], 2),
    ]
    real = request(r.plain_sum(1, 1, 0, 0, parts=parts), values={"w": [0.5, -2.0], "x": [-7]})
    r.add("R1", "plain sum twice", role, real, real | {"same_as": 2})
    head, *parts = good = r.plain_sum(1, 1, 0, 0)
    high = edit(parts[0], body=patch(parts[0][114:-64], 0, struct.pack("<I", PRIMES[0])))
    faults = [
        *series_faults(*good),
        ("E8", "parts swapped", [head, *parts[::-1]], "order"),
        ("S1", "other degree", r.plain_sum(1, 2, 0, 0), "malformed"),
        ("S2", "one client", r.plain_sum(1, 0, 0, 0), "round"),
        ("S10", "a residue of p0", [head, high, parts[1]], "malformed"),
    ]
    refuse_each(role, r.openings[role], request(good), faults)
    declared.add(
        "S1", "degree too high", role, request(declared.plain_sum(5001, 9, 9, 9), code="malformed")
    )
    declared.add(
        "S2", "a share below 1/1000", role, request(declared.plain_sum(1001, 1, 0, 0), code="round")
    )
    declared.add("S2", "a share of 1/1000", role, request(declared.plain_sum(1000, 1, 0, 0)))
    strict = Round(quorum=3)
    strict.add("S2", "below the quorum", role, request(strict.plain_sum(1, 1, 0, 0), code="round"))
    other = request(r.plain_sum(1, 1, 1, 0), code="round")
    r.add(
        "S9",
        "other sum after a lost part",
        role,
        request(good[:-1], code="missing"),
        other,
        request(good),
    )
    VECTORS[-1] |= {"fails_at": 3, "code": "round"}
    r.add("R2", "second sum", role, request(good), other)
    r.add("T1", "sum after an abort", role, step("abort"), request(good, code="round"))
    r.add("Q1", "plain query", role, request(r.query((1, 1, 0, 0)), code="round"))


def robust_release():
    r, two, role = Round(**ROBUST), Round(**ROBUST | {"tensors": [W, MEAN]}), "key-holder"
    pair, most = (1, 1, 0, 0), int(1.001 * 2**76)
    head, products, *probes = good = r.query(pair)

    def high(at):
        body = patch(products[114:-64], at, struct.pack("<I", PRIMES[0]))
        return [head, edit(products, body=body), *probes]

    faults = [
        *series_faults(*good),
        ("F3", "flag of 2", r.query((1, 1, 2, 0)), "malformed"),
        ("Q2", "one client", r.query((1, 0, 0, 0)), "round"),
        ("Q3", "a scalar of p0", high(0), "malformed"),
        ("Q3", "a value of p0", high(36), "malformed"),
    ]
    refuse_each(role, r.openings[role], request(good, findings=[0, 0]), faults)
    other = request(r.query((1, 0, 1, 0)), code="round")
    r.add("Q1", "second query", role, request(good), other)
    r.add("S9", "other query after a lost part", role, request(good[:-1], code="missing"), other)
    VECTORS[-1] |= {"fails_at": 3, "code": "round"}
    r.add("R1", "query twice", role, request(good), request(good) | {"same_as": 2})
    for label, name, products, probes, findings in [
        ("V1", "squares at the limits", {(0, 0, 0): most - 2**30, (0, 1, 1): -(2**12)}, {}, [0, 0]),
        ("V1", "square too high", {(0, 0, 0): most + 2**30}, {}, [1, 0]),
        ("V1", "square too low", {(0, 1, 1): -(2**12) - 1}, {}, [0, 1]),
        ("V1", "statistics too high", {(1, 1, 1): Q3 // 2 - 2**40}, {}, [0, 2]),
        ("V2", "probes at the limits", {}, {(0, 0): 2**41, (0, 79): -(2**41)}, [0, 0]),
        ("V2", "probe too high", {}, {(0, 39): 2**41 + 1}, [3, 0]),
        ("V2", "probe too low", {}, {(0, 40): -(2**41) - 1}, [0, 3]),
        ("V2", "probe of the statistics", {}, {(1, 79): 2**42}, [0, 4]),
        ("V2", "the last finding counts", {(1, 0, 0): 2**77}, {(0, 0): 2**42}, [2, 0]),
    ]:
        two.add(
            label, name, role, request(two.query(pair, products, probes, True), findings=findings)
        )
    rooted = Round(**ROBUST | {"rooted": 1, "all_pairs": 0})
    query = rooted.query(pair, {(0, 1, 1): 2**77, (0, 2, 0): -(2**70)})
    rooted.add("V1", "with a root", role, request(query, findings=[0, 1]))

    half, rest = [0.5, 0.5, 0, 0], [0, 0, 0.5, 0.5]
    refused = request(r.robust_sum([half]), code="round")
    r.add("S3", "sum before the query", role, refused)
    r.add(
        "T1",
        "sum after too many findings",
        role,
        request(r.query(pair, {(0, 0, 0): 2**77})),
        refused,
    )
    spread = request(r.robust_sum([[0.25, 0.25, 0.5, 0]]), code="round")
    r.add("S5", "not measured", role, request(good), spread)
    r.add("S5", "has a finding", role, request(r.query((1, 1, 1, 0), {(0, 2, 2): 2**77})), spread)
    median, trimmed = Round(**ROBUST | {"reducer": 1}), Round(**ROBUST | {"reducer": 2, "f": 1})
    measured = cache(lambda x: request(x.query()))
    for label, name, x, rows, matrix, code in [
        ("S4", "no sums", median, [], [[]], "malformed"),
        ("S4", "m above n", median, [half] * 5, [], "malformed"),
        ("S4", "q above n", median, [half], [[1]] * 5, "malformed"),
        ("S4", "single with two sums", r, [half, rest], [], "malformed"),
        ("S4", "single with a matrix", r, [half], [[1]], "malformed"),
        ("S4", "2f inputs", trimmed, [half, rest], [], "malformed"),
        ("S4", "2f + 1 inputs", trimmed, [half, rest], [[1, 0], [0, 1], [0.5, 0.5]], None),
        ("S6", "weights of 64", r, [[32, 32, 0, 0]], [], None),
        ("S6", "weights above 64", median, [[32, 32.001, 0, 0]], [[0.5]], "round"),
        ("S6", "negative matrix", median, [half, rest], [[1, -0.5]], "round"),
        ("S6", "NaN in the matrix", median, [half, rest], [[1, math.nan]], "round"),
        ("S6", "matrix above 64", median, [[0.25, 0.25, 0, 0]], [[65]], "round"),
        ("S6", "product above 64", median, [[8, 8, 0, 0]], [[8]], "round"),
        ("S7", "client in two sums", median, [half, [0, 0.5, 0.5, 0]], [], "round"),
        ("S8", "sum of one client", median, [half, [0, 0, 1, 0]], [[0.5, 0.5]], "round"),
        ("S8", "a share below 1/1000", r, [[1, 0.0009, 0, 0]], [], "round"),
        ("S8", "input of nobody", median, [half, rest], [[0, 0]], "round"),
    ]:
        expect = {"code": code} if code else {}
        x.add(label, name, role, measured(x), request(x.robust_sum(rows, matrix), **expect))

    # Both clients sent (3, −4), in steps of 256 / 2^38.
    gram = dict.fromkeys([(0, 0, 0), (0, 1, 0), (0, 1, 1)], 25 * 2**60)
    right, low, over = ([ciphertext([a << 70, -4 << 70], 3)] for a in (3, 2, 4))
    norms = Round(**ROBUST | {"all_pairs": 0})
    for x, name, parts, values in [
        (r, "the predicted norm", right, [3.0, -4.0]),
        (r, "norm too low", low, None),
        (r, "norm too high", over, None),
        (norms, "within the triangle inequality", low, [2.0, -4.0]),
        (norms, "beyond the triangle inequality", over, None),
    ]:
        expect = {"values": {"w": values}} if values else {"code": "round"}
        first = request(x.robust_sum([half], parts=parts), **expect)
        then = (
            first | {"same_as": 3}
            if values
            else request(x.robust_sum([half], parts=right), **expect)
        )
        x.add("S11", name, role, request(x.query(pair, gram)), first, then)


def generate():
    """The text of the vectors, and that of their messages."""
    VECTORS.clear()
    for section in (opening, uploading, plain_release, robust_release):
        section()
    parties = {
        "client": CLIENTS[0].private_bytes_raw().hex(),
        "aggregator": SERVER.private_bytes_raw().hex(),
        "key-holder": HOLDER.private_bytes_raw().hex(),
        "sealing": SEALING.private_bytes_raw().hex(),
        "known": [member.hex() for member in ROSTER],
        "min_clients": 2,
        "secret": "".join("-0+"[x + 1] for x in SECRET),
    }
    return SUITE.texts(parties)


if __name__ == "__main__":
    write("v1", *generate())
    write("v2", *vectors_v2.generate())
