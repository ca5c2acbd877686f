"""The protocols that this release speaks. Nothing else imports a protocol's package."""

from secagg._util.binary import Bytes
from secagg.errors import MessageError
from secagg.protocol.committee import Committee
from secagg.protocol.interface import Protocol
from secagg.protocol.settings import Settings
from secagg.protocol.v1 import Protocol1
from secagg.protocol.v2 import Protocol2
from secagg.wire.envelope import Subject, version_of

PROTOCOLS: dict[int, Protocol] = {1: Protocol1(), 2: Protocol2()}


def _version(key_holders: int | None) -> int:
    return 1 if key_holders is None else 2


def protocol_for(settings: Settings) -> Protocol:
    return PROTOCOLS[_version(settings.key_holders)]


def protocol_of(message: Bytes, *subjects: Subject) -> Protocol:
    return PROTOCOLS[version_of(message, PROTOCOLS, *subjects)]


def agreed_protocol(committee: Committee, message: Bytes, subject: Subject) -> Protocol:
    """A party's own settings choose its protocol, so that a peer cannot choose a weaker one."""
    own, found = _version(committee.size), version_of(message, PROTOCOLS, subject)
    if found != own:
        raise MessageError(
            "version",
            f"the round runs protocol {found}, and this party is set up for protocol {own}",
            option="key_holders",
            remedies=["agree on {key_holders}, which chooses protocol 2"],
        )
    return PROTOCOLS[own]
