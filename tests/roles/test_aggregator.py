"""What the aggregator accepts and refuses, from the offers to the release."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from committee import Committee
from support import Parties, mean_of, model, overtaking, refused

from secagg import Identity, Weights, rules
from secagg.errors import MessageError, RoundError, UsageError
from secagg.protocol.messages.announcement import Offer
from secagg.protocol.messages.framing import SignedBody, VerifiedBody
from secagg.wire.envelope import REQUESTS, Message, Subject, signed

LARGE = 300_000  # values, which take two segments and the share bundle


@pytest.fixture
def parties():
    return Parties(model(0, 3), min_clients=2)


def test_the_round_goes_on_without_those_who_drop_out():
    parties = Parties(model(0), 4, degrees=[1, 3, 5, 7], min_clients=2)
    parties.ready([model(1), model(5), model(60)]).send([model(1), model(5)])
    assert parties.deliver(parties.upload(2, model(60))[:1]) == [False]
    assert mean_of(parties) == 4
    result = parties.aggregator.result
    assert result.coefficients.tolist() == [0.25, 0.75, 0, 0]
    assert parties.client(3).result(parties.aggregator.release()) == result.weights


def test_segments_arrive_in_any_order_from_any_thread():
    parties = Parties(model(0, LARGE))
    for make, count in ((parties.statement, 6), (parties.upload, 9)):
        segments = [s for i in range(3) for s in make(i, model(i, LARGE))][::-1]
        with ThreadPoolExecutor(6) as pool:
            assert sum(pool.map(parties.aggregator.receive, segments)) == 3
        assert len(segments) == count
        parties.settle()
    assert mean_of(parties) == 1


def test_clients_may_state_their_sample_counts_up_to_a_cap():
    parties = Committee(zeros := model(0, 3), max_degree=10_000, min_clients=2)
    for index, degree in enumerate([1, 3]):
        parties.deliver(parties.upload(index, model(index / 3, 3), degree=degree))
    for degree in (None, 10_001):
        with pytest.raises(UsageError, match="degree"):
            parties.upload(2, zeros, degree=degree)
    keys, dealt = parties.deal()
    for degree in (0, 10_001):
        with refused("degree"):
            parties.deliver(parties.forged(2, parties.honest(keys, zeros), dealt, degree))
    assert mean_of(parties) == 0.25


def test_bad_uploads_are_refused_and_change_nothing():
    parties, stranger = Committee(model(0, 3), min_clients=2), Identity.generate()
    good, other = parties.upload(0, model(1, 3)), model(50, 3)
    message = Message.parse(good[0], Subject.UPLOAD)
    copied = Subject.UPLOAD, message.round_id, message.body
    keys, dealt = parties.deal()
    [content] = parties.honest(keys, other)
    flipped = bytearray(good[0])
    flipped[1000] ^= 1
    bad = [
        ("signature", bytes(flipped)),
        ("signature", signed(stranger, *copied).replace(stranger.public, parties.roster[0])),
        ("stranger", signed(stranger, *copied, series=message.series)),
        ("wrong-round", Committee(other, like=parties).upload(0, other)[0]),
        ("wrong-round", Committee(model(0, 7), like=parties).upload(0, model(50, 7))[0]),
        ("wrong-layout", parties.forged(0, [content[:-8]], dealt)[0]),
        ("wrong-layout", parties.forged(0, [content] * 3, dealt)[2]),
        ("degree", parties.forged(0, [content], dealt, degree=2)[0]),
        ("malformed", signed(parties.members[0], *copied)),  # a sealing key of zeros
        ("truncated", good[0][:-1]),
        ("malformed", good[0] + b"x"),
        ("unexpected", parties.aggregator.announcement),
        ("malformed", Weights(other).for_remote().to_segments()[0]),
    ]
    for delivered in (good[:1], good[1:], parties.upload(1, model(2, 3))):
        for code, data in bad:
            with refused(code):
                parties.aggregator.receive(data)
        parties.deliver(delivered)
        with refused("duplicate"):
            parties.deliver(good[:1])
    with refused("duplicate", "whole upload"):
        parties.deliver(parties.upload(0, other, attempt=1))
    with pytest.raises(UsageError, match="never Weights"):
        parties.aggregator.receive(Weights(other))
    assert mean_of(parties) == 1.5


def test_a_caller_may_send_only_its_own_upload(parties):
    segment, _ = parties.upload(0, model(1, 3))
    with refused("stranger", "only its own"):
        parties.aggregator.receive(segment, sender=parties.roster[1])
    with pytest.raises(UsageError, match="sender must be a public identity"):
        parties.aggregator.receive(segment, sender=parties.roster[0].hex())
    assert not parties.aggregator.uploads
    parties.aggregator.receive(segment, sender=parties.roster[0])
    assert list(parties.aggregator.uploads) == [0]


def test_a_client_that_restarts_replaces_its_unfinished_upload(parties):
    first = parties.upload(0, model(50, 3))
    parties.deliver(first[:1])
    with refused("attempt", "attempt=1"):
        parties.deliver(parties.upload(0, model(1, 3)))
    second = parties.upload(0, model(1, 3), attempt=1)
    assert parties.deliver(second[1:]) == [False]
    with refused("attempt"):
        parties.deliver(first[:1])
    parties.deliver(second[:1])
    assert mean_of(parties.send([None, model(3, 3)])) == 2


def test_a_bad_offer_is_refused_by_name_and_changes_nothing():
    parties = Committee(model(0, 3), k=3)
    aggregator, offers = parties.proposed(), [holder.offer for holder in parties.holders]
    proposal, stranger = parties.opening.proposal, Identity.generate()
    for code, party, offer in [
        ("wrong-round", parties.publics[2], Parties([0.0], k=3, like=parties).holders[2].offer),
        ("stranger", stranger.public, Offer.signed_by(stranger, proposal, parties.sealing.public)),
        (
            "malformed",
            parties.publics[2],
            Offer.signed_by(parties.holder_ids[2], proposal, bytes(32)),
        ),
    ]:
        with pytest.raises(MessageError) as caught:
            aggregator.open([*offers[:2], offer])
        assert (caught.value.code, caught.value.party) == (code, party)
    with pytest.raises(RoundError, match="repeated"):
        aggregator.open(offers[:1] * 2)
    with pytest.raises(RoundError, match="proposed"):
        aggregator.receive(parties.upload(0, model(1, 3))[0])
    aggregator.open(offers[::-1])
    assert aggregator.announcement == parties.aggregator.announcement
    with pytest.raises(RoundError, match="'open'"):
        aggregator.open(offers)


def test_too_few_uploads_keep_the_round_open():
    for rule in (None, rules.NormClip(99)):
        parties = Parties(model(0, 300), rule=rule, min_clients=2)
        parties.ready([model(1, 300), model(2, 300)]).send([model(1, 300)])
        with pytest.raises(RoundError, match="needs 2 valid updates and has 1"):
            parties.aggregator.close()
        assert parties.send([None, model(2, 300)]).finish().selected == [0, 1]


def test_a_closed_round_takes_no_upload_and_repeats_its_request(parties):
    late, aggregator = parties.upload(2, model(9, 3)), parties.aggregator
    parties.send([model(1, 3), model(2, 3)]).aggregator.close()
    with pytest.raises(RoundError, match="cannot take an upload"):
        parties.deliver(late)
    with pytest.raises(RoundError, match="cannot close"):
        aggregator.close()
    while aggregator.result is None:
        assert list(aggregator.request()) == list(aggregator.request())
        parties.exchange()
    assert mean_of(parties) == 1.5
    assert parties.holders[0].phase == aggregator.phase == "released"


def test_a_segment_that_is_overtaken_by_the_close_is_refused(parties, monkeypatch):
    """A segment is checked outside the lock, so another thread can close the round meanwhile."""
    parties.send([model(1, 3), model(2, 3)])
    first, last = parties.upload(2, model(9, 3))
    parties.deliver([first])
    intake = parties.aggregator._role._uploads.intake
    check = intake.check
    monkeypatch.setattr(intake, "check", lambda *a: (check(*a), parties.aggregator.close())[0])
    with pytest.raises(RoundError, match="cannot take an upload"):
        parties.deliver([last])
    assert parties.aggregator.senders == [0, 1]


def test_a_segment_that_is_overtaken_by_an_abort_is_refused(monkeypatch):
    parties = Committee(model(0, 3))
    aggregator, stage = parties.aggregator, parties.stage
    monkeypatch.setattr(aggregator, "_open_stage", lambda: aggregator.abort() or stage)
    with refused("wrong-round", "the round is over"):
        parties.send([model(1, 3)])


def test_a_segment_that_arrives_twice_at_once_is_kept_once():
    parties = Committee(model(0, 3))
    segment, _ = parties.upload(0, model(1, 3))
    with overtaking(parties.journal, "keeping", lambda: parties.deliver([segment])) as rivals:
        parties.deliver([segment])
    with refused("duplicate"):
        rivals[0].result()
    assert len(parties.journal.segments) == 1


def test_an_answer_of_the_wrong_size_is_refused_by_name():
    parties = Committee(model(0, 3), k=1, min_clients=2).send([model(1, 3), model(2, 3)])
    aggregator, [holder], [identity] = parties.aggregator, parties.publics, parties.holder_ids
    aggregator.close()
    while aggregator.result is None:
        request = list(aggregator.request(holder))
        head = Message.parse(request[0], *REQUESTS)
        body = VerifiedBody.of(
            parties.holders[0].answer(request), holder, None, Subject.ANSWER
        ).body
        longer = SignedBody.of(
            identity, Subject.ANSWER, head.round_id, body, b"\0", answers=head.digest
        )
        with pytest.raises(MessageError) as caught:
            aggregator.accept({holder: longer.messages})
        assert (caught.value.code, caught.value.party) == ("malformed", holder)
        parties.exchange()
    assert mean_of(parties) == 1.5


def test_a_client_takes_only_the_aggregators_release_of_its_round(parties):
    parties.send([model(1, 3), model(2, 3)]).finish()
    head, part = parties.aggregator.release()
    with refused("signature"):
        parties.client(0).result([head, part[:-70] + bytes([part[-70] ^ 1]) + part[-69:]])
    with refused("wrong-round"):
        Parties(model(0, 3), like=parties).client(0).result([head, part])


def test_an_aborted_round_releases_nothing(parties):
    parties.send([model(1, 3), model(2, 3)]).holders[0].abort()
    with pytest.raises(RoundError, match="deleted its key"):
        parties.finish()
    parties.aggregator.abort()
    for step in (parties.aggregator.request, parties.aggregator.release, parties.aggregator.close):
        with pytest.raises(RoundError, match="failed"):
            step()
