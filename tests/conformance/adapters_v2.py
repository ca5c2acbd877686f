"""The implementations that protocol 2's vectors are replayed against; see protocols/conformance.md."""

from dataclasses import dataclass
from unittest import mock

import adapters
import numpy as np
from adapters import arrays, listed
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from reference import wire
from reference.v2 import aggregator, client, holder, messages, terms
from reference.v2.primitives import H
from support import MemoryJournal

import secagg
from secagg.roles import Settings, jobs
from secagg.rules import reducers


def signing(key):
    return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(key))


def by_holder(items):
    """Each holder's identity, of 32 bytes, comes before its messages."""
    answers = {}
    for item in items:
        if len(item) == 32:
            answers[item] = current = []
        else:
            current.append(item)
    return answers


class Roles(adapters.Roles):
    """What both implementations read from the setup, and how they state their replies."""

    def start(self, role, setup):
        keys = setup | {"key-holder": setup["key-holders"][setup["holder"]]}
        self.key, self.sealing = signing(keys[role]), bytes.fromhex(setup["sealing"])
        self.round_key = bytes.fromhex(setup["round-keys"][setup["holder"]])
        self.own = setup | {x: list(map(bytes.fromhex, setup[x])) for x in ("committee", "known")}
        self.own["aggregator"] = wire.identity(signing(setup["aggregator"]))
        self.read_pins(setup)
        self.party, self.journal = None, MemoryJournal()
        self.label(bytes.fromhex(setup["label"]))

    def label(self, label):
        self.own["label"] = label

    def pending(self, heads, rejected):
        """`heads` are those of the pending requests, by holder."""
        return {
            "subject": next(iter(heads.values()))[5],
            "panel": [self.own["committee"].index(holder) for holder in heads],
            "requests": [messages.digest(head).hex() for head in heads.values()],
            "rejected": sorted(rejected),
        }

    def request(self, *request):
        answer = list(self.party.answer(request))
        reply = {"answer": H(b"".join(answer)).hex()}
        if request[0][5] == messages.SHARES:
            reply["opened"] = [seat for seat, flag in enumerate(answer[0][115:-64]) if flag]
        return reply


class Reference(Roles):
    def announcement(self, data):
        plan = self.plan or wire.ZERO
        self.party = self.party or client.Client(self.key, self.own, self.own["aggregator"], plan)
        self.party.label = self.own["label"]
        self.party.check(data, self.reference)
        self.announced = data

    def release(self, *release):
        return listed(arrays(self.party.result(self.announced, release)[1]))

    def proposal(self, data):
        round_key = X25519PrivateKey.from_private_bytes(self.round_key)
        self.party = holder.KeyHolder(self.key, round_key, data, self.own)
        return {"offer": self.party.offer.hex()}

    def propose(self, proposal, description):
        sealing = X25519PrivateKey.from_private_bytes(self.sealing)
        self.party = aggregator.Aggregator(self.key, sealing, proposal, description)

    def offers(self, *offers):
        return {"announcement": H(self.party.open(offers)).hex()}

    def upload(self, data):
        return {"complete": self.party.upload(data)}

    def close(self):
        self.party.close()
        return self.progress()

    def answers(self, *items):
        self.party.accept(by_holder(items))
        return self.progress()

    def progress(self):
        party, t, values = self.party, self.party.t, {}
        if party.values is None:
            heads = {t.holders[j]: request[0] for j, request in sorted(party.requests.items())}
            return self.pending(heads, party.rejected)
        for tensors, group in zip(t.groups, map(iter, party.values), strict=False):
            values |= {x.name: [next(group) for _ in range(x.size)] for x in tensors}
        return listed(values)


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
        p, stored = terms.proposed(proposal), wire.layout(wire.Reader(description))
        zeros = {x.name: np.zeros(x.shape, wire.DTYPES[x.dtype]) for x in stored}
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


if __name__ == "__main__":
    adapters.serve(Reference())
