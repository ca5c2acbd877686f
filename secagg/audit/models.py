"""The federation's models, as the aggregator stores and serves them."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from blake3 import blake3

from secagg._util.binary import Reader, pack
from secagg.errors import MessageError
from secagg.federation.label import Label
from secagg.roles import Announcement, model_digest
from secagg.storage import migrations
from secagg.weights import Layout, Weights
from secagg.weights.weights import flat_of, from_segments, segments_of, weights_over
from secagg.wire.identity import Identity, is_signed, sign

_MAGIC, _VERSION = b"SAMD", 1
_SALTED = b"SASL\1"


def new_salt() -> bytes:
    """Return a message that goes before a sum's others, so only those who get the sum have it.

    Without it, a reader of the records could find a few whole numbers by guessing at their digest.
    """
    return _SALTED + os.urandom(32)


def salted(messages: Iterable[bytes]) -> tuple[list[bytes], Iterator[bytes]]:
    """Return a model's salt message in a list, which is empty if it has none, and the others."""
    first = list(islice(rest := iter(messages), 1))
    return (first, rest) if first and first[0][:-32] == _SALTED else ([], chain(first, rest))


def recorded_digest(model: Weights, salt: list[bytes]) -> str:
    """Return the digest by which the records name a model."""
    digest = model_digest(model)
    for message in salt:
        digest = blake3(digest, key=message[-32:]).digest()
    return digest.hex()


def _statement(number: int, model: Weights) -> bytes:
    return _MAGIC + pack("BQ", _VERSION, number) + model_digest(model) + model.layout.to_bytes()


def signed_model(identity: Identity, number: int, model: Weights) -> Iterator[bytes]:
    """Yield the messages of the whole model after round `number`."""
    yield _MAGIC + pack("B", _VERSION) + sign(identity, _statement(number, model))
    yield from segments_of(model)


def _payload(segments: Iterable[bytes]) -> Weights:
    """No digest covers a nesting, so one that would put a tensor in another's place is dropped."""
    model = from_segments(segments)
    if (layout := model.layout).tree is None or list(layout.tree.names()) == list(layout):
        return model
    flat = Layout(layout.values(), layout.container)
    return weights_over(flat_of(model, "the model").under(flat))


def read_model(messages: Iterable[bytes], aggregator: bytes, number: int) -> Weights:
    """Return the model after round `number`, if the aggregator has signed for it.

    The first model has no signature of its own: the checkpoint and the announcement name it. A
    signature does not show that a model is true. `secagg.net.site.lineage` makes sure of that.
    """
    if number == 0:
        return _payload(messages)
    _, rest = salted(messages)
    if (first := next(rest, b"")).startswith(_MAGIC):
        (reader := Reader(first, "the model")).preamble(_MAGIC, _VERSION)
        model = _payload(rest)
        if not is_signed(aggregator, bytes(reader.rest()), _statement(number, model)):
            raise MessageError("signature", f"the model is not signed as round {number}'s")
        return model
    if migrations.is_protocol_1(first):
        return migrations.protocol_1_model([first, *rest], aggregator, number)
    announcement = Announcement.verified(first, aggregator)
    Label.parse(announcement.proposal.label).require_round(number)
    return migrations.unhashed_result(rest, announcement)
