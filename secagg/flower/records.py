"""How the roles' messages travel in Flower's records.

A message's control record names the step: "hello", "train", "upload", "verify", "evaluate" or
"abort", or a key holder's "announce", "answer" or "metrics". All but "evaluate" are `train`
messages, because Flower calls no mod for a type that has no handler.
"""

from collections.abc import Iterable

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from flwr.common.constant import ErrorCode

from secagg._util.binary import pack
from secagg.errors import MessageError
from secagg.federation import rulespec
from secagg.rules import Rule
from secagg.weights import Weights, dtypes

CONTROL = "secagg"  # the key of the ConfigRecord with the step and other small values
MESSAGES = "secagg.messages"  # the key of the ArrayRecord with the roles' messages
_STYPE = "secagg.message"  # not NumPy's type, so that a stock strategy fails loudly
REFUSED, INVALID_UPDATE, OTHER_PLAN = 1001, 1002, 1003  # error codes, apart from Flower's own
UNDELIVERED = (
    ErrorCode.MESSAGE_UNAVAILABLE,
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
    ErrorCode.NODE_UNAVAILABLE,
)
CUSTOM = "custom"  # the name of any rule that cannot be written as text


def carrying(messages: Iterable[bytes]) -> ArrayRecord:
    arrays = (Array("uint8", (len(message),), _STYPE, message) for message in messages)
    return ArrayRecord({f"{index:08}": array for index, array in enumerate(arrays)})


def carried(content: RecordDict) -> list[bytes]:
    record = content.array_records.get(MESSAGES)
    if not record or any(array.stype != _STYPE for array in record.values()):
        raise MessageError("plaintext", "the reply is not encrypted; give the ClientApp secagg_mod")
    return [record[name].data for name in sorted(record)]


def control(content: RecordDict) -> ConfigRecord:
    return content.config_records.get(CONTROL) or ConfigRecord()


def bytes_in(record: ConfigRecord, key: str) -> bytes:
    if not isinstance(value := record.get(key), bytes):
        raise MessageError(
            "malformed", f"the message has no {key}; use SecureFedAvg with secagg_mod"
        )
    return value


def endorsements_in(record: ConfigRecord) -> list[bytes]:
    values = record.get("endorsements")
    return [x for x in values if isinstance(x, bytes)] if isinstance(values, list) else []


def _values(array: Array) -> dtypes.Array:
    """NumPy's file format, which Flower uses, stores bfloat16 as raw pairs of bytes."""
    values = array.numpy()
    is_raw = array.dtype == "bfloat16" and values.dtype == "V2"
    return values.view(dtypes.named("bfloat16")) if is_raw else values


def widened(record: ArrayRecord) -> ArrayRecord:
    """Return the arrays with 16-bit floats as float32, in which small changes can add up."""
    narrow = {name for name, array in record.items() if array.dtype in ("float16", "bfloat16")}
    wide = {name: Array(_values(record[name]).astype("f4")) for name in narrow}
    return ArrayRecord({**record, **wide}) if wide else record


def weights_of(record: ArrayRecord) -> Weights:
    try:
        arrays = {name: _values(array) for name, array in record.items()}
    except (TypeError, ValueError, EOFError):
        raise MessageError(
            "malformed", "an ArrayRecord holds something other than arrays"
        ) from None
    return Weights(arrays)


def listed(text: str) -> list[str]:
    """Split a value at its commas, since Flower's configuration cannot hold a list."""
    return [entry.strip() for entry in text.split(",") if entry.strip()]


def name_of(rule: Rule) -> str:
    try:
        return rulespec.canonical(rule)
    except ValueError:
        return CUSTOM


def greeting(challenge: bytes, node_id: int) -> bytes:
    """Return what a node signs to show that an identity is its own."""
    return b"SAFL\1" + pack("Q", node_id) + challenge
