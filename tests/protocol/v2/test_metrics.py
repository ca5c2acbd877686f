"""Metrics: what comes out, and what the aggregator and the key holders cannot get."""

from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
import torch
from committee import Committee
from support import refused

from secagg import Identity
from secagg.errors import RoundError
from secagg.protocol.messages import metrics
from secagg.protocol.messages.framing import ENVELOPE, Received, Written
from secagg.protocol.messages.metrics import PRIME, SCALE, Request, Slip
from secagg.roles import usable
from secagg.wire.envelope import Subject
from secagg.wire.sealing import SealingKey


def slips(parties, values, degrees=None):
    degrees = degrees or [1] * len(values)
    return [parties.client(s).slip(v, degrees[s]) for s, v in enumerate(values)]


def means(parties, sent, holders=None):
    poll = parties.aggregator.evaluation().poll(sent, holders or parties.publics)
    ask = dict(zip(parties.publics, parties.holders, strict=True))
    return poll.means({h: list(ask[h].answer_metrics(poll.request(h))) for h in poll.panel})


def request(parties, panel, sent, subject=Subject.SUM, round_id=None):
    """With any content, from the real aggregator."""
    chunks = Request(parties.opened, panel, [Slip(x, None, 0, 0, (), ()) for x in sent]).chunks()
    round_id = round_id or metrics.metrics_id(parties.opened)
    return Written.of(parties.server, subject, round_id, *chunks).messages


def heard(parties, place, messages):
    answer = parties.holders[place].answer_metrics(messages)
    body = bytes(Received.of(answer, parties.publics[place], None, Subject.ANSWER).body)
    return [int.from_bytes(body[at : at + 32], "little") for at in range(0, len(body), 32)]


def signed(number):
    return (number + PRIME // 2) % PRIME - PRIME // 2


def padded(parties, slip):
    message = Slip.verified(slip, parties.opened).message
    return metrics.pads(parties.sealing, message.series, parties.opened, message.sender, 1)[0]


LOSSES = [{"loss": 0.25}, {"loss": 0.5}, {"loss": 1.0}]
MEAN = pytest.approx(7 / 12, abs=1e-7)  # the blur can move its seventh digit


@pytest.mark.parametrize(("k", "c"), [(1, 0), (2, 1), (4, 1), (7, 2)])
def test_the_means_are_numpys(rng, k, c):
    parties, degrees = Committee([0.0], 4, k, colluding=c), [600, 100, 2**16, 70]
    table = rng.uniform(1, 2, (4, 4)) * [1e-15, -1, 1e17, 0]
    values = [dict(zip("abcd", row, strict=True)) for row in table]
    found = means(parties, slips(parties, values, degrees))
    expected = np.average(table, axis=0, weights=degrees)
    np.testing.assert_allclose([found.values[name] for name in "abcd"], expected, rtol=6e-7)
    assert found.clients == dict.fromkeys("abcd", 4)


def test_each_name_needs_a_cohort_of_its_own():
    parties = Committee([0.0], 4, min_clients=3)
    values = [{"all": 1, "own": 5, "three": 3, "two": 1}, {"all": 2, "three": 6, "two": 1}]
    sent = slips(parties, [*values, {"all": 3, "three": 9}, {"all": 4}])
    found = means(parties, sent)
    assert (found.values, found.too_few) == ({"all": 2.5, "three": 6}, ["own", "two"])
    assert len(heard(parties, 0, request(parties, [0, 1, 2], sent))) == 2  # by its own count


def test_a_towering_degree_neither_shows_its_number_nor_costs_the_mean():
    parties = Committee([0.0], 3)
    sent = slips(parties, [{"a": 9, "b": 9}, {"a": 1, "b": 1}, {"a": 3}], [10**6, 10, 10])
    found = means(parties, sent)
    assert (found.values, found.clients, found.too_few) == ({"a": 2}, {"a": 2}, ["b"])


def test_a_key_holder_serves_one_set_of_slips_also_after_a_restart():
    parties = Committee([0.0], 3)
    sent = slips(parties, LOSSES)
    assert means(parties, sent).values == {"loss": MEAN}
    for _ in range(2):
        for other in (sent[:2], [*sent[:2], *slips(parties, LOSSES)[2:]]):
            with pytest.raises(RoundError, match="only that one"):
                heard(parties, 1, request(parties, [1, 2, 3], other))
        parties.restart_holders()
    assert means(parties, sent, parties.publics[1:]).values == {"loss": MEAN}


def test_the_pin_holds_without_a_journal_and_ends_with_its_round():
    parties = Committee([0.0], 3, 1)
    means(parties, slips(parties, LOSSES))
    later = Committee([0.0], 3, 1, like=parties)
    later.journals[0].entries["metrics"] = parties.journals[0].entries["metrics"]
    sent = slips(later, LOSSES)
    assert means(later, sent).values
    later.holders[0]._side._vault._journal = None
    with pytest.raises(RoundError, match="only that one"):
        means(later, sent[:2])


def test_answers_add_up_only_for_a_whole_panel_and_one_request():
    """Each of two pairs gets its own request. Without masks, either would give its sum."""
    parties = Committee([0.0], 3)
    sent = slips(parties, LOSSES)
    for pair, third, own in (((0, 1), 2, sent), ((2, 3), 0, sent[:2])):
        panel = sorted([*pair, third])
        asked, pads = request(parties, panel, own), sum(padded(parties, x) for x in own)
        shares = [
            heard(parties, h, asked)[0] * pow(metrics._lagrange(panel, h), -1, PRIME) for h in pair
        ]
        total = sum(x * metrics._lagrange(pair, h) for x, h in zip(shares, pair, strict=True))
        assert abs(signed(total - pads)) > 2**200
    with pytest.raises(RoundError, match="a panel needs 3"):
        heard(parties, 0, request(parties, [0, 1], sent))


def test_a_number_takes_the_aggregator_and_more_than_c_key_holders():
    parties = Committee([0.0], 3, 4)
    [data] = slips(parties, LOSSES[:1])
    slip, pad = Slip.verified(data, parties.opened), padded(parties, data)
    shares = [
        slip.shares(parties.opened, h, SealingKey(holder._side._state.key))["loss"]
        for h, holder in enumerate(parties.holders)
    ]
    assert min(abs(signed(share - pad)) for share in shares) > 2**200
    for i, j in combinations(range(4), 2):
        line = (shares[i] * (j + 1) - shares[j] * (i + 1)) * pow(j - i, -1, PRIME)
        assert abs(signed(line)) > 2**200  # all key holders together, without the aggregator
        assert signed(line - pad) / SCALE == pytest.approx(0.25, rel=1e-7)


def test_a_number_is_blurred_by_half_a_step_of_float32():
    errors = [
        float(Fraction(metrics._encoded(-0.75, 7), -7 * SCALE) / Fraction(0.75) - 1)
        for _ in range(500)
    ]
    assert 0.9 < -min(errors) * 2**24 <= 1
    assert 0.9 < max(errors) * 2**24 <= 1


def test_a_request_counts_each_sound_slip_of_this_round_once():
    parties = Committee([0.0], 3)
    sent, panel = slips(parties, LOSSES), [0, 1, 2]
    other = Committee([0.0], 3, like=parties)
    stranger = Slip.signed_by(Identity.generate(), parties.opened, LOSSES[0], 1)
    first = Slip.verified(sent[0], parties.opened).message
    copy = ENVELOPE.signed(
        parties.members[1], Subject.UPLOAD, first.round_id, first.body, series=first.series
    )
    for code, match, messages in [
        ("duplicate", "twice", request(parties, panel, [sent[0], sent[0]])),
        ("stranger", "roster", request(parties, panel, [sent[0], stranger])),
        ("malformed", "do not open", request(parties, panel, [sent[0], copy])),
        (
            "signature",
            "forged",
            request(parties, panel, [sent[0], sent[1][:-1] + bytes([sent[1][-1] ^ 1])]),
        ),
        ("wrong-round", "another round", request(parties, panel, slips(other, LOSSES))),
        ("wrong-round", "another round", request(other, panel, slips(other, LOSSES))),
        ("wrong-round", "this round's", request(parties, panel, sent, Subject.QUERY)),
        (
            "wrong-round",
            "this round's",
            request(parties, panel, sent, round_id=parties.opened.round_id),
        ),
    ]:
        with refused(code, match):
            heard(parties, 0, messages)
    assert means(parties, sent).values  # a refusal has pinned nothing
    with refused("wrong-round", "or key"):
        parties.holder(0, parties.aggregator.proposal).answer_metrics(request(parties, panel, sent))
    parties.holders[0].abort()
    with pytest.raises(RoundError, match="deleted"):
        heard(parties, 0, request(parties, panel, sent))


def test_the_aggregator_refuses_a_bad_slip_and_a_stale_answer():
    parties = Committee([0.0], 3)
    evaluation, own = parties.aggregator.evaluation(), parties.roster[0]
    sent = slips(parties, LOSSES)
    first = Slip.verified(sent[0], parties.opened).message
    keyless = ENVELOPE.signed(parties.members[0], Subject.UPLOAD, first.round_id, first.body)
    many = dict.fromkeys(map(str, range(33)), 1.0)
    bad = [(LOSSES[0], 0), (LOSSES[0], 2**40 + 1), ({}, 1), (many, 1), ({"a\nb": 1.0}, 1)]
    for data in [keyless, *(parties.client(0).slip(*each) for each in bad)]:
        with refused("malformed"):
            evaluation.seat_of(data, own)
    with refused("stranger", "only its own"):
        evaluation.seat_of(sent[1], own)
    with refused("wrong-round"):  # nor is it taken for an upload
        parties.aggregator.receive(sent[0])
    poll, stale = evaluation.poll(sent, parties.publics), request(parties, [0, 1, 3], sent)
    with refused("wrong-round", "another request"):
        poll.means({parties.publics[0]: list(parties.holders[0].answer_metrics(stale))})


@pytest.mark.parametrize("terms", [{"max_degree": 100}, {"degrees": [100, 5, 5]}])
def test_a_slips_degree_keeps_to_the_terms(terms):
    parties = Committee([0.0], 3, **terms)
    check, client = parties.aggregator.evaluation().seat_of, parties.client(0)
    assert check(client.slip(LOSSES[0], 100), parties.roster[0]) == 0
    with refused("malformed", "its degree"):
        check(client.slip(LOSSES[0], 101), parties.roster[0])


def test_a_key_holder_gives_its_word_only_for_the_sum_that_it_has_answered():
    parties = Committee([0.0], 3).send([[1.0]] * 3).handed_over()
    whole, other = (parties.sum_request([0, 1, 2], seats).messages for seats in ([0, 1, 2], [0, 1]))
    holder = parties.holders[0]
    assert holder.cohort(whole) is None
    holder.answer(whole)
    assert (holder.cohort(whole), holder.cohort(other)) == ([0, 1, 2], None)


def test_garbage_costs_only_its_own_name():
    parties = Committee([0.0], 3)
    found = means(parties, slips(parties, [{"a": 1, "b": 1e40}, {"a": 3, "b": 1}]))
    assert (found.values, found.garbled) == ({"a": 2}, ["b"])


def test_metrics_as_people_have_them():
    given = {
        " loss ": torch.tensor(0.5, requires_grad=True) * 1,
        "numpy": np.float16([2]),
        "e\u0301": True,
        "count": np.int64(7),
    }
    assert usable(given) == ({"loss": 0.5, "numpy": 2, "é": 1, "count": 7}, [])
    bad = [np.nan, -np.inf, 1e19, 10**400, "0.123", None, [0.123], np.full(2, 0.123), 0.123j]
    for value in [*bad, torch.full((2,), 0.123)]:
        values, [fault] = usable({"good": 1, "bad": value})
        assert (values, "'bad'" in fault, "123" in fault) == ({"good": 1}, True, False)
    for name in ("", 3, "a\x1b", "x" * 65, "good "):
        assert usable({"good": 1, name: 2})[0] == {"good": 1}
    assert len(usable(dict.fromkeys(map(str, range(40)), 1))[0]) == 32
    assert "pass a dict" in usable(0.123)[1][0]
