"""The key check: three ciphertexts of nearly zero that end a linear upload (spec §4 and §7).

Only the true sum of the keys decrypts their sum to small numbers. They are not quite zero, because
their secret values are what hides the update in the upload's hash from whoever has the key.
"""

import numpy as np

from secagg.protocol.messages.framing import digest_of
from secagg.protocol.sizes import CHECK_CIPHERTEXTS
from secagg.ring import randomness
from secagg.ring.params import N, Residues, Words
from secagg.ring.randomness import Stream
from secagg.ring.rounded import Rounded
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key
from secagg.weights.ranges import peak_of

_REACH = 4  # the values are whole steps, from −4 to 3


def public(rounded: Rounded, round_id: bytes) -> Uniform:
    return Uniform(digest_of("check", round_id), rounded.primes)


def encrypted(rounded: Rounded, round_id: bytes, key: Key) -> tuple[Words, Residues]:
    """Return a client's ciphertexts, and their part of its hash."""
    coins = (
        randomness.words(CHECK_CIPHERTEXTS * N // 8).view(np.uint8).reshape(CHECK_CIPHERTEXTS, N)
    )
    values = (coins % (2 * _REACH)).astype(np.float64) - _REACH
    out = np.empty(CHECK_CIPHERTEXTS * rounded.words, np.uint64)
    return out, rounded.encrypt(key, public(rounded, round_id), Stream(), values, 1.0, out)


def hash_if_opened(
    rounded: Rounded, round_id: bytes, key: Key, sums: Words, clients: int
) -> Residues | None:
    """Return the hash of these clients' summed ciphertexts, if `key` is the sum of their keys."""
    steps, hashed = rounded.decrypt(key, public(rounded, round_id), sums)
    return hashed if peak_of(steps) <= (_REACH + rounded.rounding) * clients else None  # [D5]
