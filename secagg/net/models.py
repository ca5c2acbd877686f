"""The federation's model, as the aggregator stores and serves it."""

from secagg.errors import MessageError
from secagg.federation.file import Federation
from secagg.weights import Payload, Weights
from secagg.weights.weights import boxed
from secagg.wire.envelope import Series, Subject
from secagg.wire.release import Release
from secagg.wire.terms import Announcement


def label_of(number: int) -> bytes:
    return b"round %d" % number


def open_announcement(data: bytes, federation: Federation, number: int) -> Announcement:
    announced = Announcement.open(
        data, federation.key_holder.identity, federation.aggregator.identity
    )
    if announced.proposal.label != label_of(number):
        raise MessageError("wrong-round", f"the announcement is not round {number}'s")
    return announced


def read_model(messages: list[bytes], federation: Federation, number: int) -> Weights:
    """The model after round `number`, from its announcement and release, or the first model."""
    if number == 0:
        return Payload.from_segments(messages).weights
    announced = open_announcement(b"".join(messages[:1]), federation, number)
    series = Series(
        messages[1:], federation.key_holder.identity, announced.round_id, Subject.RELEASE
    )
    return boxed(Release.read(series, announced.proposal.terms.layout).values)
