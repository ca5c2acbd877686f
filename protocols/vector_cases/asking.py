"""Sections 6 and 7, for the aggregator.

But for one real round, each client's key is zero, so a ciphertext is its message and the key
holders' answers can state any total. Those answers are sealed as the vector is replayed.
"""

import random
import struct
from itertools import zip_longest

import numpy as np
from reference import encoding, ring
from reference.client import upload
from reference.fields import flags
from reference.messages import ANSWER, QUERY, SHARES, SUM, digest, write_long
from reference.primitives import ROW, pack
from reference.repeats import sums_field
from reference.ring import PRIMES, Q2, N
from reference.shares import FIELDS

from .rounds import (
    ALONE,
    CLIENTS,
    COMMITTEE,
    FOUR,
    HOLDERS,
    MANY,
    ROBUST,
    ROSTER,
    STATED,
    SUITE,
    Round,
    W,
    edit,
)  # fmt: skip
from .suite import OTHER, step

ROLE, REFUSED = "aggregator", {"code": "round"}


def pending(subject, requests, **expect):
    """Return the reply of an aggregator with these requests, by holder."""
    heads = [digest(messages[0]).hex() for messages in requests.values()]
    return {"subject": subject, "panel": list(requests), "requests": heads} | expect


def answers(by_holder, **expect):
    listed = (x for holder, messages in by_holder.items() for x in (COMMITTEE[holder], *messages))
    return step("answers", *listed, **expect)


class Closed:
    """A round that has taken these uploads, and closed."""

    def __init__(self, r, uploads):
        self.r, self.params = r, r.params
        last = [x["messages"][0] for x in uploads if x["expect"]["complete"]]
        bundles = {ROSTER.index(message[38:70]): r.bundle(message) for message in last}
        self.commitments = {client: bundles[client][0] for client in sorted(bundles)}
        self.share_requests = {
            j: r.request(
                SHARES,
                r.shares_body(j, [(x, bundles[i][1][j]) for i, x in self.commitments.items()]),
            )
            for j in range(r.params.k)
        }
        self.steps = [*uploads, step("close", **pending(SHARES, self.share_requests))]

    def case(self, label, name, *steps):
        self.r.add(label, name, ROLE, *self.steps, *steps)

    def opened(self, holder, clients, served=()):
        request = digest(self.share_requests[holder][0])
        body = flags(clients, self.params.n) + sums_field(served)
        return write_long(HOLDERS[holder], ANSWER, body, self.params.id, request)

    def handed(self, holders=None, spoiled=(), served=(), **expect):
        """`spoiled` has the shares that a holder could not open, and `served` its earlier sums."""
        by_holder = {
            j: self.opened(
                j, self.commitments.keys() - dict(spoiled).get(j, ()), dict(served).get(j, ())
            )
            for j in holders or range(self.params.k)
        }
        return answers(by_holder, **expect)

    def sum(self, panel, clients=None, weights=(), earlier=()):
        listing = self.r.listing(
            {client: self.commitments[client] for client in clients or self.commitments}
        )
        entries = b"".join(struct.pack("<HB", 0, weight) for weight in weights)
        body = flags(panel, self.params.k) + listing + entries + sums_field(earlier)
        return dict.fromkeys(panel, self.r.request(SUM, body))

    def stating(self, holders, entries=(), **expect):
        """Answers whose total has these entries, and then zeros."""
        total = np.zeros((self.params.r, N), int)
        total[:, : len(entries)] = [[x % p for x in entries] for p in PRIMES[: self.params.r]]
        bodies = {holder: [pack(total * (holder == holders[0]))] for holder in holders}
        return answers(bodies, **expect) | {"seal_for": self.params.id.hex()}


def shares():
    r = Round(**ALONE)
    x = Closed(r, r.uploads(0, 1, 3))
    (head,), good = x.opened(0, x.commitments), x.handed(**pending(SUM, x.sum([0]), rejected=[]))
    faults = [
        *SUITE.series_faults(head),
        ("F3", "flag of 2", [edit(head, body=b"\0\1\1\2\1" + sums_field([]))], "malformed"),
        ("R3", "to another request", [edit(head, series=OTHER)], "wrong-round"),
    ]
    r.refuse_each(ROLE, x.steps, good, [(*y, [COMMITTEE[0], *bad], c) for *y, bad, c in faults])
    x.case("R3", "answer to the shares again", good, x.handed(code="wrong-round"))
    r.add("T1", "answer before the close", ROLE, x.handed(**REFUSED))
    x.case("T1", "answer after an abort", step("abort"), x.handed(**REFUSED))

    r = Round(**FOUR)
    x = Closed(r, r.uploads(3, 1, 0))
    good = x.handed([0, 2, 3], **pending(SUM, x.sum([0, 2, 3]), rejected=[]))
    x.case("H6", "too few for a panel", x.handed([0, 1], **REFUSED), good)
    for name, holders, spoiled, panel, rejected in [
        ("c holders could not open it", None, {0: [1]}, [1, 2, 3], []),
        ("c + 1 could not open it", None, {0: [1], 3: [1]}, [0, 1, 2], [1]),
        ("no panel without that holder", [0, 1, 3], {0: [1]}, [0, 1, 3], [1]),
        ("the fewest doubtful shares", None, {0: [1, 3], 1: [0]}, [1, 2, 3], [0]),
        ("the lowest index among equals", None, {1: [3], 2: [0]}, [0, 1, 3], [3]),
    ]:
        asked = pending(SUM, x.sum(panel, x.commitments.keys() - rejected), rejected=rejected)
        x.case("H7", name, x.handed(holders, spoiled, **asked))
    spoiled = dict.fromkeys([2, 3], (0, 1))
    x.case("H8", "below the quorum", x.handed(spoiled=spoiled, **REFUSED), x.handed(**REFUSED))

    r = Round(**ALONE | STATED)
    x = Closed(r, [*r.uploads(0, 1), *r.uploads(2, degree=40)])
    x.case("H8", "no cohort is left", x.handed(spoiled={0: [0]}, **REFUSED), x.handed(**REFUSED))


def numbered(r, client, rows, degree=1, check=(), hashed=None):
    """Return a linear upload whose segments begin with these rows of numbers, and then are 0.

    The key check begins with `check`. The hash is the true one, or that of the rows `hashed`.
    """
    pairs, own = zip_longest(r.params.segments, rows, fillvalue=()), r.hashed(hashed or rows, check)
    contents = [r.numbers(segment, row, segment.w) for segment, row in pairs]
    contents.append(r.bundled(r.commitment(client, degree, hashed=own), own, check))
    return r.uploads(client, contents=contents, degree=degree)


def linear(r, *rows, **options):
    """Close a round in which client 0 sent these numbers in each segment, and client 1 zeros."""
    return Closed(r, [*numbered(r, 0, rows, **options), *numbered(r, 1, [])])


def remainders(r, group, M):
    g, w = next((x.g, x.w) for x in r.params.segments if x.group == group)
    return [encoding.nearest(2**w * ring.centre(M, m), m) for m in encoding.MODULI[:g]]


def decoding():
    r, most, wide = Round(**ALONE), 15 * 2**23, 2**61  # of Y and of ΣM, for two of four clients
    for label, name, first, second, values in [
        ("D1", "padding of one step", [0, 0, 1, -1], [0, 0, 0, 1], {"w": [0, 0], "x": [0]}),
        ("D1", "padding of two steps", [0, 0, 2], [], None),
        ("D1", "padding of two steps, in group 1", [], [0] * (N - 1) + [-2], None),
        ("D2", "one step off the grid", [], [1, 0, -1], {"w": [0, 0], "x": [0]}),
        ("D2", "two steps off the grid", [], [0, 2, 0], None),
        (
            "D3",
            "at the limits",
            [most, -most],
            remainders(r, 1, -wide),
            {"w": [64, -64], "x": [-(2**40)]},
        ),
        ("D3", "above the limit", [0, most + 1], [], None),
        ("D3", "below the limit", [-most - 1], [], None),
        ("D3", "above the limit of group 1", [], remainders(r, 1, wide + 2**22), None),
    ]:
        x = linear(r, first, second)
        then = [x.stating([0], values=values)] if values else [x.stating([0], **REFUSED)] * 2
        x.case(label, name, x.handed(), *then)
    r, zeros = Round(**ALONE, tensors=[W]), {"values": {"w": [0, 0]}}
    for label, name, x, key, expect in [
        ("D5", "a key check of nine steps", linear(r, check=[9, -9]), [], zeros),
        ("D5", "a key check of ten steps", linear(r, check=[0, -10]), [], REFUSED),
        ("D5", "a wrong sum of keys", linear(r), [1], REFUSED),
        ("D6", "a false hash", linear(r, [2], hashed=[[3]]), [], REFUSED),
    ]:
        x.case(label, name, x.handed(), x.stating([0], key, **expect))
    for n in (32, 33):
        x = linear(Round(**ALONE, tensors=[W], roster=MANY[:n], bits=20), [15])
        released = x.stating([0], values={"w": [n / 2**10, 0]})
        x.case("D6", f"the primes of 20 bits for {n} clients", x.handed(), released)
    x = linear(r)
    x.case("T1", "answer after the release", x.handed(), x.stating([0]), x.stating([0], **REFUSED))


def panels():
    x, values = linear(Round(**FOUR), [15 * 2**17], []), {"w": [1, 0], "x": [0]}
    first, second = x.handed(**pending(SUM, x.sum([0, 1, 2]))), pending(SUM, x.sum([0, 2, 3]))
    x.case(
        "S6",
        "another panel",
        first,
        x.stating([0, 2], **second),
        x.stating([0, 2, 3], values=values),
    )
    again, good = pending(SUM, x.sum([0, 1, 2])), x.stating([0, 1, 2], values=values)
    silent = x.stating([0, 2], **again), x.stating([0, 2], **REFUSED)
    x.case("S6", "no other panel", x.handed([0, 1, 2]), *silent, good)


def unblurred(size):
    """Return the random bytes from which the reference makes a blur of 0."""
    return (struct.pack("<Q", 2**63) * size)[:size]


def real():
    """Real keys and masks, with the answers as they were sent."""
    r, uploads = Round(degrees=[1, 3, 1, 1]), []
    for client, (w, count) in enumerate([((2, -8), 10), ((0, 0.5), -30)]):
        model = {"w": (2, struct.pack("<2f", *w)), "x": (8, struct.pack("<q", count))}
        degree = r.params.degrees[client]
        groups = encoding.encode(r.params, model, None, degree, unblurred)
        sent = upload(
            r.params,
            CLIENTS[client],
            groups,
            FIELDS.pack(degree, 0),
            random.Random(client).randbytes,
        )
        uploads += [step("upload", message, complete=message == sent[-1]) for message in sent]
    holders = list(map(r.key_holder, range(3)))
    x = Closed(r, uploads)
    handed, summed = (
        {j: holders[j].answer(request) for j, request in requests.items()}
        for requests in (x.share_requests, x.sum(range(3)))
    )
    values = {"w": [0.5, -1.625], "x": [-20]}
    x.case("M4", "a real round", answers(handed), answers(summed, values=values))


def robust_upload(r, client, row):
    """Return a robust upload whose m begins with these numbers, and then is 0."""
    m, hashed = np.zeros(N, int), r.hashed([row])
    m[: len(row)] = row
    b = pack(ring.transform(m, 3)).ljust(encoding.length(r.params, r.params.segments[0]), b"\0")
    return r.uploads(client, contents=[b, r.bundled(r.commitment(client, hashed=hashed), hashed)])


def robust(changes, count):
    """Client 0 has sent (3, −4), in steps of 256 / 2^36, and the others zeros."""
    r = Round(**ROBUST | changes)
    others = r.uploads(*range(1, count), contents=[bytes(9 * ROW)])
    return Closed(r, [*robust_upload(r, 0, [3 << 28, -4 << 28]), *others])


def projections():
    """Each ciphertext is zeros. Those of clients 1 and 2 have the primes in place of 0."""
    r, zeros = Round(**ROBUST | ALONE), bytes(3 * ROW)
    unreduced = pack(np.broadcast_to(ring.P, (3, 3, N)))
    truthful = [r.uploads(client, contents=[unreduced]) for client in (1, 2)]
    for name, projection, hashed in [
        ("another projection digest", OTHER, zeros * 2),
        ("another last polynomial of the hash", None, zeros + b"\1" + zeros[1:]),
        ("a hash that is not reduced", None, zeros + unreduced[: 3 * ROW]),
    ]:
        bundle = r.bundled(r.commitment(0, projection=projection, hashed=hashed), hashed)
        false = r.uploads(0, contents=[zeros * 3, bundle])
        x = Closed(r, [*false, *truthful[0], *truthful[1]])
        x.case("H9", name, x.handed(subject=QUERY, rejected=[0]))
    x = Closed(r, [*false, *truthful[0]])
    x.case("H9", "below the quorum", x.handed(**REFUSED), x.handed(**REFUSED))


def queries():
    x, everyone = robust({"rooted": 1}, 3), [0, 1, 2]
    asked, most = x.handed(subject=QUERY, panel=everyone, rejected=[]), int(1.001 * 2**72)
    square, probes, parities = 5, 6 + 2 * 41, 6 + 3 * 41 + 4  # client 2's first entry of each

    def measured(changes, **expect):
        return x.stating(everyone, [changes.get(i, 0) for i in range(parities + 2)], **expect)

    def selected(changes, rejected=()):
        weights = [client not in rejected for client in everyone]
        return measured(
            changes, **pending(SUM, x.sum(everyone, None, weights), rejected=[*rejected])
        )

    x.case("H6", "2c answers, if robust", x.handed([0, 1], **REFUSED))
    x.case("Q2", "a member is silent", asked, x.stating([0, 1], **REFUSED), selected({}))
    for label, name, changes, rejected in [
        ("Q3", "first parity", {parities: 1}, [2]),
        ("Q3", "second parity", {parities - 1: -1}, [1]),
        (
            "Q4",
            "probes at the limits",
            {probes: 2**41, probes + 39: -(2**41), probes + 40: 2**70},
            [],
        ),
        ("Q4", "probe too high", {probes + 39: 2**41 + 1}, [2]),
        ("Q4", "probe too low", {probes: -(2**41) - 1}, [2]),
        ("Q5", "square at the limit", {square: most - 2**30}, []),
        ("Q5", "square too high", {square: most + 2**30}, [2]),
        ("Q5", "square of −1", {square: -1}, [2]),
    ]:
        x.case(label, name, asked, selected(changes, rejected))
    failed = measured({square: -1, parities - 1: 1}, **REFUSED), measured({}, **REFUSED)
    x.case("Q6", "one client is left", asked, *failed)
    released = x.stating(everyone, values={"w": [1.5, -2]})
    x.case("D4", "the predicted norm", asked, selected({square: -1}, [2]), released)
    x.case(
        "D4",
        "norm too low",
        asked,
        selected({square: 2**40}),
        *[x.stating(everyone, **REFUSED)] * 2,
    )

    x = robust(ALONE | {"all_pairs": 0}, 2)
    for name, entries, expect in [
        ("within the triangle inequality", [0, 2**60], {"values": {"w": [1.5, -2]}}),
        ("beyond the triangle inequality", [-(2**40)], REFUSED),
    ]:
        x.case("D4", name, x.handed(), x.stating([0], entries), x.stating([0], **expect))
    wrong = x.stating([0], [Q2], **REFUSED)
    x.case("D6", "a sum of keys that is wrong modulo p2", x.handed(), x.stating([0]), wrong)


SECTIONS = shares, decoding, panels, real, projections, queries
