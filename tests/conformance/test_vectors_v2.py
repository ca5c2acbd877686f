import adapters_v2
import pytest
import vectors_v2
from replaying import Vectors, adapter_fixture, as_program, rules

VECTORS = Vectors("v2")
adapter = adapter_fixture(adapters_v2)


@pytest.mark.parametrize("vector", VECTORS.all, ids=lambda vector: vector["name"])
def test_vector(adapter, vector):
    replies = VECTORS.replay(adapter, vector)
    # Many rules share a code. The reference names the rule, so no other fault can stand in.
    if vector["code"] and isinstance(adapter, adapters_v2.Reference):
        assert replies[vector["fails_at"]]["label"] == vector["label"]


@pytest.mark.system
def test_a_program_plugs_in():
    with as_program(adapters_v2) as program:
        for vector in VECTORS.all:
            if vector["label"] in ("A10", "R2", "S6"):
                VECTORS.replay(program, vector)


def test_every_must_has_a_vector_with_its_code():
    assert VECTORS.codes() == {label: {code} - {None} for label, code in rules("spec-2.md").items()}


@pytest.mark.slow
def test_the_committed_vectors_are_the_generated_ones():
    same = vectors_v2.generate() == VECTORS.texts
    assert same, "run python protocols/generate_vectors.py"
    assert len({vector["name"] for vector in VECTORS.all}) == len(VECTORS.all)
