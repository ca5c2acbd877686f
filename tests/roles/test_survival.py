"""Key holders that die, parties that start again, and journals that fail."""

from itertools import product

import numpy as np
import pytest
from committee import Committee
from support import refused

from secagg import rules
from secagg.errors import RoundError, StorageError

UPDATES = [np.full(300, value, np.float32) for value in (1.0, 2.0, 6.0)]
MEAN = pytest.approx(3, abs=1e-4)
MODES = pytest.mark.parametrize(
    "options", [{}, {"rule": rules.NormClip(999.0)}], ids=["linear", "robust"]
)


def dying(answer, calls, unheard):
    """Serve so many `calls`. If `unheard`, answer one more, and lose that answer."""
    served = []

    def ask(request):
        served.append(request)
        if len(served) <= calls:
            return answer(request)
        if unheard and len(served) == calls + 1:
            answer(request)
        raise ConnectionError("it is dead")

    return ask


@pytest.mark.parametrize("victim", [0, 2, 3])  # the first gets seeds, and the last is a spare
@pytest.mark.parametrize(("calls", "unheard"), [(None, False), *product(range(4), [False, True])])
def test_a_linear_round_survives_any_one_death_at_any_step(victim, calls, unheard):
    """The first two calls are about the statements, and the next two about the uploads."""
    parties = Committee(UPDATES[0], absent=[victim] if calls is None else []).state(UPDATES)
    asks, name = parties.asks(), parties.publics[victim]
    asks[name] = dying(asks[name], calls or 0, unheard)
    parties.aggregator.settle(asks)
    assert parties.send(UPDATES).aggregator.finish(asks).weights.unboxed() == MEAN


@pytest.mark.parametrize(("calls", "unheard"), list(product(range(2), [False, True])))
def test_a_key_holder_that_died_over_the_statements_can_serve_the_uploads(calls, unheard):
    parties = Committee(UPDATES[0]).state(UPDATES)
    asks, name = parties.asks(), parties.publics[0]
    asks[name] = dying(asks[name], calls, unheard)
    parties.aggregator.settle(asks)
    parties.restart_holders()
    assert parties.send(UPDATES).finish(dead=[1]).weights.unboxed() == MEAN


@pytest.mark.parametrize("exchanges", [0, 1])
def test_a_round_without_a_panel_sets_no_ranges_until_one_is_back(exchanges):
    parties = Committee(UPDATES[0], k=3).state(UPDATES)
    if exchanges:
        parties.handed_over()
    with pytest.raises(RoundError, match=r"needs 3 key holders.*ask again once they are back"):
        parties.settle(dead=[0])
    assert (parties.aggregator.phase, parties.aggregator.ranges) == ("ranging", b"")
    assert parties.settle().send(UPDATES).finish().weights.unboxed() == MEAN


def test_a_robust_round_sets_its_limit_without_the_key_holders():
    parties = Committee(UPDATES[0], rule=rules.NormClip(999.0)).state(UPDATES).settle(range(4))
    assert parties.send(UPDATES).finish().weights.unboxed() == MEAN


@pytest.mark.parametrize("calls", [0, 1, 2])
def test_a_robust_round_needs_its_measuring_panel_back(calls):
    parties = Committee(UPDATES[0], rule=rules.NormClip(999.0)).send(UPDATES)
    asks, name = parties.asks(), parties.publics[1]
    asks[name] = dying(asks[name], calls, unheard=True)
    if calls == 1:
        with pytest.raises(RoundError, match=f"no answer from {name.hex()[:8]}.*it is dead"):
            parties.aggregator.finish(asks)
        parties.restart_holders()
        asks = parties.asks()
    assert parties.aggregator.finish(asks).weights.unboxed() == MEAN


@pytest.mark.parametrize("exchanges", [0, 1])
def test_a_round_without_a_panel_releases_nothing_until_one_is_back(exchanges):
    parties = Committee(UPDATES[0], k=3).send(UPDATES)
    if exchanges:
        parties.handed_over()
    with pytest.raises(RoundError, match=r"needs 3 key holders.*ask again once they are back"):
        parties.finish(dead=[0])
    assert parties.aggregator.result is None
    assert parties.finish().weights.unboxed() == MEAN


def test_a_robust_round_hands_over_its_shares_to_2c_plus_1_key_holders():
    """Four of these five would do for a sum."""
    parties = Committee(UPDATES[0], k=5, colluding=2, rule=rules.NormClip(999.0)).send(UPDATES)
    with pytest.raises(RoundError, match="the round needs 5 key holders"):
        parties.finish(dead=[4])
    assert parties.finish().weights.unboxed() == MEAN


def test_a_key_holder_that_the_sum_needs_is_asked_twice():
    parties = Committee(UPDATES[0], k=3).send(UPDATES).handed_over()
    parties.exchange(dead=[0])
    with pytest.raises(RoundError, match="the sum needs 3 key holders"):
        parties.exchange(dead=[0])


def test_every_silent_key_holder_is_named():
    parties = Committee(UPDATES[0], k=6).send(UPDATES).handed_over()
    with pytest.raises(RoundError, match="needs 4 key holders") as caught:
        parties.finish(dead=[0, 2, 5])
    assert [h for h in range(6) if parties.publics[h].hex()[:8] in str(caught.value)] == [0, 2, 5]
    with pytest.raises(RoundError, match="needs 4 key holders"):
        parties.aggregator.accept({})


def test_a_key_holder_whose_answer_is_unsound_is_done_without():
    parties = Committee(UPDATES[0]).send(UPDATES).handed_over()
    asks, name = parties.asks(), parties.publics[0]
    stale = list(parties.holders[0]._state.answers.popitem()[1][1])
    with refused("wrong-round", "another request"):
        parties.aggregator.accept({name: stale})
    asks[name] = lambda request: stale
    assert parties.aggregator.finish(asks).weights.unboxed() == MEAN


@MODES
def test_every_party_can_start_again_at_each_step(options):
    parties = Committee(UPDATES[0], **options)

    def restart():
        parties.restart_holders()
        parties.restart_aggregator()

    def stage(make, go_on):
        for index, update in enumerate(UPDATES):
            for segment in make(index, update):
                restart()
                parties.aggregator.receive(segment)
        parties.aggregator.close()
        while parties.aggregator.phase not in ("open", "released"):
            panel = parties.aggregator.panel
            requests = [list(parties.aggregator.request(holder)) for holder in panel]
            parties.asks()[panel[0]](requests[0])  # an answer that is lost
            restart()
            go_on()
            assert [list(parties.aggregator.request(holder)) for holder in panel] == requests
            parties.exchange()

    stage(parties.statement, lambda: None)  # the replay closes the statements by itself
    ranges = parties.aggregator.ranges
    stage(parties.upload, lambda: parties.aggregator.close())
    assert parties.aggregator.ranges == ranges
    release = list(parties.aggregator.release())
    restart()
    parties.aggregator.close()
    assert list(parties.aggregator.release()) == release
    assert parties.client(0).result(release).unboxed() == MEAN


@MODES
def test_a_restart_changes_neither_the_cohort_nor_the_panel(options):
    parties = Committee(UPDATES[0], 4, **options).ready([*UPDATES, 50 * UPDATES[0]]).send(UPDATES)
    late = parties.upload(3, 50 * UPDATES[0])
    parties.aggregator.close()
    parties.exchange(dead=[0])
    parties.restart_aggregator()
    parties.deliver(late)
    result = parties.finish()
    assert (result.weights.unboxed(), list(result.rejected)) == (MEAN, [3])
    assert parties.holders[0].phase == "open"


@MODES
def test_a_restart_changes_neither_who_has_stated_nor_the_ranges(options):
    parties = Committee(UPDATES[0], 4, **options).state([40 * UPDATES[0]]).state(UPDATES, attempt=1)
    late = parties.statement(3, 50 * UPDATES[0])
    ranges, announcement = parties.settle().aggregator.ranges, parties.aggregator.announcement
    aggregator = parties.aggregator = parties.proposed()
    aggregator.reopen(announcement)
    parties.deliver([*(segment for _, segment in parties.journal.segments), *late])
    assert aggregator.has_closed
    assert (aggregator.settle({}), aggregator.has_closed) == (ranges, False)
    result = parties.send(UPDATES).finish()
    assert (result.weights.unboxed(), list(result.rejected)) == (MEAN, [3])


def test_a_restart_keeps_the_reason_why_a_statement_was_rejected():
    parties = Committee(UPDATES[0], 4, rule=rules.NormClip(999.0))
    parties.ready([*UPDATES, 1e6 * UPDATES[0]]).send(UPDATES).restart_aggregator()
    assert parties.finish().rejected == {3: "its norm is over 256 times the median"}


def test_a_restart_without_the_statements_says_so():
    parties = Committee(UPDATES[0], min_clients=2).ready(UPDATES)
    del parties.journal.segments[-1]
    with pytest.raises(RoundError, match="client 2's statement, which is not here"):
        parties.restart_aggregator()


def test_a_restart_without_the_uploads_says_so():
    parties = Committee(UPDATES[0], min_clients=2).send(UPDATES).handed_over()
    del parties.journal.segments[-1]
    parties.restart_aggregator()
    with pytest.raises(RoundError, match="client 2's upload, which is not here"):
        parties.finish()


@MODES
def test_nothing_closes_and_no_answer_leaves_before_it_is_stored(options):
    parties = Committee(UPDATES[0], **options)
    while (phase := parties.aggregator.phase) != "released":
        if phase in ("stating", "open"):
            (parties.state if phase == "stating" else parties.send)(UPDATES).journal.full = True
            with pytest.raises(StorageError):
                parties.aggregator.close()
            assert parties.aggregator.phase == phase
            parties.journal.full = False
            parties.aggregator.close()
            continue
        request = list(parties.aggregator.request(parties.publics[0]))
        parties.journals[0].full = True
        for _ in range(2):
            with pytest.raises(StorageError):
                parties.holders[0].answer(request)
        parties.journals[0].full, parties.journal.full = False, True
        with pytest.raises(StorageError):
            parties.exchange()
        parties.journal.full = False
        parties.exchange()
    assert parties.aggregator.result.weights.unboxed() == MEAN


def test_each_attempt_has_a_fresh_key_and_replaces_the_last():
    parties = Committee(UPDATES[0]).ready(UPDATES)
    first, second = (parties.upload(0, UPDATES[0], attempt=n) for n in (0, 1))
    parties.deliver(first[:1])
    abandoned = parties.stored(0, 0)
    assert parties.deliver(second[::-1]) == [False, True]
    assert (parties.stored(0, 0) == abandoned).mean() < 0.01
    assert parties.send([None, *UPDATES[1:]]).finish().weights.unboxed() == MEAN
