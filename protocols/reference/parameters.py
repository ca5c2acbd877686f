"""Section 3: a proposal, the offers and an announcement, and what follows from each."""

import math
from collections import namedtuple
from itertools import accumulate

from .fields import ZERO, Reader, blob, need
from .layout import INTEGER, PARAMETER, RUNNING_MEAN, RUNNING_VARIANCE, read_layout
from .messages import ANNOUNCEMENT, OFFER, PROPOSAL, envelope
from .primitives import D, log
from .ring import PRIMES, N

MEAN, TOTAL, ROBUST = range(3)  # the modes. Mode sum is TOTAL, since SUM is a subject

LEVELS = 200  # of a tensor
POINTS = {1: (40, 20), 2: (72, 120)}  # by group in fixed point, the bits before and after it

# The values [first, end) of its group take g coefficients each, of w bits, over r primes.
Segment = namedtuple("Segment", "number group key first end ciphertexts g w r")


def extensions(r, known=()):
    found = {}
    for _ in range(r.uint(1)):
        need((tag := r.uint(2)) in known and tag > max(found, default=0), "version", "P2")
        found[tag] = r.take(r.uint(4))
    return found


class Proposal:
    """Reads a proposal's body, and checks it up to [P18]."""

    def __init__(self, r, aggregator):
        self.sealing, self.reference, self.plan, self.model = (r.take(32) for _ in range(4))
        self.keys, self.c = r.uint(1), r.uint(1)
        self.committee, self.label = [r.take(32) for _ in range(r.uint(1))], r.take(r.uint(4))
        self.mode, limit = r.choice(3), r.array("<f8")
        self.limit, self.is_limited = float(limit), any(limit.tobytes())
        self.robust, self.min_clients, self.quorum = self.mode == ROBUST, r.uint(4), r.uint(4)
        self.declared, self.all_pairs, self.rooted = r.choice(), r.choice(), r.choice()
        self.reducer, self.f, self.n = r.choice(4), r.uint(4), r.uint(4)
        self.degrees = r.array("<u8", self.n).tolist()
        need(self.n <= (1024 if self.robust else 4096), "malformed", "P1")
        self.roster = [r.take(32) for _ in range(self.n)]
        self.noise, found = None, extensions(r, [2, 3, 4, 5])
        if 2 in found:
            with Reader(found[2]) as e:
                self.noise = [e.array("<f8", 1).item(), e.uint(4)]
        self.safeguarded = 3 in found
        with Reader(found.get(3, bytes(38))) as e:
            self.topic, self.allow_dominance = e.take(32), e.choice()
            self.may_reveal = [e.take(32) for _ in range(e.uint(4))]
            self.counts = [e.uint(4) for _ in range(e.uint(1))]
        need(self.may_reveal == sorted(set(self.may_reveal)), "malformed", "P15")
        with Reader(found.get(4, b"\3\0")) as e:
            self.r, self.bits = e.uint(1), e.uint(1)
        need(found.get(5, b"\1") == b"\1", "malformed", "P19")
        self.is_current = found.keys() >= {3, 4, 5}
        self.R = (self.n + 299) // 166 if self.all_pairs else 1
        self.aggregator, self.body = aggregator, r.data[: r.at]
        self.id = D("proposal", aggregator + self.body)
        self.check()
        self.blurs = self.robust or self.declared or len(set(self.degrees)) > 1

    def check(self):
        need(1 <= self.min_clients <= self.quorum <= self.n, "malformed", "P3")
        need(1e-30 <= self.limit <= 1e30 or not self.is_limited, "malformed", "P3")
        most = 1 if self.mode == TOTAL else 2**40
        need(all(1 <= d <= most for d in self.degrees), "malformed", "P3")
        need(self.mode == MEAN or not self.declared, "malformed", "P3")
        measured = self.all_pairs or self.rooted or self.reducer or self.f
        need(self.robust or not measured, "malformed", "P3")
        need(len(set(self.roster)) == self.n, "malformed", "P4")
        need(1 <= len(set(self.committee)) == len(self.committee) <= 32, "malformed", "P6")
        need(len(self.committee) > (1 + self.robust) * self.c, "malformed", "P7")
        need(self.c or self.aggregator not in self.committee, "malformed", "P8")
        need(1 <= self.keys <= 1 + self.robust, "malformed", "P9")
        if self.noise:
            self.make_private(*self.noise)
        if self.safeguarded:
            in_range = all(self.R < count <= 2**22 for count in self.counts)
            need(len(self.counts) == self.robust * self.keys and in_range, "malformed", "P15")
        need(2 + self.robust <= self.r <= 3, "malformed", "P18")
        if w := self.bits:
            need(6 <= w <= 32 and not (self.robust or self.noise), "malformed", "P18")
            need(4 * self.rounding(w) * self.n <= self.amplitude(w, self.n), "malformed", "P18")

    def make_private(self, z, t):
        equal = not (self.robust or self.declared) and max(self.degrees) == 1 and self.is_limited
        need(equal and 0.01 <= z <= 1e4 and 1 <= t < self.min_clients, "malformed", "P13")
        sites = set(self.roster)
        server = self.aggregator in sites and self.aggregator not in self.committee
        need(t >= min(self.c, len(sites.intersection(self.committee))) + server, "malformed", "P14")
        kappa = math.sqrt(self.min_clients - t) / z
        self.L = 10 + math.ceil(kappa)
        self.beta = 25 - log(self.L)
        self.Delta = (1 + 2**-20) * self.limit / kappa / 2**self.beta

    def served(self, r):
        """Return the greatest width that r primes serve."""
        return min((20, 45, 74)[r - 1], (25, 54, 83)[r - 1] - log(self.n))

    def primes(self, w):
        return 1 + (w > self.served(1) or bool(self.noise)) + (w > self.served(2))

    def rounding(self, w, r=None):
        """Return ρ, the steps of error that one client adds."""
        return 0.501 + 21 * 2**w / PRIMES[0] if (r or self.primes(w)) == 1 else 0.505

    def amplitude(self, w, clients):
        return 15 / 32 * 2**w - self.rounding(w) * clients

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
        self.id, self.stage = D("round", proposal.id + b"".join(map(b"".join, offers))), b""

    def __getattr__(self, name):
        return getattr(self.proposal, name)

    def at(self, stage):
        """Return a copy of the round that has this stage's id."""
        other = object.__new__(Round)
        vars(other).update(vars(self), stage=stage)
        other.id = D("stage", self.id + stage) if stage else self.id
        return other

    def has_topic(self):
        return self.topic != ZERO and self.stage != ZERO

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
        parameters, integers = self.of_kind(PARAMETER), self.of_kind(INTEGER)
        need(parameters if self.robust else any(x.size for x in self.stored), "malformed", "A3")
        need(not (self.robust and integers) or self.reference != ZERO, "malformed", "A3")
        self.bounds = {}
        if listed is not None:
            with Reader(listed) as r:
                self.bounds = {x.name: r.array("<f8", 1).item() for x in parameters}
            bounds = set(self.bounds.values())
            unlike = len(bounds) > 1 and all(1e-30 <= bound <= self.limit for bound in bounds)
            usual = not (self.robust or self.noise)
            need(unlike and self.limit in bounds and usual, "malformed", "A11")
        small = 32 if self.bits else 2**14 if self.mode == TOTAL else 256
        states_tensors = not (self.is_limited or self.robust)
        self.stated = [x for x in self.stored if x.size > small and states_tensors]
        self.has_statements = not self.is_limited and bool(self.robust or self.stated)
        self.arrange(None)
        if self.noise:
            has_all = self.mode == TOTAL or not integers or self.reference != ZERO
            need(self.sizes[0] and has_all, "malformed", "A12")
        if self.is_current:
            is_served = self.robust or not self.is_limited or self.bounded() <= self.served(3)
            need(is_served, "malformed", "P5")
            need(self.r == self.key_primes(), "malformed", "A4")
        need(self.keys == 1 + (self.robust and self.sizes[1] > 0), "malformed", "A4")
        for key, count in enumerate(self.counts * self.is_current):
            found = sum(x.ciphertexts for x in self.segments if x.key == key)
            need(count == found, "malformed", "A4")

    def of_kind(self, *kinds):
        return [x for x in self.stored if x.kind in kinds and x.size]

    def is_double(self, tensor):
        precise = self.mode == TOTAL or tensor.dtype == 3
        return precise and tensor.kind == PARAMETER and not self.bits

    def bounded(self):
        """Return the width under a limit."""
        return (self.bits or 27 + log(self.n)) + (log(max(self.degrees)) if self.declared else 0)

    def statement_width(self):
        return 31 + log(len(self.stated) * (self.n + 1))

    def key_primes(self):
        if self.robust or any(map(self.is_double, self.stated)):
            return 3
        if self.is_limited:
            return max(2, self.primes(self.bounded()))
        return self.primes(self.statement_width()) if self.stated else 2

    def stating(self):
        """Return the stage of the statements. A robust statement has no ciphertexts."""
        stage = self.at(ZERO)
        stage.segments = []
        if not self.robust:
            stage.cut([(0, 0, LEVELS * len(self.stated), 1, self.statement_width())])
        return stage

    def under(self, ranges):
        """Return the stage of the uploads."""
        stage = self.at(D("ranges", ranges.body))
        stage.arrange(ranges)
        return stage

    def arrange(self, ranges):
        """Form the groups and their segments, as section 4 describes."""
        self.n0 = len(ranges.clients) if ranges else self.n
        self.S = ranges.total if ranges else sum(self.degrees)
        if self.robust:
            self.groups = self.of_kind(PARAMETER), self.of_kind(RUNNING_MEAN, RUNNING_VARIANCE)
        elif self.noise:
            self.groups = [self.of_kind(*range(INTEGER + (self.mode == TOTAL)))]
        else:
            self.group_linear(ranges)
        self.sizes = [sum(x.size for x in group) for group in self.groups]
        if self.robust:
            norm = 2.0 ** (ranges.levels[0] - 128) if ranges else self.limit
            self.norms = norm, 16 * math.sqrt(self.sizes[1])
            self.cut([(group, 0, size, 1, 0) for group, size in enumerate(self.sizes)])
        elif self.noise:
            self.cut([(0, 0, self.sizes[0], 1, 33 + log(self.n) - self.beta)])
        else:
            self.cut(list(self.linear_runs()))

    def group_linear(self, ranges):
        """`B` and `widths` are by tensor of group 0, and `unsent` has the tensors of level 0."""
        self.B, self.widths, self.unsent = {}, {}, []
        for x in self.of_kind(PARAMETER) * self.is_limited:
            self.B[x], self.widths[x] = self.bounds.get(x.name, self.limit), self.bounded()
        entries = zip(self.stated, ranges.levels, ranges.widths, strict=True) if ranges else ()
        for x, level, w in entries:
            if w:
                self.B[x], self.widths[x] = 2.0 ** (level - 128), w
            self.unsent += [x] * (level == 0)
        fixed = [x for x in self.of_kind(*range(4)) if x not in self.B and x not in self.unsent]
        self.groups = (
            sorted(self.B, key=lambda x: -self.widths[x]),
            [x for x in fixed if x.kind == INTEGER],
            [x for x in fixed if x.kind != INTEGER],
        )

    def linear_runs(self):
        tensors, first = self.groups[0], 0
        ends = zip(tensors, accumulate(x.size for x in tensors), strict=True)
        for w, end in {self.widths[x]: end for x, end in ends}.items():
            end = min(end + -end % N, self.sizes[0])
            yield 0, first, end, 1, w
            first = end
        for group, point in POINTS.items():
            g = math.ceil((sum(point) + log(sum(self.degrees)) + 2) / 26)
            yield group, 0, self.sizes[group], g, 27 + log(self.n)

    def cut(self, runs):
        """Cut runs into segments. A run is a group, its first value, its end, g and w."""
        self.segments = []
        for group, start, stop, g, w in runs:
            r = 3 if self.robust else self.primes(w)
            for first in range(start, stop, 262144 // g):
                end, key = min(first + 262144 // g, stop), min(group, self.keys - 1)
                place = len(self.segments), group, key, first, end
                self.segments.append(Segment(*place, math.ceil((end - first) * g / N), g, w, r))
        self.segments = self.segments or [Segment(0, 0, 0, 0, 0, 0, 1, 27 + log(self.n), 2)]
        fewest = self.R + 2 if self.robust else 1
        for key in {x.key for x in self.segments}:
            own = [x for x in self.segments if x.key == key]
            if sum(x.ciphertexts for x in own) < fewest:
                self.segments[own[0].number] = own[0]._replace(ciphertexts=fewest)

    def key_check(self):
        """Return a linear upload's key check, as a segment without a number or a group."""
        return Segment(None, None, 0, 0, 3 * N, 3, 1, 12 + log(self.n), self.r)

    def checked(self):
        return [self.key_check(), *self.segments]


def cut_by_counts(counts):
    """Return a robust round's segments as a key holder knows them, which is without the values."""
    sizes = [(key, min(n - at, 64)) for key, n in enumerate(counts) for at in range(0, n, 64)]
    return [Segment(i, key, key, None, None, size, 1, 0, 3) for i, (key, size) in enumerate(sizes)]


def announced(data, aggregator=None):
    """Return the round that an announcement states, checked up to [A4]."""
    m = envelope(data, [ANNOUNCEMENT], aggregator and [aggregator])
    with Reader(m.body) as r:
        params = Round(Proposal(r, m.sender), r)
        description = r.take(r.uint(4))
    params.describe(description)
    return params
