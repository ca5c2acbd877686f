"""Every parser that secagg has, as a function of bytes, with valid inputs to start from.

A target may raise a SecAggError and nothing else. What it parses must encode to the same bytes.
Signed bodies are signed afresh, and a long tail of residues is supplied, so that a change reaches
the fields behind the signature.
"""

import copy
import json
import tempfile
from dataclasses import replace
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tenseal as ts
import torch

import secagg
from secagg import segments
from secagg._util import keywrap
from secagg._util.binary import Reader, blob
from secagg.errors import SecAggError
from secagg.federation import rulespec
from secagg.federation.file import Federation
from secagg.net import auth, frames
from secagg.protocol.journal import Vault
from secagg.protocol.v1.messages import ENVELOPE, Announcement, Proposal
from secagg.protocol.v1.robust.verdict import Verdict
from secagg.protocol.v1.schemes import scheme_of
from secagg.roles import Journal
from secagg.torch import Plan
from secagg.torch.plan import formats
from secagg.wire.envelope import NOTHING, SeriesWriter, Subject, _header

ROOT = Path(__file__).parents[1]
HEAD = 400  # the bytes of a long input that vary
TARGETS = {}


def target(*seeds):
    def register(function):
        def guarded(data):
            """Returns whether the input was accepted."""
            try:
                function(bytes(data))
            except SecAggError:
                return False
            return True

        TARGETS[function.__name__] = guarded, [bytes(seed) for seed in seeds]
        return function

    return register


def body_of(message):
    return bytes(ENVELOPE.parse(message, *Subject).body)


MODEL = {"é": np.ones((2, 2), np.float16), "bn.running_var": np.ones(2), "n": np.array([True])}
SERVER, HOLDER, *SITES = (secagg.Identity.generate() for _ in range(5))
ROSTER = [site.public for site in SITES]


POLICY = {"roster": ROSTER, "reference": MODEL, "min_clients": 1, "threads": 1}


class Stored(Journal):
    def __init__(self, state=b""):
        self.state = state

    def read(self, name):
        return self.state

    def write(self, name, data):
        self.state = data


def key_holder(proposal, journal):
    return secagg.KeyHolder(HOLDER, proposal, aggregator=SERVER.public, journal=journal, **POLICY)


def open_aggregator(rule, journal=None):
    aggregator = secagg.Aggregator(SERVER, key_holder=HOLDER.public, rule=rule, **POLICY)
    holder = key_holder(aggregator.proposal, journal)
    aggregator.open(holder.announcement)
    return aggregator, holder


def play(rule):
    """One round, with a copy of each server's state before each message."""
    aggregator, holder = open_aggregator(rule, journal := Stored())
    played = SimpleNamespace(aggregator=aggregator, state=journal.state, exchanges=[], pending=[])
    played.round = Announcement.verified(holder.announcement, HOLDER.public, None)
    for site in SITES:
        played.client = secagg.Client(
            site,
            holder.announcement,
            key_holder=HOLDER.public,
            reference=MODEL,
            min_clients=1,
        )
        played.upload = list(played.client.upload(MODEL))
        list(map(aggregator.receive, played.upload))
    aggregator.close()
    while not aggregator.result:
        request, before = list(aggregator.request()), fresh(holder._side)
        played.pending.append(aggregator._exchange)
        aggregator.accept(answer := list(holder.answer(request)))
        played.exchanges.append((before, request, answer))
    return played


def fresh(side):
    """A copy of a key holder's side, which stores nothing."""
    side = copy.copy(side)
    side._state = replace(side._state, asked=dict(side._state.asked))
    side._vault = Vault(HOLDER, None)
    return side


PLAIN = play(None)
ROBUST = play(secagg.rules.NearestNeighbourMixing(0, then=secagg.rules.CoordinateMedian(1)))


@target(b"".join(frames.framed(segments.split(b"0123456789", 98))))
def segment(data):
    parts = list(frames.unframed([data[:7], data[7:]]))
    assert b"".join(frames.framed(parts)) == data
    segments.join(parts)


@target(
    *(
        w.for_remote().to_bytes()
        for w in (secagg.Weights(MODEL), secagg.Weights(MODEL) / 2, secagg.Weights([1.0]))
    )
)
def payload(data):
    parsed = secagg.Payload.from_bytes(data)
    assert parsed.to_bytes() == data
    parsed.weights.unboxed()


CIPHER = secagg.Cipher.generate()
CONTEXT = ts.context(ts.SCHEME_TYPE.CKKS, 4096, coeff_mod_bit_sizes=[60, 49], n_threads=1)
CONTEXT.global_scale = 2**30


def encrypted_payload_target(name, cipher):
    whole = secagg.Weights([1.0, 2.0]).encrypted(cipher).for_remote().to_bytes()

    def parse(data):
        parsed = secagg.Payload.from_bytes(data + whole[HEAD:], cipher=cipher)
        assert parsed.to_bytes() == data + whole[HEAD:]
        (parsed.weights + parsed.weights).decrypted(cipher)

    parse.__name__ = name
    target(whole[:HEAD])(parse)


encrypted_payload_target("cipher_payload", CIPHER)
encrypted_payload_target("tenseal_payload", secagg.TenSEALCipher(CONTEXT))
KEY = CIPHER._wrapped(None)


@target(KEY[:HEAD])
def cipher(data):
    assert secagg.Cipher.from_bytes(data + KEY[HEAD:])._wrapped(None) == data + KEY[HEAD:]


@target(keywrap.wrap(b"SAID", SERVER._key.private_bytes_raw() + SERVER.public, None))
def identity(data):
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        assert secagg.Identity.load(file.name).public == data[-32:]


@target(ENVELOPE.signed(SERVER, Subject.SUM, NOTHING, b"body"))
def envelope(data):
    m = ENVELOPE.parse(data, *Subject)
    header = _header(
        m.envelope.version, m.subject, m.round_id, m.sender, m.series, m.index, len(m.body)
    )
    assert header + m.body + m.signature == data
    m.verify(m.sender, None)


@target(*(body_of(played.aggregator.proposal) for played in (PLAIN, ROBUST)))
def proposal(data):
    message = ENVELOPE.signed(SERVER, Subject.PROPOSAL, NOTHING, data)
    parsed = Proposal.verified(message, SERVER.public)
    assert parsed.signed_by(SERVER) == message
    terms = parsed.charter.terms
    scheme_of(terms, terms.mode.encoding(terms, None))


@target(blob(PLAIN.aggregator.proposal) + PLAIN.round.key.data[:HEAD])
def announcement(data):
    message = ENVELOPE.signed(
        HOLDER, Subject.ANNOUNCEMENT, NOTHING, data + PLAIN.round.key.data[HEAD:]
    )
    parsed = Announcement.verified(message, HOLDER.public, None)
    assert Announcement.signed_by(HOLDER, parsed.proposal.signed_by(SERVER), parsed.key) == message


UPLOAD = ENVELOPE.parse(PLAIN.upload[0], Subject.UPLOAD)
OPEN, _ = open_aggregator(None)


@target(UPLOAD.series + b"\0" + UPLOAD.body[:HEAD])
def upload(data):
    series, index = Reader(data, "it").unpack("32sB")
    frame, body = (SITES[0], Subject.UPLOAD, OPEN._round_id), data[33:] + UPLOAD.body[HEAD:]
    OPEN._verify(ENVELOPE.signed(*frame, body, series=series, index=index), None)


def request_target(name, played, number):
    holder, (head, first, *rest), _ = played.exchanges[number]
    subject = ENVELOPE.parse(head, *Subject).subject
    first, rest = body_of(first), list(map(body_of, rest))

    def parse(data):
        reader = Reader(data, "it")
        writer = SeriesWriter(
            ENVELOPE, SERVER, subject, played.round.round_id, bytes(reader.blob())
        )
        parts = (
            writer.part(*part) for part in enumerate([bytes(reader.rest()) + first[64:], *rest])
        )
        side = fresh(holder)
        list(side.answer(side.verify(chain([writer.head], parts))))

    parse.__name__ = name
    target(blob(body_of(head)) + first[:64])(parse)


request_target("plain_sum", PLAIN, 0)
request_target("query", ROBUST, 0)
request_target("robust_sum", ROBUST, 1)


@target(body_of(ROBUST.exchanges[0][2][0]))
def verdict(data):
    query = ROBUST.pending[0]
    parsed = Verdict.read(Reader(data, "it"), query._geometry, [0, 1, 2])
    assert parsed.to_bytes() == data
    query.follow(parsed)


@target(b"".join(map(body_of, PLAIN.exchanges[0][2])))
def release(data):
    writer = SeriesWriter(ENVELOPE, HOLDER, Subject.RELEASE, PLAIN.round.round_id, data[:8])
    result = PLAIN.client.result([writer.head, writer.part(0, data[8:])])
    assert result._store.buffer.tobytes() == data[8:]
    secagg.Payload.from_bytes(result.for_remote().to_bytes()).to_bytes()


@target(PLAIN.state[:HEAD])
def key_holder_state(data):
    key_holder(None, Stored(data + PLAIN.state[HEAD:]))
    assert data == PLAIN.state[:HEAD]


GATE = auth.Gate(SERVER.public, set(ROSTER))


@target(auth.authorization(SITES[0], SERVER.public, GATE.epoch, "GET", "/").encode())
def authorization(data):
    GATE._used.clear()
    assert GATE.admit(data.decode("latin-1"), "GET", "/") == ROSTER[0]


@target((ROOT / "tests" / "fixtures" / "federation-v1.toml").read_bytes())
def federation(data):
    assert Federation.parse(data, Path()).aggregator.address


@target(
    b"norm-clip(radius=1e+2) + mixing(f=1) + multi-krum(f=2, m=3)",
    b"centred-clipping(iterations=2)",
)
def rule(data):
    rulespec.parse(data.decode("utf-8", "replace")).needs(2)


def _loss(model, x, y):
    return torch.nn.functional.cross_entropy(model(x), y)


LAYERS = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
PLAN = Plan(_loss, LAYERS, optimizer=lambda p: torch.optim.SGD(p, lr=0.1))
PLAN.build(torch.ones(3, 2), torch.zeros(3, dtype=torch.long), trace_autograd=True)


@target(PLAN.to_bytes())
def plan(data):
    assert Plan.from_bytes(data, max_memory=2**24).to_bytes() == data


@target(formats.split(PLAN.to_bytes())[0])
def plan_document(data):
    """The JSON alone, with its length and checksum put right."""
    tensors = formats.split(PLAN.to_bytes())[1]
    try:
        document = json.loads(data)
        data = formats._text(document | {"checksum": formats._checksum(document, tensors)})
    except (ValueError, TypeError, AttributeError, RecursionError):
        pass
    plan(formats.join(data, tensors))
