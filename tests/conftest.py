import gc
import json
import os
import sys
import tempfile
import traceback

import numpy as np
import pytest

# Before anything imports Flower or torch.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    OMP_NUM_THREADS="1",
)
os.environ["no_proxy"] = "127.0.0.1"  # whatever proxy this machine has
_flower_home = tempfile.TemporaryDirectory()
os.environ["FLWR_HOME"] = _flower_home.name


_touched = set()


def _watch(event, details):
    """Note the processes and sockets that this repository's code makes, and not a library's."""
    if event in ("subprocess.Popen", "os.fork", "socket.bind"):
        for frame, _ in traceback.walk_stack(sys._getframe().f_back):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package in ("secagg", "tests", "support", "trial"):
                _touched.add(event)
            if package not in sys.stdlib_module_names:
                return


sys.addaudithook(_watch)


@pytest.fixture(autouse=True)
def _marked_if_it_needs_the_system(request):
    """So that `make quick` stays free of processes and sockets."""
    _touched.clear()
    yield
    if _touched and not request.node.get_closest_marker("system"):
        pytest.fail(f"this test uses {', '.join(sorted(_touched))}; mark it pytest.mark.system")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def cipher():
    import secagg

    return secagg.Cipher.generate()


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The command, in this process."""
    from typer.testing import CliRunner

    from secagg.cli.app import app

    monkeypatch.chdir(tmp_path)

    def invoke(line, code=0):
        result = CliRunner().invoke(app, line.split(), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return invoke


def pytest_collection_finish():
    gc.freeze()  # the collector would otherwise walk all of torch and Flower again and again
