"""A federation of real processes, some of which are killed."""

import copy
import signal
import threading
from collections import Counter

import httpx
import numpy as np
import pytest
import torch
import training_site
from support import HELPERS
from trial import ROLES, Trial, free_ports, wait_for

import secagg
from secagg.torch import get_weights, set_weights

pytestmark = pytest.mark.system


def test_five_sites_train_for_three_rounds_with_a_poisoner_and_a_death(tmp_path):
    model, program = training_site.new_model(), HELPERS / "training_site.py"
    with Trial(
        tmp_path, model.state_dict(), 5, rounds=3, rule="multi-krum(f=1)", start=()
    ) as trial:
        [port] = free_ports(1)
        services = [trial.serve("key-holder"), trial.serve("aggregator", "--monitor", port)]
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
            assert service.wait(30) in (0, -signal.SIGTERM)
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
        assert dying.wait(300) == -signal.SIGKILL
        trial.pass_the_deadline()
        record = trial.record(2)
        assert (record["outcome"], record["sites"][4]["reason"]) == (
            "released",
            "its upload was incomplete",
        )


MOMENTS = [
    "before announce",
    "after announce",
    "after make key",
    "before receive",
    "after receive",
    "aggregator while open",
    "key-holder while open",
    "before close",
    "after close",
    "after decrypt products",
    "after measure",
    "after it is selected",
    "after select",
    "before decrypt",
    "after decrypt",
    "after it is released",
    "after conclude",
    "after end",
]


def test_nothing_acknowledged_is_lost_to_a_kill_at_any_step(tmp_path):
    """One round for each moment. Buckets are random, so a replay must draw the same ones again."""
    start, order = {"w": np.zeros(140_000, np.float32)}, tmp_path / "crash"
    trial = Trial(tmp_path, start, 4, rounds=len(MOMENTS) + 1, rule="trimmed-mean(f=0)", start=())
    launcher, done, deaths = [HELPERS / "crashing.py"], threading.Event(), []

    def supervise():
        while not done.wait(0.02):
            for role, process in services.items():
                if process.poll() is not None:
                    deaths.append(process.returncode)
                    services[role] = trial.serve(role, launcher=launcher)

    with trial:
        services = {role: trial.serve(role, launcher=launcher) for role in ROLES}
        (supervisor := threading.Thread(target=supervise)).start()
        try:
            sites = [trial.connect(name) for name in trial.sites]
            for number, moment in enumerate(MOMENTS, 1):
                rounds = [next(site.rounds()) for site in sites]
                assert [current.number for current in rounds] == [number] * 4
                np.testing.assert_allclose(rounds[0].weights["w"], 0.015 * (number - 1), atol=1e-4)
                for k, current in enumerate(rounds):
                    if k == 2 and moment.endswith("while open"):
                        services[moment.split()[0]].kill()
                    elif k == 2:
                        order.write_text(moment)
                    assert current.submit({"w": current.weights["w"] + np.float32(0.01 * k)})
                wait_for(lambda number=number: len(deaths) == number)
            records = wait_for(
                lambda: sites[0].records()[len(MOMENTS) - 1 :] and sites[0].records()
            )
        finally:
            done.set()
            supervisor.join()
    assert deaths == [-signal.SIGKILL] * len(MOMENTS)
    assert {site["outcome"] for record in records for site in record["sites"]} == {"selected"}
    # Only a decryption that died before it was recorded, and so told nobody, is done again.
    decryptions = Counter((tmp_path / "decryptions").read_text().splitlines())
    assert list(decryptions.values()) == pytest.approx(
        [1 + (m == "after decrypt") for m in MOMENTS]
    )
