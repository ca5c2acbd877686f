"""The protocols that this release speaks. Nothing else imports a protocol's package."""

from secagg._util.binary import Bytes
from secagg.protocol.interface import Protocol
from secagg.protocol.settings import Settings
from secagg.protocol.v1 import Protocol1
from secagg.wire.envelope import Subject, version_of

PROTOCOLS: dict[int, Protocol] = {1: Protocol1()}


def protocol_for(settings: Settings) -> Protocol:
    """The opener's choice. No setting asks for another than the first."""
    return PROTOCOLS[1]


def protocol_of(message: Bytes, *subjects: Subject) -> Protocol:
    """Everyone else goes by the version in the envelope of the message that they begin with."""
    return PROTOCOLS[version_of(message, PROTOCOLS, *subjects)]
