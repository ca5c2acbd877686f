import json
import lzma
import os
import pkgutil
import re
import shlex
import sys
from contextlib import contextmanager
from pathlib import Path

import adapters
import generate_vectors
import pytest
from support import HELPERS

PROTOCOLS = Path(generate_vectors.__file__).parent
TEXT = (PROTOCOLS / "vectors" / "v1.json").read_text()
PIECES = lzma.decompress((PROTOCOLS / "vectors" / "v1-messages.json.xz").read_bytes()).decode()
SUITE, MESSAGES = json.loads(TEXT), json.loads(PIECES)
VECTORS = SUITE["vectors"]
CHOSEN = os.environ.get("SECAGG_IMPLEMENTATION")


@contextmanager
def implementation(name):
    if re.fullmatch(r"[\w.]+:\w+", name):
        yield pkgutil.resolve_name(name)()
    else:
        with (program := adapters.Program(name)).process:
            yield program


OURS = [pytest.param("adapters:Reference", marks=pytest.mark.slow), "adapters:Secagg"]


@pytest.fixture(scope="module", params=[CHOSEN] if CHOSEN else OURS)
def adapter(request):
    with implementation(request.param) as opened:
        yield opened


def message(name):
    return b"".join(bytes(p) if isinstance(p, int) else bytes.fromhex(p) for p in MESSAGES[name])


def replay(adapter, vector):
    adapter.start(vector["role"], SUITE["parties"] | vector["setup"])
    replies = []
    for number, step in enumerate(vector["steps"]):
        replies.append(reply := adapter.step(step["step"], list(map(message, step["messages"]))))
        where, expected = f"step {number}, {step['step']}", {"code": None} | step["expect"]
        values = expected.pop("values", {})
        assert {key: reply.get(key) for key in expected} == expected, where
        for name, numbers in values.items():
            assert reply["values"][name] == pytest.approx(numbers, abs=1e-4), where
        if "same_as" in step:
            assert reply == replies[step["same_as"]], where
    return replies


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_vector(adapter, vector):
    replies = replay(adapter, vector)
    # Many rules share a code. The reference names the rule, so no other fault can stand in.
    if vector["code"] and isinstance(adapter, adapters.Reference):
        assert replies[vector["fails_at"]]["label"] == vector["label"]


@pytest.mark.system
def test_a_program_plugs_in():
    command = shlex.join(
        ["env", f"PYTHONPATH={PROTOCOLS}:{HELPERS}", sys.executable, adapters.__file__]
    )
    with implementation(command) as program:
        for vector in VECTORS:
            if vector["label"] in ("A5", "U6", "R2"):
                replay(program, vector)


def test_every_must_has_a_vector_with_its_code():
    spec = (PROTOCOLS / "spec.md").read_text().split("## 1.", 1)[1]
    rules = {}
    for item in re.split(r"\n\n|\n- ", spec):
        if "MUST" in item:
            label, code = re.search(r"\[([A-Z]\d+)\](?:\s+`([a-z-]+)`)?$", item.strip()).groups()
            assert label not in rules
            rules[label] = code or ("malformed" if label[0] == "P" else None)
    assert {vector["label"] for vector in VECTORS} == set(rules)
    for label, code in rules.items():
        codes = {vector["code"] for vector in VECTORS if vector["label"] == label}
        assert codes - {None} == {code} - {None}, label


@pytest.mark.slow
def test_the_committed_vectors_are_the_generated_ones():
    same = generate_vectors.generate() == (TEXT, PIECES)
    assert same, "run python protocols/generate_vectors.py"
    assert len({vector["name"] for vector in VECTORS}) == len(VECTORS)


def test_the_reference_imports_nothing_of_ours():
    imported = {
        name
        for path in (PROTOCOLS / "reference").glob("*.py")
        for name in re.findall(r"^\s*(?:from|import) (\w+)", path.read_text(), re.MULTILINE)
    }
    assert imported - sys.stdlib_module_names == {"cryptography", "numpy"}
