"""A client's keys on their way to the key holders: dealt, boxed, and vouched for by a ticket."""

import os
from dataclasses import dataclass
from typing import Self

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secagg._util.binary import Bytes, Reader, raw
from secagg.ring import packing
from secagg.ring import samplers
from secagg.ring import shamir
from secagg.ring.params import MODULI, Residues
from secagg.ring.randomness import Stream
from secagg.errors import MessageError
from secagg.protocol.messages.framing import ENVELOPE, UPLOAD_FIELDS
from secagg.protocol.messages.opening import Opened
from secagg.protocol.sizes import SEED, Secrets
from secagg.wire.envelope import OVERHEAD, Message, Subject
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey

PROBE_NOISE = 2.0**37.5
_TAG = 16  # bytes
_NONCE = bytes(12)  # each box has a key of its own


def deal(secrets: Secrets, holders: int, colluding: int) -> tuple[Residues, list[bytes]]:
    """Fresh keys, end to end as [polynomial, prime, N], and each holder's share as bytes."""
    seeds = [os.urandom(SEED) for _ in range(colluding + 1)]
    shape = secrets.polynomials, secrets.primes
    known = {h: samplers.uniform(seed, *shape) for h, seed in enumerate(seeds)}
    others = (shamir.interpolated(known, h) for h in range(len(seeds), holders))
    shares = [*seeds, *(packing.pack(share).tobytes() for share in others)]
    if secrets.scalars:
        noise = _deal_noise(secrets, holders, colluding)
        shares = [share + raw(own) for share, own in zip(shares, noise, strict=True)]
    return shamir.interpolated(known, shamir.SECRET), shares


def _deal_noise(secrets: Secrets, holders: int, colluding: int) -> list[Residues]:
    """The aggregator knows the probes' directions, so their noise must come from the client."""
    noise = samplers.normal(Stream(), secrets.keys * secrets.scalars, PROBE_NOISE).astype(np.int64)
    known = {
        shamir.SECRET: (noise.reshape(secrets.keys, 1, -1) % MODULI[:, None]).astype(np.uint32)
    }
    for h in range(colluding):
        known[h] = samplers.uniform(os.urandom(SEED), secrets.keys, 3)[..., : secrets.scalars]
    return [shamir.interpolated(known, h) for h in range(holders)]


def expanded(share: bytes, secrets: Secrets, seeded: bool) -> tuple[Residues, Residues]:
    """A share of the right size, as `deal` has the keys, and scalars [key, prime, scalar]."""
    reader, shape = Reader(share, "a share"), (secrets.polynomials, secrets.primes)
    if seeded:
        keys = samplers.uniform(reader.one(f"{SEED}s"), *shape)
    else:
        keys = packing.read_any(reader, *shape)
    scalars = np.frombuffer(reader.rest(), np.uint32)
    scalars = scalars.reshape(secrets.keys, secrets.primes, secrets.scalars)
    return keys, scalars % MODULI[: secrets.primes, None]


def _cipher(own: SealingKey, peer: bytes, round_id: bytes, context: bytes) -> AESGCM:
    """`context` is the sender, the degree, the attempt and the holder: a box serves no others."""
    return AESGCM(own.agree(peer, round_id, context, b"secagg share 2"))


@dataclass(frozen=True, repr=False)
class Ticket:
    """A client's signed word on its degree, its attempt and the digest of each holder's box."""

    message: Message
    degree: int
    attempt: int
    boxes: tuple[bytes, ...]

    @classmethod
    def verified(cls, message: Message, opened: Opened) -> Self:
        reader = message.verify(message.sender, opened.round_id).reader()
        degree, attempt, *boxes = reader.unpack("QI" + "32s" * len(opened.offers))
        reader.end()
        return cls(message, degree, attempt, tuple(boxes))

    def open(self, opened: Opened, place: int, key: SealingKey, box: Bytes) -> bytes:
        proposal, sender = opened.proposal, self.message.sender
        size = proposal.secrets.share_bytes(place, proposal.colluding) + _TAG
        if len(box) != size or ENVELOPE.digest(box) != self.boxes[place]:
            raise MessageError("malformed", "the box is not the one that the client signed")
        context = sender + UPLOAD_FIELDS.pack(self.degree, self.attempt) + opened.holders[place]
        try:
            cipher = _cipher(key, self.message.series, opened.round_id, context)
            return cipher.decrypt(_NONCE, box, None)
        except InvalidTag:
            raise MessageError("malformed", "the box does not open") from None


@dataclass(frozen=True)
class Parcel:
    """An upload's last segment: the ticket, then each holder's box, in whole words."""

    secrets: Secrets
    holders: int
    colluding: int

    @classmethod
    def of(cls, opened: Opened) -> Self:
        return cls(opened.proposal.secrets, len(opened.offers), opened.proposal.colluding)

    @property
    def _sizes(self) -> list[int]:
        boxes = (self.secrets.share_bytes(h, self.colluding) + _TAG for h in range(self.holders))
        return [OVERHEAD + UPLOAD_FIELDS.size + 32 * self.holders, *boxes]

    @property
    def words(self) -> int:
        return -(-sum(self._sizes) // 8)

    def split(self, data: Bytes) -> tuple[memoryview, list[memoryview]]:
        reader = Reader(data, "the key shares")
        ticket, *boxes = (reader.take(size) for size in self._sizes)
        return ticket, boxes

    def joined(self, ticket: bytes, boxes: list[bytes]) -> bytes:
        return b"".join([ticket, *boxes]).ljust(8 * self.words, b"\0")


def boxed(
    identity: Identity, opened: Opened, sealing: SealingKey, fields: bytes, shares: list[bytes]
) -> bytes:
    """The parcel for these shares. `fields` are the upload's degree and attempt."""
    boxes = []
    for offer, share in zip(opened.offers, shares, strict=True):
        cipher = _cipher(
            sealing, offer.key, opened.round_id, identity.public + fields + offer.holder
        )
        boxes.append(cipher.encrypt(_NONCE, share, None))
    body = fields, *map(ENVELOPE.digest, boxes)
    ticket = ENVELOPE.signed(
        identity, Subject.TICKET, opened.round_id, *body, series=sealing.public
    )
    return Parcel.of(opened).joined(ticket, boxes)
