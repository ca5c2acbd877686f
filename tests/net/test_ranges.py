"""Rounds that set their own ranges: the wait, the deadlines, restarts, and a lying aggregator."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from studying import COORDINATOR, Study
from support import model, refused
from trial import Trial, wait_for

from secagg import Weights
from secagg.errors import RangeError, RoundError
from secagg.net.server.states import State
from secagg.net.site import stating
from secagg.net.site.key_holder_worker import KeyHolderWorker
from secagg.net.site.routes import AggregatorRoutes
from secagg.roles import AggregatorRole

pytestmark = pytest.mark.system
SIZE = 300  # the fewest values that get a statement, rounded up
TOO_LATE = "it fetched the model, and sent nothing before the deadline"


def sized(value):
    return model(value, SIZE)


@pytest.fixture
def study(tmp_path):
    with Study(tmp_path, sized(0), rounds=2, min_clients=2) as running:
        yield running


class Crash(Exception):
    pass


def state_and_crash(current, value, degree=1):
    """Send a site's statement, and end its `submit` there."""
    with mock.patch.object(stating, "_wait", side_effect=Crash), pytest.raises(Crash):
        current.submit(sized(value), degree=degree)


def reasons(record):
    return [(site["outcome"], site["reason"]) for site in record["sites"]]


def test_a_site_says_for_whom_it_waits_and_the_mean_is_exact(study, run, caplog, monkeypatch, rng):
    monkeypatch.setattr(stating, "QUIET_SECONDS", -1)
    updates, degrees = rng.normal(0, 1e-12, (3, SIZE)).astype("f4"), (900, 50, 300)
    for current, update, degree in zip(study.opened(), updates, degrees, strict=True):
        if degree == 300:
            wait_for(lambda: "round 1 waits for 'site-3', for at most 3," in caplog.text)
            assert "Waiting for: site-3." in run(f"status {COORDINATOR}")
            assert len(list(study.folder.glob("aggregator.state/statements/*"))) == 4
        study.hand_in(current, {"w": update}, degree=degree, metrics={"loss": degree})
    record, exact = study.ended(1), np.average(updates.astype("f8"), 0, degrees)
    assert np.abs(study.site(0).fetch()["w"] - exact).max() <= record["error_bound"] < 1e-18
    assert record["metrics"]["loss"] == pytest.approx(722, rel=0.01)
    assert (record["terms"]["limit"], list(record["change"])) == (None, ["norm"])
    wait_for(lambda: not list(study.folder.glob("aggregator.state/*/0*")))
    run(f"report {COORDINATOR} -o report.html")
    page = (study.folder / "report.html").read_text("utf-8")
    assert f"<td>{np.linalg.norm(exact):.3g}</td>" in page
    assert "its norm</span>" in page
    assert 'class="limit"' not in page
    assert {r.levelno for r in caplog.records if "waits for" in r.message} == {logging.WARNING}


def test_a_straggler_leaves_the_others_a_whole_deadline(study, caplog):
    first, second, late = study.opened()
    state_and_crash(first, 1), state_and_crash(second, 3)
    study.pass_the_deadline()
    wait_for(lambda: study.services["aggregator"].rounds.state is State.COLLECTING)
    status = study.site(2).status()
    assert (status["awaited"], status["seated"]) == (["site-1", "site-2"], False)
    assert status["seconds_left"] > 3500
    assert late.submit(sized(9), degree=1) is False
    assert "has set its ranges without it" in caplog.text
    with refused("policy", "only a site"):
        study.site("holder-1")._aggregator.routes.ranges(1)
    assert first.submit(sized(1), degree=1) & second.submit(sized(3), degree=1)
    assert reasons(study.ended(1))[2] == ("absent", TOO_LATE)
    assert study.level() == 2


def test_too_few_statements_fail_the_round_and_end_the_wait(study):
    waiting = study.begin(study.opened()[0], sized(1), degree=1)
    study.pass_the_deadline()
    assert waiting.result(30) is False
    assert reasons(study.ended(1))[:2] == [
        ("sent", "the round failed"),
        ("absent", TOO_LATE),
    ]


def test_a_round_does_without_a_site_with_no_samples_or_with_no_upload(study):
    assert study.play(1, 3, 9, degrees=[5, 5, 0])["sites"][2]["outcome"] == "rejected"
    first, second, third = study.opened()
    state_and_crash(third, 1e3, degree=10)
    study.hand_in(first, sized(3), degree=1), study.hand_in(second, sized(5), degree=1)
    study.pass_the_deadline(2)
    assert reasons(study.ended(2))[2] == ("absent", "it sent its statement, and no upload")
    assert study.level() == pytest.approx(4, abs=1e-4)


@pytest.mark.parametrize(
    ("is_closed", "value", "degree", "mean"),
    [(False, 1e6, 1, 333334), (True, 4, 1, 2), (True, 1e6, 1, None), (True, 4, 2, None)],
    ids=["states anew", "fits", "does not fit", "has another count"],
)
def test_a_site_restarts_with_another_update(study, is_closed, value, degree, mean):
    first, second, third = study.opened()
    state_and_crash(third, 7)
    others = [study.begin(first, sized(1), degree=1)]
    if is_closed:
        others.append(study.begin(second, sized(1), degree=1))
    again = study.begin(next(study.connect("site-3").rounds()), sized(value), degree=degree)
    if not is_closed:
        others.append(study.begin(second, sized(1), degree=1))
    assert [each.result(30) for each in (*others, again)] == [True, True, bool(mean)]
    withdrawn = "absent", "it sent its statement, and then withdrew"
    assert reasons(study.ended(1))[2] == (("selected", None) if mean else withdrawn)
    assert study.level() == pytest.approx(mean or 1, rel=1e-6)


def test_a_second_statement_that_comes_too_late_spoils_nothing(study, monkeypatch):
    def overtaken(joined, segments):
        monkeypatch.setattr(stating, "_send", real)
        study.hand_in(second, sized(1), degree=1)
        return real(joined, segments)

    (first, second, third), real = study.opened(), stating._send
    state_and_crash(third, 1)
    study.hand_in(first, sized(1), degree=1)
    monkeypatch.setattr(stating, "_send", overtaken)
    assert third.submit(sized(1e6), degree=1) is False
    assert study.ended(1)["outcome"] == "released"


def test_a_statement_that_another_process_has_replaced_is_not_followed_by_its_upload(study):
    first, second, third = study.opened()
    state_and_crash(first, 2)  # so that the site knows of another statement of its own
    loser = study.begin(first, sized(1e6), degree=1)
    study.hand_in(next(study.connect("site-1").rounds()), sized(3), degree=1)
    study.hand_in(second, sized(3), degree=1)

    def after_the_loser(*_):
        with pytest.raises(RoundError, match="another process with this site's key"):
            loser.result(30)

    study.hand_in(third, sized(3), degree=1, progress=after_the_loser)
    assert study.ended(1)["outcome"] == "released"
    assert study.level() == 3


@pytest.fixture
def too_small(monkeypatch):
    """The aggregator announces ranges of a quarter of what the sites have stated."""
    real = AggregatorRole._set_ranges

    def lowered(role, ranges):
        real(role, replace(ranges, levels=tuple(level - 2 for level in ranges.levels)))

    monkeypatch.setattr(AggregatorRole, "_set_ranges", lowered)


@pytest.mark.parametrize("restarts", [False, True])
def test_under_too_small_a_range_a_site_behaves_as_usual_until_its_loop_ends(
    study, too_small, caplog, restarts
):
    first, second, third = study.opened()
    if restarts:
        state_and_crash(third, 8)
    loop = study.connect("site-3").rounds()
    study.hand_in(first, sized(1), degree=1)
    turns = [(next(loop), 8), (second, 1)]
    for current, value in reversed(turns) if restarts else turns:
        study._begun.append(study.begin(current, sized(value), degree=1))
    study.finish()
    assert [site["outcome"] for site in study.ended(1)["sites"]] == ["sent"] * 3
    assert "the client has sent noise" in caplog.text
    assert next(loop).number == 2
    finished = mock.patch("secagg.net.site.api.join_next", return_value=None)
    with finished, pytest.raises(RoundError, match="the client has sent noise"):
        next(loop)


def test_a_site_does_not_take_the_aggregators_word_for_an_earlier_statement(study, monkeypatch):
    """Otherwise its choice to upload or to withdraw would tell whether its update fits."""
    rounds = study.opened()
    for current in rounds:
        state_and_crash(current, 1)
    for mark in study.folder.glob("site-3.state/*/stated/*"):
        mark.unlink()
    wait_for(lambda: study.site(2).status()["phase"] == "open")
    monkeypatch.setattr(AggregatorRoutes, "abstain", None)
    for value in (0.5, 1e6):
        with pytest.raises(RoundError, match="another process"):
            rounds[2].submit(sized(value), degree=1)
    with pytest.raises(RangeError, match="NaN"):  # a bad update is no reason to withdraw
        rounds[0].submit(sized(np.nan), degree=1)


def test_a_robust_round_tells_an_outlier_why_it_is_left_out(tmp_path, caplog):
    with Study(tmp_path, model(0, 5), 4, rule="norm-clip") as study:
        *usual, outlier = study.opened()
        refused = study.begin(outlier, model(1e6, 5))
        for current in usual:
            study.hand_in(current, model(1e-6, 5))
        assert refused.result(30) is False
        assert reasons(study.ended(1))[3] == ("rejected", "its norm is over 256 times the median")
        assert "goes on without this site's update: its norm is over" in caplog.text
        assert study.level() == pytest.approx(1e-6, rel=1e-5)


@pytest.mark.parametrize("state", [State.STATING, State.RANGING, State.COLLECTING])
@pytest.mark.parametrize(
    "order", ["restart", pytest.param("drop", marks=pytest.mark.long), "rollback"]
)
def test_the_coordinator_steps_in_at_each_phase(tmp_path, run, state, order):
    with Study(tmp_path, sized(0), 2, rounds=2) as study:
        number = study.play(1, 1)["round"] + 1 if order == "rollback" else 1
        first, second = study.opened()
        if state is State.RANGING:
            study.stop("holder-1")
        if state is not State.STATING:
            state_and_crash(second, 4)
        state_and_crash(first, 2)
        wait_for(lambda: study.services["aggregator"].rounds.state is state)
        if order == "rollback":
            run(f"rollback {COORDINATOR} --to 0")
        else:
            study.stop("aggregator")
            study.start("aggregator", drop=1 if order == "drop" else None)
        if state is State.RANGING:
            study.start("holder-1")
        sent = study.begin(first, sized(2), degree=1), study.begin(second, sized(4), degree=1)
        assert [each.result(30) for each in sent] == [order == "restart"] * 2
        outcome = {"restart": "released", "drop": "failed", "rollback": "rolled back"}[order]
        assert study.ended(number)["outcome"] == outcome
        assert study.level() == (3 if order == "restart" else 0)
        wait_for(lambda: not list(tmp_path.glob("aggregator.state/statements/*")))


def test_an_evaluation_takes_no_statements(tmp_path):
    with Study(tmp_path, sized(0), 2) as study, ThreadPoolExecutor() as pool:
        study.play(1, 1)
        study.site(0).fetch(), study.site(1).fetch()
        first = pool.submit(study.site(0).evaluate, {"loss": 1}, degree=5)
        evaluation = wait_for(lambda: study.site(1).status()["evaluation"])
        assert evaluation["phase"] == "open"
        means = study.site(1).evaluate({"loss": 3}, degree=5)
        assert means == first.result(30) == {"loss": pytest.approx(2, rel=0.01)}


def test_the_command_holds_its_sites_key_while_it_waits(tmp_path, run, monkeypatch):
    np.savez(tmp_path / "mine.npz", **sized(1))

    def submit_second():
        wait_for(lambda: site.status().get("awaited") == ["site-2"] and said)
        return next(site.rounds()).submit(sized(3), degree=1)

    monkeypatch.setattr("secagg.cli.site._say", (said := []).append)
    trial = Trial(tmp_path, sized(0), 2, holders="sites", start=["aggregator"])
    with trial, trial.connect("site-2") as site, ThreadPoolExecutor(1) as pool:
        second = pool.submit(submit_second)
        assert "warning" not in run("submit federation.toml mine.npz -i site-1.key --degree 1")
        assert second.result(30)
        assert said[0].startswith("round 1 waits for 'site-2'")
        assert site.fetch()["w"].mean() == 2


def test_the_command_leaves_a_round_to_the_key_holder_in_another_folder(tmp_path, run):
    np.savez(tmp_path / "mine.npz", **sized(1))
    with Trial(tmp_path, sized(0), 2, holders="sites") as trial:
        trial.submit("site-2", sized(3))
        real = KeyHolderWorker._work

        def slowly(worker, *task):  # so that the command's worker sees each request first
            time.sleep(0.3 * (worker is trial.services["site-1"]))
            return real(worker, *task)

        with mock.patch.object(KeyHolderWorker, "_work", slowly):
            run("submit federation.toml mine.npz -i site-1.key --degree 1 --state elsewhere")
        assert trial.mean() == 2


def test_the_small_changes_of_bfloat16_sites_add_up(tmp_path, run, rng):
    """In each round, each site moves a fifth of the values up by one step."""
    step, rounds, bfloat16 = 2.0**-7, 3, ml_dtypes.bfloat16
    first = {"w": (1 + step * rng.integers(0, 64, 4000)).astype(bfloat16)}
    states = [{"w": np.zeros(4000, bfloat16)}, Weights({"w": np.zeros(4000, bfloat16)}), None]
    expected, like = first["w"].astype("f8"), "--like model.safetensors"
    trial = Trial(tmp_path, first, rounds=rounds)
    for name in trial.sites:  # equal fixed counts need no blur, so the mean can be compared exactly
        trial.edit(f'name = "{name}"', f'name = "{name}"\ndegree = 1')
    with trial:
        loops = [trial.connect(n).rounds(s) for n, s in zip(trial.sites[:2], states, strict=False)]
        for _ in range(rounds):
            moves = step * (rng.random((3, 4000)) < 0.2)
            expected += moves.mean(axis=0)
            for loop, state, move in zip(loops, states, moves, strict=False):
                current = next(loop)
                assert (state["w"].dtype, current.weights["w"].dtype) == (bfloat16, np.float32)
                trial.hand_in(current, {"w": (state["w"] + move).astype(bfloat16)})
            run(f"fetch federation.toml -i site-3.key --next -o w.safetensors {like}")
            loaded = load_file("w.safetensors")["w"]
            assert loaded.dtype == np.float32
            save_file({"w": (loaded.astype(bfloat16) + moves[2]).astype(bfloat16)}, "w.safetensors")
            run("submit federation.toml w.safetensors -i site-3.key")
            trial.finish()
        np.testing.assert_allclose(trial.result(rounds)["w"], expected, rtol=0, atol=1e-6)
        run(f"fetch federation.toml -i site-3.key -o w.safetensors {like}")
    saved = load_file("w.safetensors")["w"]
    assert saved.dtype == bfloat16
    assert np.abs(saved - expected).max() < 0.501 * step
    assert (expected - first["w"]).mean() == pytest.approx(0.2 * rounds * step, rel=0.05)


def test_bits_shrink_an_upload_and_are_on_record(tmp_path, run, rng):
    updates = rng.normal(0, 1, (2, 40_000)).astype("f4")
    np.savez(tmp_path / "mine.npz", w=updates[0])
    with Trial(tmp_path, model(0, 40_000), 2, bits=8) as trial:
        forecast = run("check federation.toml mine.npz --json")
        for name, update in zip(trial.sites, updates, strict=True):
            trial.submit(name, {"w": update})
        record = trial.record(1)
        assert np.abs(trial.result()["w"] - updates.mean(axis=0)).max() <= record["error_bound"]
        assert run("verify federation.toml -i site-1.key --json")["confirmed"] == [1]
    assert record["terms"]["bits"] == 8
    assert forecast["error_bound"] == pytest.approx(record["error_bound"], rel=0.02)
    trial.edit("bits = 8", "")
    assert (
        run("check federation.toml mine.npz --json")["upload_bytes"]
        > forecast["upload_bytes"] + 80_000
    )
