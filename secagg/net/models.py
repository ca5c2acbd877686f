"""The federation's model, as the aggregator stores and serves it."""

from secagg.errors import MessageError
from secagg.federation.file import Federation
from secagg.roles import Announced, Committee, read_announcement
from secagg.weights import Payload, Weights
from secagg.weights.weights import weights_over


def label_of(number: int) -> bytes:
    return b"round %d" % number


def announced_round(data: bytes, federation: Federation, number: int) -> Announced:
    key_holder, aggregator = federation.key_holder.identity, federation.aggregator.identity
    announced = read_announcement(data, Committee.of(key_holder), aggregator)
    if announced.charter.label != label_of(number):
        raise MessageError("wrong-round", f"the announcement is not round {number}'s")
    return announced


def read_model(messages: list[bytes], federation: Federation, number: int) -> Weights:
    """The model after round `number`, from its announcement and release, or the first model."""
    if number == 0:
        return Payload.from_segments(messages).weights
    announcement, *release = messages or [b""]
    return weights_over(announced_round(announcement, federation, number).result(release))
