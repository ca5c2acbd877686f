"""Sections 3 and 6, for a key holder. It keeps in memory what a deployment keeps on disk."""

from collections import namedtuple

import numpy as np

from ..ring import PRIMES, N, P
from ..wire import QUERY, SUM, Reader, identity, need
from . import shares
from .messages import (
    ANSWER,
    ENVELOPE,
    OFFER,
    SHARES,
    TICKET,
    flags,
    read_flags,
    read_long,
    sign,
    write_long,
)
from .primitives import ROW, D, K, U, conj, dot, inner, lagrange, pack, seal, unpack
from .terms import Round, proposed

Share = namedtuple("Share", "degree s g")


class KeyHolder:
    """`key` is its Ed25519 private key, and `round_key` a fresh X25519 one.

    `own` has its settings: `aggregator`, `committee`, `c`, `known` and `min_clients`.
    """

    def __init__(self, key, round_key, proposal, own):
        p = self.proposal = proposed(proposal, [own["aggregator"]])
        need(identity(key) in p.committee, "stranger", "P10")
        need(p.has_committee(own["committee"], own["c"]), "policy", "P11")
        known = set(p.roster) <= set(own["known"])
        need(known and p.min_clients >= own["min_clients"], "policy", "P12")
        self.key, self.round_key = key, round_key
        self.offer = sign(key, OFFER, identity(round_key), p.id)
        self.t = self.measured = self.content = None
        self.answers, self.shares, self.tickets = {}, {}, {}

    def abort(self):
        """The round is over."""
        self.round_key, self.answers, self.shares = None, {}, {}

    def answer(self, messages):
        steps = {SHARES: self.take_shares, QUERY: self.query, SUM: self.sum}
        head, body = read_long(messages, steps, self.proposal.aggregator, None)
        need(self.round_key, "round", "R2")
        if self.answers.get(head.subject, [None])[0] != head.digest:  # R1
            body = steps[head.subject](head, Reader(body))
            answer = write_long(self.key, ANSWER, body, head.round, head.digest)
            self.answers[head.subject] = head.digest, answer
        return self.answers[head.subject][1]

    def take_shares(self, head, r):
        t, items = Round(self.proposal, r), {}
        with r:
            place = r.choice(t.k)
            for _ in range(r.uint(4)):
                m = ENVELOPE.read(ticket := r.take(r.uint(4)), [TICKET])
                box = r.take(r.uint(4))
                need(m.sender in t.roster, "stranger", "H1")
                need((seat := t.roster.index(m.sender)) not in items, "duplicate", "H2")
                items[seat] = ticket, box
        mine = (t.holders[place], t.round_keys[place]) == self.proposal.offer(self.offer)
        need(head.round == t.id and mine, "wrong-round", "H3")
        need(not self.measured and not self.content, "round", "H4")
        opened = {i: shares.open_share(t, place, self.round_key, *x) for i, x in items.items()}
        self.t, self.place = t, place
        self.shares = {seat: Share(*share) for seat, share in opened.items() if share}
        self.tickets = {seat: ENVELOPE.digest(items[seat][0]) for seat in self.shares}
        return flags(self.shares, t.n)

    def panel(self, head, r):
        t = self.t
        need(t, "round", "M1")
        need(head.round == t.id, "wrong-round", "E6")
        need(head.subject == SUM or (t.robust and not self.measured), "round", "Q1")
        panel = read_flags(r, t.k)
        enough = len(panel) >= t.smallest_panel(head.subject == QUERY)
        need(self.place in panel and enough, "round", "M2")
        return panel

    def check_listing(self, seats, digest):
        held = set(seats) <= set(self.shares) and len(seats) >= self.t.quorum
        need(held and digest == shares.uploads_digest(self.tickets, seats), "round", "M3")

    def masked(self, head, panel, value):
        """[M4]"""
        t, me, p = self.t, self.place, P[: self.t.r]
        total = lagrange([j + 1 for j in panel], me + 1, 0, t.r) * value % p
        for other in set(panel) - {me}:
            context = t.holders[min(me, other)] + t.holders[max(me, other)] + head.digest
            seed = K("secagg mask 2", t.id, context, self.round_key, t.round_keys[other])
            total += (1 if me < other else -1) * U(seed, t.r, len(value))
        key = K("secagg answer 2", t.id, t.holders[me] + head.digest, self.round_key, t.sealing)
        return seal(key, 0, pack(total % p))

    def query(self, head, r):
        t, panel = self.t, self.panel(head, r)
        with r:
            seats, digest, nonce = read_flags(r, t.n), r.take(32), r.take(32)
            size = t.R * (t.R + len(seats) + 40 + t.rooted) * 3 * ROW
            data = [r.take(size) for _ in range(t.keys)]
        self.check_listing(seats, digest)
        entries = []
        for key in range(t.keys):
            held = [(self.shares[seat].s[key], self.shares[seat].g[key]) for seat in seats]
            entries.extend(self.entries(held, unpack(data[key], 3), nonce, len(panel)))
        entries += [[0, 0, 0]] * (-len(entries) % N)
        value = np.reshape(entries, (-1, N, 3)).transpose(0, 2, 1) % P[:3]
        self.measured = panel, (seats, digest)
        return self.masked(head, panel, value)

    def entries(self, held, polynomials, nonce, members):
        """One key's, each as three residues. `held` is each row's shares of the key and noise."""
        t, primes = self.t, PRIMES[:3]
        A, u, w = np.split(polynomials.reshape(t.R, -1, 3, N), [t.R, t.R + len(held)], axis=1)
        u, w = u.swapaxes(0, 1), w.swapaxes(0, 1)  # each is then a row over x
        A = (A + conj(A.swapaxes(0, 1))) * ((P[:3] + 1) // 2) % P[:3]
        for i, j in t.pairs(len(held)):
            s_i, s_j = held[i][0], held[j][0]
            yield inner(dot(A, s_i), s_j) - inner(u[i], s_j) - inner(u[j], s_i)
        for s, g in held:
            for rho, direction in enumerate(w):
                yield (g[:, rho] if rho < 40 else 0) - inner(direction, s)
        drawn = U(D("parity", nonce), 3, 4 * t.R)
        gammas, etas = (drawn[0::4], drawn[1::4]), drawn[2:4]
        for s, g in held:
            for gamma, eta in zip(gammas, etas, strict=True):
                f = np.zeros(3, np.int64)
                for e in reversed(range(1, members - t.c)):
                    f = (f + eta[:, 39 + e]) * (self.place + 1) % primes
                yield (inner(gamma, s) + (eta[:, :40] * g % P[:3]).sum(axis=1)) % primes * f

    def sum(self, head, r):
        t, panel = self.t, self.panel(head, r)
        with r:
            content, seats, digest = r.data[r.at :], read_flags(r, t.n), r.take(32)
            chosen = [
                [(r.uint(2), r.uint(1)) if t.robust else (0, 1) for _ in seats]
                for _ in range(t.keys)
            ]
        need(self.content in (None, content), "round", "S1")
        self.check_listing(seats, digest)
        need(t.robust or t.cohort([self.shares[seat].degree for seat in seats]), "round", "S2")
        if t.robust:
            asked, listing = self.measured or ([], None)
            need(listing == (seats, digest) and set(panel) <= set(asked), "round", "S3")
        counts = [1 + max(row for row, _ in entries) for entries in chosen]
        need(t.reducer or max(counts) == 1, "round", "S4")
        value = []
        for key, entries in enumerate(chosen):
            for row in range(counts[key]):
                weights = {i: W for i, (x, W) in zip(seats, entries, strict=True) if x == row and W}
                need(len(weights) >= t.min_clients, "round", "S5")
                value.extend(sum(W * self.shares[i].s[key] for i, W in weights.items()) % P[: t.r])
        self.content = content
        return self.masked(head, panel, np.array(value))
