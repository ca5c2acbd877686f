"""What each role accepts and refuses."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from support import Parties, mean_of, model, refused

import secagg
from secagg import Identity, Weights, rules
from secagg.errors import MismatchError, RoundError, UsageError
from secagg.protocol.v1.messages import ENVELOPE
from secagg.wire.envelope import Subject


@pytest.fixture
def parties():
    return Parties(model(0))


def test_the_round_goes_on_without_those_who_drop_out():
    parties = Parties(model(0), 4, degrees=[1, 3, 5, 7]).send([model(1), model(5)])
    assert parties.deliver(parties.upload(2, model(60))[:1]) == [False]
    assert mean_of(parties) == 4
    assert parties.aggregator.result.coefficients.tolist() == [0.25, 0.75, 0, 0]
    assert (
        parties.client(3).result(parties.aggregator.release()) == parties.aggregator.result.weights
    )


def test_segments_arrive_in_any_order_from_any_thread(parties):
    segments = [s for i in range(3) for s in parties.upload(i, model(i))][::-1]
    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(parties.aggregator.receive, segments)) == 3
    assert mean_of(parties) == 1


def test_clients_may_state_their_degrees_up_to_a_cap():
    parties = Parties(model(0), max_degree=10_000)
    for index, degree in enumerate([1, 3]):
        parties.deliver(parties.upload(index, model(index / 3), degree=degree))
    for degree in (None, 10_001):
        with pytest.raises(UsageError, match="degree"):
            parties.upload(2, model(0), degree=degree)
    words = np.zeros(parties.words(0), np.uint64)
    for degree in (0, 10_001):
        with refused("degree"):
            parties.aggregator.receive(parties.raw_segment(2, words, degree=degree))
    assert mean_of(parties) == 0.25
    with pytest.raises(UsageError, match="client's word"):
        Parties(model(0), max_degree=5, rule=rules.GeometricMedian())


def test_a_stated_degree_that_dwarfs_the_rest_is_left_out():
    parties = Parties(model(0), max_degree=10**6)
    for index, degree in enumerate([600, 10**6, 600]):
        parties.deliver(parties.upload(index, model(index**2), degree=degree))
    assert mean_of(parties) == 2
    assert "1,000 times" in parties.aggregator.result.rejected[1]


def test_bad_uploads_are_refused_and_change_nothing(parties):
    good, stranger = parties.upload(0, model(1)), Identity.generate()
    message = ENVELOPE.parse(good[0], Subject.UPLOAD)
    copied = Subject.UPLOAD, message.round_id, message.body
    words = np.zeros(parties.words(0), np.uint64)
    flipped = bytearray(good[0])
    flipped[1000] ^= 1
    bad = [
        ("signature", bytes(flipped)),
        (
            "signature",
            ENVELOPE.signed(stranger, *copied).replace(stranger.public, parties.roster[0]),
        ),
        ("stranger", ENVELOPE.signed(stranger, *copied, series=message.series)),
        ("wrong-round", Parties(model(0), like=parties).upload(0, model(50))[0]),
        ("wrong-round", Parties(model(0, 7), like=parties).upload(0, model(50, 7))[0]),
        ("wrong-layout", parties.raw_segment(0, words[:-8])),
        ("wrong-layout", parties.raw_segment(0, words, segment=2)),
        ("degree", parties.raw_segment(0, words, degree=2)),
        ("malformed", ENVELOPE.signed(parties.members[0], *copied)),  # a sealing key of zeros
        ("truncated", good[0][:-1]),
        ("malformed", good[0] + b"x"),
        ("version", good[0][:4] + b"\2" + good[0][5:]),
        ("unexpected", parties.holder.announcement),
        ("malformed", Weights(model(50)).for_remote().to_segments()[0]),
    ]
    for delivered in (good[:1], good[1:], parties.upload(1, model(2))):
        for code, data in bad:
            with refused(code):
                parties.aggregator.receive(data)
        parties.deliver(delivered)
        with refused("duplicate"):
            parties.deliver(good[:1])
    with refused("duplicate", "whole upload"):
        parties.deliver(parties.upload(0, model(50), attempt=1))
    with pytest.raises(UsageError, match="never Weights"):
        parties.aggregator.receive(Weights(model(50)))
    assert mean_of(parties) == 1.5


def test_a_client_that_restarts_replaces_its_unfinished_upload(parties):
    first = parties.upload(0, model(50))
    parties.deliver(first[:1])
    with refused("attempt", "attempt=1"):
        parties.deliver(parties.upload(0, model(1)))
    second = parties.upload(0, model(1), attempt=1)
    assert parties.deliver(second[1:]) == [False]
    with refused("attempt"):
        parties.deliver(first[:1])
    parties.deliver(second[:1])
    assert mean_of(parties.send([None, model(3)])) == 2


def test_a_client_checks_the_announcement():
    parties = Parties(model(0, 3), reference=model(1, 3), min_clients=1, label=b"round 7")
    other = Identity.generate()
    assert parties.client(0, aggregator=parties.server.public).label == b"round 7"
    for option in ("key_holder", "aggregator"):
        with refused("stranger"):
            parties.client(0, **{option: other.public})
    with refused("policy", "min_clients"):
        parties.client(0, min_clients=2)
    for options in ({"reference": None}, {"reference": model(2, 3)}, {"plan": bytes([1] * 32)}):
        with pytest.raises(MismatchError, match=next(iter(options))):
            parties.client(0, **options)
    with pytest.raises(MismatchError, match="dtype"):
        parties.client(0).upload({"w": np.zeros(3)})
    parties.members[0] = other
    with refused("stranger", "roster"):
        parties.client(0)


def test_the_key_holder_checks_the_proposal():
    parties = Parties(model(0, 3), min_clients=1)
    good = {"aggregator": parties.server.public, "roster": parties.roster, "min_clients": 1}
    for code, identity, change in [
        ("stranger", parties.holder_id, {"aggregator": parties.roster[0]}),
        ("stranger", Identity.generate(), {}),
        ("policy", parties.holder_id, {"roster": parties.roster[1:]}),
        ("policy", parties.holder_id, {"min_clients": 2}),
    ]:
        with refused(code):
            secagg.KeyHolder(identity, parties.aggregator.proposal, **good | change)


def test_the_aggregator_checks_the_parties_and_the_announcement(parties):
    def propose(roster=parties.roster, holder=parties.holder_id):
        return secagg.Aggregator(parties.server, model(0), key_holder=holder.public, roster=roster)

    with refused("wrong-round"):
        propose().open(parties.holder.announcement)
    with pytest.raises(UsageError, match="twice"):
        propose(parties.roster * 2)
    for options in (
        {"holder": parties.server},
        {"roster": [*parties.roster, parties.server.public]},
    ):
        with pytest.raises(UsageError, match="neither"):
            propose(**options)


def test_too_few_uploads_keep_the_round_open(parties):
    parties.send([model(1)])
    with pytest.raises(RoundError, match="needs 2 valid updates and has 1"):
        parties.aggregator.close()
    assert mean_of(parties.send([None, model(2)])) == 1.5


def test_the_key_holder_checks_the_cohort_itself():
    parties = Parties(model(0, 3), degrees=[1, 50, 5000])
    with pytest.raises(RoundError, match="needs 2"):
        parties.holder.answer(parties.sum_request([1, 0, 0]))
    with pytest.raises(RoundError, match="1/1000"):
        parties.holder.answer(parties.sum_request([1, 0, 5000]))
    with refused("malformed", "degree"):
        parties.holder.answer(parties.sum_request([1, 0, 1]))


def test_a_round_releases_once_and_then_forgets(parties):
    late = parties.upload(2, model(9))
    parties.send([model(1), model(2)]).aggregator.close()
    with pytest.raises(RoundError, match="cannot take an upload"):
        parties.deliver(late)
    request = list(parties.aggregator.request())
    assert request == list(parties.aggregator.request())
    answer = list(parties.holder.answer(request))
    assert list(parties.holder.answer(request)) == answer
    parts = [ENVELOPE.parse(part, Subject.SUM).body for part in request[1:]]
    with pytest.raises(RoundError, match="key is deleted"):
        parties.holder.answer(parties.sum_request([1, 1, 1], parts))
    parties.aggregator.accept(answer)
    assert parties.holder_state.key is None
    assert not parties.aggregator._intake._spool._uploads
    assert parties.aggregator._side._sealing is None
    assert parties.holder.phase == parties.aggregator.phase == "released"


def test_a_broken_request_may_be_repeated_but_not_changed(parties):
    parties.send([model(1), model(2)]).aggregator.close()
    head, first, second = parties.aggregator.request()
    for code, request in [
        ("missing", [head, first]),
        ("order", [head, second, first]),
        ("order", [first]),
    ]:
        with refused(code):
            parties.holder.answer(request)
    parts = [ENVELOPE.parse(part, Subject.SUM).body for part in (first, second)]
    with pytest.raises(RoundError, match="another request"):
        parties.holder.answer(parties.sum_request([1, 1, 1], parts))
    assert mean_of(parties) == 1.5


def test_only_the_aggregator_asks_and_only_the_key_holder_answers(parties):
    parties.send([model(1), model(2)]).finish()
    parties.server = parties.members[0]
    with refused("stranger"):
        parties.holder.answer(parties.sum_request([1, 1, 0]))
    head, part = parties.aggregator.release()
    with refused("signature"):
        parties.client(0).result([head, part[:200] + bytes([part[200] ^ 1]) + part[201:]])


def test_a_request_that_has_not_shown_its_head_holds_up_nothing(parties):
    def stalling():
        aborted = pool.submit(parties.holder.abort)
        wait([aborted], timeout=20)
        yield b"SAMG" if aborted.done() else b"the lock is held"

    with ThreadPoolExecutor(1) as pool, refused("truncated"):
        parties.holder.answer(stalling())


def test_an_aborted_round_releases_nothing(parties):
    parties.send([model(1), model(2)]).holder.abort()
    with pytest.raises(RoundError, match="key is deleted"):
        parties.finish()
    parties.aggregator.abort()
    for step in (parties.aggregator.request, parties.aggregator.release, parties.aggregator.close):
        with pytest.raises(RoundError, match="failed"):
            step()
