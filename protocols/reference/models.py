"""Section 9: a whole model as the aggregator serves it, and its digests."""

import struct
from hashlib import sha256

from .fields import Reader, need
from .layout import read_layout, read_values, reference_digest
from .messages import is_signed
from .primitives import H


def context(layout, state=()):
    """`layout` is the layout's bytes, and `state` the segments of the server optimiser's state."""
    return H(H(layout) + H(b"".join(map(H, state))))


def read_model(aggregator, number, messages):
    """Return model `number`, its digest as a reference, and its layout. It may yet be false."""
    if len(messages[0]) == 37 and messages[0].startswith(b"SASL\1"):
        messages = messages[1:]  # the salt, which only a reader of the audit log needs
    need(not messages[0].startswith(b"SAMG"), "version", "§9")  # from before the extension hash
    model, stored, layout = read_payload(messages[1:] if number else messages)
    digest = reference_digest(stored, model)
    if number:
        magic, signature = messages[0][:5], messages[0][5:]
        statement = b"SAMD\1" + struct.pack("<Q", number) + digest + layout
        need(magic == b"SAMD\1" and is_signed(aggregator, signature, statement), "signature", "§9")
    return model, digest, layout


def read_payload(segments):
    """Return a payload's model, its stored tensors, and its layout's bytes."""
    bodies = [segment[93:] for segment in segments]
    digests = [sha256(body).digest() for body in bodies]
    name = sha256(b"".join(digests)).digest()
    for index, body in enumerate(bodies):
        fields = b"SASG\1" + name + struct.pack("<3Q", index, len(bodies), len(body))
        checksum = sha256(fields + digests[index]).digest()
        need(segments[index][:93] == fields + checksum, "malformed", "§9")
    r = Reader(b"".join(bodies))
    need((start := r.take(14)[:6]) in (b"SAPL\1\0", b"SAPL\2\0"), "malformed", "§9")
    stored = read_layout(r)
    layout = r.data[14 : r.at]
    if start[4] == 2:
        skip_nesting(r)
    return read_values(stored, r.data[r.at :]), stored, layout


def skip_nesting(r):
    if (form := r.choice(6)) < 3:
        return
    for _ in range(r.uint(4)):
        if form == 3:
            r.take(r.uint(4) if r.choice() else 8)
        skip_nesting(r)
