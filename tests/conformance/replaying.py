"""Reads the vectors, and replays one against an implementation."""

import json
import lzma
import pkgutil
import re
from contextlib import contextmanager

import adapters
import pytest
from adapters import signing
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from reference.fields import identity
from reference.messages import ANSWER, write_long
from reference.primitives import K, seal
from vector_cases.suite import FOLDER, expanded

SPECIFICATION = FOLDER.parent / "spec.md"


@contextmanager
def implementation(name):
    if re.fullmatch(r"[\w.]+:\w+", name):
        yield pkgutil.resolve_name(name)()
    else:
        with (program := adapters.Program(name)).process:
            yield program


def exchanging(key):
    return X25519PrivateKey.from_private_bytes(bytes.fromhex(key))


def sealed(setup, round, requests, items):
    """Yield each holder's identity, and its body as an answer to the request that it was sent."""
    holders = [identity(signing(key)) for key in setup["key-holders"]]
    for holder, body in zip(items[::2], items[1::2], strict=True):
        j = holders.index(holder)
        keys = exchanging(setup["round-keys"][j]), identity(exchanging(setup["sealing"]))
        request = bytes.fromhex(requests[setup["committee"].index(holder.hex())])
        body = seal(K("secagg answer 2", round, holder + request, *keys), 0, body)
        yield holder
        yield from write_long(signing(setup["key-holders"][j]), ANSWER, body, round, request)


class Vectors:
    def __init__(self, *texts):
        """`texts` are those of the vectors and of their messages."""
        self.texts = texts
        suite, self.messages = map(json.loads, texts)
        self.parties, self.all = suite["parties"], suite["vectors"]

    @classmethod
    def committed(cls):
        messages = lzma.decompress((FOLDER / "messages.json.xz").read_bytes()).decode()
        return cls((FOLDER / "vectors.json").read_text(), messages)

    def message(self, name):
        return b"".join(map(expanded, self.messages[name]))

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
        # Many checks share a code. The reference names the check, so no other fault can stand in.
        if vector["code"] and isinstance(adapter, adapters.Reference):
            assert replies[vector["fails_at"]]["label"] == vector["label"]

    def codes(self):
        """Return, for each label, the codes that its vectors fail with."""
        found = {}
        for vector in self.all:
            found.setdefault(vector["label"], set()).update({vector["code"]} - {None})
        return found


def checks():
    """Return the label of each check in the specification, with its error code or None."""
    found = {}
    for item in re.split(r"\n\n|\n(?=- )", SPECIFICATION.read_text("utf-8").split("## 1.", 1)[1]):
        if "MUST" in item:
            label, code = re.match(r"- \*\*\[([A-Z]\d+)\]\*\*(?: `([a-z-]+)`:)?", item).groups()
            assert label not in found
            found[label] = code
    return found
