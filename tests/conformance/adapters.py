"""The implementations that protocol 1's vectors are replayed against; see protocols/conformance.md."""

import json
import shlex
import subprocess
import sys

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from reference import checker, client, ring, wire
from support import MemoryJournal, journaled

import secagg
from secagg._util.binary import Reader
from secagg.ckks import seal
from secagg.ckks.keys import SecretKey
from secagg.errors import MessageError, MismatchError, RoundError
from secagg.protocol.journal import Vault
from secagg.protocol.v1.state import State
from secagg.wire.identity import encrypt_stored


class Roles:
    """What both implementations read from the setup. Each step is a method."""

    def start(self, role, setup):
        self.role, self.minimum = role, setup["min_clients"]
        keys = {
            name: Ed25519PrivateKey.from_private_bytes(bytes.fromhex(setup[name]))
            for name in (role, "aggregator", "key-holder")
        }
        self.key, self.sealing = keys[role], bytes.fromhex(setup["sealing"])
        self.server = wire.identity(keys["aggregator"])
        self.holder = wire.identity(keys["key-holder"])
        self.known = list(map(bytes.fromhex, setup["known"]))
        self.secret = np.array(["-0+".index(sign) - 1 for sign in setup["secret"]])
        self.read_pins(setup)

    def read_pins(self, setup):
        self.plan = bytes.fromhex(setup.get("plan", ""))
        held = setup.get("reference", {}).items()
        self.reference = {name: (dtype, bytes.fromhex(x)) for name, (dtype, x) in held} or None

    def step(self, name, messages):
        try:
            return getattr(self, name)(*messages) or {}
        except wire.Refusal as refusal:
            return {"code": refusal.args[0], "label": refusal.args[1]}
        except MessageError as error:
            return {"code": error.code}
        except MismatchError:
            return {"code": "mismatch"}
        except RoundError:
            return {"code": "round"}

    def abort(self):
        self.party.abort()


def arrays(model):
    return model and {name: client.numbers(model, name) for name in model}


def listed(tensors):
    return {"values": {name: np.ravel(values).tolist() for name, values in tensors.items()}}


class Reference(Roles):
    def propose(self, proposal):
        sealing = X25519PrivateKey.from_private_bytes(self.sealing)
        self.party = checker.Aggregator(self.key, sealing, proposal)

    def proposal(self, data):
        checker.propose(data, self.holder, self.server, self.known, self.minimum, self.reference)

    def announce(self, data):
        self.party = checker.KeyHolder(wire.announced(data, self.holder), self.secret)

    def announcement(self, data):
        if self.role == "aggregator":
            return self.party.announcement(data)
        self.party = client.Client(self.key, self.holder, self.minimum, self.plan or wire.ZERO)
        self.party.check(data, self.reference)
        self.announced = data

    def upload(self, data):
        return {"complete": self.party.upload(data)}

    def close(self):
        return {"head": self.party.close().hex()}

    def answer(self, *messages):
        if self.role == "client":
            return listed(arrays(self.party.result(self.announced, messages)[1]))
        if self.party.state == "closed":
            return self.party.verdict(messages)
        return listed(arrays(self.party.release(messages)[1]))

    def request(self, *messages):
        subject, answer = self.party.request(messages)
        if subject == wire.QUERY:
            return {"findings": answer}
        values = {}
        for tensors, group in zip(self.party.t.groups, map(iter, answer), strict=False):
            values |= {t.name: [next(group) for _ in range(t.size)] for t in tensors}
        return listed(values)


class Secagg(Roles):
    def propose(self, proposal):
        t, me, seed = wire.Terms(proposal), secagg.Identity(self.key), "open/seed/sealing"
        self.party = journaled(
            me,
            {s.name: np.zeros(s.shape, wire.DTYPES[s.dtype]) for s in t.stored},
            key_holder=t.key_holder,
            roster=t.roster,
            rule=secagg.rules.GeometricMedian() if t.robust else None,
            max_degree=t.degrees[0] if t.declared else None,
            journal=MemoryJournal({seed: encrypt_stored(me, self.sealing, seed.encode())}),
        )
        assert self.party.proposal == proposal

    def terms(self):
        return {"reference": arrays(self.reference), "min_clients": self.minimum}

    def proposal(self, data, journal=None):
        self.proposed, me = data, secagg.Identity(self.key)
        policy = {"aggregator": self.server, "roster": self.known} | self.terms()
        self.party = secagg.KeyHolder(me, data, journal=journal, **policy)

    def announce(self, data):
        if not seal.HAS_MEMFD:
            pytest.skip("SEAL takes a given secret key only through memfd_create")
        secret = bytes(64) + ring.transform(self.secret, 4).astype("<u4").tobytes()
        state = State(data, key=SecretKey.read(Reader(secret, "the vectors' key")))
        Vault(secagg.Identity(self.key), journal := MemoryJournal()).save(
            self.proposed, state.parts
        )
        self.proposal(None, journal)

    def announcement(self, data):
        if self.role == "aggregator":
            return self.party.open(data)
        options = {"key_holder": self.holder, "plan": self.plan or None} | self.terms()
        self.party = secagg.Client(secagg.Identity(self.key), data, **options)

    def upload(self, data):
        return {"complete": self.party.receive(data)}

    def close(self):
        self.party.close()
        return {"head": next(self.party.request()).hex()}

    def answer(self, *messages):
        if self.role == "client":
            return listed(self.party.result(messages))
        self.party.accept(messages)
        return self.party.result and listed(self.party.result.weights)

    def request(self, *messages):
        answer = list(self.party.answer(messages))
        reply = {"answer": wire.H(b"".join(answer)).hex()}
        if answer[0][5] == wire.VERDICT:
            return reply | {"findings": list(answer[0][114:][: sum(messages[0][114:-64])])}
        reader = client.Client(None, self.holder, self.minimum)
        return reply | listed(arrays(reader.result(self.party.announcement, answer)[1]))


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
    """Be such a program."""
    for call in map(json.loads, sys.stdin):
        if "role" in call:
            reply = adapter.start(call["role"], call["setup"]) or {}
        else:
            reply = adapter.step(call["step"], list(map(bytes.fromhex, call["messages"])))
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve(Reference())
