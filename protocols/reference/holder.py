"""Sections 3, 6, 10 and 11, for a key holder.

It keeps in memory what a deployment keeps on disk.
"""

import os
from hashlib import sha256

import numpy as np

from . import metrics, query, repeats, shares
from .fields import ZERO, Reader, Refusal, flags, identity, need, read_flags
from .messages import (
    ANSWER,
    COMMITMENT,
    OFFER,
    QUERY,
    REQUESTS,
    SHARES,
    SUM,
    parse,
    read_long,
    sign,
    write_long,
)
from .parameters import Round, cut_by_counts, proposed
from .primitives import ROW, D, K, U, dot, inner, lagrange, pack, seal, unpack
from .ring import PRIMES, N, P


class KeyHolder:
    """`key` is its Ed25519 private key, and `round_key` a fresh X25519 one.

    `own` has its configuration: `aggregator`, `committee`, `c`, `known`, `min_clients`, and any
    `allow_dominance` and `may_reveal`. `memory` is a dict that outlives the round. It maps a topic
    to a list, with the own sums of each request that has added any. It maps a topic and a metric's
    name to a list of that name's cohorts, each a set of pairs of an identity and a sample count.
    """

    def __init__(self, key, round_key, proposal, own, memory):
        p = self.proposal = proposed(proposal, [own["aggregator"]])
        need(p.is_current, "version", "P16")
        need(identity(key) in p.committee, "stranger", "P10")
        need(p.has_committee(own["committee"], own["c"]), "policy", "P11")
        known = set(p.roster) <= set(own["known"])
        need(known and p.meets_minimum(own["min_clients"]), "policy", "P12")
        need(own.get("allow_dominance") or not p.allow_dominance, "policy", "P17")
        need(set(p.may_reveal) <= set(own.get("may_reveal", ())), "policy", "P17")
        self.key, self.round_key, self.memory = key, round_key, memory
        self.served = memory.setdefault(p.topic, []) if p.topic != ZERO else []
        self.served_before = len(self.served)
        self.offer = sign(key, OFFER, identity(round_key), p.id)
        self.params = self.measured = self.content = self.cohort = self.evaluated = None
        self.proposal_digest = sha256(proposal).digest()
        self.answers, self.shares, self.commitments = {}, {}, {}

    def abort(self):
        """Delete the secrets of a round that is over."""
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
        params, items = Round(self.proposal, r), {}
        with r:
            stage = r.take(r.uint(4))
            has_stages = not params.is_limited and not (params.robust and stage == ZERO)
            need(not stage or (len(stage) == 32 and has_stages), "malformed", "G2")
            params, index = params.at(stage), r.choice(params.k)
            for _ in range(r.uint(4)):
                m = parse(commitment := r.take(r.uint(4)), [COMMITMENT])
                encrypted_share = r.take(r.uint(4))
                need(m.sender in params.roster, "stranger", "H1")
                need((client := params.roster.index(m.sender)) not in items, "duplicate", "H2")
                items[client] = commitment, encrypted_share
        mine = (params.holders[index], params.round_keys[index]) == self.proposal.offer(self.offer)
        need(head.round == params.id and mine, "wrong-round", "H3")
        before = self.params and self.params.stage
        need(stage != ZERO or before in (None, ZERO), "round", "H4")
        need(before == ZERO != stage or not (self.measured or self.content), "round", "H4")
        self.content, self.answers = None, {}
        opened = {i: shares.open_share(params, index, self.round_key, *x) for i, x in items.items()}
        params.segments = cut_by_counts(params.counts)
        self.params, self.index = params, index
        self.shares = {client: share for client, share in opened.items() if share}
        self.commitments = {
            client: parse(items[client][0], [COMMITMENT]).digest for client in self.shares
        }
        earlier = set().union(*self.served) if params.has_topic() else ()
        return flags(self.shares, params.n) + repeats.sums_field(sorted(earlier))

    def panel(self, head, r):
        params = self.params
        need(params, "round", "M1")
        need(head.round == params.id, "wrong-round", "E6")
        need(head.subject == SUM or (params.robust and not self.measured), "round", "Q1")
        panel = read_flags(r, params.k)
        enough = len(panel) >= params.smallest_panel(head.subject == QUERY)
        need(self.index in panel and enough, "round", "M2")
        return panel

    def check_listing(self, clients, digest):
        held = set(clients) <= set(self.shares) and len(clients) >= self.params.quorum
        need(held and digest == shares.uploads_digest(self.commitments, clients), "round", "M3")

    def masked(self, head, panel, value):
        """Return the body of an answer with this value, as [M4] describes."""
        params, me, p = self.params, self.index, P[: self.params.r]
        total = lagrange([j + 1 for j in panel], me + 1, 0, params.r) * value % p
        for other in set(panel) - {me}:
            context = params.holders[min(me, other)] + params.holders[max(me, other)] + head.digest
            seed = K("secagg mask 2", params.id, context, self.round_key, params.round_keys[other])
            total += (1 if me < other else -1) * U(seed, params.r, len(value))
        key = K(
            "secagg answer 2",
            params.id,
            params.holders[me] + head.digest,
            self.round_key,
            params.sealing,
        )
        return seal(key, 0, pack(total % p))

    def query(self, head, r):
        params, panel = self.params, self.panel(head, r)
        with r:
            clients, digest, nonce = read_flags(r, params.n), r.take(32), r.take(32)
            seeds = [r.take(32) for _ in range(params.keys)]
            data = r.take(params.keys * params.R * (len(clients) + 40 + params.rooted) * 3 * ROW)
        self.check_listing(clients, digest)
        # Both are by key, then by client or by direction, and then by x.
        polynomials = unpack(data, 3).reshape(params.keys, params.R, -1, 3, N).swapaxes(1, 2)
        u, w = np.split(polynomials, [len(clients)], axis=1)
        for i, client in enumerate(clients):
            need(query.projection_digest(u[:, i]) == self.shares[client].projection, "round", "Q7")
        entries = []
        for key, seed in enumerate(seeds):
            a = query.public(params, key)
            self.check_directions(a, query.directions(params, key, seed), w[key, :40])
            A = np.stack([query.project(a, a[:, y]) for y in range(params.R)], axis=1)
            held = [(self.shares[client].s[key], self.shares[client].g[key]) for client in clients]
            entries.extend(self.entries(held, A, u[key], w[key], nonce, len(panel)))
        entries += [[0, 0, 0]] * (-len(entries) % N)
        value = np.reshape(entries, (-1, N, 3)).transpose(0, 2, 1) % P[:3]
        self.measured = panel, (clients, digest)
        return self.masked(head, panel, value)

    def check_directions(self, a, directions, w):
        kappa = np.frombuffer(os.urandom(4 * 40), "<u4").astype(int) % 2**25
        expected = query.project(a, query.transformed(np.tensordot(kappa, directions, 1)))
        if (np.tensordot(kappa, w, 1) % P[:3] != expected).any():
            self.abort()
            raise Refusal("round", "Q8")

    def entries(self, held, A, u, w, nonce, members):
        """Yield one key's entries, as residues. `held` has each client's key and noise shares."""
        params, primes = self.params, PRIMES[:3]
        for i, j in params.pairs(len(held)):
            s_i, s_j = held[i][0], held[j][0]
            yield inner(dot(A, s_i), s_j) - inner(u[i], s_j) - inner(u[j], s_i)
        for s, g in held:
            for rho, direction in enumerate(w):
                yield (g[:, rho] if rho < 40 else 0) - inner(direction, s)
        drawn = U(D("parity", nonce), 3, 4 * params.R)
        gammas, etas = (drawn[0::4], drawn[1::4]), drawn[2:4]
        for s, g in held:
            for gamma, eta in zip(gammas, etas, strict=True):
                f = np.zeros(3, np.int64)
                for e in reversed(range(1, members - params.c)):
                    f = (f + eta[:, 39 + e]) * (self.index + 1) % primes
                yield (inner(gamma, s) + (eta[:, :40] * g % P[:3]).sum(axis=1)) % primes * f

    def sum(self, head, r):
        params, panel = self.params, self.panel(head, r)
        with r:
            content, clients, digest = r.data[r.at :], read_flags(r, params.n), r.take(32)
            chosen = [
                [(r.uint(2), r.uint(1)) if params.robust else (0, 1) for _ in clients]
                for _ in range(params.keys)
            ]
            earlier = repeats.read_sums(r)
        need(self.content in (None, content), "round", "S1")
        self.check_listing(clients, digest)
        need(
            params.robust or params.is_cohort([self.shares[client].degree for client in clients]),
            "round",
            "S2",
        )
        if params.robust:
            asked, listing = self.measured or ([], None)
            need(listing == (clients, digest) and set(panel) <= set(asked), "round", "S3")
        counts = [1 + max(row for row, _ in entries) for entries in chosen]
        need(params.reducer or max(counts) == 1, "round", "S4")
        value, own = [], set()
        for key, entries in enumerate(chosen):
            for row in range(counts[key]):
                weights = {
                    i: W for i, (x, W) in zip(clients, entries, strict=True) if x == row and W
                }
                need(repeats.is_even(weights.values(), params.min_clients), "round", "S5")
                degrees = {i: self.shares[i].degree for i in weights}
                own.add(repeats.served(params, key, weights if params.robust else degrees))
                value.extend(
                    sum(W * self.shares[i].s[key] for i, W in weights.items()) % P[: params.r]
                )
        if params.has_topic():
            remembered = set().union(*self.served)
            need(remembered <= earlier | own, "round", "S7")
            need(all(sums <= own for sums in self.served[self.served_before :]), "round", "S7")
            need(not repeats.exposed(params, earlier, own), "round", "S8")
            if not own <= remembered:
                self.served.append(own)
        self.content = content
        if params.stage != ZERO:
            self.cohort = [i for i, (_, W) in zip(clients, chosen[0], strict=True) if W]
        return self.masked(head, panel, np.array(value))

    def attest(self):
        """Return the cohort attestation for the sum that this key holder has answered."""
        digits = bytes(b"01"[i in self.cohort] for i in range(self.cohort[-1] + 1))
        return self.key.sign(b"SACW\1" + self.proposal_digest + digits) + digits

    def answer_metrics(self, messages):
        head, body = read_long(messages, REQUESTS, self.proposal.aggregator, None)
        need(self.round_key, "round", "R2")
        with Reader(body) as r:
            params = Round(self.proposal, r)
            need(self.offer in params.offers, "wrong-round", "N3")
            index, panel = params.offers.index(self.offer), read_flags(r, params.k)
            need(index in panel and len(panel) >= params.smallest_panel(False), "round", "M2")
            sent = [metrics.read(params, r.take(r.uint(4))) for _ in range(r.uint(4))]
        need((clients := [x.client for x in sent]) == sorted(set(clients)), "duplicate", "N4")
        need((head.subject, head.round) == (SUM, D("metrics", params.id)), "wrong-round", "N5")
        body = metrics.answer(params, index, self.round_key, panel, sent, head.digest)
        pin = D("evaluation", params.id + b"".join(x.envelope.digest for x in sent))
        need(self.evaluated in (None, pin), "round", "N7")
        self.evaluated = pin
        if params.has_topic():
            self.remember_cohorts(params, metrics.cohorts(params, sent))
        return write_long(self.key, ANSWER, body, head.round, head.digest)

    def remember_cohorts(self, params, cohorts):
        now = {
            (params.topic, name): {(x.envelope.sender, x.degree) for x in c}
            for name, c in cohorts.items()
        }
        for subject, cohort in now.items():
            for before in self.memory.get(subject, []):
                need({client for client, _ in before ^ cohort} <= params.waived(), "round", "N8")
        for subject, cohort in now.items():
            self.memory.setdefault(subject, []).append(cohort)
