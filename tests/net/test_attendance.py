"""Sites and key holders that come late, leave, refuse and come back, and what users are told."""

import logging
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from studying import COORDINATOR, Study
from support import model, refused
from trial import wait_for

from secagg import connect
from secagg.audit.records import REPLACED
from secagg.cli.status import summary
from secagg.net.http.changes import Changes
from secagg.net.server.request_queue import RequestQueue, _Task
from secagg.net.site import joining
from secagg.net.site.key_holder_worker import KeyHolderWorker
from secagg.net.site.remote_aggregator import RemoteAggregator

pytestmark = pytest.mark.system
NOT_AWAITED = "it has missed a whole round before, and was not waited for"


def awaited(study, number):
    own = study.site("aggregator")
    return wait_for(lambda: (now := own.status())["round"] == number and now)["awaited"]


def send(study, number, *sites, degrees=(1, 1, 1, 1)):
    """These sites each add their index to the model. The others do not call at all."""
    for site, degree in zip(sites, degrees, strict=False):
        current = next(study.site(site).rounds())
        assert current.number == number
        study.hand_in(current, {"w": current.weights["w"] + site}, degree=degree)


def without_the_last(study):
    """Round 1 waits in vain for the last site, which never calls."""
    send(study, 1, *range(len(study.sites) - 1))
    assert awaited(study, 1) == study.sites[-1:]
    study.pass_the_deadline(1), study.finish()
    assert study.ended(1)["sites"][-1]["reason"] == "it sent nothing"


def test_late_key_holders_are_taken_in_and_no_update_is_lost(tmp_path, run):
    """Four of six are needed. One site has stated its update by then, and one is training."""
    with Study(tmp_path, model(0, 300), 6, holders="sites", start=()) as study:
        requests = study.start("aggregator").rounds.requests
        requests._grace = 0.1  # for this round only
        for name in study.sites[:4]:
            study.start(name)
        loop = study.site(0).rounds()
        first, second = next(loop), next(study.site(1).rounds())
        study.hand_in(first, model(0, 300), degree=1)
        study.start("site-5"), study.start("site-6")
        assert (record := study.ended(1))["reason"] == REPLACED
        assert {site["reason"] for site in record["sites"]} == {"the next round takes its update"}
        wait_for(lambda: awaited(study, 2) == study.sites[1:])
        study.hand_in(second, model(1, 300), degree=1)
        study.site(1)._worker.close(), study.stop("site-2")
        requests._grace = 0.5
        send(study, 2, 2, 3, 4, 5)
        assert [site["outcome"] for site in study.ended(2)["sites"]] == ["selected"] * 6
        assert (study.level(), first.number, second.number) == (2.5, 2, 2)
        assert next(loop, None) is None
        assert "failed" not in run(f"report {COORDINATOR} -o report.html")


def test_the_commands_follow_a_round_that_has_been_replaced(tmp_path, run):
    np.savez(tmp_path / "mine.npz", **model(1, 5))
    start, us = ["aggregator", "holder-1", "holder-2", "holder-3"], "federation.toml -i site-1.key"
    with Study(tmp_path, sites=2, holders=4, start=start, grace=0.3) as study:
        assert "seconds to submit to round 1" in run(f"fetch {us} --next -o w.npz")
        study.start("holder-4"), study.ended(1)
        assert run(f"submit {us} mine.npz --degree 1 --round 1 --json")["round"] == 2
        study.submit("site-2", model(3, 5))
        assert run(f"fetch {us} --after 1 -o w.npz --json")["round"] == 2


def test_a_round_gives_way_only_before_its_uploads_and_on_the_same_model(tmp_path):
    start = ["aggregator", "holder-1", "holder-2", "holder-3"]
    with Study(tmp_path, sites=2, rounds=2, holders=4, start=start, grace=0.3) as study:
        first, second = study.opened()
        assert first.submit(model(1, 5), degree=1)
        rounds = study.services["aggregator"].rounds
        rounds.requests.saw(study.identities["holder-4"].public)
        assert not rounds._gives_way(rounds.current)
        assert second.submit(model(3, 5), degree=1)
        assert study.ended(1)["outcome"] == "released"
        awaited(study, 2)
        with mock.patch.object(joining, "is_replaced", return_value=True):  # a false record
            assert not first._joined.move_on()


def test_submit_says_that_a_round_has_failed(tmp_path, run, caplog):
    def slow_record(*args):  # the site asks for the status between the failure and its record
        rounds.changes.note(), time.sleep(0.3)
        return end(*args)

    with Study(tmp_path, model(0, 300), rounds=2) as study:
        rounds = study.services["aggregator"].rounds
        end, rounds.history.end = rounds.history.end, slow_record
        np.savez("own.npz", **model(1, 300))
        for current in study.opened()[1:]:
            current.submit(current.weights, degree=0)
        said = run("submit federation.toml own.npz -i site-1.key --degree 1", 4)
    assert "round 1 has no result; submit own.npz to the next round" in said
    assert "round 1 has failed: the round needs 3 valid updates" in said + caplog.text


def test_an_upload_that_has_begun_moves_to_no_other_round(tmp_path):
    def cut_off(*_):
        raise OSError("the link is down")

    with Study(tmp_path, sites=2, rounds=2) as study:
        first, _ = study.opened()
        with pytest.raises(OSError, match="link"):
            first.submit(model(1, 5), degree=1, progress=cut_off)
        rounds = study.services["aggregator"].rounds
        rounds.current._is_reserved = False  # the aggregator breaks its promise
        with mock.patch.object(rounds, "_gives_way", lambda this: this.number == 1):
            rounds.rouse()
            assert study.ended(1)["reason"] == REPLACED
        assert (first.submit(model(1, 5), degree=1), first.number) == (False, 1)


@pytest.mark.parametrize("offered", [3, 6, 7])
def test_an_update_moves_on_only_to_the_round_that_follows(offered):
    status = {"ended": 5, "round": offered, "phase": "open", "seated": True}
    record = {"round": 5, "outcome": "failed", "reason": REPLACED}
    aggregator = mock.Mock(status=lambda: status, records=lambda _: [record], wait=lambda _: status)
    assert joining.successor_of(aggregator, 5) == (status if offered == 6 else None)


@pytest.fixture
def queue(monkeypatch):
    """Six key holders with a grace of 30 seconds. `queue.clock.now` is the time."""
    clock = SimpleNamespace(now=1000.0)
    monkeypatch.setattr(
        "secagg.net.server.request_queue.time", SimpleNamespace(monotonic=lambda: clock.now)
    )
    holders = [SimpleNamespace(identity=bytes([n]), name=f"holder {n}") for n in range(6)]
    requests = RequestQueue(Changes(), lambda: None)
    requests.serve(SimpleNamespace(holders=holders, grace=30))
    requests.clock, requests.wake = clock, mock.Mock()
    return requests


def offers(queue, arrivals):
    """Open a round whose key holders start after so many seconds. Return (offers, seconds)."""

    def second():
        queue.clock.now += 1
        for n, arrival in enumerate(arrivals):
            if queue.clock.now - began >= arrival:
                queue.saw(bytes([n]))
                if task := queue.due(bytes([n])):
                    queue.answer(bytes([n]), task["id"], 0, 1, b"offer")

    began, queue._tick, role = queue.clock.now, second, mock.Mock()
    queue.open(role, 4)
    return len(role.open.call_args[0][0]), queue.clock.now - began


def test_a_round_opens_when_all_have_come_or_a_grace_period_after_enough_have(queue):
    assert offers(queue, [0, 0, 600, 600, 610, 620]) == (6, 620)
    assert offers(queue, [0] * 6) == (6, 1)
    queue.clock.now += 100
    assert offers(queue, [0, 0, 600, 600]) == (4, 629)
    assert offers(queue, [0] * 4) == (4, 1)


def test_a_key_holder_has_a_round_replaced_only_once_and_only_if_none_is_to_spare(queue):
    def calls(*numbers):
        queue.clock.now += 20
        for n in numbers:
            queue.saw(bytes([n]))

    four, five = ({bytes([n]) for n in range(count)} for count in (4, 5))
    calls(0, 1, 2, 3, 4, 5)
    assert not queue.is_worth_reopening(five, 4)
    assert [queue.is_worth_reopening(four, 4) for _ in range(2)] == [True, False]
    queue.forget_invitations()
    calls(0, 1, 5)
    assert not queue.is_worth_reopening(five, 4)  # the next round could not open
    calls(0, 1, 2, 5)
    assert queue.is_worth_reopening(five, 4)


def test_no_message_waits_for_nobody(queue):
    queue._task = _Task("answer", [b"\0"], list, is_stuck=True)
    assert queue.problem.startswith("the round waits for key holder 'holder 0' (silent). A key")
    queue._task.answers[b"\0"] = []
    assert queue.problem is None


def test_a_site_that_has_left_is_waited_for_once_and_can_come_back(tmp_path, run):
    np.savez(tmp_path / "mine.npz", **model(0, 5))
    with Study(tmp_path, sites=3, rounds=5, min_clients=2) as study:
        without_the_last(study)
        assert awaited(study, 2) == ["site-1", "site-2"]
        send(study, 2, 0, 1)
        assert study.ended(2)["sites"][2]["reason"] == NOT_AWAITED
        awaited(study, 3)
        assert run("fetch federation.toml -i site-3.key --next -o w.npz --json")["round"] == 3
        send(study, 3, 0, 1)
        assert awaited(study, 3) == ["site-3"]  # it trains, and no process of its is connected
        run("submit federation.toml mine.npz -i site-3.key --degree 1 --round 3")
        assert study.ended(3)["sites"][2]["outcome"] == "selected"
        assert awaited(study, 4) == study.sites


def test_a_site_that_is_back_and_waits_for_a_round_has_time_to_join_it(tmp_path):
    with Study(tmp_path, sites=3, rounds=2, min_clients=2) as study:
        without_the_last(study)
        awaited(study, 2), study.site(2)._aggregator.status(0)
        send(study, 2, 0, 1)
        assert awaited(study, 2) == ["site-3"]
        study.services["aggregator"].rounds.current._began -= 30  # the grace period
        assert awaited(study, 2) == []


@pytest.mark.parametrize(
    "degrees", [(1, 1, 0), (1000, 1, 1)], ids=["too few senders", "one dominates"]
)
def test_a_round_that_needs_a_site_that_has_left_waits_for_it(tmp_path, degrees):
    with Study(tmp_path, sites=4, rounds=2) as study:
        without_the_last(study)
        send(study, 2, 0, 1, 2, degrees=degrees)
        wait_for(lambda: awaited(study, 2) == ["site-4"])
        send(study, 2, 3, degrees=degrees)
        if max(degrees) > 1:  # two large sites are no cohort either
            assert "allow_dominance" in study.ended(2)["reason"]
        else:
            assert study.ended(2)["outcome"] == "released"


def test_a_repeat_waits_for_the_sites_of_the_earlier_sum_and_for_no_others(tmp_path):
    with Study(tmp_path, sites=3, rounds=9, min_clients=2) as study:
        order = study.site("aggregator")._aggregator.routes.order_rollback
        send(study, 1, 0, 1, 2), send(study, 2, 0, 1), study.pass_the_deadline(2)
        assert awaited(study, 3) == ["site-1", "site-2"]
        order(1)
        assert awaited(study, 4) == ["site-1", "site-2"]
        order(0)
        assert awaited(study, 5) == study.sites


def test_a_site_that_is_late_once_misses_one_round(tmp_path, caplog):
    with Study(tmp_path, sites=3, rounds=2, min_clients=2) as study:
        late = next(loop := study.site(2).rounds())
        assert 3500 < late._joined.seconds_left <= 3601
        study.services["aggregator"].rounds.attendance.called.clear()  # as after a long time
        send(study, 1, 0, 1), study.pass_the_deadline(1), study.ended(1)
        send(study, 2, 0, 1)
        assert awaited(study, 2) == ["site-3"]  # which has not called since round 1 opened
        current = study.services["aggregator"].rounds.current
        current._began, current.deadline = current._began - 3000, current.deadline - 3000
        late._joined.deadline = 0
        assert late.submit(model(9, 5), degree=1) is False
        assert "ask the coordinator to raise the deadline" in caplog.text
        again = next(loop)
        assert 3500 < again._joined.seconds_left <= 3601
        current._began, current.deadline = current._began - 3000, current.deadline - 3000
        study.services["aggregator"].rounds.attendance.joined[current.federation.roster[2]] -= 3000
        assert awaited(study, 2) == ["site-3"]  # although the round's own deadline has passed
        assert again.submit(again.weights, degree=1)
        assert study.ended(2)["sites"][2]["outcome"] == "selected"


def test_a_site_whose_key_holder_has_stopped_too_is_not_taken_for_late(tmp_path):
    with Study(tmp_path, sites=4, rounds=2, holders="sites", grace=0.3) as study:
        next(study.site(3).rounds())
        study.site(3).close(), study.stop("site-4")
        requests, gone = study.services["aggregator"].rounds.requests, study.identities["site-4"]
        requests.silence = lambda holder: 60 * (holder == gone.public)
        send(study, 1, 0, 1, 2), study.pass_the_deadline(1)
        wait_for(lambda: awaited(study, 2) == study.sites[:3])


def test_a_refusal_is_in_the_status_the_record_and_the_report(tmp_path, run):
    why = "its federation file has other sites or key holders than the round"
    with Study(tmp_path, sites=3, rounds=2, min_clients=2) as study:
        keys = (study.identities[name].public.hex() for name in ("site-1", "auditor"))
        (stale := tmp_path / "stale.toml").write_text(study.path.read_text().replace(*keys))
        with connect(stale, identity=study.identities["site-3"]) as site:
            with refused("policy", "another identity"):
                next(site.rounds())
            with refused("malformed", "known causes"):
                site._aggregator.routes.refuse(1, "anything")
        with refused("stranger", "only a site"):
            study.site("holder-1")._aggregator.routes.refuse(1, "rule")
        assert f"site-3 has refused the round: {why}." in run(f"status {COORDINATOR}")
        send(study, 1, 0, 1), study.pass_the_deadline(1)
        assert study.ended(1)["sites"][2]["reason"] == f"it refused the round: {why}"
        assert why in run(f"report {COORDINATOR} -o report.html")
        assert awaited(study, 2) == ["site-1", "site-2"]


def test_the_status_says_which_key_holders_a_round_waits_for(tmp_path):
    def held(worker, held, task, kind):
        if kind != "offer" or not told:
            told.append(summary(study.site("aggregator").status()))
        return real(worker, held, task, kind)

    told, real = [], KeyHolderWorker._work
    with (
        mock.patch.object(KeyHolderWorker, "_work", held),
        Study(tmp_path, model(0, 300), 2, start=["aggregator"]) as study,
    ):
        study.start("holder-1")
        study.play(1, 1, metrics=[{"loss": 1}] * 2)
    assert [text.split(" Waiting for the key holders' ") for text in dict.fromkeys(told)] == [
        ["Round 1 has not opened yet.", "offers: holder-1."],
        ["Round 1 has its statements, and sets its ranges with the key holders.", ANSWERS],
        ["Round 1 has closed. Sent: site-1, site-2.", ANSWERS],
        ["Round 1 has closed. Sent: site-1, site-2.", "sums of the metrics: holder-1."],
    ]


ANSWERS = "answers: holder-1."


@pytest.mark.parametrize(("grace", "level"), [(30, logging.INFO), (0, logging.WARNING)])
def test_a_normal_start_gives_no_warning(caplog, grace, level):
    status = {"phase": "waiting", "request": "offer", "problem": "the round waits", "serial": 1}
    aggregator = mock.Mock(federation=mock.Mock(grace=grace), status=lambda *_: status)
    caplog.set_level(logging.INFO, "secagg")
    RemoteAggregator.wait(aggregator, mock.Mock(side_effect=[False, False, True]))
    assert [(each.levelno, each.message) for each in caplog.records] == [(level, "the round waits")]
