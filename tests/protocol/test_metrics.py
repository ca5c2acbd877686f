"""Metrics: what comes out, and what the aggregator and the key holders cannot get."""

from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
from committee import Committee
from support import overtaking, refused

from secagg import Identity
from secagg.errors import MessageError, RoundError
from secagg.protocol.messages import metrics
from secagg.protocol.messages.framing import SignedBody, VerifiedBody
from secagg.protocol.messages.metrics import PRIME, SCALE, MetricsMessage, MetricsRequest
from secagg.wire.envelope import Subject, signed
from secagg.wire.sealing import SealingKey


def sent_for(parties, values, degrees=None):
    degrees = degrees or [1] * len(values)
    return [parties.client_role(s).metrics_message(v, degrees[s]) for s, v in enumerate(values)]


def means(parties, sent, holders=None):
    exchange = parties.aggregator.metrics_collector().exchange(sent, holders or parties.publics)
    ask = dict(zip(parties.publics, parties.holders, strict=True))
    return exchange.means(
        {h: list(ask[h].answer_metrics(exchange.request(h))) for h in exchange.panel}
    )


def request(parties, panel, sent, subject=Subject.SUM, round_id=None):
    """Return a request with any content, from the real aggregator."""
    chunks = MetricsRequest(
        parties.opening, panel, [MetricsMessage(x, None, 0, 0, (), ()) for x in sent]
    ).chunks()
    round_id = round_id or metrics.metrics_id(parties.opening)
    return SignedBody.of(parties.server, subject, round_id, *chunks).messages


def heard(parties, holder, messages):
    answer = parties.holders[holder].answer_metrics(messages)
    body = bytes(VerifiedBody.of(answer, parties.publics[holder], None, Subject.ANSWER).body)
    return [int.from_bytes(body[at : at + 32], "little") for at in range(0, len(body), 32)]


def centred(number):
    return (number + PRIME // 2) % PRIME - PRIME // 2


def padded(parties, data):
    message = MetricsMessage.verified(data, parties.opening).message
    return metrics.pads(parties.sealing, message.series, parties.opening, message.sender, 1)[0]


LOSSES = [{"loss": 0.25}, {"loss": 0.5}, {"loss": 1.0}]
MEAN = pytest.approx(7 / 12, abs=1e-3)  # the blur can move its third digit


@pytest.mark.parametrize(("k", "c"), [(1, 0), (2, 1), (4, 1), (7, 2)])
def test_the_means_are_numpys(rng, k, c):
    parties, degrees = Committee([0.0], 4, k, colluding=c), [600, 100, 2**11, 70]
    table = rng.uniform(1, 2, (4, 4)) * [1e-15, -1, 1e17, 0]
    values = [dict(zip("abcd", row, strict=True)) for row in table]
    found = means(parties, sent_for(parties, values, degrees))
    expected = np.average(table, axis=0, weights=degrees)
    np.testing.assert_allclose([found.values[name] for name in "abcd"], expected, rtol=6e-3)
    assert found.clients == dict.fromkeys("abcd", 4)


def test_each_name_needs_a_cohort_of_its_own():
    parties = Committee([0.0], 4, min_clients=3)
    values = [{"all": 1, "own": 5, "three": 3, "two": 1}, {"all": 2, "three": 6, "two": 1}]
    sent = sent_for(parties, [*values, {"all": 3, "three": 9}, {"all": 4}])
    found = means(parties, sent)
    assert (found.values, found.too_few) == ({"all": 2.5, "three": 6}, ["own", "two"])
    assert len(heard(parties, 0, request(parties, [0, 1, 2], sent))) == 2  # by its own count


def test_a_key_holder_serves_one_set_of_messages_also_after_a_restart():
    parties = Committee([0.0], 3, min_clients=2)
    sent = sent_for(parties, LOSSES)
    assert means(parties, sent).values == {"loss": MEAN}
    for _ in range(2):
        for other in (sent[:2], [*sent[:2], *sent_for(parties, LOSSES)[2:]]):
            with pytest.raises(RoundError, match="only that one"):
                heard(parties, 1, request(parties, [1, 2, 3], other))
        parties.restart_holders()
    assert means(parties, sent, parties.publics[1:]).values == {"loss": MEAN}


def test_of_two_sets_that_arrive_at_once_one_is_answered():
    parties = Committee([0.0], 3, 1, min_clients=2)
    sent = sent_for(parties, LOSSES)
    with overtaking(parties.journals[0], "write", lambda: means(parties, sent[:2])) as rivals:
        assert means(parties, sent).values == {"loss": MEAN}
    with pytest.raises(RoundError, match="only that one"):
        rivals[0].result()


def test_the_pin_holds_without_a_journal_and_ends_with_its_round():
    parties = Committee([0.0], 3, 1)
    means(parties, sent_for(parties, LOSSES))
    later = Committee([0.0], 3, 1, like=parties)
    later.journals[0].entries["metrics"] = parties.journals[0].entries["metrics"]
    sent = sent_for(later, LOSSES)
    assert means(later, sent).values
    later.holders[0]._journal._journal = None
    with pytest.raises(RoundError, match="only that one"):
        means(later, sent[:2])


def test_answers_add_up_only_for_a_whole_panel_and_one_request():
    """Each of two pairs gets its own request. Without masks, either would give its sum."""
    parties = Committee([0.0], 3, min_clients=2)
    sent = sent_for(parties, LOSSES)
    for pair, third, own in (((0, 1), 2, sent), ((2, 3), 0, sent[:2])):
        panel = sorted([*pair, third])
        asked, pads = request(parties, panel, own), sum(padded(parties, x) for x in own)
        shares = [
            heard(parties, h, asked)[0] * pow(metrics._lagrange(panel, h), -1, PRIME) for h in pair
        ]
        total = sum(x * metrics._lagrange(pair, h) for x, h in zip(shares, pair, strict=True))
        assert abs(centred(total - pads)) > 2**200
    with pytest.raises(RoundError, match="a panel needs 3"):
        heard(parties, 0, request(parties, [0, 1], sent))


def test_a_number_takes_the_aggregator_and_more_than_c_key_holders():
    parties = Committee([0.0], 3, 4)
    [data] = sent_for(parties, LOSSES[:1])
    message, pad = MetricsMessage.verified(data, parties.opening), padded(parties, data)
    shares = [
        message.shares(parties.opening, h, SealingKey(holder._state.key))["loss"]
        for h, holder in enumerate(parties.holders)
    ]
    assert min(abs(centred(share - pad)) for share in shares) > 2**200
    for i, j in combinations(range(4), 2):
        line = (shares[i] * (j + 1) - shares[j] * (i + 1)) * pow(j - i, -1, PRIME)
        assert abs(centred(line)) > 2**200  # all key holders together, without the aggregator
        assert centred(line - pad) / SCALE == pytest.approx(0.25, rel=2**-11)


def test_a_number_is_blurred_by_up_to_one_part_in_2048():
    errors = [
        float(Fraction(metrics._encoded(-0.75, 7), -7 * SCALE) / Fraction(0.75) - 1)
        for _ in range(500)
    ]
    assert 0.9 < -min(errors) * 2**11 <= 1
    assert 0.9 < max(errors) * 2**11 <= 1


def test_a_request_counts_each_valid_message_of_this_round_once():
    parties = Committee([0.0], 3)
    sent, panel = sent_for(parties, LOSSES), [0, 1, 2]
    other = Committee([0.0], 3, like=parties)
    stranger = MetricsMessage.signed_by(Identity.generate(), parties.opening, LOSSES[0], 1)
    first = MetricsMessage.verified(sent[0], parties.opening).message
    copy = signed(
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
        ("wrong-round", "another round", request(parties, panel, sent_for(other, LOSSES))),
        ("wrong-round", "another round", request(other, panel, sent_for(other, LOSSES))),
        ("wrong-round", "this round's", request(parties, panel, sent, Subject.QUERY)),
        (
            "wrong-round",
            "this round's",
            request(parties, panel, sent, round_id=parties.opening.round_id),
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


def test_the_aggregator_refuses_a_bad_message_and_a_stale_answer():
    parties = Committee([0.0], 3)
    collector, own = parties.aggregator.metrics_collector(), parties.roster[0]
    sent = sent_for(parties, LOSSES)
    first = MetricsMessage.verified(sent[0], parties.opening).message
    keyless = signed(parties.members[0], Subject.UPLOAD, first.round_id, first.body)
    many = dict.fromkeys(map(str, range(33)), 1.0)
    bad = [(LOSSES[0], 0), (LOSSES[0], 2**40 + 1), ({}, 1), (many, 1), ({"a\nb": 1.0}, 1)]
    for data in [
        keyless,
        *(MetricsMessage.signed_by(parties.members[0], parties.opening, *each) for each in bad),
    ]:
        with refused("malformed"):
            collector.check(data, own)
    with refused("stranger", "only its own"):
        collector.check(sent[1], own)
    with refused("wrong-round"):  # nor is it taken for an upload
        parties.aggregator.receive(sent[0])
    exchange, stale = collector.exchange(sent, parties.publics), request(parties, [0, 1, 3], sent)
    with pytest.raises(MessageError, match="another request") as caught:
        exchange.means({parties.publics[0]: list(parties.holders[0].answer_metrics(stale))})
    assert (caught.value.code, caught.value.party) == ("wrong-round", parties.publics[0])


@pytest.mark.parametrize("options", [{"max_degree": 100}, {"degrees": [100, 5, 5]}])
def test_a_messages_sample_count_keeps_to_the_parameters(options):
    parties = Committee([0.0], 3, **options)
    check, client = parties.aggregator.metrics_collector().check, parties.client_role(0)
    assert check(client.metrics_message(LOSSES[0], 100), parties.roster[0]) == 0
    with refused("malformed", "its degree"):
        check(client.metrics_message(LOSSES[0], 101), parties.roster[0])


def test_garbage_costs_only_its_own_name():
    parties = Committee([0.0], 3, min_clients=2)
    garbage = MetricsMessage.signed_by(parties.members[1], parties.opening, {"a": 1, "b": 1e40}, 1)
    found = means(parties, [*sent_for(parties, [{"a": 3, "b": 1}]), garbage])
    assert (found.values, found.garbled) == ({"a": 2}, ["b"])


def test_the_metrics_need_a_whole_panel():
    parties = Committee([0.0], 3)
    collector, sent = parties.aggregator.metrics_collector(), sent_for(parties, LOSSES)
    with pytest.raises(RoundError, match="need 3 key holders"):
        collector.exchange(sent, [*parties.publics[:2], parties.roster[0]])
    exchange, first = collector.exchange(sent, parties.publics), parties.publics[0]
    with pytest.raises(RoundError, match="whole panel"):
        exchange.means({first: list(parties.holders[0].answer_metrics(exchange.request(first)))})


def test_a_round_gives_a_collector_only_between_its_opening_and_its_end():
    parties = Committee([0.0], 3).send([[1.0]] * 3)
    parties.finish()
    for aggregator in (parties.proposed(), parties.aggregator):
        with pytest.raises(RoundError, match="phase"):
            aggregator.metrics_collector()
