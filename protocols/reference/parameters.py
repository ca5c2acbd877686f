"""Section 3: a proposal, the offers and an announcement, and what follows from each."""

import math
from collections import namedtuple

from .fields import ZERO, Reader, blob, need
from .layout import INTEGER, PARAMETER, RUNNING_MEAN, RUNNING_VARIANCE, read_layout
from .messages import ANNOUNCEMENT, OFFER, PROPOSAL, envelope
from .primitives import D, log
from .ring import PRIMES, N

MEAN, TOTAL, ROBUST = range(3)  # the modes. Mode sum is TOTAL, since SUM is a subject

Segment = namedtuple("Segment", "number group key first end ciphertexts")


def extensions(r, known=()):
    found = {}
    for _ in range(r.uint(1)):
        need((tag := r.uint(2)) in known and tag > max(found, default=0), "version", "P2")
        found[tag] = r.take(r.uint(4))
    return found


class Proposal:
    """Reads a proposal's body, and checks it up to [P15]."""

    def __init__(self, r, aggregator):
        self.sealing, self.reference, self.plan, self.model = (r.take(32) for _ in range(4))
        self.keys, self.c = r.uint(1), r.uint(1)
        self.committee, self.label = [r.take(32) for _ in range(r.uint(1))], r.take(r.uint(4))
        self.mode, self.limit = r.choice(3), float(r.array("<f8"))
        self.robust, self.min_clients, self.quorum = self.mode == ROBUST, r.uint(4), r.uint(4)
        self.declared, self.all_pairs, self.rooted = r.choice(), r.choice(), r.choice()
        self.reducer, self.f, self.n = r.choice(4), r.uint(4), r.uint(4)
        self.degrees = r.array("<u8", self.n).tolist()
        need(self.n <= (1024 if self.robust else 4096), "malformed", "P1")
        self.roster = [r.take(32) for _ in range(self.n)]
        self.noise, found = None, extensions(r, [2, 3])
        if 2 in found:
            with Reader(found[2]) as e:
                self.noise = [e.array("<f8", 1).item(), e.uint(4)]
        self.safeguarded = 3 in found
        with Reader(found.get(3, bytes(38))) as e:
            self.topic, self.allow_dominance = e.take(32), e.choice()
            self.may_reveal = [e.take(32) for _ in range(e.uint(4))]
            self.counts = [e.uint(4) for _ in range(e.uint(1))]
        need(self.may_reveal == sorted(set(self.may_reveal)), "malformed", "P15")
        self.R = (self.n + 299) // 166 if self.all_pairs else 1
        self.aggregator, self.body = aggregator, r.data[: r.at]
        self.id = D("proposal", aggregator + self.body)
        self.check()
        self.r = 2 if not self.robust and self.w <= 45 else 3
        self.Q = math.prod(PRIMES[: self.r])

    def check(self):
        need(1 <= self.min_clients <= self.quorum <= self.n, "malformed", "P3")
        need(1e-30 <= self.limit <= 1e30, "malformed", "P3")
        most = 1 if self.mode == TOTAL else 2**40
        need(all(1 <= d <= most for d in self.degrees), "malformed", "P3")
        need(self.mode == MEAN or not self.declared, "malformed", "P3")
        measured = self.all_pairs or self.rooted or self.reducer or self.f
        need(self.robust or not measured, "malformed", "P3")
        need(len(set(self.roster)) == self.n, "malformed", "P4")
        self.h = log(max(self.degrees)) if self.declared else 0
        self.w, self.S = 27 + log(self.n) + self.h, sum(self.degrees)
        need(self.robust or self.w <= 74, "malformed", "P5")
        need(1 <= len(set(self.committee)) == len(self.committee) <= 32, "malformed", "P6")
        need(len(self.committee) > (1 + self.robust) * self.c, "malformed", "P7")
        need(self.c or self.aggregator not in self.committee, "malformed", "P8")
        need(1 <= self.keys <= 1 + self.robust, "malformed", "P9")
        if self.noise:
            self.make_private(*self.noise)
        if self.safeguarded:
            in_range = all(self.R < count <= 2**22 for count in self.counts)
            need(len(self.counts) == self.robust * self.keys and in_range, "malformed", "P15")

    def make_private(self, z, t):
        equal = not (self.robust or self.declared) and max(self.degrees) == 1
        need(equal and 0.01 <= z <= 1e4 and 1 <= t < self.min_clients, "malformed", "P13")
        sites = set(self.roster)
        server = self.aggregator in sites and self.aggregator not in self.committee
        need(t >= min(self.c, len(sites.intersection(self.committee))) + server, "malformed", "P14")
        kappa = math.sqrt(self.min_clients - t) / z
        self.L = 10 + math.ceil(kappa)
        self.beta = 25 - log(self.L)
        self.Delta = (1 + 2**-20) * self.limit / kappa / 2**self.beta

    def has_committee(self, committee, c):
        return (sorted(committee), c) == (sorted(self.committee), self.c)

    def meets_minimum(self, own):
        """Return whether min_clients is at least a party's own, which is None if it is not set."""
        holds_keys = not set(self.roster).isdisjoint(self.committee)
        default = max(
            3,
            self.c + 2 if holds_keys else 0,
            self.n if self.mode == TOTAL and not self.noise else 0,
            self.n // 2 + 1 if self.reducer == 0 else 0,
        )
        return self.min_clients >= (own or default)

    def smallest_panel(self, query):
        return max((len(self.committee) + self.c) // 2 + 1, 2 * self.c + 1 if query else 0)

    def has_topic(self):
        return self.topic != ZERO

    def allows(self, client, degree):
        """Return whether [U3] allows this sample count."""
        return (1 if self.declared else self.degrees[client]) <= degree <= self.degrees[client]

    def offer(self, data):
        """Check an offer, and return its sender and its round key."""
        m = envelope(data, [OFFER], self.committee, self.id)
        with Reader(m.body) as r:
            return m.sender, r.take(32)

    def is_cohort(self, degrees, least=None):
        least, ordered = least or self.min_clients, sorted(degrees, reverse=True)
        rest = ordered[min(least - 1, 2) :]
        return len(ordered) >= least and (self.allow_dominance or 20 * sum(rest) >= ordered[0])

    def pairs(self, rows):
        return [(i, j) for i in range(rows) for j in range(i + 1) if i == j or self.all_pairs]


def proposed(data, aggregators=None):
    m = envelope(data, [PROPOSAL], aggregators)
    with Reader(m.body) as r:
        return Proposal(r, m.sender)


def offers_field(offers):
    return bytes([len(offers)]) + b"".join(map(blob, offers))


class Round:
    """A proposal with its offers, which this reads and checks up to [A1].

    The proposal's attributes are the round's too.
    """

    def __init__(self, proposal, r):
        self.proposal, self.offers, offers = proposal, [], []
        for _ in range(r.uint(1)):
            self.offers.append(r.take(r.uint(4)))
            offers.append(proposal.offer(self.offers[-1]))
        self.holders, self.round_keys = [o[0] for o in offers], [o[1] for o in offers]
        self.k, in_order = len(offers), [h for h in self.committee if h in self.holders]
        enough = self.k >= self.smallest_panel(self.robust) or not self.safeguarded
        need(self.holders == in_order and enough, "malformed", "A1")
        self.id = D("round", proposal.id + b"".join(map(b"".join, offers)))

    def __getattr__(self, name):
        return getattr(self.proposal, name)

    def waived(self):
        """Return the clients that a repeat may expose."""
        agreed = all(h in self.holders or h in self.may_reveal for h in self.committee)
        return set(self.may_reveal if agreed else ())

    def describe(self, description):
        """Read the description, check it from [A2] to [A4], and form the groups and segments."""
        need(D("model", description) == self.model, "malformed", "A2")
        with Reader(description) as r:
            self.stored = read_layout(r)
            listed = extensions(r, [1]).get(1)
        kinds = [PARAMETER], [RUNNING_MEAN, RUNNING_VARIANCE] + [INTEGER] * (not self.robust)
        self.groups = [[x for x in self.stored if x.kind in group] for group in kinds]
        self.sizes = [sum(x.size for x in group) for group in self.groups]
        need(self.sizes[0] if self.robust else sum(self.sizes), "malformed", "A3")
        integers = self.robust and any(x.kind == INTEGER and x.size for x in self.stored)
        need(not integers or self.reference != ZERO, "malformed", "A3")
        self.bounds = {}
        if listed is not None:
            with Reader(listed) as r:
                self.bounds = {x.name: r.array("<f8", 1).item() for x in self.groups[0] if x.size}
            bounds = set(self.bounds.values())
            unlike = len(bounds) > 1 and all(1e-30 <= bound <= self.limit for bound in bounds)
            usual = not (self.robust or self.noise)
            need(unlike and self.limit in bounds and usual, "malformed", "A11")
        if self.noise:
            sent = [x for x in self.stored if x.kind != INTEGER or self.mode == TOTAL]
            self.groups, self.sizes = [sent, []], [sum(x.size for x in sent), 0]
            whole = self.sizes[0] == sum(x.size for x in self.stored)
            need(self.sizes[0] and (whole or self.reference != ZERO), "malformed", "A12")
        need(self.keys == 1 + (self.robust and self.sizes[1] > 0), "malformed", "A4")
        self.cut()
        for key, count in enumerate(self.counts):
            need(
                count == sum(x.ciphertexts for x in self.segments if x.key == key),
                "malformed",
                "A4",
            )

    def cut(self):
        """Cut the groups into segments, as section 4 describes."""
        self.g = 1, 1 if self.robust else 3 + math.ceil(self.h / 26)
        self.segments = []
        for group, (size, g) in enumerate(zip(self.sizes, self.g, strict=True)):
            key, alone = min(group, self.keys - 1), self.keys == 2 or not self.sizes[1 - group]
            for first in range(0, size, 262144 // g):
                end = min(first + 262144 // g, size)
                filled = alone and size * g <= self.R * N
                count = self.R + 1 if filled else math.ceil((end - first) * g / N)
                self.segments.append(Segment(len(self.segments), group, key, first, end, count))


def cut_by_counts(counts):
    """Return a robust round's segments as a key holder knows them, which is without the values."""
    sizes = [(key, min(n - at, 64)) for key, n in enumerate(counts) for at in range(0, n, 64)]
    return [Segment(i, key, key, None, None, size) for i, (key, size) in enumerate(sizes)]


def announced(data, aggregator=None):
    """Return the round that an announcement states, checked up to [A4]."""
    m = envelope(data, [ANNOUNCEMENT], aggregator and [aggregator])
    with Reader(m.body) as r:
        params = Round(Proposal(r, m.sender), r)
        description = r.take(r.uint(4))
    params.describe(description)
    return params
