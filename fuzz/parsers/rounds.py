"""Rounds that are each played once, and whose parties can be put back to any step."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from types import SimpleNamespace

import numpy as np

import secagg
from parsers.common import MODEL, ROSTER, SERVER, SITES
from secagg.protocol.messages.framing import SignedBody, VerifiedBody
from secagg.roles import (
    STATE,
    AggregatorRole,
    Announcement,
    ClientRole,
    Committee,
    Configuration,
    HolderConfiguration,
    KeyHolderRole,
    SumMemory,
    UploadJournal,
    scheme_for,
)
from secagg.roles.journal import SealedJournal
from secagg.wire.envelope import Message, Subject

# With four, a panel can leave one out. Holders 0 and 1 get seeds, and the others polynomials.
HOLDERS = [secagg.Identity.generate() for _ in range(4)]
PUBLICS = [holder.public for holder in HOLDERS]
COMMITTEE = Committee.of(PUBLICS, 1)
OPTIONS = {"label": b"7", "threads": 1}


class Notes(UploadJournal):
    def __init__(self, entries=()):
        self.entries = dict(entries)

    def read(self, name):
        return self.entries.get(name, b"")

    def write(self, name, data):
        self.entries[name] = data

    def keeping(self, receipt, segment):
        return nullcontext()


def body_of(message):
    return bytes(Message.parse(message, *Subject).body)


def long_body_of(messages):
    sender = Message.parse(messages[0], *Subject).sender
    return bytes(VerifiedBody.of(messages, sender, None, *Subject).body)


def key_holder(index, proposal, journal=None):
    own = {"aggregator": SERVER.public, "roster": ROSTER, "committee": COMMITTEE, "min_clients": 1}
    own = HolderConfiguration(allow_dominance=True, may_reveal=ROSTER, **own)
    memory = SumMemory(None)
    return KeyHolderRole.accept(HOLDERS[index], proposal, own, memory, threads=1, journal=journal)


def fresh(holder):
    """Return a copy of a key holder, which stores nothing."""
    holder, entries = copy.copy(holder), copy.deepcopy(holder._memory._entries)
    holder._state = replace(holder._state, answers=dict(holder._state.answers))
    holder._journal, holder._memory = SealedJournal(holder._identity, None), SumMemory(None)
    holder._memory._entries = entries
    return holder


class Played:
    """One round. Each of its `steps` has an exchange's messages, and the state before them.

    If the round has statements, `stating` is the same for their stage.
    """

    def __init__(self, model, reference=None, min_clients=1, **options):
        self._journal, kept = Notes(), Notes()
        self._reference, self.model, self.degree = reference, model, options.get("max_degree")
        self._configuration = Configuration.for_committee(
            COMMITTEE, ROSTER, min_clients=min_clients, **options
        )
        layout = secagg.Weights(model).layout
        self._scheme = scheme_for(self._configuration, layout, len(SITES), reference)
        self._aggregator = aggregator = self._proposing(self._journal)
        self._seeds = dict(self._journal.entries)
        # The uploads and the key must outlast the round.
        aggregator._forget = lambda: setattr(aggregator, "_exchange", None)
        self.proposal = aggregator.proposal
        holders = [key_holder(j, self.proposal, None if j else kept) for j in range(len(HOLDERS))]
        self.offers = [holder.offer for holder in holders]
        self.states = [kept.entries[STATE]]  # of the first holder
        aggregator.open(self.offers)
        self.announcement, self.sealing = aggregator.announcement, aggregator._sealing
        self._holders, self._kept = holders, kept
        clients = [self.client(self.announcement, index) for index in range(len(SITES))]
        self.first, self.ranges, self.stating = clients[0], b"", None
        if self.first.has_statements:
            self.stating = stating = copy.copy(self)
            stating._collect([client.statement(model, self.degree) for client in clients])
            self.ranges = aggregator.ranges
        uploads = (
            client.upload(model, self.degree, True, ranges=self.ranges) for client in clients
        )
        self._collect([segments for _, segments in uploads])
        self.attestation = holders[0].attest(self.steps[-1].requests[PUBLICS[0]])
        self.release = list(aggregator.release())

    def _collect(self, uploads):
        """Play one stage: take each client's segments, close, and run the exchanges."""
        aggregator, holders, uploads = self._aggregator, self._holders, list(map(list, uploads))
        intake = aggregator._stages[-1].intake
        intake.forget = lambda: None
        self.upload, self.opening, self.round_id = (
            uploads[0],
            intake.opening,
            intake.opening.round_id,
        )
        list(map(aggregator.receive, chain(*uploads)))
        self._full, self.steps = self._now(), []
        aggregator.close()
        while aggregator._exchange:
            self.steps.append(step := self._now())
            step.holders = list(map(fresh, holders))
            step.requests = {h: list(aggregator.request(h)) for h in aggregator.panel}
            step.answers = {
                h: list(holders[PUBLICS.index(h)].answer(r)) for h, r in step.requests.items()
            }
            aggregator.accept(step.answers)
            self.states.append(self._kept.entries[STATE])
        self.notes = dict(self._journal.entries)

    def _proposing(self, journal):
        own = self._configuration, self._scheme, COMMITTEE, ROSTER
        return AggregatorRole(SERVER, *own, journal=journal, **OPTIONS)

    def _now(self):
        now = self._aggregator
        findings = copy.deepcopy(now._findings)
        kept = {name: getattr(now, name) for name in ("phase", "_exchange", "_uploads", "scheme")}
        return SimpleNamespace(kept=kept, exchange=now._exchange, findings=findings)

    def client(self, announcement, index=0, journal=None):
        own = Announcement.verified(announcement, SERVER.public), self._configuration, COMMITTEE
        return ClientRole(SITES[index], *own, reference=self._reference, journal=journal, **OPTIONS)

    def proposed(self):
        """Return an aggregator that waits for offers."""
        return self._proposing(Notes(self._seeds))

    def open(self):
        """Return an aggregator that has no statement or upload yet."""
        (aggregator := self.proposed()).open(self.offers)
        return aggregator

    def before(self, step):
        """Return the aggregator, as it waits for this step's answers."""
        aggregator = self._aggregator
        vars(aggregator).update(step.kept, result=None)
        # The exchanges share this object, so it is restored in place.
        vars(aggregator._findings).update(vars(copy.deepcopy(step.findings)))
        return aggregator

    def resumed(self, notes):
        """Return the aggregator with every upload but not closed, and its journal with `notes`."""
        seeds = {name: data for name, data in self.notes.items() if name.startswith("open/seed/")}
        self._journal.entries = seeds | notes
        return self.before(self._full), self._journal

    def request(self, subject, *chunks):
        return SignedBody.of(SERVER, subject, self.round_id, *chunks).messages


FLOATS = {name: values for name, values in MODEL.items() if name != "n"}
LINEAR = Played(FLOATS, bound=8.0, max_degree=5, allow_dominance=True, may_reveal=ROSTER[:2])
# Statements of a parameter, a statistic and integers, beside a tensor that is too small for one.
LARGE = {"w": np.ones(257, np.float32), "bn.running_var": np.ones(257), "n": np.zeros(257, int)}
RANGED = Played(LARGE | {"é": MODEL["é"]}, max_degree=5)
# Statements of norms, and two keys, with a sum for each bucket.
ROBUST = Played(
    MODEL,
    secagg.Weights(MODEL),
    rule=secagg.rules.NearestNeighbourMixing(0, then=secagg.rules.CoordinateMedian(1)),
)
# One key, with one weighted sum.
SINGLE = Played({"w": MODEL["é"]}, rule=secagg.rules.GeometricMedian(), max_norm=8.0)
