"""Section 6, for a key holder. The reference computes the answers that are expected."""

import random
import struct
from functools import cache
from itertools import pairwise, product

import numpy as np
from reference import shares
from reference.fields import ZERO, flags, identity
from reference.messages import QUERY, SHARES, SUM, UPLOAD, digest, sign
from reference.primitives import ROW, D, H, pack, unpack
from reference.repeats import sums_field
from reference.ring import N

from .rounds import (
    ALONE,
    DOMINANCE,
    FIVE,
    FOUR,
    FRESH,
    FRESH2,
    HOLDERS,
    MANY,
    MEAN,
    ROBUST,
    ROSTER,
    SERVER,
    STATED,
    STRANGER,
    SUITE,
    Round,
    W,
    edit,
)  # fmt: skip
from .suite import OTHER, patch, step

ROLE = "key-holder"


def refused(messages, code="round"):
    return step("request", *messages, code=code)


@cache
def sparse(number):
    """A packed polynomial with a few values, so that it compresses. One is above its prime."""
    values, draw = np.zeros((3, N), int), random.Random(number)
    values[:, [number, N - 1, 7]] = [[draw.getrandbits(28), number, 2**29 - 1] for _ in range(3)]
    return pack(values)


class Held(Round):
    """A round as one key holder sees it. Each client has a share for this holder only."""

    def __init__(self, holder=0, stated=(1, 1, 1, 1), stage=b"", **changes):
        super().__init__(**changes)
        self.params = self.params.at(stage)
        params, self.setup = self.params, self.setup | ({"holder": holder} if holder else {})
        self.index = params.holders.index(identity(HOLDERS[holder]))
        self.items = [self.item(client, degree) for client, degree in enumerate(stated)]
        if params.roster != ROSTER:
            self.setup["known"] = [member.hex() for member in params.roster]
        self.twin = self.key_holder(holder)
        self.handed = self.answered(self.shares(self.items), opened=[*range(len(stated))])

    def u(self, client):
        """Return a client's packed u, by key and then by x. To a key holder, any u will do."""
        return [sparse(8 + client + 4 * i) for i in range(self.params.keys * self.params.R)]

    def item(self, client, degree=1, attempt=0, extra=b"", encrypted_share=None, projection=None):
        """Return a commitment and an encrypted share. Only its first 32 bytes vary by client."""
        params, size = self.params, shares.encrypted_length(self.params, self.index) - 16
        share = H(bytes([client, attempt])) + random.Random(0).randbytes(size - 32) + extra
        stated = shares.FIELDS.pack(degree, attempt)
        encrypted_share = encrypted_share or shares.encrypt_share(
            params, ROSTER[client], FRESH, stated, self.index, share
        )
        encrypted_shares = [encrypted_share * (index == self.index) for index in range(params.k)]
        if params.robust and projection is None:
            projection = D("projection", pack(unpack(b"".join(self.u(client)), 3)))
        options = {"encrypted_shares": encrypted_shares, "projection": projection}
        return self.commitment(client, degree, attempt, **options), encrypted_share

    def shares(self, items, **options):
        return self.request(SHARES, self.shares_body(self.index, items, **options))

    def start(self, clients, panel):
        listing = self.listing({client: self.items[client][0] for client in clients})
        return flags(range(self.params.k) if panel is None else panel, self.params.k) + listing

    def query(self, clients=(0, 1, 2), panel=None, nonce=OTHER, changed=()):
        """`changed` has other polynomials, by their positions among all of the query's."""
        params, polynomials = self.params, []
        seeds = [H(b"seed %d" % key) for key in range(params.keys)]
        for key, x in product(range(params.keys * params.robust), range(params.R)):
            polynomials += [self.u(client)[key * params.R + x] for client in clients]
            polynomials += [SUITE.w(params, key, seeds[key], rho, x) for rho in range(40)]
            polynomials += [sparse(key + 2 * x)] * params.rooted
        polynomials = (dict(changed).get(i, each) for i, each in enumerate(polynomials))
        body = b"".join([self.start(clients, panel), nonce, *seeds, *polynomials])
        return self.request(QUERY, body)

    def sum(self, clients=(0, 1, 2), panel=None, entries=(), earlier=()):
        chosen = b"".join(struct.pack("<HB", *entry) for entry in entries)
        return self.request(SUM, self.start(clients, panel) + chosen + sums_field(earlier))

    def answered(self, messages, **expect):
        """A step with the answer of a holder that has had the requests so far."""
        answer = H(b"".join(self.twin.answer(messages))).hex()
        return step("request", *messages, answer=answer, **expect)

    def summed(self, messages):
        """The same for a sum, which the twin then forgets."""
        answered, self.twin.content = self.answered(messages), None
        self.twin.served.clear()
        return answered

    def case(self, label, name, *steps):
        self.add(label, name, ROLE, self.handed, *steps)


def cut(head, *ends):
    """The same long body, in pieces that end at these offsets and at its end."""
    first, *rest = (head[115:-64][a:b] for a, b in pairwise([0, *ends, None]))
    head = edit(head, body=bytes([len(rest)]) + b"".join(map(H, rest)) + first)
    parts = (sign(SERVER, head[5], x, head[6:38], digest(head), i) for i, x in enumerate(rest, 1))
    return [head, *parts]


def long_bodies():
    r = Held()
    head, part = good = cut(*r.sum(), 41)
    changed = ("part, body cut in a field", "part, byte after the body")
    faults = [
        ("E10", name, messages, "order") if name in changed else (label, name, messages, code)
        for label, name, messages, code in SUITE.series_faults(head, part)
    ]
    faults += [
        ("E10", "another piece", [head, edit(part, body=b"\1" * (len(part) - 178))], "order"),
        (
            "F3",
            "flag of 2",
            [edit(*r.sum(), body=patch(r.sum()[0][114:-64], 1, b"\2"))],
            "malformed",
        ),
    ]
    r.refuse_each(ROLE, [r.handed], r.answered(good), faults)
    r = Held()
    most = r.answered(cut(*r.shares(r.items), *range(1, 256)), opened=[0, 1, 2, 3])
    r.add("F3", "255 further pieces", ROLE, most)


def share_requests():
    r = Held()
    (commitment, encrypted_share), *others = r.items
    fresh = [r.offer(0, identity(FRESH2)), *r.offers[1:]]

    def first(commitment):
        return r.shares([(commitment, encrypted_share), *others])

    faults = [
        ("F3", "holder index of k", r.request(SHARES, r.shares_body(3, r.items)), "malformed"),
        (
            "F2",
            "byte after the shares",
            r.request(SHARES, r.shares_body(0, r.items) + b"\0"),
            "malformed",
        ),
        ("A1", "offers out of order", r.shares(r.items, offers=r.offers[::-1]), "malformed"),
        (
            "E5",
            "offer not signed",
            r.shares([], offers=[x[:-64] + bytes(64) for x in r.offers]),
            "signature",
        ),
        ("F1", "commitment cut", first(commitment[:-1]), "truncated"),
        (
            "E3",
            "commitment of another subject",
            first(edit(commitment, subject=UPLOAD)),
            "unexpected",
        ),
        ("H1", "commitment of a stranger", first(edit(commitment, key=STRANGER)), "stranger"),
        (
            "H2",
            "two commitments of a client",
            r.shares([*r.items, r.item(0, attempt=1)]),
            "duplicate",
        ),
        ("H3", "other round", [edit(*r.shares(r.items), round=OTHER)], "wrong-round"),
        (
            "H3",
            "other offers",
            r.shares(r.items, offers=[*r.offers[:2], r.offer(2, identity(FRESH2))]),
            "wrong-round",
        ),
        (
            "H3",
            "another holder's index",
            r.request(SHARES, r.shares_body(1, r.items)),
            "wrong-round",
        ),
        (
            "H3",
            "another key of its own",
            (x := Round(lambda _: fresh)).request(SHARES, x.shares_body(0, [])),
            "wrong-round",
        ),
    ]
    r.refuse_each(ROLE, [], r.handed, faults)
    for name, item in {
        "not signed": (commitment[:-64] + bytes(64), encrypted_share),
        "of another round": (edit(commitment, round=OTHER), encrypted_share),
        "with a byte more": (edit(commitment, body=commitment[114:-64] + b"\0"), encrypted_share),
        "with a byte less": (edit(commitment, body=commitment[114:-65]), encrypted_share),
        "with a zero secret": (edit(commitment, series=ZERO), encrypted_share),
        "with a degree not allowed": r.item(0, degree=2),
        "with a longer share": r.item(0, extra=b"\0"),
        "with another share's digest": (r.commitment(0), encrypted_share),
        "with a share that does not decrypt": r.item(
            0, encrypted_share=bytes(len(encrypted_share))
        ),
        "with another client's share": r.item(0, encrypted_share=others[0][1]),
        "with another attempt's share": r.item(0, attempt=1, encrypted_share=encrypted_share),
    }.items():
        spoiled = r.answered(r.shares([item, *others]), opened=[1, 2, 3])
        r.add("H5", f"commitment {name}", ROLE, spoiled)
    r.add(
        "H5",
        "a commitment's index",
        ROLE,
        r.answered(first(edit(commitment, index=1)), opened=[0, 1, 2, 3]),
    )
    fewer = r.answered(r.shares(others), opened=[1, 2, 3])
    r.case("M3", "share that was replaced", fewer, refused(r.sum()), r.summed(r.sum([1, 2])))


def linear_sums():
    r, four = Held(), Held(**FOUR)
    good = r.summed(r.sum())
    r.add("M1", "sum before the shares", ROLE, refused(r.sum()), r.handed, good)
    four.case("M2", "panel without it", refused(four.sum(panel=[1, 2, 3])))
    four.case("M2", "panel too small", refused(four.sum(panel=[0, 1])))
    five = Held(**FIVE)
    refusal = refused(five.sum(panel=[0, 1, 2]))
    five.case("M2", "three of five, with four offers", refusal, five.summed(five.sum()))
    other = r.request(SUM, r.start([0, 1, 2], None)[:-32] + OTHER + sums_field([]))
    r.case("M3", "other digest", refused(other), good)
    r.case("M3", "below the quorum", refused(r.sum([0])), good)
    r.case("Q1", "linear query", refused(r.query()), good)
    r.case("H4", "shares after a sum", good, refused(r.shares(r.items[:3])))
    r.case("R1", "shares and sum again", good, r.handed | {"same_as": 1}, good | {"same_as": 2})
    r.case("R2", "sum after the end", step("abort"), refused(r.sum()))
    r.case(
        "R2",
        "answered requests after the end",
        good,
        step("abort"),
        refused(r.sum()),
        refused(r.shares(r.items)),
    )
    r.case("S1", "other cohort", good, refused(r.sum([0, 1])), good)
    panels = [four.summed(four.sum(panel=panel)) for panel in ([0, 1, 2], [0, 1, 3])]
    four.case("S1", "other panel", *panels, refused(four.sum([0, 1], [0, 2, 3])))
    for name, changes, degrees, is_cohort in DOMINANCE:
        x = Held(stated=degrees, **ALONE | STATED | changes)
        total = x.sum(range(len(degrees)))
        x.case("S2", name, x.summed(total) if is_cohort else refused(total))
    for name, x in {
        "round key": Held(offers=lambda d: [*d.offers[:2], d.offer(2, ZERO)]),
        "sealing key": Held(sealing=ZERO),
    }.items():
        x.case("K1", f"zero secret with a {name}", refused(x.sum(), "malformed"))
    for name, x in {
        "a committee of one": Held(**ALONE),
        "the middle index": Held(1),
        "a share that is no seed": Held(2),
        "a holder made no offer": Held(2, offers=lambda d: d.offers[1:], **FOUR),
        "three primes": Held(declared=1, degrees=[2**17] * 4),
    }.items():
        x.case("M4", f"linear sum, {name}", x.summed(x.sum()))


def false_queries(r, panel, measured):
    """The query has the u of three clients, and then 40 w."""
    swapped = {0: r.u(1)[0], 1: r.u(0)[0]}
    for name, changed in ("another u", {2: sparse(0)}), ("two u swapped", swapped):
        r.case("Q7", name, refused(r.query(panel=panel, changed=changed)), measured)
    first, last = (SUITE.w(r.params, 0, H(b"seed 0"), rho, 0) for rho in (0, 39))
    (head,) = r.query(panel=panel)
    reseeded = edit(head, body=head[114:-64].replace(H(b"seed 0"), ZERO))
    for name, bad in {
        "another seed": [reseeded],
        "another last w": r.query(panel=panel, changed={42: sparse(0)}),
        "two w swapped": r.query(panel=panel, changed={3: last, 42: first}),
    }.items():
        r.case("Q8", name, refused(bad), refused([head]), refused(r.shares(r.items)))

    x = Held(**ROBUST | FOUR)
    for name, projection in ("no", b""), ("a longer", OTHER + b"\0"):
        spoiled = x.shares([x.item(0, projection=projection), *x.items[1:]])
        x.add(
            "H5",
            f"commitment with {name} projection digest",
            ROLE,
            x.answered(spoiled, opened=[1, 2, 3]),
        )
    x.items[0] = x.item(0, projection=D("projection", x.u(0)[0]))
    handed = x.answered(x.shares(x.items))
    x.add("Q7", "a digest of values that are not reduced", ROLE, handed, refused(x.query()))


def robust_sums():
    r = Held(**ROBUST | FOUR)
    clients, panel, weights = [0, 1, 2], [0, 1, 2], [(0, 254), (0, 0), (0, 127)]
    query, total = r.query(panel=panel), r.sum(clients, panel, weights)
    measured, good = r.answered(query), r.summed(total)
    r.add("M1", "query before the shares", ROLE, refused(query))
    r.case("E6", "query of another round", refused([edit(*query, round=OTHER)], "wrong-round"))
    r.case(
        "F1", "query cut", refused([edit(*query, body=query[0][114 : -64 - 3 * ROW])], "truncated")
    )
    r.case("M3", "query below the quorum", refused(r.query([0])))
    r.case("S3", "sum before the query", refused(total), measured, good)
    r.case("H4", "shares after a query", measured, refused(r.shares(r.items[:3])))
    r.case("Q1", "second query", measured, refused(r.query(panel=panel, nonce=ZERO)))
    r.case("R1", "query again, after the sum", measured, good, measured | {"same_as": 2})
    r.case("S1", "other weights", measured, good, refused(r.sum(clients, panel, [(0, 1)] * 3)))
    for label, name, bad in [
        ("S3", "other listing", r.sum([0, 1], panel, [(0, 1)] * 2)),
        ("S3", "a member that did not measure", r.sum(clients, [0, 1, 3], weights)),
        ("S4", "single with two rows", r.sum(clients, panel, [(0, 1), (0, 1), (1, 0)])),
        ("S5", "one positive weight", r.sum(clients, panel, [(0, 1), (0, 0), (0, 0)])),
        ("S5", "a weight under half", r.sum(clients, panel, [(0, 255), (0, 0), (0, 127)])),
    ]:
        r.case(label, name, measured, refused(bad), good)
    light = r.summed(r.sum(clients, panel, [(0, 254), (0, 1), (0, 127)]))
    r.case("S5", "a light weight beside min_clients", measured, light)
    false_queries(r, panel, measured)

    five = FIVE | {"c": 2}
    wide = Held(offers=lambda d: [*d.offers, edit(d.offers[0], key=STRANGER)], **ROBUST | five)
    wide.case("M2", "query to 2c members", refused(wide.query(panel=[0, 1, 2, 3])))

    everything = {"keys": 2, "tensors": [W, MEAN], "rooted": 1, "all_pairs": 0, "reducer": 1}
    r, clients = Held(3, **ROBUST | FOUR | everything), [0, 1, 2, 3]
    measured, whole = r.answered(r.query(clients)), [(0, 1)] * 4
    good = r.summed(r.sum(clients, [0, 1, 3], [(1, 2), (0, 2), (0, 3), (1, 4), *whole]))
    r.case("M4", "two keys, a root, buckets, and no seed", measured, good)
    r.case("Q7", "another u of the second key", refused(r.query(clients, changed={45: sparse(0)})))
    r.case("Q8", "another w of the second key", refused(r.query(clients, changed={49: sparse(0)})))
    bad = [
        refused(r.sum(clients, None, whole + x)) for x in ([(1, 1)] * 4, [*whole[:3], (65535, 1)])
    ]
    r.case("S5", "an empty row of the second key", measured, *bad, good)


def ranks():
    r, clients = Held(**ROBUST | {"roster": MANY[:33], "rooted": 1, "reducer": 1}), [0, 1, 2, 3]
    measured = r.answered(r.query(clients))
    summed = r.summed(r.sum(clients, None, [(1, 2), (0, 2), (0, 3), (1, 4)]))
    r.case("M4", "rank 2, a root and buckets", measured, summed)
    r.case("Q7", "rank 2, another u[1]", refused(r.query(clients, changed={45: sparse(0)})))
    r.case("Q8", "rank 2, another w[1]", refused(r.query(clients, changed={49: sparse(0)})))


SECTIONS = long_bodies, share_requests, linear_sums, robust_sums, ranks
