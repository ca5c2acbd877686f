"""A `Cipher`'s keys, which SEAL generates, and the noise that makes a decryption safe to return."""

import math
import os
from hashlib import sha256
from typing import Any, NoReturn, Self

import numpy as np

from secagg._util.binary import Reader, raw
from secagg.ckks import seal
from secagg.errors import StorageError, UsageError
from secagg.ring import arithmetic, ntt, packing, samplers
from secagg.ring.params import NOISE, PRIMES, SPECIAL_PRIME, Floats, N, Residues
from secagg.ring.randomness import Stream

_KEY_MODULI = np.array([*PRIMES, SPECIAL_PRIME], np.uint32)
# `blur` adds fresh noise of four times a decryption's own, and rounds to a still coarser grid.
_RELEASE_NOISE = 2.0**10
_RELEASE_GRID = 2.0**13


class PublicKey:
    def __init__(self, residues: Residues) -> None:
        self.residues = residues  # [polynomial, 4 primes, N], transformed
        self.data = packing.pack(residues).tobytes()
        self.id = sha256(self.data).digest()

    @classmethod
    def read(cls, reader: Reader) -> Self:
        return cls(packing.read(reader, 1, _KEY_MODULI)[0])


class SecretKey:
    def __init__(self, seed: bytes, key: Any) -> None:
        self._seed, self._key = seed, key

    @classmethod
    def generate(cls) -> Self:
        seed = os.urandom(64)
        return cls(seed, seal.secret_from_seed(seed))

    def make_public(self) -> PublicKey:
        return PublicKey(seal.public_residues(self._key))

    def residues(self) -> Residues:
        return seal.read(self._key.data(), 4, N).astype(np.uint32)

    def decrypt(self, ciphertexts: Residues) -> Residues:
        """Return raw coefficients [row, prime, N], which must not leave secagg without `blur`."""
        return ntt.inverse(seal.decrypt(self._key, ciphertexts))

    def phases(self, ciphertexts: Residues) -> Floats:
        """Return the raw coefficients as numbers [row, N]."""
        return arithmetic.lift(self.decrypt(ciphertexts))

    def belongs_to(self, public: PublicKey) -> bool:
        """Return whether `public` decrypts to zero, within its error of at most 21."""
        return bool(np.abs(self.phases(public.residues[None, :, :3])).max() <= 21)

    def to_bytes(self) -> bytes:
        """Return the seed and the residues. The seed is for systems that cannot load residues."""
        return self._seed + raw(self.residues())

    @classmethod
    def read(cls, reader: Reader) -> Self:
        seed = reader.one("64s")
        residues = reader.array(np.uint32, 4 * N).reshape(4, -1)
        if (residues.max(axis=-1) >= _KEY_MODULI).any():
            raise reader.malformed("a residue is not below its prime")
        if seal.HAS_MEMFD:
            return cls(seed, seal.secret_from_residues(residues))
        key = cls(seed, seal.secret_from_seed(seed))
        if not np.array_equal(key.residues(), residues):
            raise StorageError(
                "the secret key was made on another platform, and SEAL cannot rebuild it on this "
                "one; load it on Linux or on that platform, or generate a new key here"
            )
        return key

    def __reduce__(self) -> NoReturn:
        raise UsageError("a secret key is never pickled")


def _grid(unit: float) -> float:
    """Return the grid's spacing. It is a power of two, so that round numbers come back exactly."""
    return 2.0 ** math.ceil(math.log2(_RELEASE_GRID * unit) - 1e-9)


def blur(values: Floats, unit: float) -> Floats:
    """Hide raw decryptions' noise, of deviation 240·`unit` at most, which would reveal the key."""
    grid = _grid(unit)
    noise = samplers.normal(Stream(), values.size, _RELEASE_NOISE).reshape(values.shape)
    blurred: Floats = np.rint((values + noise * unit) / grid) * grid + 0.0  # -0.0 would leak a bit
    return blurred


def blur_error(unit: float) -> float:
    """Return a bound on a blurred value's error, which fails with probability 5e-16."""
    return _grid(unit) / 2 + 8.1 * math.hypot(_RELEASE_NOISE, 1.05 * NOISE) * unit
