"""A federation of real processes, some of which are killed."""

import copy
import os
import signal
from subprocess import PIPE

import httpx
import pytest
import torch
import training_site
from support import HELPERS
from trial import Trial, free_ports

import secagg
from secagg.torch import get_weights, set_weights

pytestmark = pytest.mark.system


@pytest.mark.long
def test_five_sites_train_for_three_rounds_with_a_poisoner_and_a_death(tmp_path):
    model, program = training_site.new_model(), HELPERS / "training_site.py"
    with Trial(
        tmp_path, model.state_dict(), 5, rounds=3, rule="multi-krum(f=1)", start=()
    ) as trial:
        [port] = free_ports(1)
        services = [trial.serve("holder-1"), trial.serve("aggregator", "--monitor", port)]
        sites = [trial.spawn(program, number) for number in range(1, 6)]
        assert sites[4].wait(300) == -signal.SIGKILL
        with trial.connect("site-5") as site:
            assert site.status()["upload"] == {"attempt": 0, "received": 1, "segments": 3}
        sites[4] = trial.spawn(program, 5, "restarted")
        assert [site.wait(300) for site in sites] == [0] * 5
        assert [trial.record(n)["sites"][3]["outcome"] for n in (1, 2, 3)] == ["outvoted"] * 3
        metrics = httpx.get(f"http://127.0.0.1:{port}/metrics", trust_env=False).text
        assert 'secagg_rounds_total{outcome="released"} 3.0' in metrics
        for service in services:
            service.terminate()
            assert service.wait(30) == 0
    for _ in range(3):
        copies = [copy.deepcopy(model) for _ in range(5)]
        for number, local in enumerate(copies, 1):
            training_site.train(local, number)
        options = {
            "rule": secagg.rules.MultiKrum(1),
            "reference": get_weights(model),
            "plaintext": True,
        }
        set_weights(model, secagg.aggregate(map(get_weights, copies), **options).weights)
    for number in range(1, 6):
        torch.testing.assert_close(
            torch.load(tmp_path / f"final-{number}.pt"), model.state_dict(), atol=3e-4, rtol=0
        )


def test_a_site_that_dies_for_good_is_left_out_at_the_deadline(tmp_path):
    model = training_site.new_model()
    with Trial(tmp_path, model.state_dict(), 5, rounds=2, rule="geometric-median") as trial:
        dying = trial.spawn(HELPERS / "training_site.py", 5)
        for _ in range(2):
            for name in trial.sites[:4]:
                trial.submit(name, model)
            trial.finish()
        assert dying.wait(300) == -signal.SIGKILL
        trial.pass_the_deadline()
        record = trial.record(2)
        assert (record["outcome"], record["sites"][4]["reason"]) == (
            "released",
            "its upload was incomplete",
        )


STALLING = """
import time, secagg.cli, secagg.local.encrypted, secagg.roles
secagg.local.encrypted._IN_MEMORY = 0
secagg.roles.AggregatorRole.close = lambda self: (print(flush=True), time.sleep(60))
secagg.cli.main()
"""


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_aggregate_command_leaves_no_upload_behind(tmp_path, how):
    with Trial(tmp_path, [0.0], start=()) as trial:
        (temporary := tmp_path / "temporary").mkdir()
        command = "aggregate model.safetensors model.safetensors -o out.npz"
        own = os.environ | {"TMPDIR": str(temporary)}
        process = trial.spawn("-c", STALLING, *command.split(), env=own, stdout=PIPE)
        assert process.stdout.readline()
        assert any(path.is_file() for path in temporary.rglob("*"))
        process.send_signal(how)
        assert process.wait(30) == 128 + how
        assert not list(temporary.iterdir())
