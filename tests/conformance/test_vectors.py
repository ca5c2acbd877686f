import re
import sys

import adapters
import generate_vectors
import pytest
from replaying import FOLDER, Vectors, adapter_fixture, as_program, rules

PROTOCOLS, VECTORS = FOLDER.parent, Vectors("v1")
adapter = adapter_fixture(adapters)


@pytest.mark.parametrize("vector", VECTORS.all, ids=lambda vector: vector["name"])
def test_vector(adapter, vector):
    replies = VECTORS.replay(adapter, vector)
    # Many rules share a code. The reference names the rule, so no other fault can stand in.
    if vector["code"] and isinstance(adapter, adapters.Reference):
        assert replies[vector["fails_at"]]["label"] == vector["label"]


@pytest.mark.system
def test_a_program_plugs_in():
    with as_program(adapters) as program:
        for vector in VECTORS.all:
            if vector["label"] in ("A5", "U6", "R2"):
                VECTORS.replay(program, vector)


def test_every_must_has_a_vector_with_its_code():
    assert VECTORS.codes() == {
        label: {code or ("malformed" if label[0] == "P" else None)} - {None}
        for label, code in rules("spec.md").items()
    }


@pytest.mark.slow
def test_the_committed_vectors_are_the_generated_ones():
    same = generate_vectors.generate() == VECTORS.texts
    assert same, "run python protocols/generate_vectors.py"
    assert len({vector["name"] for vector in VECTORS.all}) == len(VECTORS.all)


@pytest.mark.parametrize(("folder", "more"), [("reference", []), ("reference/v2", ["blake3"])])
def test_the_reference_imports_nothing_of_ours(folder, more):
    imported = {
        name
        for path in (PROTOCOLS / folder).glob("*.py")
        for name in re.findall(r"^\s*(?:from|import) (\w+)", path.read_text(), re.MULTILINE)
    }
    assert imported - sys.stdlib_module_names == {"cryptography", "numpy", *more}
