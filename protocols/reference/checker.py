"""The servers' checks and states. Each step accepts its messages or raises a `Refusal`.

These are checkers, not servers: they add no noise, and make no query, verdict or release.
"""

import struct

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

from . import client, ring, wire
from .ring import PRIMES, Q2, Q3, N, P
from .wire import Reader, Series, need


def cohort(t, row):
    return sum((row > 0) & (row >= row.max() / 1000)) >= t.min_clients


class Aggregator:
    """`key` and `sealing` are the private keys behind `proposal`."""

    def __init__(self, key, sealing, proposal):
        self.key, self.sealing, self.t = key, sealing, wire.Terms(proposal)
        self.state, self.held = "proposed", {}

    def announcement(self, data):
        need(self.state == "proposed", "round", "T1")
        t = wire.announced(data, self.t.key_holder)
        need(t.proposal == self.t.proposal, "wrong-round", "A6")
        self.t, self.state = t, "open"

    def upload(self, data):
        """Whether the sender's upload is now complete."""
        t = self.t
        need(self.state == "open", "round", "U1")
        m = wire.envelope(data, [wire.UPLOAD], t.roster, t.round)
        r, i = Reader(m.body), t.roster.index(m.sender)
        upload = degree, attempt, _ = r.uint(8), r.uint(4), m.series
        need(m.index < len(t.segments), "wrong-layout", "U2")
        bits = 6 * 29 if t.robust else 116 - sum(t.dropped)
        need(len(m.body) - r.at == t.segments[m.index][3] * 512 * bits, "wrong-layout", "U2")
        need(t.allows(i, degree), "degree", "U3")
        try:
            self.sealing.exchange(X25519PublicKey.from_public_bytes(m.series))
        except ValueError:
            raise wire.Refusal("malformed", "U4") from None
        before, held = self.held.get(i, (upload, set()))
        need(len(held) < len(t.segments), "duplicate", "U5")
        if upload != before:
            need(attempt > before[1], "attempt", "U6")
            held = set()
        need(m.index not in held, "duplicate", "U5")
        self.held[i] = upload, held | {m.index}
        return len(held) + 1 == len(t.segments)

    def close(self):
        """The head of the first request."""
        t = self.t
        need(self.state == "open", "round", "T1")
        done = {i: u[0] for i, (u, held) in self.held.items() if len(held) == len(t.segments)}
        need(len(done) >= t.quorum, "round", "T2")
        degrees = np.array([done.get(i, 0) for i in range(t.n)], "<u8")
        while t.declared and np.count_nonzero(degrees) > t.quorum and not cohort(t, degrees):
            degrees[degrees.argmax()] = 0
        need(t.robust or cohort(t, degrees), "round", "T2")
        subject, body = (wire.QUERY, degrees > 0) if t.robust else (wire.SUM, degrees)
        self.k, self.state = len(done), "closed" if t.robust else "selected"
        self.pending = wire.sign(self.key, subject, body.tobytes(), t.round)
        return self.pending

    def answer(self, messages, subject, state):
        need(self.state == state, "round", "T1")
        series = Series(messages, [subject], self.t.key_holder, self.t.round)
        # The head of a robust sum is the rule's choice, so the checker has none to compare.
        if self.pending:
            need(series.head.series == wire.digest(self.pending), "wrong-round", "E10")
        return series

    def verdict(self, messages):
        t, series = self.t, self.answer(messages, wire.VERDICT, "closed")
        with Reader(series.head.body) as r:
            findings = r.array("u1", self.k)
            numbers = r.array("<f8", np.count_nonzero(t.sizes), len(t.pairs(self.k)))
        need((findings <= 4).all() and np.isfinite(numbers).all(), "malformed", "V3")
        series.end()
        self.state, self.pending = "selected" if sum(findings == 0) >= t.quorum else "failed", None
        need(self.state == "selected", "round", "V4")

    def release(self, messages):
        result = client.read_release(self.t, self.answer(messages, wire.RELEASE, "selected"))
        self.state = "released"
        return result

    def abort(self):
        self.state = "released" if self.state == "released" else "failed"


def propose(proposal, me, aggregator, known, min_clients, reference=None):
    """The key holder's checks of a proposal."""
    t = wire.Terms(proposal, [aggregator])
    need(t.key_holder == me, "stranger", "P11")
    need(set(t.roster) <= set(known) and t.min_clients >= min_clients, "policy", "P12")
    need(t.reference == wire.reference_digest(t.stored, reference), "mismatch", "P13")
    return t


class KeyHolder:
    """A round from its announcement on. `secret` is the coefficients of s."""

    def __init__(self, terms, secret):
        self.t, self.s, self.state = terms, ring.transform(secret, 3), "open"
        self.heads, self.answers = {}, {}

    def request(self, messages):
        """The subject, with a query's findings or a sum's groups, not yet added to r."""
        series = Series(messages, [wire.QUERY, wire.SUM], self.t.aggregator, self.t.round)
        subject = series.head.subject
        if (head := series.head.digest) not in self.answers:  # R1
            need(self.state != "released", "round", "R2")
            need(self.state != "failed", "round", "T1")
            need(subject == wire.SUM or (self.t.robust and self.state == "open"), "round", "Q1")
            need(self.heads.get(subject, head) == head, "round", "S9")
            summed = self.robust_sum if self.t.robust else self.plain_sum
            self.answers[head] = (self.query if subject == wire.QUERY else summed)(series)
        return subject, self.answers[head]

    def abort(self):
        self.state, self.s = "released" if self.state == "released" else "failed", None

    def opened(self, series, count, polynomials):
        """a + const(b·s + c·s·conj(s)). The constant coefficient is the mean of the values."""
        keys = np.array([self.s, self.s * self.s[:, ::-1] % P[:3]])[:polynomials]
        inverse = np.array([pow(N, -1, p) for p in PRIMES[:3]])
        for first in range(0, count, 32):
            with series.part() as r:
                a = r.array("<u4", min(32, count - first), 3)
                b = r.array("<u4", len(a), polynomials, 3, N)
            need((a < PRIMES[:3]).all() and (b < P[:3]).all(), "malformed", "Q3")
            a = a + (b * keys % P[:3]).sum(axis=(1, 3)) % PRIMES[:3] * inverse
            yield from ring.centre(ring.combine(a.T, PRIMES[:3]), Q3)

    def query(self, series):
        t = self.t
        with Reader(series.head.body) as r:
            rows = [i for i in range(t.n) if r.choice()]
        need((k := len(rows)) >= t.quorum, "round", "Q2")
        self.heads[wire.QUERY] = series.head.digest
        findings, self.gram = [0] * k, {}
        for g in np.flatnonzero(t.sizes).tolist():
            G = self.gram[g] = np.full((t.n, t.n), np.nan)
            for (i, j), x in zip(t.pairs(k), self.opened(series, len(t.pairs(k)), 2), strict=True):
                if i < k:
                    G[rows[i], rows[j]] = G[rows[j], rows[i]] = x
                if i == j < k and not -(2**12) <= x <= 1.001 * 2**76:  # V1
                    findings[i] = 1 + g
            for probe, x in enumerate(self.opened(series, 40 * k, 1)):
                if abs(x) > 2**41:  # V2
                    findings[probe // 40] = 3 + g
        series.end()
        self.valid = [i for i, finding in zip(rows, findings, strict=True) if not finding]
        self.state = "closed" if len(self.valid) >= t.quorum else "failed"
        return findings

    def phases(self, series, count, k):
        with series.part() as r:
            ciphertexts = [r.ciphertext(k, "S10") for _ in range(count)]
        phases = [ring.untransform((c0 + c1 * self.s[:k]) % P[:k]) for c0, c1 in ciphertexts]
        return ring.centre(np.concatenate(phases), Q2 if k == 2 else Q3)

    def plain_sum(self, series):
        t, values = self.t, [[], []]
        with Reader(series.head.body) as r:
            degrees = r.array("<u8", t.n).tolist()
        need(all(d == 0 or t.allows(i, d) for i, d in enumerate(degrees)), "malformed", "S1")
        need(cohort(t, np.array(degrees)) and t.n - degrees.count(0) >= t.quorum, "round", "S2")
        self.heads[wire.SUM], T = series.head.digest, sum(degrees) if t.mode == wire.MEAN else 1
        for g, first, end, count in t.segments:
            phase = self.phases(series, count, 2)
            if g == 0:
                M = (2 * phase[: end - first] + t.delta) // (2 * t.delta)
                values[0].extend(M * t.D / (t.L * T) * t.limit)
                continue
            moduli = np.array(client.MODULI, object)
            remainders = (2 * phase[: 3 * (end - first)].reshape(-1, 3) * moduli + Q2) // (2 * Q2)
            M = ring.centre(ring.combine(remainders.T, client.MODULI), moduli.prod())
            values[1].extend(M * t.D2 / (2**36 * T))
        series.end()
        self.state, self.s = "released", None
        return values

    def selection(self, w, matrix):
        inputs = matrix @ w if len(matrix) else w
        need(not np.delete(w, self.valid, axis=1).any(), "round", "S5")
        for rows in (w, matrix, inputs):
            need((rows >= 0).all() and (rows.sum(axis=1) <= 64 + 1e-6).all(), "round", "S6")
        need(((w > 0).sum(axis=0) <= 1).all(), "round", "S7")
        need(all(cohort(self.t, row) for row in [*w, *inputs]), "round", "S8")

    def robust_sum(self, series):
        t, chosen, values = self.t, {}, []
        need(self.state == "closed", "round", "S3")
        with Reader(series.head.body) as r:
            for g in self.gram:
                m, q = struct.unpack("<II", r.take(8))
                enough = (q or m) > 2 * t.f if t.reducer else (m, q) == (1, 0)
                need(1 <= m <= t.n and q <= t.n and enough, "malformed", "S4")
                chosen[g] = r.array("<u8", m, t.n) / 2**40, r.array("<f8", q, m)
        for w, matrix in chosen.values():
            self.selection(w, matrix)
        self.heads[wire.SUM], sums = series.head.digest, {}
        for g, _, _, count in t.segments:
            y = np.array([self.phases(series, count, 3) / 2**40 for _ in chosen[g][0]], float)
            sums[g] = np.hstack([sums[g], y]) if g in sums else y
        series.end()
        self.state, self.s = "failed", None  # until every norm has passed
        for g, (weights, matrix) in chosen.items():
            for w, y in zip(weights, sums[g], strict=True):
                G, w = self.gram[g][np.ix_(self.valid, self.valid)], w[self.valid]
                M = (w @ np.sqrt(abs(G.diagonal()))) ** 2
                mu = max(1, w.max())
                tolerance = 80 * mu * (y @ y) ** 0.5 + 32 * mu**2 * len(y)
                tolerance += 2**13 * w.sum() ** 2 + 1e-10 * M
                excess = y @ y - M if np.isnan(G).any() else abs(y @ y - w @ G @ w)
                need(excess <= tolerance, "round", "S11")
            z = reduce(t, matrix @ sums[g] if len(matrix) else sums[g])[: t.sizes[g]]
            values.append(z * (16 * t.sizes[g] ** 0.5 if g else t.limit) / 2**38)
        self.state = "released"
        return values


def reduce(t, inputs):
    inputs, median, count = np.sort(inputs, axis=0), np.median(inputs, axis=0), len(inputs)
    if t.reducer < 2:
        return median
    if t.reducer == 2:
        return inputs[t.f : count - t.f].mean(axis=0)
    nearest = np.argsort(abs(inputs - median), axis=0, kind="stable")[: count - 2 * t.f]
    return np.take_along_axis(inputs, nearest, axis=0).mean(axis=0)
