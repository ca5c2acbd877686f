"""Every party, in a process of its own, is killed at every step."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from crashing import lines
from support import HELPERS, model
from trial import Trial, kill, wait_for

pytestmark = pytest.mark.system
CRASHING = HELPERS / "crashing.py"

STATING = [
    "before receive of statements",
    "after receive of statements",
    "before close of statements",
]
RANGES = ["before ranges of statements", "after ranges of statements"]
UPLOADING = ["after receive", "after close", "after accept", "after conclude", "after end"]
SENDING = ["after offer", "after join", "after mark", "after segment", "before wait"]
SENT = ["after wait", "amid upload", "after upload", "after shares"]
# Each list runs forwards, so that one round can take all of its kills.
IN_ONE_ROUND = {
    "mean": {
        "aggregator": [
            *STATING,
            *("after close of statements", "after accept of statements", *RANGES),
            *UPLOADING,
        ],
        "site-1": [
            *SENDING,
            *(
                "after shares of statements",
                "after sum of statements",
                "after answer of statements",
            ),
            *(*SENT, "after sum"),
        ],
    },
    "norm-clip": {
        "aggregator": [*STATING, *RANGES, "after close of statements", *UPLOADING],
        "site-1": [*SENDING, *SENT, "after query", "after sum"],
    },
}


@pytest.mark.parametrize("rule", ["mean", pytest.param("norm-clip", marks=pytest.mark.long)])
def test_a_round_survives_a_kill_at_each_step(tmp_path, rule):
    """Site 1 is also a key holder that the round cannot do without."""

    def train(name, step):
        with trial.connect(name) as site:
            for current in site.rounds(own := {}):
                assert current.submit({"w": own["w"] + np.float32(step)}, degree=1)

    plans, options = IN_ONE_ROUND[rule], {"rounds": 1000, "rule": rule, "holders": "sites"}
    with ThreadPoolExecutor() as pool, Trial(tmp_path, model(0, 300), start=(), **options) as trial:
        for name, plan in plans.items():
            (tmp_path / f"{name}.plan").write_text("\n".join(plan))
        trial.serve("aggregator", launcher=[CRASHING])
        first = trial.spawn(CRASHING, "site", "site-1", 2e-6)
        others = [pool.submit(train, name, 2e-6) for name in trial.sites[1:]]
        wait_for(lambda: all(lines(tmp_path / f"{n}.deaths") == p for n, p in plans.items()), 200)
        trial.edit("rounds = 1000", "rounds = 1")
        assert [first.wait(120), *(each.result(120) for each in others)] == [0, None, None]
        records = trial.connect("aggregator").records()
    assert {site["outcome"] for record in records for site in record["sites"]} == {"selected"}
    np.testing.assert_allclose(np.load(tmp_path / "site-1.npy"), 2e-6 * len(records), rtol=1e-4)
    sums = set(lines(tmp_path / "decryptions"))  # a stage's id, and which sum was asked for
    assert len(sums) == len({line.split()[0] for line in sums})
    assert len(sums) == len(records) * (2 if rule == "mean" else 1)


ONE_A_ROUND = {
    "aggregator": [
        "after announce",
        "after receive",
        "while open",
        "after close",
        "after it is selected",
        "after conclude",
    ],
    "holder-1": [
        "after offer",
        "while open",
        "after shares",
        "after query",
        "after it is selected",
        "after sum",
        "after it is released",
    ],
}


@pytest.mark.long
def test_an_aggregator_and_its_only_key_holder_lose_nothing_acknowledged(tmp_path):
    """One round for each moment. Buckets are random, so a replay must draw the same ones again."""
    moments = [(role, moment) for role, own in ONE_A_ROUND.items() for moment in own]
    options = {"rounds": len(moments) + 1, "rule": "trimmed-mean(f=0)"}
    with Trial(tmp_path, model(0), 4, start=(), **options) as trial:
        for role in ONE_A_ROUND:
            trial.serve(role, launcher=[CRASHING])
        sites = [trial.connect(name) for name in trial.sites]
        for number, (role, moment) in enumerate(moments, 1):
            plan, deaths = (tmp_path / f"{role}.{kind}" for kind in ("plan", "deaths"))
            rounds = [next(site.rounds()) for site in sites]
            assert [current.number for current in rounds] == [number] * 4
            np.testing.assert_allclose(rounds[0].weights["w"], 0.015 * (number - 1), atol=1e-4)
            for k, current in enumerate(rounds):
                if k == 2 and moment == "while open":
                    os.kill(int((tmp_path / f"{role}.pid").read_text()), signal.SIGKILL)
                elif k == 2:
                    plan.write_text("\n".join([*lines(plan), moment]))
                trial.hand_in(current, {"w": current.weights["w"] + np.float32(0.01 * k)})
            wait_for(lambda plan=plan, deaths=deaths: lines(deaths) == lines(plan))
        trial.record(len(moments))
        records = sites[0].records()
    assert {site["outcome"] for record in records for site in record["sites"]} == {"selected"}
    sums = set(lines(tmp_path / "decryptions"))  # a round's id, and which sum was asked for
    assert len(sums) == len({line.split()[0] for line in sums}) == len(moments)


# Each list runs backwards through a round, so that a party goes on to the round's end every time.
AGGREGATOR = [
    "after end",
    "after conclude",
    "after it is selected",
    "after accept",
    "before accept",
    "after close",
    "before close",
    "after receive",
    "before receive",
    "after announce",
    "after open",
    "before open",
]
SITE = [
    "after it is released",
    "after sum",
    "before sum",
    "after it is selected",
    "after query",
    "after answer",
    "after shares",
    "after upload",
    "amid upload",
    "after join",
    "after offer",
    "before offer",
]
ROBUST_ONLY = ("after it is selected", "after query")
PANEL_ONLY = (*ROBUST_ONLY, *SITE[:3])  # four of five decrypt, and the last is a spare


@pytest.mark.long
@pytest.mark.parametrize("rule", ["mean", "multi-krum(f=1)"])
def test_five_sites_that_hold_the_keys_and_their_aggregator_lose_nothing(tmp_path, rule):
    """In the robust rounds site 4 poisons. In the linear ones site 1 dies for good in the end."""
    is_linear = rule == "mean"
    steps = np.array([1, 2, 3, 4 if is_linear else -300, 6]) / 100
    options = {"rounds": 1000, "rule": rule, "grace": 3, "deadline": 3600}
    with Trial(tmp_path, model(0, 300), 5, holders="sites", start=(), **options) as trial:
        plans = {"aggregator": AGGREGATOR} | dict.fromkeys(trial.sites, SITE)
        for name, plan in plans.items():
            skipped = PANEL_ONLY if name == "site-5" else ROBUST_ONLY * is_linear
            plans[name] = [moment for moment in plan if moment not in skipped]
            (tmp_path / f"{name}.plan").write_text("\n".join(plans[name]))
        trial.serve("aggregator", launcher=[CRASHING])
        sites = [trial.spawn(CRASHING, "site", *x) for x in zip(trial.sites, steps, strict=True)]
        wait_for(lambda: all(lines(tmp_path / f"{n}.deaths") == p for n, p in plans.items()), 100)
        own = trial.connect("aggregator")
        amid_kills = own.status()["ended"]
        if is_linear:
            trial.edit("deadline = 3600", "deadline = 2")
            trial.record(own.status()["ended"] + 2)
            kill(sites.pop(0))
            wait_for(
                lambda: own.records(own.status()["model"])[0]["sites"][0]["outcome"] == "absent"
            )
        trial.edit("rounds = 1000", "rounds = 1")
        assert [site.wait(120) for site in sites] == [0] * len(sites)
        records = own.records()
    assert [record["round"] for record in records] == list(range(1, len(records) + 1))
    outcomes = np.array([[site["outcome"] for site in record["sites"]] for record in records])
    whole = ["selected"] * 3 + ["selected" if is_linear else "outvoted", "selected"]
    assert outcomes[:amid_kills].tolist() == [whole] * max(3, amid_kills)
    for name, own_outcomes in zip(trial.sites, outcomes.T, strict=True):
        acknowledged = [int(number) for number in lines(tmp_path / f"{name}.acknowledged")]
        assert len(set(acknowledged)) == len(acknowledged) > 2
        assert "absent" not in own_outcomes[np.array(acknowledged) - 1]
    expected = sum(steps[row == "selected"].mean() for row in outcomes if "selected" in row)
    for name in trial.sites[-len(sites) :]:
        np.testing.assert_allclose(np.load(tmp_path / f"{name}.npy"), expected, atol=1e-4)
    sums = set(lines(tmp_path / "decryptions"))  # a round's id, and which sum was asked for
    assert len(sums) == len({line.split()[0] for line in sums}) <= len(records) * (1 + is_linear)
