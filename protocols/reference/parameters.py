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
        need((tag := r.uint(2)) in known and tag not in found, "version", "P2")
        found[tag] = r.take(r.uint(4))
    return found


class Proposal:
    """Reads a proposal's body, and checks it up to [P14]."""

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
        self.noise = None
        if (entry := extensions(r, [2]).get(2)) is not None:
            with Reader(entry) as e:
                self.noise = [e.array("<f8", 1).item(), e.uint(4)]
        self.aggregator, self.body = aggregator, r.data[: r.at]
        self.id = D("proposal", aggregator + self.body)
        self.check()
        self.r = 2 if not self.robust and self.w <= 45 else 3
        self.R = (self.n + 299) // 166 if self.all_pairs else 1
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
        self.fewest = (1 + self.robust) * self.c + 1
        need(len(self.committee) >= self.fewest, "malformed", "P7")
        need(self.c or self.aggregator not in self.committee, "malformed", "P8")
        need(1 <= self.keys <= 1 + self.robust, "malformed", "P9")
        if self.noise:
            self.make_private(*self.noise)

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

    def allows(self, client, degree):
        """Return whether [U3] allows this sample count."""
        return (1 if self.declared else self.degrees[client]) <= degree <= self.degrees[client]

    def offer(self, data):
        """Check an offer, and return its sender and its round key."""
        m = envelope(data, [OFFER], self.committee, self.id)
        with Reader(m.body) as r:
            return m.sender, r.take(32)

    def is_cohort(self, degrees):
        most = max(degrees, default=0)
        return sum(1000 * degree >= most for degree in degrees) >= self.min_clients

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
        need(self.holders == in_order and self.k >= self.fewest, "malformed", "A1")
        self.id = D("round", proposal.id + b"".join(map(b"".join, offers)))

    def __getattr__(self, name):
        return getattr(self.proposal, name)

    def smallest_panel(self, query):
        return max((self.k + self.c) // 2 + 1, 2 * self.c + 1 if query else 0)

    def describe(self, description):
        """Read the description, check it from [A2] to [A4], and form the groups."""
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


def announced(data, aggregator=None):
    """Return the round that an announcement states, checked up to [A4]."""
    m = envelope(data, [ANNOUNCEMENT], aggregator and [aggregator])
    with Reader(m.body) as r:
        params = Round(Proposal(r, m.sender), r)
        description = r.take(r.uint(4))
    params.describe(description)
    params.cut()
    return params
