"""Reads a protocol's vectors, and replays one against an implementation."""

import json
import lzma
import os
import pkgutil
import re
import shlex
import sys
from contextlib import contextmanager

import adapters
import pytest
from adapters_v2 import signing
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from reference.v2.messages import ANSWER, write_long
from reference.v2.primitives import K, seal
from reference.wire import identity
from support import HELPERS
from vector_suite import FOLDER


@contextmanager
def implementation(name):
    if re.fullmatch(r"[\w.]+:\w+", name):
        yield pkgutil.resolve_name(name)()
    else:
        with (program := adapters.Program(name)).process:
            yield program


def as_program(module):
    """A module's reference adapter, in a process of its own."""
    path = f"PYTHONPATH={FOLDER.parent}:{HELPERS}"
    return implementation(shlex.join(["env", path, sys.executable, module.__file__]))


def adapter_fixture(module):
    """The chosen implementation, or else each of a module's two."""
    chosen, name = os.environ.get("SECAGG_IMPLEMENTATION"), module.__name__
    ours = [pytest.param(f"{name}:Reference", marks=pytest.mark.slow), f"{name}:Secagg"]

    @pytest.fixture(scope="module", params=[chosen] if chosen else ours)
    def adapter(request):
        with implementation(request.param) as opened:
            yield opened

    return adapter


def exchanging(key):
    return X25519PrivateKey.from_private_bytes(bytes.fromhex(key))


def sealed(setup, round, requests, items):
    """Each holder's identity and body, as its answer to the request that it was really sent."""
    holders = [identity(signing(key)) for key in setup["key-holders"]]
    for holder, body in zip(items[::2], items[1::2], strict=True):
        j = holders.index(holder)
        keys = exchanging(setup["round-keys"][j]), identity(exchanging(setup["sealing"]))
        request = bytes.fromhex(requests[setup["committee"].index(holder.hex())])
        body = seal(K("secagg answer 2", round, holder + request, *keys), 0, body)
        yield holder
        yield from write_long(signing(setup["key-holders"][j]), ANSWER, body, round, request)


class Vectors:
    def __init__(self, name):
        pieces = lzma.decompress((FOLDER / f"{name}-messages.json.xz").read_bytes()).decode()
        self.texts = (FOLDER / f"{name}.json").read_text(), pieces
        suite, self.messages = map(json.loads, self.texts)
        self.parties, self.all = suite["parties"], suite["vectors"]

    def message(self, name):
        pieces = self.messages[name]
        return b"".join(bytes(p) if isinstance(p, int) else bytes.fromhex(p) for p in pieces)

    def replay(self, adapter, vector):
        adapter.start(vector["role"], setup := self.parties | vector["setup"])
        replies, requests = [], {}
        for number, step in enumerate(vector["steps"]):
            messages = list(map(self.message, step["messages"]))
            if "seal_for" in step:
                messages = list(sealed(setup, bytes.fromhex(step["seal_for"]), requests, messages))
            replies.append(reply := adapter.step(step["step"], messages))
            if "panel" in reply:
                requests = dict(zip(reply["panel"], reply["requests"], strict=True))
            where, expected = f"step {number}, {step['step']}", {"code": None} | step["expect"]
            values = expected.pop("values", {})
            assert {key: reply.get(key) for key in expected} == expected, where
            for name, numbers in values.items():
                assert reply["values"][name] == pytest.approx(numbers, abs=1e-4), where
            if "same_as" in step:
                assert reply == replies[step["same_as"]], where
        return replies

    def codes(self):
        """For each label, the codes that its vectors fail with."""
        found = {}
        for vector in self.all:
            found.setdefault(vector["label"], set()).update({vector["code"]} - {None})
        return found


def rules(name):
    """The label of each MUST in a specification, with its code or None."""
    found = {}
    for item in re.split(r"\n\n|\n- ", (FOLDER.parent / name).read_text().split("## 1.", 1)[1]):
        if "MUST" in item:
            label, code = re.search(r"\[([A-Z]\d+)\](?:\s+`([a-z-]+)`)?$", item.strip()).groups()
            assert label not in found
            found[label] = code
    return found
