"""Agreed keys, and the sealing of uploads and answers for the aggregator (spec §1).

An upload is sealed because key holders could decrypt one that they saw. The construction is X25519
between two single-use keys, HKDF-SHA256, and AES-256 in counter mode. The sender signs the sealed
bytes and the receiver verifies that first, so a second authenticator would add nothing. The sender
is part of the derivation, so another client that signs a copy of those bytes submits noise.
"""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from secagg._util.binary import Bytes
from secagg.errors import MessageError
from secagg.ring.params import Words


class SealingKey:
    """An X25519 key: the aggregator's or a key holder's for one round, or one upload's."""

    def __init__(self, entropy: bytes) -> None:
        self._key = X25519PrivateKey.from_private_bytes(entropy)
        self.public = self._key.public_key().public_bytes_raw()

    def _secret(self, peer: bytes) -> bytes:
        try:
            return self._key.exchange(X25519PublicKey.from_public_bytes(peer))
        except ValueError:  # [K1]
            raise MessageError("malformed", "the peer's sealing key is not valid") from None

    def require_valid(self, peer: bytes) -> None:
        """Raise if no key can be agreed with this public key."""
        self._secret(peer)

    def agree(self, peer: bytes, round_id: bytes, context: bytes, purpose: bytes) -> bytes:
        """Return K(purpose, context), which the owner of `peer` can derive too."""
        info = purpose + round_id + context + b"".join(sorted([self.public, peer]))
        return HKDF(SHA256(), 32, None, info).derive(self._secret(peer))


def apply_seal(key: bytes, index: int, data: Bytes, start: int = 0) -> Words:
    """Seal or unseal segment `index`, from its byte `start` on.

    The counter's upper half keeps the segments apart.
    """
    counter = index.to_bytes(8, "big") + (start // 16).to_bytes(8, "big")
    stream = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
    stream.update(bytes(start % 16))
    out = np.empty(len(data) // 8 + 2, np.uint64)  # update_into asks for a block to spare
    stream.update_into(data, out.view(np.uint8).data)
    return out[:-2]
