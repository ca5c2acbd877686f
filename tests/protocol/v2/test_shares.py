"""A share counts once, for the client, the attempt and the round that it was made for."""

import numpy as np
import pytest
from committee import Committee
from support import refused

from secagg.errors import RoundError
from secagg.protocol.messages import shares
from secagg.protocol.messages.framing import ENVELOPE, UPLOAD_FIELDS
from secagg.wire.envelope import Subject

UPDATES = [[1.0], [2.0], [3.0], [4.0], [5.0]]


def closed():
    return Committee(UPDATES[0], 5).send(UPDATES).handed_over()


def items(parties, place, seats):
    return [(ticket, boxes[place]) for ticket, boxes in map(parties.parcel, seats)]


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
    sealing, fields = shares.SealingKey(bytes(32)), UPLOAD_FIELDS.pack(1, 1)
    parcel = shares.boxed(parties.members[0], parties.opened, sealing, fields, dealt)
    ticket, boxes = shares.Parcel.of(parties.opened).split(parcel)
    assert parties.hand(0, [(ticket, boxes[0]), *items(parties, 0, [1])]) == [0, 1]
    assert not np.array_equal(keys, parties.key(1))
    with pytest.raises(RoundError, match="has not opened"):
        parties.heard(0, parties.sum_request([0, 1, 2], [0, 1]))


def resigned(parties, signer, seat, degree=1, attempt=0):
    """A client's boxes under another ticket."""
    ticket, boxes = parties.parcel(seat)
    message, fields = ENVELOPE.parse(ticket, Subject.TICKET), UPLOAD_FIELDS.pack(degree, attempt)
    frame, body = (signer, Subject.TICKET, parties.opened.round_id), message.body[len(fields) :]
    return ENVELOPE.signed(*frame, fields, body, series=message.series), boxes[0]


def test_a_copied_share_does_not_open():
    """A colluding client that signed client 0's boxes would make a cohort of one key, twice."""
    parties = Committee(UPDATES[0], max_degree=9)
    parties.deliver(parties.client(0).upload(UPDATES[0], degree=1))
    assert parties.hand(0, [resigned(parties, parties.members[0], 0)]) == [0]
    assert parties.hand(0, [resigned(parties, parties.members[1], 0)]) == []
    assert parties.hand(0, [resigned(parties, parties.members[0], 0, degree=2)]) == []
    assert parties.hand(0, [resigned(parties, parties.members[0], 0, attempt=1)]) == []
    assert parties.hand(1, items(parties, 0, [0])) == []
    with refused("stranger", "not on the roster"):
        parties.hand(0, [resigned(parties, parties.server, 0)])


def test_a_share_counts_only_under_its_clients_signature_and_an_allowed_degree():
    parties = Committee(UPDATES[0])

    def boxed(degree):
        sealing, fields = shares.SealingKey(bytes(32)), UPLOAD_FIELDS.pack(degree, 0)
        parcel = shares.boxed(
            parties.members[0], parties.opened, sealing, fields, parties.deal()[1]
        )
        ticket, boxes = shares.Parcel.of(parties.opened).split(parcel)
        return bytes(ticket), boxes[0]

    ticket, box = boxed(1)
    assert parties.hand(0, [(ticket, box)]) == [0]
    assert parties.hand(0, [(ticket[:-64] + bytes(64), box)]) == []
    assert parties.hand(0, [(ticket, boxed(1)[1])]) == []  # another key under the same ticket
    assert parties.hand(0, [boxed(2)]) == []


def test_a_share_of_an_earlier_round_does_not_open():
    earlier = closed()
    later = Committee(UPDATES[0], 5, like=earlier).send(UPDATES)
    assert later.hand(0, [*items(earlier, 0, [0]), *items(later, 0, [1])]) == [1]
    with refused("wrong-round"):
        later.holders[0].answer(earlier.sum_request([0, 1, 2], range(5)).messages)
