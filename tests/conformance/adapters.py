"""The implementations that the vectors are replayed against; see protocols/conformance.md.

This module has the reference implementation's adapter, and the way to plug in another program.
Our own adapter is in `secagg_adapter`.
"""

import json
import shlex
import struct
import subprocess
import sys

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from reference import aggregator, client, holder, messages, metrics, verifier
from reference.endorsements import Claim, Witnesses
from reference.fields import ZERO, Reader, Refusal, identity
from reference.layout import numbers, read_values
from reference.parameters import announced, proposed
from reference.primitives import H
from reference.repeats import read_sums


def arrays(model):
    return model and {name: numbers(model, name) for name in model}


def listed(tensors):
    return {"values": {name: np.ravel(values).tolist() for name, values in tensors.items()}}


def signing(key):
    return Ed25519PrivateKey.from_private_bytes(bytes.fromhex(key))


def claimed(data):
    return Claim(*struct.unpack("<32sQ32s32s", data))


def by_holder(items):
    """Each holder's identity, of 32 bytes, comes before its messages."""
    answers = {}
    for item in items:
        if len(item) == 32:
            answers[item] = current = []
        else:
            current.append(item)
    return answers


class Roles:
    """What both implementations read from the setup, and how they reply. Each step is a method."""

    def start(self, role, setup):
        keys = setup | {"key-holder": setup["key-holders"][setup["holder"]]}
        keys["verifier"] = setup["client"]
        self.key, self.sealing = signing(keys[role]), bytes.fromhex(setup["sealing"])
        self.round_key = bytes.fromhex(setup["round-keys"][setup["holder"]])
        lists = "committee", "known", "may_reveal"
        self.own = setup | {x: list(map(bytes.fromhex, setup[x])) for x in lists}
        self.own["allow_dominance"] = bool(setup["allow_dominance"])
        self.own["aggregator"] = identity(signing(setup["aggregator"]))
        self.plan = bytes.fromhex(setup.get("plan", ""))
        held = setup.get("reference", {}).items()
        self.reference = {name: (dtype, bytes.fromhex(x)) for name, (dtype, x) in held} or None
        self.party = None
        self.label(bytes.fromhex(setup["label"]))

    def abort(self):
        self.party.abort()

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

    def settled(self, ranges, rejected):
        return {"ranges": ranges[114:-64].hex(), "rejected": sorted(rejected)}

    def request(self, *request):
        answer = list(self.party.answer(request))
        reply = {"answer": H(b"".join(answer)).hex()}
        if request[0][5] == messages.SHARES:
            reply["opened"] = [i for i in range(self.clients) if answer[0][115 + i]]
        return reply

    def metrics_request(self, *request):
        return {"answer": H(b"".join(self.party.answer_metrics(request))).hex()}

    def offered(self, proposal):
        self.clients = proposed(proposal).n
        return {"offer": self.party.offer.hex()}


class Reference(Roles):
    def start(self, role, setup):
        super().start(role, setup)
        self.memory = {}

    def step(self, name, messages):
        try:
            return getattr(self, name)(*messages) or {}
        except Refusal as refusal:
            return {"code": refusal.args[0], "label": refusal.args[1]}

    def announcement(self, data):
        plan = self.plan or ZERO
        self.party = self.party or client.Client(self.key, self.own, self.own["aggregator"], plan)
        self.party.label = self.own["label"]
        self.party.check(data, self.reference)
        self.announced = data

    def statement(self, values):
        self.update = read_values(announced(self.announced).stored, values)
        sent = self.party.statement(*self.sending())
        return {"lengths": list(map(len, sent)), "levels": self.party.levels}

    def ranges(self, data):
        sent = self.party.upload(*self.sending(), signed=data)
        return {"lengths": list(map(len, sent)), "spoiled": self.party.has_spoiled}

    def sending(self):
        return self.announced, self.update, self.reference, self.own.get("degree")

    def release(self, *release):
        return listed(arrays(self.party.result(self.announced, release, self.reference)))

    def verify(self, announcement, *release):
        params = announced(announcement, self.own["aggregator"])
        witnesses = Witnesses(identity(self.key), self.own)
        return listed(arrays(verifier.verify(params, release, self.reference, witnesses)))

    def endorsements(self, claim, *signed):
        Witnesses(identity(self.key), self.own).check(claimed(claim), signed)

    def proposal(self, data):
        round_key = X25519PrivateKey.from_private_bytes(self.round_key)
        self.party = holder.KeyHolder(self.key, round_key, data, self.own, self.memory)
        return self.offered(data)

    def remember(self, topic, sums):
        self.memory.setdefault(topic, []).append(read_sums(Reader(sums)))

    def propose(self, proposal, description):
        sealing = X25519PrivateKey.from_private_bytes(self.sealing)
        self.party = aggregator.Aggregator(self.key, sealing, proposal, description, self.reference)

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

    def metrics(self, *sent):
        self.collector = x = metrics.Collector(self.party.round, self.key, self.party.sealing, sent)
        return self.pending(dict.fromkeys(x.panel, x.request[0]), [])

    def means(self, *items):
        return {"means": self.collector.means(by_holder(items))}

    def progress(self):
        party, holders = self.party, self.party.params.holders
        if party.values:
            return listed(party.values)
        if party.state == "open":
            return self.settled(party.ranges, party.rejected)
        heads = {holders[j]: request[0] for j, request in sorted(party.requests.items())}
        return self.pending(heads, party.rejected)


class Program:
    """A program in any language, which reads and writes a line of JSON for each call."""

    def __init__(self, command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(shlex.split(command), text=True, **pipes)

    def call(self, **request):
        print(json.dumps(request, default=bytes.hex), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def start(self, role, setup):
        self.call(role=role, setup=setup)

    def step(self, name, messages):
        return self.call(step=name, messages=messages)


def serve(adapter):
    """Act as such a program, for this adapter."""
    for call in map(json.loads, sys.stdin):
        if "role" in call:
            reply = adapter.start(call["role"], call["setup"]) or {}
        else:
            reply = adapter.step(call["step"], list(map(bytes.fromhex, call["messages"])))
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(Reference())
