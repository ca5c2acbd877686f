"""How the roles' bytes ride in Flower's records.

Every exchange is a `train` message, because Flower calls no mod for a type that has no handler.
"""

from collections.abc import Iterable

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from secagg._util.binary import pack
from secagg.errors import MessageError
from secagg.weights import Weights

CONTROL = "secagg"  # a ConfigRecord: the step, and small values
MESSAGES = "secagg.messages"  # an ArrayRecord
_STYPE = "secagg.message"  # not NumPy's, so a stock strategy fails loudly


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


def record_of(weights: Weights) -> ArrayRecord:
    return ArrayRecord({name: Array(values) for name, values in weights.items()})


def greeting(challenge: bytes, node_id: int) -> bytes:
    """What a node signs to show that an identity is its own."""
    return b"SAFL\1" + pack("Q", node_id) + challenge
