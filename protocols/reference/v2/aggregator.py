"""Sections 3 and 6 to 8, for the aggregator.

This is a checker, not a server. Its only rule weighs the clients that pass alike, its public
update is zero, and it ends with each group's values, from which it makes no release.
"""

import os
import struct

import numpy as np

from .. import ring
from ..ring import N, P
from ..wire import ANNOUNCEMENT, QUERY, SUM, Reader, Refusal, blob, need
from . import encoding
from .intake import Intake
from .messages import ANSWER, SHARES, digest, flags, read_flags, read_long, sign, write_long
from .primitives import ROW, K, conj, dot, inner, pack, seal, secret, unpack
from .shares import by_key, uploads_digest
from .terms import announced, offers_field, proposed


def whole(residues):
    """The numbers nearest zero, for rows of three residues."""
    return ring.centre(ring.combine(np.transpose(residues), ring.PRIMES[:3]), ring.Q3)


class Aggregator:
    """`key` and `sealing` are the private keys behind `proposal`."""

    def __init__(self, key, sealing, proposal, description):
        self.key, self.sealing, self.description = key, sealing, description
        self.proposal, self.state = proposed(proposal), "proposed"
        self.subject, self.requests = None, {}  # what is pending, and its messages by place
        self.rejected, self.values = set(), None

    def open(self, offers):
        """The announcement."""
        p, by_holder = self.proposal, {}
        need(self.state == "proposed", "round", "T1")
        for offer in offers:
            holder, round_key = p.offer(offer)
            need(secret(self.sealing, round_key), "malformed", "O1")
            by_holder[holder] = offer
        need(len(offers) == len(by_holder) >= p.fewest, "round", "O2")
        field = offers_field([by_holder[holder] for holder in p.committee if holder in by_holder])
        announcement = sign(self.key, ANNOUNCEMENT, p.body + field + blob(self.description))
        self.t, self.state = announced(announcement), "open"
        self.intake = Intake(self.t, self.sealing)
        return announcement

    def upload(self, data):
        need(self.state == "open", "round", "U1")
        return self.intake.receive(data)

    def close(self):
        need(self.state == "open", "round", "T1")
        t, seats = self.t, self.intake.complete()
        need(self.intake.counted(seats), "round", "U8")
        self.seats, self.state = seats, "closed" if t.robust else "selected"
        parcels, bodies = [self.intake.parcel(seat) for seat in seats], {}
        for place in range(t.k):
            items = b"".join(blob(ticket) + blob(boxes[place]) for ticket, boxes in parcels)
            bodies[place] = offers_field(t.offers) + struct.pack("<BI", place, len(seats)) + items
        self.pend(SHARES, bodies)

    def abort(self):
        self.stop("released" if self.state == "released" else "failed")

    def stop(self, state):
        self.state, self.subject, self.requests = state, None, {}

    def fail_unless(self, condition, label):
        if not condition:
            self.stop("failed")
            raise Refusal("round", label)

    def pend(self, subject, bodies):
        self.subject = subject
        self.requests = {j: write_long(self.key, subject, x, self.t.id) for j, x in bodies.items()}

    def ask(self, subject, panel, rest):
        tickets = {seat: digest(self.intake.parcel(seat)[0]) for seat in self.seats}
        listing = flags(self.seats, self.t.n) + uploads_digest(tickets, self.seats)
        self.pend(subject, dict.fromkeys(panel, flags(panel, self.t.k) + listing + rest))

    def accept(self, answers):
        """`answers` maps each holder that answered to its messages."""
        need(self.subject, "round", "T1")
        t, heard = self.t, {}
        for holder, messages in answers.items():
            need(holder in [t.holders[j] for j in self.requests], "stranger", "E4")
            head, body = read_long(messages, [ANSWER], holder, t.id)
            place = t.holders.index(holder)
            need(head.series == digest(self.requests[place][0]), "wrong-round", "R3")
            with Reader(body) as r:
                heard[place] = self.read(r, holder, place, head.series)
        {SHARES: self.handed, QUERY: self.measured, SUM: self.summed}[self.subject](heard)

    def read(self, r, holder, place, request):
        t = self.t
        if self.subject == SHARES:
            return read_flags(r, t.n)
        entries = t.keys * (len(t.pairs(len(self.seats))) + (42 + t.rooted) * len(self.seats))
        count = -(-entries // N) if self.subject == QUERY else t.keys * t.R
        key = K("secagg answer 2", t.id, holder + request, self.sealing, t.round_keys[place])
        return unpack(seal(key, 0, r.take(count * t.r * ROW)), t.r)

    def handed(self, heard):
        t = self.t
        need(len(heard) >= t.smallest_panel(t.robust), "round", "H6")
        seats = self.intake.counted(set(self.seats).intersection(*heard.values()))  # H7
        self.fail_unless(seats, "H8")
        self.seats, self.rejected = seats, set(self.seats) - set(seats)
        self.silences = dict.fromkeys(sorted(heard), 0)
        if t.robust:
            self.ask(QUERY, heard, self.query())
        else:
            self.ask_sum(b"")

    def ask_sum(self, weights):
        panel = sorted(self.silences, key=self.silences.get)[: self.t.smallest_panel(False)]
        self.asked = weights
        self.ask(SUM, sorted(panel), weights)

    def query(self):
        """What follows a query's listing."""
        t, body, self.a, self.b, self.directions = self.t, os.urandom(32), [], [], []
        for key in range(t.keys):
            segments = [segment for segment in t.segments if segment.key == key]
            a = np.concatenate([encoding.public(t, segment) for segment in segments])
            b = [
                np.concatenate([self.intake.ciphertexts(seat, segment) for segment in segments])
                for seat in self.seats
            ]
            coins = np.frombuffer(os.urandom(40 * len(a) * N), "u1").reshape(40, -1, N).astype(int)
            rho = [np.array([ring.transform(x % 2 - x // 2 % 2, 3) for x in row]) for row in coins]
            rho += [np.zeros_like(rho[0])] * t.rooted
            columns = a.swapaxes(0, 1)  # a[x], over the key's ciphertexts
            body += pack([dot(conj(x), y) for x in columns for y in [*columns, *b, *rho]])
            self.a.append(a)
            self.b.append(b)
            self.directions.append(rho)
        return body

    def measured(self, heard):
        t, rows = self.t, len(self.seats)
        need(len(heard) == len(self.requests), "round", "Q2")
        totals, self.gram = iter(sum(heard.values()).transpose(0, 2, 1).reshape(-1, 3)), []
        passed = np.ones(rows, bool)
        for b, directions in zip(self.b, self.directions, strict=True):
            G = np.zeros((rows, rows), object)
            for i, j in t.pairs(rows):
                G[i, j] = G[j, i] = whole(next(totals) + inner(b[i], b[j]))
            probes = [whole([next(totals) + inner(x, rho) for rho in directions]) for x in b]
            parities = [whole([next(totals), next(totals)]) for _ in b]
            for i in range(rows):
                passed[i] &= not parities[i].any()  # Q3
                passed[i] &= abs(probes[i][:40]).max() <= 2**41  # Q4
                passed[i] &= 0 <= G[i, i] <= 1.001 * 2**72  # Q5
            self.gram.append(G)
        self.rejected |= {seat for seat, ok in zip(self.seats, passed, strict=True) if not ok}
        self.fail_unless(passed.sum() >= t.quorum, "Q6")
        self.state, self.weights = "selected", passed.astype(int)
        self.ask_sum(b"".join(struct.pack("<HB", 0, W) for W in self.weights) * t.keys)

    def summed(self, heard):
        t = self.t
        if silent := set(self.requests) - set(heard):
            counts = {j: count + (j in silent) for j, count in self.silences.items()}
            left = {j: count for j, count in counts.items() if count < 2}
            need(len(left) >= t.smallest_panel(False), "round", "S6")
            self.silences = left
            return self.ask_sum(self.asked)
        s = by_key(t, sum(heard.values()) % P[: t.r])
        self.stop("failed")  # until every check has passed
        self.values = self.robust_values(s) if t.robust else self.plain_values(s[0])
        self.state = "released"

    def plain_values(self, s):
        """Each group's, less x0."""
        values, degrees = [[], []], self.intake.degrees(self.seats)
        for segment in self.t.segments:
            b = sum(self.intake.ciphertexts(seat, segment) for seat in self.seats)
            values[segment.group].extend(encoding.decode(self.t, segment, b, s, degrees))
        return values

    def robust_values(self, s):
        """Each group's z."""
        t, W, values = self.t, self.weights, []
        for key, (a, b, G) in enumerate(zip(self.a, self.b, self.gram, strict=True)):
            y = (np.tensordot(W, b, 1) - dot(a, s[key])) % P[:3]
            y = ring.centre(np.concatenate([ring.untransform(x[:2]) for x in y]), ring.Q2)
            M = sum(w * G[i, i] ** 0.5 for i, w in enumerate(W) if w) ** 2
            excess = abs(y @ y - W @ G @ W) if t.all_pairs or W.sum() == 1 else y @ y - M
            need(excess <= 1e-9 * M, "round", "D4")
            limit = 16 * t.sizes[1] ** 0.5 if key else t.limit
            values.append(y[: t.sizes[key]] * limit / (2**36 * int(W.sum())))
        return values
