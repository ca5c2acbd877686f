"""This package's roles, as an implementation that the vectors are replayed against."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
from adapters import Roles, by_holder, claimed, listed
from reference.fields import Reader
from reference.layout import DTYPES, numbers, read_layout, read_values
from reference.parameters import announced, proposed
from reference.primitives import H

import secagg
from secagg._util import binary
from secagg.errors import MessageError, MismatchError, RangeError, RoundError
from secagg.protocol.repeats import read_sums
from secagg.roles import (
    AggregatorRole,
    Announcement,
    ClientRole,
    Committee,
    Configuration,
    HolderConfiguration,
    Journal,
    KeyHolderRole,
    SumMemory,
    Witnesses,
    scheme_for,
    verified_result,
)
from secagg.rules import reducers
from secagg.weights.layout import Layout

SAFEGUARDS = "min_clients", "allow_dominance", "may_reveal"


class Notes(dict, Journal):
    def read(self, name):
        return self.get(name, b"")

    write = dict.__setitem__


@dataclass(frozen=True, eq=False)
class Alike(secagg.rules.Rule):
    """The vectors' rule: it measures what `own` says, and gives equal weights."""

    own: dict
    zeros: object = None
    norms_only = property(lambda self: not self.own["all_pairs"])
    _root = property(lambda self: (self.zeros or {}) if self.own["rooted"] else None)
    _reducer = property(
        lambda self: reducers.Reducer(reducers.NAMES[self.own["reducer"]], self.own["f"])
    )

    def needs(self, min_clients):
        return self.own["quorum"]

    def __call__(self, gram):
        return np.full(len(gram), 1 / len(gram))


def laid_out(reference, layout):
    """Return the reference's flat values with the shapes and ties of this layout."""
    if reference is None:
        return None
    stored = {x.name: numbers(reference, x.name).reshape(x.shape) for x in layout.stored}
    return {x.name: stored[x.owner] for x in layout.values()}


def kinds_of(layout):
    return {x.name: x.kind for x in layout.values()}


class Secagg(Roles):
    def start(self, role, setup):
        super().start(role, setup)
        self.journal, self.memory = Notes(), SumMemory(None)
        self.committee = Committee.of(self.own["committee"], self.own["c"])

    def step(self, name, messages):
        try:
            return getattr(self, name)(*messages) or {}
        except MessageError as error:
            return {"code": error.code}
        except MismatchError:
            return {"code": "mismatch"}
        except (RoundError, RangeError):
            return {"code": "round"}

    def configuration(self, committee, roster, zeros=None):
        own, rules = self.own, secagg.rules
        options = {"rule": (rules.Mean(), rules.Sum(), Alike(own, zeros))[own["mode"]]}
        if noise := own.get("noise"):
            z, t = noise
            options["privacy"] = secagg.Privacy(
                clip_norm=own["limit"], noise_multiplier=z, colluding_clients=t
            )
        else:
            limit, bits = own["limit"] or None, own["bits"] or None
            options |= {"bound": own.get("bounds") or limit, "max_norm": limit, "bits": bits}
            degrees = tuple(own["degrees"])
            options |= {"max_degree": degrees[0]} if own["declared"] else {"degrees": degrees}
        options |= {name: own[name] for name in SAFEGUARDS}
        return Configuration.for_committee(committee, roster, **options)

    def announcement(self, data):
        verified = Announcement.verified(data, self.own["aggregator"])
        self.party = ClientRole(
            secagg.Identity(self.key),
            verified,
            self.configuration(self.committee, verified.proposal.roster),
            self.committee,
            reference=laid_out(self.reference, verified.parameters.layout),
            plan=self.plan or None,
            label=self.own["label"],
            journal=self.journal,
        )

    def statement(self, values):
        party = self.party
        model = read_values(announced(party.announcement.message).stored, values)
        layout, degree = party.parameters.layout, self.own.get("degree")
        self.sending = secagg.Weights(laid_out(model, layout), kinds=kinds_of(layout)), degree
        lengths = list(map(len, party.statement(*self.sending)))
        return {"lengths": lengths, "levels": lengths and party._statement.levels}

    def ranges(self, data):
        _, sent = self.party.upload(*self.sending, ranges=data)
        return {"lengths": list(map(len, sent)), "spoiled": bool(self.party.spoiled)}

    def release(self, *release):
        return listed(self.party.result(release))

    def witnesses(self):
        own = self.own
        return Witnesses(
            secagg.Identity(self.key).public, own["known"], own["c"], own["min_clients"]
        )

    def verify(self, announcement, *release):
        verified = Announcement.verified(announcement, self.own["aggregator"])
        reference = laid_out(self.reference, verified.parameters.layout)
        return listed(verified_result(verified, release, reference, self.witnesses()))

    def endorsements(self, claim, *signed):
        first, *model = claimed(claim)
        firsts = self.witnesses().vouched_from(signed, self.own["aggregator"], *model)
        return {} if first in firsts else {"code": "false-result"}

    def proposal(self, data):
        own = {name: self.own[name] for name in ("aggregator", *SAFEGUARDS)}
        own = HolderConfiguration(roster=self.own["known"], committee=self.committee, **own)
        with mock.patch("os.urandom", return_value=self.round_key):
            self.party = KeyHolderRole.accept(secagg.Identity(self.key), data, own, self.memory)
        return self.offered(data)

    def remember(self, topic, sums):
        self.memory.add(topic, read_sums(binary.Reader(sums, "the sums")), lambda served: None)

    def propose(self, proposal, description):
        p, stored = proposed(proposal), read_layout(Reader(description))
        zeros = {x.name: np.zeros(x.shape, DTYPES[x.dtype]) for x in stored}
        configuration = self.configuration(
            committee := Committee.of(p.committee, p.c), p.roster, zeros
        )
        layout = Layout.read(binary.Reader(description, "the description"))
        scheme = scheme_for(configuration, layout, p.n, laid_out(self.reference, layout))
        with mock.patch("os.urandom", return_value=self.sealing):
            self.party = AggregatorRole(
                secagg.Identity(self.key), configuration, scheme, committee, p.roster, label=p.label
            )
        assert self.party.proposal == proposal

    def offers(self, *offers):
        self.party.open(offers)
        return {"announcement": H(self.party.announcement).hex()}

    def upload(self, data):
        return {"complete": self.party.receive(data)}

    def close(self):
        self.party.close()
        return self.progress()

    def answers(self, *items):
        self.party.accept(by_holder(items))
        return self.progress()

    def metrics(self, *sent):
        collector = self.party.metrics_collector()
        for message in sent:
            collector.check(message, message[38:70])
        self.exchange = x = collector.exchange(sent, self.own["committee"])
        return self.pending({holder: next(x.request(holder)) for holder in x.panel}, [])

    def means(self, *items):
        return {"means": self.exchange.means(by_holder(items)).values}

    def progress(self):
        if (party := self.party).result:
            return listed(party.result.weights)
        if party.phase == "open":
            return self.settled(party.ranges, party.rejected)
        return self.pending({h: next(party.request(h)) for h in party.panel}, party.rejected)
