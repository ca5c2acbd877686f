"""A model that an earlier release stored as an announcement and a release of protocol 1.

`read_model` passes such a model to its reader in `secagg.storage.migrations`.
"""

from hashlib import sha256

import secagg
from parsers.common import MODEL, ROSTER, SERVER, target
from secagg._util.binary import Reader, blob, pack
from secagg.audit.models import read_model
from secagg.wire.identity import sign

HOLDER, ZERO, WEIGHTS = secagg.Identity.generate(), bytes(32), secagg.Weights(MODEL)


def signed(identity, subject, body, round_id=ZERO, series=ZERO, index=0):
    """Return a message in protocol 1's envelope, and its digest."""
    header = b"SAMG\1" + pack(
        "B32s32s32sIQ", subject, round_id, identity.public, series, index, len(body)
    )
    statement = header + sha256(body).digest()
    return header + body + sign(identity, statement), sha256(statement).digest()


def stored(proposal, values):
    """Return the messages of a stored model. The reader skips the public key, so there is none."""
    announcement, round_id = signed(HOLDER, 1, blob(signed(SERVER, 0, proposal)[0]))
    head, series = signed(HOLDER, 6, pack("d", 0.0), round_id)
    return [announcement, head, signed(HOLDER, 6, values, round_id, series, 1)[0]]


PARAMETERS = pack("BdII???BII3Q", 0, 64.0, 2, 2, False, False, False, 0, 0, 3, 1, 1, 1)
PROPOSAL = b"".join(
    [HOLDER.public, ZERO * 3, blob(b"round 3"), PARAMETERS, WEIGHTS.layout.to_bytes(), *ROSTER]
)
VALUES = WEIGHTS._flat().buffer.tobytes()


@target(blob(PROPOSAL) + VALUES)
def migrated_model(data):
    """The input is the proposal's body as a blob, and then the values. They are signed afresh."""
    reader = Reader(data, "it")
    proposal, values = bytes(reader.blob()), bytes(reader.rest())
    model = read_model(stored(proposal, values), SERVER.public, 3)
    assert model.layout.to_bytes() in proposal
    assert model._flat().buffer.tobytes() == values
    assert len(values) == sum(x.size * x.dtype.itemsize for x in model.layout.stored)


MESSAGES = b"".join(map(blob, stored(PROPOSAL, VALUES)))


@target(MESSAGES)
def migrated_messages(data):
    """The input is the stored messages as blobs. Every byte of them is signed."""
    reader, messages = Reader(data, "it"), []
    while reader._rest:
        messages.append(bytes(reader.blob()))
    read_model(messages, SERVER.public, 3)
    assert data == MESSAGES
