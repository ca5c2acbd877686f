import os
import re
import shlex
import sys

import adapters
import pytest
import vector_cases
from replaying import SPECIFICATION, Vectors, checks, implementation
from vector_cases import layouts

PROTOCOLS, VECTORS = SPECIFICATION.parent, Vectors.committed()
LAYOUTS = Vectors(*vector_cases.generate(layouts.SECTIONS))
OURS = [pytest.param("adapters:Reference", marks=pytest.mark.slow), "secagg_adapter:Secagg"]
CHOSEN = os.environ.get("SECAGG_IMPLEMENTATION")


@pytest.fixture(scope="module", params=[CHOSEN] if CHOSEN else OURS)
def adapter(request):
    with implementation(request.param) as opened:
        yield opened


@pytest.mark.parametrize(
    ("vectors", "vector"),
    [pytest.param(x, vector, id=vector["name"]) for x in (VECTORS, LAYOUTS) for vector in x.all],
)
def test_vector(adapter, vectors, vector):
    vectors.replay(adapter, vector)


@pytest.mark.system
def test_a_program_plugs_in():
    command = shlex.join(["env", f"PYTHONPATH={PROTOCOLS}", sys.executable, adapters.__file__])
    with implementation(command) as program:
        for vector in VECTORS.all:
            if vector["label"] in ("A10", "R2", "S6"):
                VECTORS.replay(program, vector)


def test_every_check_has_a_vector_with_its_code():
    assert VECTORS.codes() == {label: {code} - {None} for label, code in checks().items()}


@pytest.mark.slow
def test_the_committed_vectors_are_the_generated_ones():
    same = vector_cases.generate() == VECTORS.texts
    assert same, "run python protocols/generate_vectors.py"
    assert len({vector["name"] for vector in VECTORS.all}) == len(VECTORS.all)


def test_the_reference_imports_nothing_of_ours():
    imported = {
        name
        for path in (PROTOCOLS / "reference").glob("*.py")
        for name in re.findall(r"^\s*(?:from|import) (\w+)", path.read_text("utf-8"), re.MULTILINE)
    }
    assert imported - sys.stdlib_module_names == {"blake3", "cryptography", "numpy"}
