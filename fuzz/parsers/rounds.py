"""Rounds of protocol 2, each played once, whose parties can be put back to any step."""

import copy
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import secagg
from parsers.common import MODEL, ROSTER, SERVER, SITES
from secagg.roles.aggregator.intake import Intake
from secagg.protocol.journal import UploadJournal, Vault
from secagg.roles.aggregator.spool import MemorySpool
from secagg.protocol.messages.framing import ENVELOPE, Received, Written
from secagg.roles import Settings, jobs
from secagg.wire.envelope import Subject

# With four, a panel can leave one out. Places 0 and 1 get seeds, and the others polynomials.
HOLDERS = [secagg.Identity.generate() for _ in range(4)]
PUBLICS = [holder.public for holder in HOLDERS]
OWN = {"key_holders": PUBLICS, "min_clients": 1, "threads": 1}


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
    return bytes(ENVELOPE.parse(message, *Subject).body)


def long_body_of(messages):
    sender = ENVELOPE.parse(messages[0], *Subject).sender
    return bytes(Received.of(messages, sender, None, *Subject).body)


def key_holder(place, proposal, journal=None):
    return secagg.KeyHolder(
        HOLDERS[place], proposal, aggregator=SERVER.public, roster=ROSTER, journal=journal, **OWN
    )


def copied(role):
    role = copy.copy(role)
    role._side = copy.copy(role._side)
    return role


def fresh(holder):
    """A copy of a key holder, which stores nothing."""
    side = (holder := copied(holder))._side
    side._state = replace(side._state, answers=dict(side._state.answers))
    side._vault = Vault(side._identity, None)
    return holder


class Played:
    """One round. Each of its `steps` has an exchange's messages, and the state before them."""

    def __init__(self, model, reference=None, **terms):
        self.model, self._own = model, OWN | terms | {"reference": reference}
        settings = Settings(min_clients=1, key_holders=len(HOLDERS), colluding=1, **terms)
        job = jobs.make_job(settings, secagg.Weights(model).layout, len(SITES), reference)
        seats = {"key_holders": PUBLICS, "roster": ROSTER}
        self._journal, kept = Notes(), Notes()
        self._aggregator = aggregator = secagg.Aggregator.for_job(
            SERVER, job, **seats, label=b"7", threads=1, journal=self._journal
        )
        # The uploads and the key must outlast the round.
        aggregator._forget = lambda: setattr(aggregator, "_exchange", None)
        self.proposal, self._proposed = aggregator.proposal, copied(aggregator)
        holders = [key_holder(h, self.proposal, None if h else kept) for h in range(len(HOLDERS))]
        self.offers = [holder.offer for holder in holders]
        self.states = [kept.entries["round"]]  # of the first holder
        aggregator.open(self.offers)
        self.announcement, self._open = aggregator.announcement, copied(aggregator)
        self.opened, self.sealing = aggregator._side._opened, aggregator._side._sealing
        self.round_id, degree = self.opened.round_id, terms.get("max_degree")
        for seat in reversed(range(len(SITES))):
            self.first = self.client(self.announcement, seat)
            self.upload = list(self.first.upload(model, degree=degree, clip=True))
            list(map(aggregator.receive, self.upload))
        self._full, self.steps = self._now(), []
        aggregator.close()
        while not aggregator.result:
            self.steps.append(step := self._now())
            step.holders = list(map(fresh, holders))
            step.requests = {h: list(aggregator.request(h)) for h in aggregator.panel}
            step.answers = {
                h: list(holders[PUBLICS.index(h)].answer(r)) for h, r in step.requests.items()
            }
            aggregator.accept(step.answers)
            self.states.append(kept.entries["round"])
        self.release, self.notes = aggregator.release(), dict(self._journal.entries)

    def _now(self):
        now = self._aggregator
        return SimpleNamespace(
            phase=now.phase, exchange=now._exchange, tally=copy.deepcopy(now._tally)
        )

    def client(self, announcement, seat=0, journal=None):
        return secagg.Client(SITES[seat], announcement, label=b"7", journal=journal, **self._own)

    def proposed(self):
        """An aggregator that waits for offers."""
        return self._emptied(self._proposed)

    def open(self):
        """An aggregator that has no upload yet."""
        aggregator = self._emptied(self._open)
        aggregator._intake.expect(aggregator._side.sizes)
        return aggregator

    @staticmethod
    def _emptied(aggregator):
        aggregator = copied(aggregator)
        aggregator._intake, aggregator._side._seals = Intake(MemorySpool(), None), {}
        return aggregator

    def before(self, step):
        """The aggregator, as it waits for this step's answers."""
        aggregator = self._aggregator
        aggregator._phase, aggregator._exchange, aggregator._result = (
            step.phase,
            step.exchange,
            None,
        )
        vars(aggregator._tally).update(vars(copy.deepcopy(step.tally)))  # its exchanges share it
        return aggregator

    def resumed(self, notes):
        """The aggregator with every upload, not yet closed, and its journal with these notes."""
        seeds = {name: data for name, data in self.notes.items() if name.startswith("open/seed/")}
        self._journal.entries = seeds | notes
        return self.before(self._full), self._journal

    def request(self, subject, *chunks):
        return Written.of(SERVER, subject, self.round_id, *chunks).messages


FLOATS = {name: values for name, values in MODEL.items() if name != "n"}
PLAIN = Played(FLOATS, max_degree=5)
# Two keys, with a sum for each bucket. Then one key, with one weighted sum.
ROBUST = Played(
    MODEL,
    secagg.Weights(MODEL),
    rule=secagg.rules.NearestNeighbourMixing(0, then=secagg.rules.CoordinateMedian(1)),
)
SINGLE = Played({"w": MODEL["é"]}, rule=secagg.rules.GeometricMedian(), max_norm=8.0)
