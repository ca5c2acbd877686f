"""This package's roles, as an implementation that the vectors are replayed against."""

from dataclasses import dataclass
from unittest import mock

import numpy as np
from adapters import Roles, arrays, by_holder, listed
from reference.fields import Reader
from reference.layout import DTYPES, read_layout
from reference.parameters import proposed
from reference.primitives import H
from support import MemoryJournal

import secagg
from secagg.errors import MessageError, MismatchError, RoundError
from secagg.roles import Settings, jobs
from secagg.rules import reducers


@dataclass(frozen=True, eq=False)
class Alike(secagg.rules.Rule):
    """The vectors' rule: it has the terms of `own`, and weighs the clients that pass alike."""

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


class Secagg(Roles):
    def start(self, role, setup):
        super().start(role, setup)
        self.journal = MemoryJournal()

    def step(self, name, messages):
        try:
            return getattr(self, name)(*messages) or {}
        except MessageError as error:
            return {"code": error.code}
        except MismatchError:
            return {"code": "mismatch"}
        except RoundError:
            return {"code": "round"}

    def committee(self):
        own = self.own
        return {
            "key_holders": own["committee"],
            "colluding": own["c"],
            "min_clients": own["min_clients"],
        }

    def settings(self, zeros=None):
        own, rules = self.own, secagg.rules
        degrees = (
            {"max_degree": own["degrees"][0]} if own["declared"] else {"degrees": own["degrees"]}
        )
        rule = (rules.Mean(), rules.Sum(), Alike(own, zeros))[own["mode"]]
        if noise := own.get("noise"):
            terms = dict(zip(("noise_multiplier", "colluding_clients"), noise, strict=True))
            return {"rule": rule, "privacy": secagg.Privacy(clip_norm=own["limit"], **terms)}
        bound = own.get("bounds") or own["limit"]
        return {"rule": rule, "bound": bound, "max_norm": own["limit"]} | degrees

    def announcement(self, data):
        pins = {"reference": arrays(self.reference), "plan": self.plan or None}
        own = self.committee() | self.settings() | pins | {"aggregator": self.own["aggregator"]}
        own |= {"label": self.own["label"], "journal": self.journal}
        self.party = secagg.Client(secagg.Identity(self.key), data, **own)

    def release(self, *release):
        return listed(self.party.result(release))

    def proposal(self, data):
        own = self.committee() | {"aggregator": self.own["aggregator"], "roster": self.own["known"]}
        with mock.patch("os.urandom", return_value=self.round_key):
            self.party = secagg.KeyHolder(secagg.Identity(self.key), data, **own)
        return {"offer": self.party.offer.hex()}

    def propose(self, proposal, description):
        p, stored = proposed(proposal), read_layout(Reader(description))
        zeros = {x.name: np.zeros(x.shape, DTYPES[x.dtype]) for x in stored}
        own = self.committee() | self.settings(zeros) | {"key_holders": len(p.committee)}
        job = jobs.make_job(Settings(**own), secagg.Weights(zeros).layout, p.n, None)
        seats = {"key_holders": p.committee, "roster": p.roster, "label": p.label}
        with mock.patch("os.urandom", return_value=self.sealing):
            self.party = secagg.Aggregator.for_job(secagg.Identity(self.key), job, **seats)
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

    def progress(self):
        if (party := self.party).result:
            return listed(party.result.weights)
        return self.pending({h: next(party.request(h)) for h in party.panel}, party.rejected)
