"""The roles go by the envelope's version, and know a protocol only through its interface."""

import pytest
from support import Parties, refused

import secagg
from secagg.protocol import versions
from secagg.protocol.v1 import Protocol1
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


class Reached(Exception):
    pass


class Ninth(Protocol1):
    def reach(self, *arguments):
        raise Reached

    proposed = announced = reach
    envelope = property(reach)


def test_a_message_reaches_the_protocol_that_its_version_names(entrances, monkeypatch):
    monkeypatch.setitem(versions.PROTOCOLS, 9, Ninth())
    for enter, message in entrances:
        enter(message)
        with pytest.raises(Reached):
            enter(as_version(message, 9))


def test_a_round_takes_no_message_of_another_protocol(monkeypatch):
    monkeypatch.setitem(versions.PROTOCOLS, 9, Ninth())
    parties = Parties([0.0])
    m = Envelope(1).parse(parties.upload(0, [1.0])[0], *secagg.wire.envelope.Subject)
    frame = parties.members[0], m.subject, m.round_id, m.body
    with refused("version"):
        parties.aggregator.receive(Envelope(9).signed(*frame, series=m.series))
    assert parties.aggregator.receive(Envelope(1).signed(*frame, series=m.series))
