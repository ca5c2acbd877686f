"""`Cipher`: one key that all parties share. An aggregator may hold its public part."""

import math
from typing import Any, Self

import numpy as np

from secagg._util import files, keywrap
from secagg._util.binary import Reader, pack
from secagg._util.checks import positive
from secagg._util.files import PathLike
from secagg._util.keywrap import Passphrase
from secagg._util.pool import each, thread_count
from secagg.ckks.engines import DEFAULT_ENGINE, checked_engine, encryptor_of
from secagg.ckks.keys import PublicKey, SecretKey, blur, blur_error
from secagg.ckks.vector import FRESH_BITS, Vector
from secagg.errors import UsageError
from secagg.ring import arithmetic
from secagg.ring.params import BATCH, Floats, N, ciphertexts_for, padded

_MAGIC = b"SACK"
_ENGINES = ("seal", "native")  # key files store an index into this, so only append
_BOUNDS = (2.0**-20, 2.0**30)
# Parameters are *narrow* values. Statistics and integers are *wide*: they may be this much larger,
# and are encrypted twice. One copy has full precision and wraps around the modulus. The other is
# this much coarser, and tells how often the first wrapped. Both survive linear arithmetic.
_WIDENING = 2.0**30


def ciphertext_count(narrow: int, wide: int) -> int:
    return ciphertexts_for(narrow) + 2 * ciphertexts_for(wide)


class Cipher:
    """A CKKS key for `Weights.encrypted` and `Weights.decrypted`. Make one with `generate`."""

    def __init__(
        self,
        key: PublicKey,
        secret: SecretKey | None,
        bound: float,
        engine: str,
        threads: int | None,
    ) -> None:
        checked_engine(engine)
        thread_count(threads)
        self._key, self._secret, self._engine, self._threads = key, secret, engine, threads
        self._bound = positive("bound", bound, *_BOUNDS)

    @classmethod
    def generate(
        cls, *, bound: float = 4096.0, engine: str = DEFAULT_ENGINE, threads: int | None = None
    ) -> Self:
        """Return a new key for parameters within ±`bound`. Their error is about `bound` × 1e-11."""
        secret = SecretKey.generate()
        return cls(secret.make_public(), secret, bound, engine, threads)

    def public(self) -> Self:
        """Return the public part, which can encrypt but not decrypt."""
        return type(self)(self._key, None, self._bound, self._engine, self._threads)

    @property
    def can_decrypt(self) -> bool:
        """Whether this cipher holds the secret key."""
        return self._secret is not None

    @property
    def bound(self) -> float:
        """The largest magnitude that a parameter may have when it is encrypted."""
        return self._bound

    @property
    def key_id(self) -> bytes:
        """The public key's SHA-256 digest."""
        return self._key.id

    def to_bytes(self, passphrase: Passphrase = None) -> bytes:
        """Serialise the key to send it. A secret key needs a `passphrase`, which encrypts it."""
        if self.can_decrypt and passphrase is None:
            raise UsageError(
                "a secret key travels sealed; pass passphrase=, or send public()",
                option="passphrase",
            )
        return self._wrapped(passphrase)

    @classmethod
    def from_bytes(cls, data: bytes, passphrase: Passphrase = None) -> Self:
        """Return the cipher that `to_bytes` serialised."""
        return cls._read(keywrap.unwrap(_MAGIC, data, passphrase, "the cipher"))

    @classmethod
    def _read(cls, reader: Reader) -> Self:
        bound, engine, key = reader.one("d"), reader.choice(_ENGINES), PublicKey.read(reader)
        secret = SecretKey.read(reader) if reader.flag() else None
        reader.end()
        if not _BOUNDS[0] <= bound <= _BOUNDS[1]:
            raise reader.malformed("its bound is out of range")
        if secret and not secret.belongs_to(key):
            raise reader.malformed("its secret key does not belong to its public key")
        return cls(key, secret, bound, engine, None)

    def save(self, path: PathLike, passphrase: Passphrase = None) -> None:
        """Write the key to a new file. Only its owner can read a file with a secret key."""
        files.create(path, self._wrapped(passphrase), private=self.can_decrypt)

    @classmethod
    def load(cls, path: PathLike, passphrase: Passphrase = None) -> Self:
        """Return the cipher that `save` wrote to `path`."""
        data, what = files.read(path, limit=files.SMALL), f"the cipher in {path}"
        cipher = cls._read(keywrap.unwrap(_MAGIC, data, passphrase, what, keywrap.FILE_REMEDY))
        if cipher.can_decrypt and passphrase is None:
            files.require_private(path)
        return cipher

    def __repr__(self) -> str:
        part = "secret" if self.can_decrypt else "public"
        return f"<Cipher {self.key_id.hex()[:8]}, {part}, bound {self.bound:g}, {self._engine}>"

    def __reduce__(self) -> tuple[Any, ...]:
        if self.can_decrypt:
            raise UsageError("a secret key is never pickled; pickle public(), or use save()")
        return type(self).from_bytes, (self.to_bytes(),)

    def __deepcopy__(self, memo: object = None) -> Self:
        return self  # a cipher is immutable

    __copy__ = __deepcopy__

    def _wrapped(self, passphrase: Passphrase) -> bytes:
        secret = self._secret.to_bytes() if self._secret else b""
        body = pack("dB", self._bound, _ENGINES.index(self._engine)) + self._key.data
        return keywrap.wrap(_MAGIC, body + pack("?", self.can_decrypt) + secret, passphrase)

    @property
    def _wide_bound(self) -> float:
        return self._bound * _WIDENING

    def _encrypt(self, narrow: Floats, wide: Floats) -> Vector:
        """Encrypt values that the caller has checked against `bound` and `_wide_bound`."""
        unit = 2.0 ** (math.ceil(math.log2(self._bound)) - FRESH_BITS)
        rows = np.concatenate([padded(narrow), padded(wide) / _WIDENING, padded(wide)])
        engine = encryptor_of(self._engine, self._key.residues)
        out = np.empty((len(rows), 2, 3, N), np.uint32)

        def encrypt(start: int) -> None:
            batch = slice(start, start + BATCH)
            out[batch] = engine.encrypt(arithmetic.residues(np.rint(rows[batch] / unit)))

        each(encrypt, range(0, len(rows), BATCH), thread_count(self._threads))
        return Vector(self.key_id, out, unit, cipher=self.public())

    def _decrypt(self, vector: Vector, narrow: int, wide: int) -> tuple[Floats, Floats, float]:
        """Return the narrow values, the wide values, and a bound on the error of both."""
        if (secret := self._secret) is None:
            raise UsageError("this cipher is public and cannot decrypt; use the one that made it")
        if vector.gain == 0:
            return np.zeros(narrow), np.zeros(wide), 0.0
        noise = vector.gain * abs(vector.unit)
        first, coarse, fine = np.split(
            vector.ciphertexts, np.cumsum([ciphertexts_for(narrow), ciphertexts_for(wide)])
        )
        values, wide_values = np.empty((len(first), N)), np.empty((len(fine), N))

        def decrypt(start: int) -> None:
            batch = slice(start, start + BATCH)
            values[batch] = blur(secret.phases(first[batch]) * vector.unit, noise)

        each(decrypt, range(0, len(first), BATCH), thread_count(self._threads))
        for batch in (slice(start, start + BATCH) for start in range(0, len(fine), BATCH)):
            # Blur the estimate too, or the rounding of the sum below would reveal its noise.
            estimate = blur(secret.phases(coarse[batch]), vector.gain) * _WIDENING
            wrapped = secret.decrypt(fine[batch])
            rest = arithmetic.combine(wrapped, arithmetic.residues(estimate), 1, -1)
            wide_values[batch] = blur((estimate + arithmetic.lift(rest)) * vector.unit, noise)
        return values.reshape(-1)[:narrow], wide_values.reshape(-1)[:wide], blur_error(noise)
