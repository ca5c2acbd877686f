"""What is no part of a round: layouts, payloads, keys, HTTP headers, configuration and plans."""

import json
import tempfile
from pathlib import Path

import tenseal as ts
import torch

import secagg
from parsers.common import HEAD, MODEL, ROSTER, SERVER, SITES, named, target
from secagg import segments
from secagg._util import keywrap
from secagg._util.binary import Reader
from secagg.federation import rulespec
from secagg.federation.file import Federation
from secagg.net.http import auth, frames
from secagg.torch import Plan
from secagg.torch.plan import formats
from secagg.weights.layout import Layout

ROOT = Path(__file__).parents[2]


@target(b"".join(frames.framed(segments.split(b"0123456789", 98))))
def segment(data):
    parts = list(frames.unframed([data[:7], data[7:]]))
    assert b"".join(frames.framed(parts)) == data
    segments.join(parts)


@target(
    *(
        w.for_remote().to_bytes()
        for w in (secagg.Weights(MODEL), secagg.Weights(MODEL) / 2, secagg.Weights([1.0]))
    ),
    secagg.Weights({"a": {"w": [1.0], 2: None}, "b": ([1, 2], 3.0, {})}).for_remote().to_bytes(),
)
def payload(data):
    parsed = secagg.Payload.from_bytes(data)
    assert parsed.to_bytes() == data
    parsed.weights.unboxed()


TIED = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
TIED[2].weight = TIED[0].weight


@target(*(secagg.Weights(model).layout.to_bytes() for model in (MODEL, TIED.state_dict(), [1.0])))
def layout(data):
    parsed = Layout.read(reader := Reader(data, "it"))
    reader.end()
    assert parsed.to_bytes() == data


CIPHER = secagg.Cipher.generate()
CONTEXT = ts.context(ts.SCHEME_TYPE.CKKS, 4096, coeff_mod_bit_sizes=[60, 49], n_threads=1)
CONTEXT.global_scale = 2**30


def encrypted_payload_target(name, cipher):
    whole = secagg.Weights([1.0, 2.0]).encrypted(cipher).for_remote().to_bytes()

    @named(name, whole[:HEAD])
    def parse(data):
        parsed = secagg.Payload.from_bytes(data + whole[HEAD:], cipher=cipher)
        assert parsed.to_bytes() == data + whole[HEAD:]
        (parsed.weights + parsed.weights).decrypted(cipher)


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


GATE = auth.Gate(SERVER.public, ROSTER.__contains__)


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
