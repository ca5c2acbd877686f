"""Sections 3 and 6 to 8, and 12, for the aggregator.

This is a checker, not a server. Its only rule weighs the clients that pass alike, its public
update is zero, and its only reducer is single. Where a repeat would expose a client, it fails the
round, and looks for no other request.
"""

import os
import struct
from collections import Counter

import numpy as np

from . import hashing, query, ranges, release, repeats, results, ring
from .fields import ZERO, Reader, Refusal, blob, flags, need, read_flags
from .intake import Intake
from .messages import (
    ANNOUNCEMENT,
    ANSWER,
    QUERY,
    RANGES,
    SHARES,
    SUM,
    UPLOAD,
    digest,
    parse,
    read_long,
    sign,
    write_long,
)
from .parameters import announced, offers_field, proposed
from .primitives import ROW, K, dot, inner, pack, seal, secret, unpack
from .ring import N, P
from .shares import by_key, uploads_digest


def whole(residues):
    """Return the numbers nearest zero, for rows of three residues."""
    return ring.centre(ring.combine(np.transpose(residues), ring.PRIMES[:3]), ring.Q3)


class Aggregator:
    """`key` and `sealing` are the private keys behind `proposal`."""

    def __init__(self, key, sealing, proposal, description, reference=None):
        self.key, self.sealing, self.description = key, sealing, description
        self.reference, self.ranges = reference, None
        self.proposal, self.state = proposed(proposal), "proposed"
        self.subject, self.requests = None, {}  # what is pending, and its messages by holder index
        self.rejected, self.values, self.sums = set(), None, []

    def open(self, offers):
        """Take the offers, and return the announcement."""
        p, by_holder = self.proposal, {}
        need(self.state == "proposed", "round", "T1")
        for offer in offers:
            holder, round_key = p.offer(offer)
            need(secret(self.sealing, round_key), "malformed", "O1")
            by_holder[holder] = offer
        need(len(offers) == len(by_holder) >= p.smallest_panel(p.robust), "round", "O2")
        field = offers_field([by_holder[holder] for holder in p.committee if holder in by_holder])
        announcement = sign(self.key, ANNOUNCEMENT, p.body + field + blob(self.description))
        self.round = self.params = announced(announcement)  # `params` is that of the present stage
        self.state = "stating" if self.round.has_statements else "open"
        if self.round.has_statements:
            self.params = self.round.stating()
        self.intake = Intake(self.params, self.sealing)
        return announcement

    def upload(self, data):
        need(self.state in ("stating", "open"), "round", "U1")
        need(
            not self.ranges or parse(data, [UPLOAD]).round != self.round.at(ZERO).id, "round", "G3"
        )
        return self.intake.receive(data)

    def close(self):
        need(self.state in ("stating", "open"), "round", "T1")
        params, clients = self.params, self.intake.complete()
        need(self.intake.are_enough(clients), "round", "U8")
        if self.state == "stating" and params.robust:
            words = {i: int.from_bytes(self.intake.segments[i][0], "little") for i in clients}
            chosen = ranges.for_robust(params, {i: min(word, 255) for i, word in words.items()})
            self.rejected |= set(clients) - set(chosen.clients)
            self.fail_unless(len(chosen.clients) >= params.quorum, "G13")
            return self.set_ranges(chosen)
        following = "closed" if params.robust else "selected"
        self.clients, self.state = clients, "ranging" if self.state == "stating" else following
        bundles, bodies = [self.intake.bundle(client) for client in clients], {}
        for index in range(params.k):
            items = b"".join(blob(x.commitment) + blob(x.encrypted_shares[index]) for x in bundles)
            counts = struct.pack("<BI", index, len(clients))
            bodies[index] = offers_field(params.offers) + blob(params.stage) + counts + items
        self.pend(SHARES, bodies)

    def set_ranges(self, chosen):
        stated = dict(zip(chosen.clients, self.intake.degrees(chosen.clients), strict=True))
        self.ranges = sign(self.key, RANGES, chosen.body, self.round.id)
        self.params = self.round.under(chosen)
        self.intake = Intake(self.params, self.sealing, stated)
        self.stop("open")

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
        self.requests = {
            j: write_long(self.key, subject, x, self.params.id) for j, x in bodies.items()
        }

    def ask(self, subject, panel, rest):
        commitments = {i: digest(self.intake.bundle(i).commitment) for i in self.clients}
        listing = flags(self.clients, self.params.n) + uploads_digest(commitments, self.clients)
        self.pend(subject, dict.fromkeys(panel, flags(panel, self.params.k) + listing + rest))

    def accept(self, answers):
        """`answers` maps each holder that answered to its messages."""
        need(self.subject, "round", "T1")
        params, answered = self.params, {}
        for holder, messages in answers.items():
            need(holder in [params.holders[j] for j in self.requests], "stranger", "E4")
            head, body = read_long(messages, [ANSWER], holder, params.id)
            index = params.holders.index(holder)
            need(head.series == digest(self.requests[index][0]), "wrong-round", "R3")
            with Reader(body) as r:
                answered[index] = self.read(r, holder, index, head.series)
        steps = {SHARES: self.take_opened, QUERY: self.take_measurements, SUM: self.take_sum}
        steps[self.subject](answered)

    def read(self, r, holder, index, request):
        params = self.params
        if self.subject == SHARES:
            return set(self.clients) - set(read_flags(r, params.n)), repeats.read_sums(r)
        listed = len(self.clients)
        entries = params.keys * (len(params.pairs(listed)) + (42 + params.rooted) * listed)
        count = -(-entries // N) if self.subject == QUERY else params.keys * params.R
        key = K(
            "secagg answer 2", params.id, holder + request, self.sealing, params.round_keys[index]
        )
        return unpack(seal(key, 0, r.take(count * params.r * ROW)), params.r)

    def remaining(self, answered):
        """Return the holders that remain after [H7]. Each has claimed some shares and some sums."""
        params, fewest = self.params, self.params.smallest_panel(self.params.robust)
        need(len(answered) >= fewest, "round", "H6")
        makers = Counter(claim for both in answered.values() for kind in both for claim in kind)
        doubts = {
            j: [sum(makers[claim] <= params.c for claim in kind) for kind in (sums, shares)]
            for j, (shares, sums) in answered.items()
        }
        trusted = sum(doubt == [0, 0] for doubt in doubts.values())
        return sorted(sorted(doubts, key=lambda j: (doubts[j], j))[: max(trusted, fewest)])

    def take_opened(self, answered):
        params, holders = self.params, self.remaining(answered)
        self.rejected |= set().union(*(answered[j][0] for j in holders))
        self.earlier = set().union(*(answered[j][1] for j in holders))
        self.clients = [client for client in self.clients if client not in self.rejected]
        self.fail_unless(self.intake.are_enough(self.clients), "H8")
        self.silences = dict.fromkeys(holders, 0)
        if params.robust:
            self.ask(QUERY, holders, self.query())
        else:
            self.choose(degrees := self.intake.degrees(self.clients), b"")
            self.fail_unless(params.stage == ZERO or not results.is_swamped(params, degrees), "G10")

    def choose(self, weights, stated):
        """Ask for the sum with these weights of the listed clients, which `stated` encodes."""
        params, positive = (
            self.params,
            {i: W for i, W in zip(self.clients, weights, strict=True) if W},
        )
        own = {repeats.served(params, key, positive) for key in range(params.keys)}
        exposed = params.has_topic() and repeats.exposed(params, self.earlier, own)
        self.fail_unless(not exposed, "S8")
        self.ask_sum(stated + repeats.sums_field(sorted(self.earlier)))

    def ask_sum(self, rest):
        panel = sorted(self.silences, key=self.silences.get)[: self.params.smallest_panel(False)]
        self.asked = rest
        self.ask(SUM, sorted(panel), rest)

    def query(self):
        """Make the check [H9], and return the part of a query that follows its listing."""
        params, keys = self.params, range(self.params.keys)
        self.a, b, u = [query.public(params, key) for key in keys], {}, {}
        for client in self.clients:
            b[client] = [self.intake.under_key(client, key) for key in keys]
            hashed = [hashing.robust(params, key, b[client][key]) for key in keys]
            u[client] = [rows[:-1] for rows in hashed]
            digests = query.projection_digest(u[client]) + hashing.digest(pack(hashed))
            if digests != self.intake.bundle(client).commitment[-128:-64]:
                self.rejected.add(client)
        self.clients = [client for client in self.clients if client not in self.rejected]
        self.fail_unless(len(self.clients) >= params.quorum, "H9")
        self.b = [[b[client][key] for client in self.clients] for key in keys]
        seeds, self.directions = [os.urandom(32) for _ in keys], []
        body = os.urandom(32) + b"".join(seeds)
        for key, seed in enumerate(seeds):
            rho = list(map(query.transformed, query.directions(params, key, seed)))
            rho += [np.zeros_like(rho[0])] * params.rooted
            rows = [u[i][key] for i in self.clients] + [query.project(self.a[key], y) for y in rho]
            body += pack(np.swapaxes(rows, 0, 1))
            self.directions.append(rho)
        return body

    def take_measurements(self, answered):
        params, rows = self.params, len(self.clients)
        need(len(answered) == len(self.requests), "round", "Q2")
        totals, self.gram = iter(sum(answered.values()).transpose(0, 2, 1).reshape(-1, 3)), []
        passed = np.ones(rows, bool)
        for b, directions in zip(self.b, self.directions, strict=True):
            G = np.zeros((rows, rows), object)
            for i, j in params.pairs(rows):
                G[i, j] = G[j, i] = whole(next(totals) + inner(b[i], b[j]))
            probes = [whole([next(totals) + inner(x, rho) for rho in directions]) for x in b]
            parities = [whole([next(totals), next(totals)]) for _ in b]
            for i in range(rows):
                passed[i] &= not parities[i].any()  # Q3
                passed[i] &= abs(probes[i][:40]).max() <= 2**41  # Q4
                passed[i] &= 0 <= G[i, i] <= 1.001 * 2**72  # Q5
            self.gram.append(G)
        self.rejected |= {client for client, ok in zip(self.clients, passed, strict=True) if not ok}
        self.fail_unless(passed.sum() >= params.quorum, "Q6")
        self.state, self.weights = "selected", passed.astype(int)
        stated = b"".join(struct.pack("<HB", 0, W) for W in self.weights) * params.keys
        self.choose(self.weights.tolist(), stated)

    def take_sum(self, answered):
        params = self.params
        if silent := set(self.requests) - set(answered):
            counts = {j: count + (j in silent) for j, count in self.silences.items()}
            left = {j: count for j, count in counts.items() if count < 2}
            need(len(left) >= params.smallest_panel(False), "round", "S6")
            self.silences = left
            return self.ask_sum(self.asked)
        s = by_key(params, sum(answered.values()) % P[: params.r])
        self.stop("failed")  # until every check has passed
        if params.robust:
            groups = self.robust_changes(s)
        else:
            degrees, parts = self.intake.degrees(self.clients), self.decrypted(s[0])
            if params.stage == ZERO:
                stated = dict(zip(self.clients, degrees, strict=True))
                return self.set_ranges(results.linear_ranges(params, parts, stated, self.reference))
            groups = results.linear_changes(params, parts, degrees)
        self.values, self.state = results.values(params, groups, self.reference), "released"

    def release(self):
        return release.write(self.key, self.round.id, self.ranges or b"", b"".join(self.sums))

    def signed(self, clients):
        """Return each of these clients' share commitment and hash, and the sum of the hashes."""
        bundles = {client: self.intake.bundle(client) for client in clients}
        total = sum(unpack(x.hash, self.params.r) for x in bundles.values()) % P[: self.params.r]
        return {client: x.commitment + x.hash for client, x in bundles.items()}, total

    def decrypted(self, s):
        """Return each segment's Y and ν, and keep the sum for the release."""
        params, (signed, total) = self.params, self.signed(self.clients)
        b = [sum(self.intake.ciphertexts(i, x) for i in self.clients) for x in params.checked()]
        parts = results.decrypted(params, b, s, len(self.clients))
        need((hashing.linear(params, b) == total).all(), "round", "D6")
        self.sums.append(release.linear_sum(params, signed, s, b))
        return parts

    def robust_changes(self, s):
        """Return each group's z and the bound on its noise, and keep the sum for the release."""
        params, W, groups, rows = self.params, self.weights, [], []
        signed, total = self.signed(i for i, w in zip(self.clients, W, strict=True) if w)
        weights = [1] * len(signed), 1 / len(signed)
        for key, (a, b, G) in enumerate(zip(self.a, self.b, self.gram, strict=True)):
            y = (np.tensordot(W, b, 1) - dot(a, s[key])) % P[:3]
            y = ring.centre(np.concatenate([ring.untransform(x[:2]) for x in y]), ring.Q2)
            M = sum(w * G[i, i] ** 0.5 for i, w in enumerate(W) if w) ** 2
            excess = abs(y @ y - W @ G @ W) if params.all_pairs or W.sum() == 1 else y @ y - M
            need(excess <= 1e-9 * M, "round", "D4")
            if key == 0 and params.reference == ZERO:
                need(self.are_apart(G[np.ix_(W > 0, W > 0)].astype(float), y), "round", "G11")
            hashed = hashing.decrypted(params, key, s[key], y)
            need((hashed == total.reshape(params.keys, -1, 3, N)[key]).all(), "round", "D6")
            rows += np.split(y, range(64 * N, len(y), 64 * N))
            groups.append(results.robust_changes(params, key, y, *weights))
        self.sums.append(release.robust_sum(params, signed, [weights] * params.keys, s, rows))
        return groups

    def are_apart(self, G, y):
        """Return whether [G11] holds. `G` covers the valid updates, and `y` is their plain sum."""
        params, count, squares, V = self.params, len(G), np.diag(G), len(y) * 2**20
        if count == 1:
            return True
        spread = squares.mean() - y @ y / count**2 - V * (1 - 1 / count)
        if params.all_pairs:
            halves = ((squares + squares[:, None]) / 2 - G)[~np.eye(count, dtype=bool)]
            spread = max(spread, np.median(np.median(halves.reshape(count, -1), axis=1)) - V)
        usual, floor, size = np.median(squares) - V, 2**13 * (8 * V) ** 0.5, params.sizes[0]
        theta = min(1, 3 * max(usual, 0) ** 0.5 / 2**36)
        margin = 20 if params.is_limited or size <= 256 else max(20, 200 * theta)
        is_small = size <= 2**14 and (params.is_limited or theta > 1 / 4)
        are_equal = spread <= floor and (is_small or usual <= floor)
        return are_equal or spread >= size * (margin * 2**10) ** 2
