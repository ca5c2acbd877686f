"""The package as users get it: outside the checkout, with no extras."""

import shutil
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support import ROOT, run_python

pytestmark = pytest.mark.system

QUICK_START = """
import importlib.util, secagg
assert "site-packages" in secagg.__file__ and importlib.util.find_spec("torch") is None
print(secagg.aggregate([{"w": [1.0]}, {"w": [3.0]}]).weights["w"].round(5))
for name in ("torch", "flower", "net"):
    try:
        importlib.import_module("secagg." + name)
    except secagg.SecAggError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, with_pip=True)
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's package, committed, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT / "secagg", folder / "secagg", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for command in (
        "init",
        "add .",
        "-c user.name=test -c user.email=test@example.org commit -m test",
    ):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_aggregate_runs_in_an_empty_folder(python, repository, tmp_path, source):
    target = f"git+{repository.as_uri()}"
    if source == "wheel":
        run_python("-m", "build", "--wheel", "--outdir", tmp_path / "dist", repository)
        [target] = (tmp_path / "dist").iterdir()
    run_python("-m", "pip", "uninstall", "--yes", "secagg", python=python)
    run_python("-m", "pip", "install", "--no-compile", target, python=python)
    (empty := tmp_path / "empty").mkdir()
    result, *hints = run_python("-c", QUICK_START, cwd=empty, python=python).stdout.splitlines()
    assert result == "[2.]"
    assert [hint.split("'")[2] for hint in hints] == ["torch", "flower", "net"]
    assert not list(empty.iterdir())
    assert list(python.parents[1].glob("lib/*/site-packages/secagg/py.typed"))
    command = subprocess.run([python.with_name("secagg")], capture_output=True, text=True)
    assert "'cli' extra" in command.stderr


def test_the_privacy_extra_leaves_out_the_accountant_that_breaks_torch():
    """dp-accounting 0.7.0 holds typing-extensions at 4.9, below what torch and pydantic need."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    [accountant] = map(Requirement, project["optional-dependencies"]["privacy"])
    assert "0.7.0" not in accountant.specifier
    assert metadata.version(accountant.name) in accountant.specifier
    assert not [each for each in metadata.requires(accountant.name) if "typing" in each]


@pytest.mark.long
def test_extras_that_are_added_one_by_one_at_their_newest_versions(repository, tmp_path):
    venv.create(tmp_path, with_pip=True)
    own = {"python": tmp_path / "bin" / "python", "cwd": tmp_path, "env": {"PYTHONPATH": ""}}
    install = "-m", "pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt"
    for extras in ("torch", "cli", "privacy", "dask"):
        run_python(*install, f"{repository}[{extras}]", timeout=1800, **own)
        run_python("-m", "pip", "check", **own)
    program = "import distributed, secagg.cli.app, secagg.torch; from secagg import Privacy; "
    program += "print(round(Privacy(clip_norm=1, noise_multiplier=2).epsilon(1), 1))"
    assert run_python("-c", program, **own).stdout == "2.0\n"


@pytest.mark.parametrize(
    "call",
    [
        "changes(3 * x, x, 9.0, 1.0, x.copy())",
        pytest.param("secagg.aggregate([x, 3 * x]).weights[0][0].round(5)", marks=pytest.mark.long),
    ],
    ids=["one kernel", "a round"],
)
def test_a_read_only_installation_runs(tmp_path, call):
    """Files where the cache folders would go stop even root from writing."""
    shutil.copytree(
        ROOT / "secagg", tmp_path / "secagg", ignore=shutil.ignore_patterns("__pycache__")
    )
    for blocked in (tmp_path / "secagg" / "ring" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    program = "import numpy, secagg; from secagg.ring.floats import changes; x = numpy.ones(1); "
    program += f"print(secagg.__file__, {call})"
    path, result = run_python("-B", "-c", program, cwd=tmp_path, env=home).stdout.split()
    assert (Path(path).parents[1], result) == (tmp_path, "2.0")
    assert not list(tmp_path.rglob("*.nbc"))


def test_importing_secagg_imports_no_extra():
    heavy = {"torch", "ml_dtypes", "flwr", "httpx", "typer"}
    program = f"import sys, secagg; print({heavy} & set(sys.modules))"
    assert run_python("-c", program, python=sys.executable).stdout.strip() == "set()"
