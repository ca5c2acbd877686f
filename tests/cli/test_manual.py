"""The deployment page's file loop when a deadline is missed, and its systemd units."""

import os
import re
import shutil
import subprocess
import sysconfig
from contextlib import suppress

import httpx
import numpy as np
import pytest
from support import ROOT, model
from trial import Trial, free_ports, wait_for

pytestmark = pytest.mark.system
PAGE = (ROOT / "docs" / "guides" / "deployment.md").read_text("utf-8")
SCRIPTS = sysconfig.get_path("scripts")
# The first time, it is late: it waits until the test lets it go on.
TRAINING = "[ -e begun ] || { touch begun; until [ -e late ]; do sleep 0.05; done; }; python -c"


@pytest.mark.long
def test_the_file_loop_survives_a_missed_deadline(run, tmp_path):
    [script] = re.findall(r"<<'END'\n(.*?)^END", PAGE, re.DOTALL | re.MULTILINE)
    script = script.replace("south.key", "site-2.key").replace("python -c", TRAINING)
    own = os.environ | {"PATH": SCRIPTS + os.pathsep + os.environ["PATH"]}
    with (
        Trial(tmp_path, model(0, 5), 2) as trial,
        subprocess.Popen(["sh", "-c", script], env=own) as loop,
    ):
        try:
            wait_for((tmp_path / "begun").exists)
            trial.pass_the_deadline()
            assert trial.record(1)["outcome"] == "failed"
            stale = "fetch federation.toml -i site-1.key --after 1 -o stale.npz"
            assert "round 1 has no result" in run(stale, 4)
            (tmp_path / "late").touch()
            assert trial.submit("site-1", model(1, 5), degree=100) == 2
            assert loop.wait(90) == 0
        finally:
            loop.kill()
    np.testing.assert_allclose(np.load("final.npz")["w"], 3, atol=1e-3)
    assert not (tmp_path / "stale.npz").exists()


def units():
    aggregator, changes = re.findall(r"```ini\n(.*?)```", PAGE, re.DOTALL)
    holder = aggregator = aggregator.replace("/opt/secagg/bin", SCRIPTS)
    for line in changes.replace("/opt/secagg/bin", SCRIPTS).splitlines():
        holder = re.sub(f"(?m)^{line.partition('=')[0]}=.*", line, holder)
    return {"secagg-aggregator.service": aggregator, "secagg-key-holder.service": holder}


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_accepts_the_units(tmp_path):
    for name, text in units().items():
        (tmp_path / name).write_text(text)
    command = ["systemd-analyze", "verify", *tmp_path.iterdir()]
    verdict = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "secagg" not in verdict.stderr  # where an unknown key is only a warning


def test_the_units_commands_serve_stop_on_sigterm_and_lose_nothing(tmp_path):
    def is_healthy(port):
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    with Trial(tmp_path, model(0, 5), 2, start=()) as trial:
        services, ports = [], free_ports(2)
        for unit, port in zip(units().values(), ports, strict=True):
            [command] = re.findall(r"ExecStart=(.*--monitor) \d+", unit)
            services.append(trial.spawn(*command.replace("south", "holder-1").split(), port))
        trial.send(1)
        wait_for(lambda: all(map(is_healthy, ports)))
        for service in services:
            service.terminate()
        assert [service.wait(30) for service in services] == [0, 0]
        trial.start("holder-1"), trial.start("aggregator")
        trial.submit("site-2", model(3, 5))
        assert trial.mean() == 2
