"""A share counts once, for the client, the attempt and the round that it was made for."""

import numpy as np
import pytest
from committee import Committee
from support import refused

from secagg.errors import RoundError
from secagg.protocol.messages import shares
from secagg.protocol.messages.framing import UPLOAD_FIELDS
from secagg.wire.envelope import Message, Subject, signed

UPDATES = [[1.0], [2.0], [3.0], [4.0], [5.0]]


def closed():
    return Committee(UPDATES[0], 5).send(UPDATES).handed_over()


def items(parties, holder, clients):
    return [(each.commitment, each.encrypted[holder]) for each in map(parties.bundle, clients)]


def test_one_client_cannot_be_counted_twice():
    parties = closed()
    with refused("duplicate", "client 0 is counted twice"):
        parties.hand(0, items(parties, 0, [0, 0]))
    assert parties.hand(0, items(parties, 0, [0])) == [0]
    with pytest.raises(RoundError, match="has not opened"):
        parties.heard(0, parties.sum_request([0, 1, 2], [0, 1]))


def test_the_whole_panel_adds_the_same_attempt():
    parties = closed()
    keys, dealt = parties.deal()
    bundle = parties.bundled(0, dealt, attempt=1)
    commitment, encrypted, *_ = shares.ShareBundle.of(parties.opening).split(bundle)
    assert parties.hand(0, [(commitment, encrypted[0]), *items(parties, 0, [1])]) == [0, 1]
    assert not np.array_equal(keys, parties.key(1))
    with pytest.raises(RoundError, match="has not opened"):
        parties.heard(0, parties.sum_request([0, 1, 2], [0, 1]))


def resigned(parties, signer, index, degree=1, attempt=0):
    """Return a client's first encrypted share, with another commitment to it."""
    commitment, encrypted, *_ = parties.bundle(index)
    message, fields = (
        Message.parse(commitment, Subject.COMMITMENT),
        UPLOAD_FIELDS.pack(degree, attempt),
    )
    frame, body = (
        (signer, Subject.COMMITMENT, parties.opening.round_id),
        message.body[len(fields) :],
    )
    return signed(*frame, fields, body, series=message.series), encrypted[0]


def test_a_copied_share_does_not_open():
    """A colluding client that signed client 0's shares would make a cohort of one key, twice."""
    parties = Committee(UPDATES[0], max_degree=9)
    parties.deliver(parties.client(0).upload(UPDATES[0], degree=1))
    assert parties.hand(0, [resigned(parties, parties.members[0], 0)]) == [0]
    assert parties.hand(0, [resigned(parties, parties.members[1], 0)]) == []
    assert parties.hand(0, [resigned(parties, parties.members[0], 0, degree=2)]) == []
    assert parties.hand(0, [resigned(parties, parties.members[0], 0, attempt=1)]) == []
    assert parties.hand(1, items(parties, 0, [0])) == []
    with refused("stranger", "not on the roster"):
        parties.hand(0, [resigned(parties, parties.server, 0)])


def test_a_share_counts_only_under_its_clients_signature_and_an_allowed_sample_count():
    parties = Committee(UPDATES[0])

    def dealt(degree):
        bundle = parties.bundled(0, parties.deal()[1], degree)
        commitment, encrypted, *_ = shares.ShareBundle.of(parties.opening).split(bundle)
        return bytes(commitment), encrypted[0]

    commitment, share = dealt(1)
    assert parties.hand(0, [(commitment, share)]) == [0]
    assert parties.hand(0, [(commitment[:-64] + bytes(64), share)]) == []
    assert (
        parties.hand(0, [(commitment, dealt(1)[1])]) == []
    )  # another key under the same commitment
    assert parties.hand(0, [dealt(2)]) == []


def test_a_share_of_an_earlier_round_does_not_open():
    earlier = closed()
    later = Committee(UPDATES[0], 5, like=earlier).send(UPDATES)
    assert later.hand(0, [*items(earlier, 0, [0]), *items(later, 0, [1])]) == [1]
    with refused("wrong-round"):
        later.holders[0].answer(earlier.sum_request([0, 1, 2], range(5)).messages)
