"""The parties of a round of protocol 2, and the means to send what an honest one never would."""

from functools import partial

import numpy as np
from support import MemoryJournal, P, integers, residues

import secagg
from secagg._util.binary import raw
from secagg.ring import ntt
from secagg.ring import packing
from secagg.ring import shamir
from secagg.ring.params import N
from secagg.protocol.messages import answers
from secagg.protocol.messages import shares
from secagg.protocol.messages.framing import ENVELOPE, UPLOAD_FIELDS, Received, Written
from secagg.protocol.messages.requests import ENTRY, Handover, Listing, Sums, flags
from secagg.roles import Settings, as_degrees, jobs
from secagg.rules.base import as_rule
from secagg.wire.envelope import Subject
from secagg.wire.sealing import SealingKey, masked

ROBUST = {"rule": secagg.rules.GeometricMedian(), "max_norm": 8.0}


class Committee:
    """The roles of one open round. Each server has a journal, and can be started again from it.

    `like` reuses another round's identities. The key holders at the places `absent` make no offer.
    """

    def __init__(self, model, n=3, k=4, *, like=None, absent=(), label=b"", own=(), **terms):
        self.ids = like.ids if like else [secagg.Identity.generate() for _ in range(1 + n + k)]
        self.server, self.members, self.holder_ids = self.ids[0], self.ids[1:-k], self.ids[-k:]
        self.roster = [member.public for member in self.members]
        self.publics = [holder.public for holder in self.holder_ids]
        self.model, self.label, self.terms, self.own = model, label, terms, dict(own)
        self.journal, self.journals = MemoryJournal(), [MemoryJournal() for _ in range(k)]
        self.aggregator = self._aggregator()
        self.holders = [self.holder(h, self.aggregator.proposal) for h in range(k)]
        self.aggregator.open([self.holders[h].offer for h in range(k) if h not in absent])
        self.opened, self.scheme = self.aggregator._side._opened, self.aggregator._side._scheme
        self.sealing = self.aggregator._side._sealing

    def _aggregator(self):
        terms = self.terms | {"key_holders": len(self.publics)}
        terms |= {"rule": as_rule(terms.get("rule")), "degrees": as_degrees(terms.get("degrees"))}
        layout, reference = secagg.Weights(self.model).layout, terms.pop("reference", None)
        job = jobs.make_job(Settings(**terms), layout, len(self.roster), reference)
        seats = {"key_holders": self.publics, "roster": self.roster}
        return secagg.Aggregator.for_job(
            self.server, job, **seats, label=self.label, journal=self.journal, **self.own
        )

    def holder(self, h, proposal=None, **options):
        """Without a proposal, from its journal."""
        own = {"key_holders": self.publics, "roster": self.roster, "journal": self.journals[h]}
        own |= {key: self.terms[key] for key in ("colluding", "min_clients") if key in self.terms}
        return secagg.KeyHolder(
            self.holder_ids[h], proposal, aggregator=self.server.public, **own | options
        )

    def restart_holders(self):
        self.holders = [self.holder(h) for h in range(len(self.holders))]

    def restart_aggregator(self, announcement=None):
        announcement, segments = announcement or self.aggregator.announcement, self.journal.segments
        self.aggregator, self.journal.segments = self._aggregator(), []
        self.aggregator.open(announcement)
        self.deliver(segment for _, segment in segments)

    def client(self, seat, **options):
        options = {"key_holders": self.publics, "label": self.label} | self.terms | options
        return secagg.Client(self.members[seat], self.aggregator.announcement, **options)

    def deliver(self, segments):
        return [self.aggregator.receive(segment) for segment in segments]

    def send(self, updates):
        for seat, update in enumerate(updates):
            if update is not None:
                self.deliver(self.client(seat).upload(update))
        return self

    def asks(self, dead=()):
        return {p: self.holders[h].answer for h, p in enumerate(self.publics) if h not in dead}

    def exchange(self, dead=()):
        aggregator, asks = self.aggregator, self.asks(dead)
        live = [holder for holder in aggregator.panel if holder in asks]
        aggregator.accept({h: asks[h](aggregator.request(h)) for h in live})

    def finish(self, dead=()):
        return self.aggregator.finish(self.asks(dead))

    def handed_over(self):
        self.aggregator.close()
        self.exchange()
        return self

    def stored(self, seat, segment):
        """As the aggregator has it, unsealed."""
        return self.aggregator._intake.stored([seat], segment)[0]

    def parcel(self, seat):
        return shares.Parcel.of(self.opened).split(raw(self.stored(seat, len(self.scheme.blocks))))

    def key(self, seat):
        """What only c + 1 key holders together can know, as [polynomial, prime, N]."""
        places = range(self.opened.proposal.colluding + 1)
        known = {h: self.holders[h]._side._share(seat, h)[0] for h in places}
        return shamir.interpolated(known, shamir.SECRET)

    def public(self, block):
        """As [ciphertext, rank, prime, N]."""
        secrets, a = self.scheme.secrets, self.scheme.public(self.opened.round_id, block)
        return secrets.split(a.take(block.count * secrets.rank)[..., :N])

    def masks(self, keys, block):
        """a·s, without the package's kernels."""
        key = self.scheme.secrets.split(keys)[self.scheme.key_of(block)]
        return (self.public(block) * key.astype(np.int64)).sum(axis=1)

    def phases(self, seat, block):
        """A robust upload's b - a·s in Python's integers."""
        b = np.empty((block.count, 3, N), np.uint32)
        packing.unpack_into(self.stored(seat, block.index), b)
        phases = (b - self.masks(self.key(seat), block)) % P
        return integers(ntt.inverse(phases.astype(np.uint32))).ravel()

    def deal(self):
        secrets, colluding = self.scheme.secrets, self.opened.proposal.colluding
        return shares.deal(secrets, len(self.opened.offers), colluding)

    def encrypted(self, keys, *groups):
        """A robust round's segments for whole numbers of any size, with one block a group."""
        for block, numbers in zip(self.scheme.blocks, groups, strict=True):
            phases = ntt.forward(residues([*numbers, *[0] * (block.count * N - len(numbers))]))
            b = phases + self.masks(keys, block)
            yield raw(packing.pack((b % P).astype(np.uint32)))

    def honest(self, keys, update, degree=1):
        """The segments of an update under these keys."""
        scheme, checked = self.scheme, self.scheme.encoding.check(secagg.Weights(update)._flat())
        for block in scheme.blocks:
            key = scheme.key(scheme.secrets.split(keys)[scheme.key_of(block)], "native")
            a = scheme.public(self.opened.round_id, block)
            yield raw(scheme.encrypt(key, a, checked, block, degree))

    def forged(self, seat, contents, dealt, degree=1, attempt=0, parcel=None):
        """Any segments and shares, correctly boxed, sealed and signed."""
        member, round_id = self.members[seat], self.opened.round_id
        sealing, fields = SealingKey(bytes([seat + 1]) * 32), UPLOAD_FIELDS.pack(degree, attempt)
        parcel = parcel or shares.boxed(member, self.opened, sealing, fields, dealt)
        seal = sealing.agree(self.sealing.public, round_id, member.public, b"secagg upload 2")
        signed = partial(ENVELOPE.signed, member, Subject.UPLOAD, round_id, series=sealing.public)
        return [
            signed(raw(masked(seal, index, content)), fields, index=index)
            for index, content in enumerate([*contents, parcel])
        ]

    def request(self, subject, *chunks):
        """A request with any content, from the real aggregator."""
        return Written.of(self.server, subject, self.opened.round_id, *chunks)

    def hand(self, place, items):
        """Give a holder any tickets and boxes. It answers with the seats that it opened."""
        request = self.request(Subject.SHARES, *Handover.chunks(self.opened, place, items))
        answer = self.holders[place].answer(request.messages)
        body = Received.of(answer, self.publics[place], None, Subject.ANSWER).body
        return [seat for seat, flag in enumerate(bytes(body)) if flag]

    def listing(self, seats):
        tickets = {s: ENVELOPE.parse(self.parcel(s)[0], Subject.TICKET).digest for s in seats}
        return Listing.of(tickets, seats)

    def sum_request(self, panel, seats, entries=()):
        """`entries` are a robust round's (row, weight) for each seat."""
        sums = Sums(self.listing(seats), np.array(list(entries), ENTRY))
        terms = self.opened.proposal.terms
        return self.request(Subject.SUM, flags(panel, len(self.publics)), sums.to_bytes(terms))

    def heard(self, place, request, rows=1):
        """What the aggregator sees of one holder's answer."""
        answer = self.holders[place].answer(request.messages)
        reader = Received.of(answer, self.publics[place], None, Subject.ANSWER).reader()
        return answers.unsealed(reader, rows, self.sealing, self.opened, place, request.digest)
