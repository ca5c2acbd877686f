"""How the roles' bytes ride in Flower's records.

Every exchange is a `train` message, because Flower calls no mod for a type that has no handler.
"""

import re
from collections.abc import Iterable

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common.constant import ErrorCode

from secagg._util.binary import pack
from secagg.errors import MessageError
from secagg.federation import rulespec
from secagg.roles import Settings
from secagg.rules import Rule
from secagg.weights import Weights

CONTROL = "secagg"  # a ConfigRecord: the step, and small values
MESSAGES = "secagg.messages"  # an ArrayRecord
_STYPE = "secagg.message"  # not NumPy's, so a stock strategy fails loudly
REFUSED, INVALID_UPDATE = 1001, 1002  # error codes in replies, clear of Flower's own
UNDELIVERED = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
)
CUSTOM = "custom"  # the name of any rule that has no text


def carrying(messages: Iterable[bytes]) -> ArrayRecord:
    arrays = (Array("uint8", (len(message),), _STYPE, message) for message in messages)
    return ArrayRecord({f"{index:08}": array for index, array in enumerate(arrays)})


def carried(content: RecordDict, key: str = MESSAGES) -> list[bytes]:
    record = content.array_records.get(key)
    if not record or any(array.stype != _STYPE for array in record.values()):
        raise MessageError("plaintext", "the reply is not encrypted; give the ClientApp secagg_mod")
    return [record[name].data for name in sorted(record)]


def order(step: str, arrays_key: str) -> ConfigRecord:
    """The control record that asks a node for a step, on the model under `arrays_key`."""
    return ConfigRecord({"step": step, "arrays": arrays_key})


def control(content: RecordDict) -> ConfigRecord:
    return content.config_records.get(CONTROL) or ConfigRecord()


def bytes_in(record: ConfigRecord, key: str) -> bytes:
    if not isinstance(value := record.get(key), bytes):
        raise MessageError(
            "malformed", f"the message has no {key}; use SecureFedAvg with secagg_mod"
        )
    return value


def weights_of(record: ArrayRecord) -> Weights:
    try:
        arrays = {name: array.numpy() for name, array in record.items()}
    except (TypeError, ValueError, EOFError):
        raise MessageError("malformed", "an ArrayRecord holds something else than arrays") from None
    return Weights(arrays)


def listed(text: str) -> list[str]:
    """The entries of a setting, since Flower's settings hold no lists."""
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def name_of(rule: Rule) -> str:
    try:
        return rulespec.canonical(rule)
    except ValueError:
        return CUSTOM


def label(series: int, number: int, settings: Settings) -> bytes:
    """What the aggregator binds to a round. In protocol 2 it so signs for the rule's name."""
    if settings.key_holders is None:
        return b"flower round %d" % number
    return f"flower round {series}.{number}: {name_of(settings.rule)}".encode()


def read_label(label: bytes) -> tuple[str, str]:
    """Protocol 2's: the round's place in its run, and the rule."""
    if not (found := re.fullmatch(rb"flower round (\d{1,9}\.\d{1,9}): ([ -~]{1,200})", label)):
        raise MessageError("wrong-round", "the announcement is not a Flower round's")
    return found[1].decode(), found[2].decode()


def greeting(challenge: bytes, node_id: int) -> bytes:
    """What a node signs to show that an identity is its own."""
    return b"SAFL\1" + pack("Q", node_id) + challenge
