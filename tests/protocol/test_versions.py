"""A party's own settings choose its protocol, and it takes no message of another."""

import pytest
from committee import Committee
from support import Parties, refused

import secagg
from secagg.roles import request_id
from secagg.wire.envelope import Envelope


def as_version(message, version):
    return message[:4] + bytes([version]) + message[5:]


@pytest.fixture
def entrances():
    """Each call that begins with a peer's message, and such a message."""
    parties = Parties([0.0], 2).send([[1.0], [3.0]])
    parties.aggregator.close()
    policy = {"aggregator": parties.server.public, "roster": parties.roster}
    holder = parties.holder_id
    return [
        (lambda data: secagg.KeyHolder(holder, data, **policy), parties.aggregator.proposal),
        (
            lambda data: secagg.Client(parties.members[0], data, key_holder=holder.public),
            parties.holder.announcement,
        ),
        (request_id, next(parties.aggregator.request())),
    ]


def test_an_unknown_version_asks_for_an_upgrade(entrances):
    for enter, message in entrances:
        with refused("version", "version 9.*upgrade"):
            enter(as_version(message, 9))


def test_a_peer_cannot_choose_a_partys_protocol():
    first, second = Parties([0.0]), Committee([0.0])
    seats = {"aggregator": first.server.public, "roster": first.roster}
    with refused("version", "runs protocol 1.*set up for protocol 2.*key_holders="):
        secagg.Client(first.members[0], first.holder.announcement, key_holders=second.publics)
    with refused("version", "runs protocol 2.*set up for protocol 1"):
        secagg.Client(
            second.members[0], second.aggregator.announcement, key_holder=second.publics[0]
        )
    with refused("version", "runs protocol 1"):
        secagg.KeyHolder(
            first.holder_id, first.aggregator.proposal, key_holders=second.publics, **seats
        )


def test_a_round_takes_no_message_of_another_protocol():
    parties = Parties([0.0])
    m = Envelope(1).parse(parties.upload(0, [1.0])[0], *secagg.wire.envelope.Subject)
    frame = parties.members[0], m.subject, m.round_id, m.body
    with refused("version"):
        parties.aggregator.receive(Envelope(2).signed(*frame, series=m.series))
    assert parties.aggregator.receive(Envelope(1).signed(*frame, series=m.series))
