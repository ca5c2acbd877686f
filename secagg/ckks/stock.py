"""`TenSEALCipher`, which encrypts `Weights` as TenSEAL's ordinary `CKKSVector`s."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import Any, Self

import numpy as np
import tenseal as ts

from secagg._util.binary import Bytes, Reader, pack, raw
from secagg._util.checks import positive
from secagg.ckks import seal
from secagg.errors import MismatchError, RangeError, UsageError
from secagg.ring.params import Floats

_SPENT = "the modulus is spent; use a context with more primes, a smaller bound or fewer products"


def _parameters(context: Any) -> Any:
    return context.seal_context().data.key_context_data().parms()


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


@dataclass(frozen=True, eq=False, repr=False)
class StockVector:
    """`ts.CKKSVector`s of one ciphertext each. No value exceeds `size` in magnitude."""

    cipher: "TenSEALCipher"
    vectors: tuple[Any, ...]
    size: float

    def __post_init__(self) -> None:
        for [ciphertext] in (vector.ciphertext() for vector in self.vectors[:1]):
            modulus = math.prod(self.cipher._primes[: ciphertext.coeff_modulus_size()])
            if not 2.01 * self.size * ciphertext.scale < modulus:
                raise RangeError(_SPENT)

    @property
    def key_id(self) -> bytes:
        return self.cipher.key_id

    def with_cipher(self, cipher: Any) -> Self:
        return self  # a TenSEAL vector always has its context

    def _mapped(self, function: Callable[..., Any], size: float, *others: Self) -> Self:
        try:
            vectors = tuple(map(function, self.vectors, *(other.vectors for other in others)))
        except (ValueError, RuntimeError) as error:
            raise RangeError(f"{_SPENT} (TenSEAL says: {error})") from None
        return replace(self, vectors=vectors, size=size)

    def scaled(self, factor: float) -> Self:
        if abs(factor) == 1:  # this avoids a multiplication, which would cost a level
            return self if factor == 1 else self._mapped(operator.neg, self.size)
        return self._mapped(partial(operator.mul, factor), self.size * abs(factor))

    def plus(self, other: Self) -> Self:
        # TenSEAL may lower the right operand's level in place, so that one is copied.
        return self._mapped(lambda x, y: x + y.copy(), self.size + other.size, other)

    def chunks(self) -> list[Bytes]:
        chunks: list[Bytes] = [pack("32sd", self.key_id, self.size)]
        for [ciphertext] in (vector.ciphertext() for vector in self.vectors):
            primes = ciphertext.coeff_modulus_size()
            residues = seal.read(ciphertext, 2, primes, ciphertext.poly_modulus_degree())
            chunks += [pack("Bd", primes, ciphertext.scale), raw(residues)]
        return chunks


class TenSEALCipher:
    """Use a TenSEAL CKKS context in place of a `Cipher`. Every value must be within ±`bound`.

    This class is as slow and as large as TenSEAL itself, and returns its raw decryptions. Anyone
    who sees both a decrypted result and its ciphertext can solve for the secret key.
    """

    def __init__(self, context: Any, *, bound: float = 4096.0) -> None:
        try:
            self._scale = float(context.global_scale)
            is_ckks = _parameters(context).scheme().name == "CKKS"
        except (AttributeError, ValueError):
            is_ckks = False
        if not is_ckks or not context.has_public_key():
            raise UsageError("pass a TenSEAL CKKS context that has a public key and a global_scale")
        self._context = context
        self._slots = _parameters(context).poly_modulus_degree() // 2
        self._primes = [modulus.value() for modulus in _parameters(context).coeff_modulus()]
        self.bound = self._wide_bound = positive("bound", bound)
        public = context.public_key().data.data()
        self.key_id = sha256(raw(seal.read(public, 2, len(self._primes), 2 * self._slots))).digest()

    @property
    def can_decrypt(self) -> bool:
        """Whether the context holds the secret key."""
        return bool(self._context.has_secret_key())

    def public(self) -> Self:
        """Return the public part, which can encrypt but not decrypt."""
        context = self._context.copy()
        if context.has_secret_key():
            context.make_context_public()
        return type(self)(context, bound=self.bound)

    def __reduce__(self) -> tuple[Any, ...]:
        raise UsageError("a TenSEAL context cannot be pickled; send Weights with for_remote()")

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _encrypt(self, narrow: Floats, wide: Floats) -> StockVector:
        values = np.concatenate([narrow, wide])
        pieces = (
            values[start : start + self._slots] for start in range(0, len(values), self._slots)
        )
        vectors = tuple(ts.ckks_vector(self._context, piece) for piece in pieces)
        return StockVector(self, vectors, self.bound)

    def _decrypt(self, vector: StockVector, narrow: int, wide: int) -> tuple[Floats, Floats, float]:
        if not self.can_decrypt:
            raise UsageError("this context is public and cannot decrypt; use the one that made it")
        secret = self._context.secret_key()
        values = np.concatenate([[], *(piece.decrypt(secret) for piece in vector.vectors)])
        noise = 2.0**10 * self._slots / self._scale  # a generous estimate: TenSEAL tracks none
        return values[:narrow], values[narrow : narrow + wide], noise

    def _read(self, reader: Reader, count: int) -> StockVector:
        """Rebuild vectors around checked residues, so that no peer's bytes reach SEAL's parser."""
        key_id, size = reader.unpack("32sd")
        if key_id != self.key_id:
            raise MismatchError("the payload is encrypted under another key than this context's")
        vectors, forms = [], set()
        for start in range(0, count, self._slots):
            primes, scale = reader.unpack("Bd")
            # TenSEAL would raise its own errors for a scale that fills the level, or mixed scales.
            fits = (
                0 < primes < len(self._primes)
                and 1 <= scale < math.prod(self._primes[:primes]) // 4
            )
            forms.add((primes, scale))
            if not (fits and size >= 0 and len(forms) == 1):
                raise reader.malformed("a level or a scale is out of range")
            residues = reader.array(np.uint64, 4 * primes * self._slots).reshape(2, primes, -1)
            if (residues.max(axis=-1) >= np.array(self._primes[:primes], np.uint64)).any():
                raise reader.malformed("a residue is not below its prime")
            saved = seal.ciphertext_bytes(residues, self._context.seal_context().data, scale)
            length = _varint(min(self._slots, count - start))
            # TenSEAL's CKKSVectorProto has the fields sizes, ciphertexts and scale.
            fields = [b"\x08", length, b"\x12", _varint(len(saved)), saved, b"\x19"]
            vectors.append(ts.ckks_vector_from(self._context, b"".join(fields) + pack("d", scale)))
        return StockVector(self, tuple(vectors), size)
