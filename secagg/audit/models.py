"""The federation's models, as the aggregator stores and serves them."""

from secagg._util.binary import Reader, pack
from secagg.errors import MessageError
from secagg.roles import model_digest, parties_of, read_announcement
from secagg.weights import Payload, Weights
from secagg.weights.weights import weights_over
from secagg.wire.identity import Identity, is_signed, sign

_MAGIC, _VERSION = b"SAMD", 1


def require_number(label: bytes, number: int) -> None:
    """See `Federation.label`."""
    if label.partition(b":")[0] != b"round %d" % number:
        raise MessageError("wrong-round", f"the announcement is not round {number}'s")


def _statement(number: int, model: Weights) -> bytes:
    return _MAGIC + pack("BQ", _VERSION, number) + model_digest(model) + model.layout.to_bytes()


def signed_model(identity: Identity, number: int, model: Weights) -> list[bytes]:
    """For a model that is no round's release: a server optimiser's, or one that is restored."""
    head = _MAGIC + pack("B", _VERSION) + sign(identity, _statement(number, model))
    return [head, *Payload(model).to_segments()]


def read_model(messages: list[bytes], aggregator: bytes, number: int) -> tuple[Weights, bytes]:
    """The model after round `number`, and who has signed it.

    That is the round's key holder in protocol 1, and the aggregator in protocol 2. The first model
    is signed by nobody.
    """
    if number == 0:
        return Payload.from_segments(messages).weights, b""
    head, *rest = messages or [b""]
    if head.startswith(_MAGIC):
        (reader := Reader(head, "the model")).preamble(_MAGIC, _VERSION)
        model = Payload.from_segments(rest).weights
        if not is_signed(aggregator, bytes(reader.rest()), _statement(number, model)):
            raise MessageError("signature", f"the model is not signed as round {number}'s")
        return model, aggregator
    committee = parties_of(head).committee  # the file may name another by now
    announced = read_announcement(head, committee, aggregator)
    require_number(announced.charter.label, number)
    signer = committee.keywords.get("key_holder", aggregator)
    return weights_over(announced.result(rest).values), signer
