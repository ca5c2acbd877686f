"""Uploads are sealed to the aggregator, because key holders could decrypt one that they saw.

X25519 between two single-use keys, HKDF-SHA256, then AES-256 in counter mode. The client signs the
sealed bytes, which the aggregator verifies first, so a second authenticator would add nothing. The
sender is part of the derivation, so another client that signs a copy of them submits noise.
"""

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from secagg._util.binary import Bytes
from secagg.ring.params import Words
from secagg.errors import MessageError


class SealingKey:
    """One side's key: a server's for a round, or a client's for an upload."""

    def __init__(self, entropy: bytes) -> None:
        self._key = X25519PrivateKey.from_private_bytes(entropy)
        self.public = self._key.public_key().public_bytes_raw()

    def agree(
        self, peer: bytes, round_id: bytes, context: bytes, purpose: bytes = b"secagg upload 1"
    ) -> bytes:
        """A key for one purpose. An upload's `context` is its sender."""
        try:
            secret = self._key.exchange(X25519PublicKey.from_public_bytes(peer))
        except ValueError:
            raise MessageError("malformed", "the peer's sealing key is not valid") from None
        info = purpose + round_id + context + b"".join(sorted([self.public, peer]))
        return HKDF(SHA256(), 32, None, info).derive(secret)


def masked(key: bytes, index: int, data: Bytes) -> Words:
    """Seal or unseal segment `index`. The counter's upper half keeps the segments apart."""
    stream = Cipher(algorithms.AES(key), modes.CTR(index.to_bytes(8, "big") + bytes(8))).encryptor()
    out = np.empty(len(data) // 8 + 2, np.uint64)  # update_into asks for a block to spare
    stream.update_into(data, out.view(np.uint8).data)
    return out[:-2]
