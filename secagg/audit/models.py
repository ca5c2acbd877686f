"""The federation's models, as the aggregator stores and serves them."""

from secagg._util.binary import Reader, pack
from secagg.errors import MessageError
from secagg.federation.label import Label
from secagg.roles import Announcement, Release, model_digest
from secagg.storage import migrations
from secagg.weights import Payload, Weights
from secagg.weights.weights import weights_over
from secagg.wire.identity import Identity, is_signed, sign

_MAGIC, _VERSION = b"SAMD", 1


def _statement(number: int, model: Weights) -> bytes:
    return _MAGIC + pack("BQ", _VERSION, number) + model_digest(model) + model.layout.to_bytes()


def signed_model(identity: Identity, number: int, model: Weights) -> list[bytes]:
    """Return the messages of a model that is restored, or comes from a server optimiser."""
    header = _MAGIC + pack("B", _VERSION) + sign(identity, _statement(number, model))
    return [header, *Payload(model).to_segments()]


def read_model(messages: list[bytes], aggregator: bytes, number: int) -> Weights:
    """Return the model after round `number`, if the aggregator has signed for it.

    The first model has no signature of its own: the checkpoint and the announcement name it.
    """
    if number == 0:
        return Payload.from_segments(messages).weights
    first, *rest = messages or [b""]
    if first.startswith(_MAGIC):
        (reader := Reader(first, "the model")).preamble(_MAGIC, _VERSION)
        model = Payload.from_segments(rest).weights
        if not is_signed(aggregator, bytes(reader.rest()), _statement(number, model)):
            raise MessageError("signature", f"the model is not signed as round {number}'s")
        return model
    if migrations.is_protocol_1(first):
        return migrations.protocol_1_model(messages, aggregator, number)
    announcement = Announcement.verified(first, aggregator)
    Label.parse(announcement.proposal.label).require_round(number)
    return weights_over(Release.verified(rest, announcement).values)
