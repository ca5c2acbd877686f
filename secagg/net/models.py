"""The federation's model, as the aggregator stores and serves it."""

from secagg.errors import MessageError
from secagg.roles import parties_of, read_announcement
from secagg.weights import Payload, Weights
from secagg.weights.weights import weights_over


def require_number(label: bytes, number: int) -> None:
    """See `Federation.label`."""
    if label.partition(b":")[0] != b"round %d" % number:
        raise MessageError("wrong-round", f"the announcement is not round {number}'s")


def read_model(messages: list[bytes], aggregator: bytes, number: int) -> tuple[Weights, bytes]:
    """The model after round `number`, from its announcement and release, and who has signed it.

    That is the round's key holder in protocol 1, and the aggregator in protocol 2. The first model
    is signed by nobody.
    """
    if number == 0:
        return Payload.from_segments(messages).weights, b""
    announcement, *release = messages or [b""]
    committee = parties_of(announcement).committee  # the file may name another by now
    announced = read_announcement(announcement, committee, aggregator)
    require_number(announced.charter.label, number)
    signer = committee.keywords.get("key_holder", aggregator)
    return weights_over(announced.result(release).values), signer
