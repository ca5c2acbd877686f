"""A client's keys on their way to the key holders (spec §5).

The client splits its keys into Shamir shares and encrypts each share for its holder. It signs a
commitment to the encrypted shares, so that the aggregator, which forwards them, cannot swap them.
The commitment also covers the hash of the upload, by which anyone can verify a sum that has it.
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from secagg._util.binary import Bytes, Reader, raw
from secagg.errors import MessageError
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.framing import UPLOAD_FIELDS, digest_of
from secagg.protocol.sizes import CHECK_CIPHERTEXTS, SEED, SecretShape
from secagg.ring import packing, samplers, shamir
from secagg.ring.params import MODULI, Residues
from secagg.ring.randomness import Stream
from secagg.wire.envelope import OVERHEAD, Message, Subject, digest, signed
from secagg.wire.identity import Identity
from secagg.wire.sealing import SealingKey

PROBE_NOISE = 2.0**37.5  # its deviation
_TAG = 16  # bytes of AES-GCM's tag
_NONCE = bytes(12)  # each share is encrypted under a key of its own
Share = tuple[Residues, Residues]  # of the keys [polynomial, prime, N], and of the probes' noise


def deal(secrets: SecretShape, holders: int, colluding: int) -> tuple[Residues, list[bytes]]:
    """Return fresh keys, end to end as [polynomial, prime, N], and each holder's share.

    The first c + 1 shares are expanded from random seeds. They fix a polynomial of degree c, whose
    value at 0 is the key and whose other values are the remaining shares.
    """
    seeds = [os.urandom(SEED) for _ in range(colluding + 1)]
    shape = secrets.polynomials, secrets.primes
    known = {h: samplers.uniform(seed, *shape) for h, seed in enumerate(seeds)}
    others = (shamir.interpolated(known, h) for h in range(len(seeds), holders))
    shares = [*seeds, *(packing.pack(share).tobytes() for share in others)]
    if secrets.scalars:
        noise = _deal_noise(secrets, holders, colluding)
        shares = [share + raw(own) for share, own in zip(shares, noise, strict=True)]
    return shamir.interpolated(known, shamir.SECRET), shares


def _deal_noise(secrets: SecretShape, holders: int, colluding: int) -> list[Residues]:
    """Share the probes' noise. The client draws it, since the aggregator knows the directions."""
    noise = samplers.normal(Stream(), secrets.keys * secrets.scalars, PROBE_NOISE).astype(np.int64)
    residues = noise.reshape(secrets.keys, 1, -1) % MODULI[:, None]
    known = {shamir.SECRET: residues.astype(np.uint32)}
    for h in range(colluding):
        known[h] = samplers.uniform(os.urandom(SEED), secrets.keys, 3)[..., : secrets.scalars]
    return [shamir.interpolated(known, h) for h in range(holders)]


def expanded(share: bytes, secrets: SecretShape, is_seed: bool) -> Share:
    """Decode a share of the right size. The noise has the shape [key, prime, probe]."""
    reader, shape = Reader(share, "a share"), (secrets.polynomials, secrets.primes)
    if is_seed:
        keys = samplers.uniform(reader.one(f"{SEED}s"), *shape)
    else:
        keys = packing.read_any(reader, *shape)
    scalars = np.frombuffer(reader.rest(), np.uint32)
    scalars = scalars.reshape(secrets.keys, secrets.primes, secrets.scalars)
    return keys, scalars % MODULI[: secrets.primes, None]


def _cipher(own: SealingKey, peer: bytes, round_id: bytes, context: bytes) -> AESGCM:
    """`context` is the client, its sample count, its attempt and the holder, which binds all."""
    return AESGCM(own.agree(peer, round_id, context, b"secagg share 2"))


def projection_digest(projections: Iterable[Residues]) -> bytes:
    """Return the digest that a client signs of its u, which is [rank, prime, N] for each key."""
    return digest_of("projection", *(raw(packing.pack(u)) for u in projections))


def hash_digest(packed: Bytes) -> bytes:
    """Return the digest by which a client signs its upload's hash."""
    return digest_of("hash", packed)


@dataclass(frozen=True, repr=False)
class ShareCommitment:
    """A client's signature on its sample count, its attempt, its encrypted shares and its hash."""

    message: Message
    degree: int
    attempt: int
    digests: tuple[bytes, ...]  # of the encrypted shares, by holder index
    projection: bytes  # the digest of u, or no bytes in a linear round
    hashed: bytes  # the digest of the upload's hash

    @classmethod
    def verified(cls, message: Message, opening: Opening) -> Self:
        reader = message.verify(message.sender, opening.round_id).reader()
        degree, attempt, *digests = reader.unpack("QI" + "32s" * len(opening.offers))
        projection = bytes(reader.take(opening.proposal.secrets.projection_bytes))
        hashed = reader.one("32s")
        reader.end()
        return cls(message, degree, attempt, tuple(digests), projection, hashed)

    def open(self, opening: Opening, holder: int, key: SealingKey, encrypted: Bytes) -> bytes:
        """Decrypt this holder's share, if it is the one that the client committed to ([H5])."""
        size = opening.proposal.secrets.share_bytes(holder, opening.colluding) + _TAG
        if len(encrypted) != size or digest(encrypted) != self.digests[holder]:
            raise MessageError("malformed", "the share is not the one that the client signed")
        fields = UPLOAD_FIELDS.pack(self.degree, self.attempt)
        context = self.message.sender + fields + opening.holders[holder]
        try:
            cipher = _cipher(key, self.message.series, opening.round_id, context)
            return cipher.decrypt(_NONCE, encrypted, None)
        except InvalidTag:
            raise MessageError("malformed", "the share does not decrypt") from None


class Bundled(NamedTuple):
    """What an upload's last segment has."""

    commitment: Bytes
    encrypted: list[Bytes]  # the shares, by holder index
    key_check: Bytes  # its ciphertexts, or no bytes in a robust round
    hashed: Bytes  # the upload's hash, packed


@dataclass(frozen=True)
class ShareBundle:
    """The format of an upload's last segment."""

    secrets: SecretShape
    holders: int
    colluding: int

    @classmethod
    def of(cls, opening: Opening) -> Self:
        return cls(opening.proposal.secrets, len(opening.offers), opening.colluding)

    @property
    def commitment_bytes(self) -> int:
        digests = 32 * (self.holders + 1) + self.secrets.projection_bytes
        return OVERHEAD + UPLOAD_FIELDS.size + digests

    @property
    def _sizes(self) -> list[int]:
        shares = (self.secrets.share_bytes(h, self.colluding) + _TAG for h in range(self.holders))
        check = self.secrets.key_check
        words = CHECK_CIPHERTEXTS * check.words if check else 0, self.secrets.hash_words
        return [self.commitment_bytes, *shares, *(8 * count for count in words)]

    @property
    def words(self) -> int:
        return -(-sum(self._sizes) // 8)

    def split(self, data: Bytes) -> Bundled:
        reader = Reader(data, "the key shares")
        commitment, *encrypted, key_check, hashed = (reader.take(size) for size in self._sizes)
        return Bundled(commitment, list(encrypted), key_check, hashed)

    def joined(self, parts: Bundled) -> bytes:
        fields = [parts.commitment, *parts.encrypted, parts.key_check, parts.hashed]
        return b"".join(fields).ljust(8 * self.words, b"\0")


def bundled(
    identity: Identity,
    opening: Opening,
    sealing: SealingKey,
    fields: bytes,
    shares: list[bytes],
    key_check: Bytes,
    hashed: Residues,
) -> bytes:
    """Return the share bundle of an upload. `fields` are its packed sample count and attempt."""
    round_id, encrypted = opening.round_id, list[Bytes]()
    for offer, share in zip(opening.offers, shares, strict=True):
        cipher = _cipher(sealing, offer.key, round_id, identity.public + fields + offer.holder)
        encrypted.append(cipher.encrypt(_NONCE, share, None))
    packed, is_robust = raw(packing.pack(hashed)), opening.proposal.secrets.projection_bytes
    projection = projection_digest(hashed[:, :-1]) if is_robust else b""
    body = fields, *map(digest, encrypted), projection, hash_digest(packed)
    commitment = signed(identity, Subject.COMMITMENT, round_id, *body, series=sealing.public)
    return ShareBundle.of(opening).joined(Bundled(commitment, encrypted, key_check, packed))
