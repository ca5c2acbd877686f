"""The step before the uploads, as a caller drives it: in order, and out of order."""

import numpy as np
import pytest
from committee import Committee
from support import Parties, refused

from secagg import rules
from secagg.errors import RangeError, RoundError, UsageError

UPDATES = [np.full(300, value, np.float32) for value in (1.0, 2.0, 6.0)]
MEAN = pytest.approx(3, abs=1e-4)
ROBUST = rules.NormClip(999.0)
MODES = pytest.mark.parametrize("rule", [None, ROBUST], ids=["linear", "robust"])


@MODES
def test_the_aggregator_says_whom_it_waits_for_at_each_step(rule):
    parties = Parties(UPDATES[0], 4, rule=rule)
    aggregator = parties.aggregator

    def shown():
        return aggregator.phase, aggregator.awaited, aggregator.senders, bool(aggregator.ranges)

    assert shown() == ("stating", [0, 1, 2, 3], [], False)
    parties.state(UPDATES)
    assert shown() == ("stating", [3], [], False)
    assert aggregator.settle(parties.asks()) == aggregator.settle({}) == aggregator.ranges
    assert shown() == ("open", [0, 1, 2], [], True)
    parties.send(UPDATES[:1])
    assert shown() == ("open", [1, 2], [0], True)
    assert parties.send([None, *UPDATES[1:]]).finish().weights.unboxed() == MEAN
    assert shown() == ("released", [], [0, 1, 2], True)


@pytest.mark.parametrize(
    ("size", "options"), [(256, {}), (300, {"bound": 8}), (300, {"rule": ROBUST, "max_norm": 200})]
)
def test_a_round_that_needs_no_statements_takes_the_same_calls(size, options):
    updates = [update[:size] for update in UPDATES]
    parties = Parties(updates[0], **options)
    assert (parties.aggregator.phase, parties.statement(0, updates[0])) == ("open", [])
    assert parties.aggregator.settle(parties.asks()) == b""
    assert parties.send(updates).finish().weights.unboxed() == MEAN


@pytest.mark.parametrize(("rule", "option"), [(None, "bound"), (ROBUST, "max_norm")])
def test_a_caller_that_skips_the_statements_is_told_both_ways_on(rule, option):
    parties = Parties(UPDATES[0], rule=rule)
    with pytest.raises(UsageError, match=rf"Client.statement\(\) first.*ranges=.*a {option}="):
        parties.client(0).upload(UPDATES[0])
    with pytest.raises(RoundError, match=rf"Aggregator.settle\(\).*a {option}="):
        parties.finish()
    assert parties.send(UPDATES).finish().weights.unboxed() == MEAN


@MODES
def test_too_few_statements_keep_the_round_waiting_for_more(rule):
    parties = Parties(UPDATES[0], rule=rule).state(UPDATES[:2])
    parties.deliver(parties.statement(2, UPDATES[2])[:-1])
    for close in (parties.settle, parties.aggregator.close):
        with pytest.raises(RoundError, match="needs 3 valid updates and has 2"):
            close()
    parties.state([None, None, UPDATES[2]], attempt=1).settle()
    assert parties.send(UPDATES).finish().weights.unboxed() == MEAN


def test_a_call_in_the_wrong_phase_names_the_phase_and_changes_nothing():
    parties = Parties(UPDATES[0], 4)
    aggregator, late = parties.aggregator, parties.statement(3, UPDATES[0])

    def assert_refused(phase, *calls):
        for call in calls:
            with pytest.raises(RoundError, match=f"in the phase '{phase}'"):
                call()

    assert_refused("proposed", lambda: parties.proposed().settle({}))
    others = aggregator.release, lambda: aggregator.open(parties.holders[0].offer)
    assert_refused("stating", *others, aggregator.request, lambda: aggregator.accept({}))
    parties.state(UPDATES).aggregator.close()
    assert_refused("ranging", *others, aggregator.close, lambda: parties.deliver(late))
    with pytest.raises(RoundError, match=r"Aggregator.settle\(\)"):
        parties.finish()
    parties.settle()
    assert_refused("open", *others, aggregator.request, lambda: aggregator.accept({}))
    assert parties.send(UPDATES).finish().weights.unboxed() == MEAN


@pytest.mark.parametrize("steps", range(3))
def test_a_round_can_be_aborted_at_each_step_and_then_sets_no_ranges(tmp_path, steps):
    parties = Parties(UPDATES[0], spool=tmp_path).state(UPDATES)
    for step in (parties.aggregator.close, parties.exchange)[:steps]:
        step()
    parties.aggregator.abort()
    for call in (parties.settle, parties.finish, lambda: parties.state(UPDATES, attempt=1)):
        with pytest.raises(RoundError, match="'failed'; start a new round"):
            call()
    assert (parties.aggregator.ranges, list(tmp_path.iterdir())) == (b"", [])


@MODES
def test_a_client_whose_statement_is_late_waits_for_the_next_round(rule):
    parties = Parties(UPDATES[0], 4, rule=rule).ready(UPDATES)
    with pytest.raises(RoundError, match="takes no more statements; wait for the next round"):
        parties.deliver(parties.statement(3, UPDATES[0]))
    with pytest.raises(RoundError, match="without this client's statement; wait for the next"):
        parties.upload(3, UPDATES[0])
    assert parties.send(UPDATES).finish().outcomes == ["selected"] * 3 + ["absent"]


@MODES
def test_a_statement_that_is_overtaken_by_the_ranges_is_refused(monkeypatch, rule):
    """A segment is checked outside the lock, so another thread can settle the round meanwhile."""
    parties = Committee(UPDATES[0], 4, rule=rule).state(UPDATES)
    check = parties.stage.intake.check
    monkeypatch.setattr(parties.stage.intake, "check", lambda *a: (check(*a), parties.settle())[0])
    with pytest.raises(RoundError, match="takes no more statements"):
        parties.deliver(parties.statement(3, UPDATES[0]))
    assert list(parties.aggregator.statements) == [0, 1, 2]


@MODES
def test_only_a_higher_attempt_replaces_a_statement(rule):
    parties = Parties(UPDATES[0], rule=rule).state([update / 64 for update in UPDATES])
    with refused("attempt", "attempt=1"):
        parties.state(UPDATES)
    parties.state(UPDATES, attempt=1).settle()
    assert parties.send(UPDATES).finish().weights.unboxed() == MEAN


@MODES
def test_a_client_may_upload_another_update_only_if_it_fits_the_ranges(rule):
    parties = Parties(UPDATES[0], rule=rule).ready(UPDATES[::-1])
    for client in (parties.stated[0], parties.client(0)):  # the second has restarted
        with pytest.raises(RangeError, match=r"beyond the round's ranges.*send the update that"):
            client.upload(100 * UPDATES[0], ranges=parties.aggregator.ranges)
    parties.stated.clear()
    assert parties.send(UPDATES).finish().weights.unboxed() == MEAN


def test_an_upload_has_the_sample_count_that_was_stated():
    parties = Parties(UPDATES[0], max_degree=100).ready(UPDATES, [5, 5, 5])
    with refused("degree", "no statement of client 0 with this degree"):
        parties.send(UPDATES, [6, 5, 5])
    assert parties.send(UPDATES, [5, 5, 5]).finish().weights.unboxed() == MEAN


def test_a_client_takes_only_the_ranges_of_its_own_round():
    parties = Parties(UPDATES[0]).ready(UPDATES)
    client, ranges = parties.stated[0], parties.aggregator.ranges
    for code, wrong in [
        ("wrong-round", Parties(UPDATES[0], like=parties).ready(UPDATES).aggregator.ranges),
        ("unexpected", parties.aggregator.announcement),
        ("signature", ranges[:-65] + bytes([ranges[-65] ^ 1]) + ranges[-64:]),
        ("truncated", ranges[:-1]),
    ]:
        with refused(code):
            client.upload(UPDATES[0], ranges=wrong)
    for wrong in (None, [ranges], ranges.hex()):
        with pytest.raises(UsageError, match="the ranges message must be bytes"):
            client.upload(UPDATES[0], ranges=wrong)
    assert list(client.upload(UPDATES[0], ranges=memoryview(ranges)))


@MODES
@pytest.mark.parametrize(
    ("update", "options", "words"),
    [
        (UPDATES[0] * np.nan, {}, "NaN"),
        (UPDATES[0], {"degree": 7}, "fixes the client's degree"),
        (UPDATES[0], {"attempt": -1}, "attempt must be"),
        (UPDATES[0], {"clip": "no"}, "clip must be"),
    ],
)
def test_a_statement_is_checked_before_any_segment_is_read(rule, update, options, words):
    with pytest.raises(UsageError, match=words):
        Parties(UPDATES[0], rule=rule).client(0).statement(update, **options)
