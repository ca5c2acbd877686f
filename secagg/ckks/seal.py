"""The bridge to Microsoft SEAL, whose Python binding saves and loads objects only by path.

SEAL's parser sees only headers that are made here, around residues that have been checked. Secrets
pass through an in-memory file (memfd), or without one are read one residue at a time.
"""

import math
import os
import tempfile
from functools import cache, lru_cache
from typing import Any, Self

import numpy as np
import tenseal.sealapi as api
import zstandard

from secagg._util.binary import pack, raw
from secagg.errors import StorageError
from secagg.ring.params import PRIMES, SPECIAL_PRIME, N, Residues, Words

HAS_MEMFD = hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd")
_HEADER = 16


def _context(seed: bytes | None = None) -> Any:
    parameters = api.EncryptionParameters(api.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(N)
    parameters.set_coeff_modulus([api.Modulus(p) for p in (*PRIMES, SPECIAL_PRIME)])
    if seed is not None:
        parameters.set_random_generator(
            api.Blake2xbPRNGFactory(np.frombuffer(seed, "<u8").tolist())
        )
    return api.SEALContext(parameters, True, api.SEC_LEVEL_TYPE.TC128)


@cache
def context() -> Any:
    return _context()


@lru_cache(16)
def level(seal_context: Any, primes: int) -> Any:
    """Return SEAL's id for the level that has this many primes, or None if there is none."""
    data = seal_context.key_context_data()
    while data is not None and len(data.parms().coeff_modulus()) != primes:
        data = data.next_context_data()
    return data and data.parms_id()


class _Passage:
    """A file that SEAL can open by path. Without memfd it is on disk, and must hold no secret."""

    def __enter__(self) -> Self:
        self._folder = None if HAS_MEMFD else tempfile.TemporaryDirectory()
        if self._folder:
            self.path = os.path.join(self._folder.name, "public")
            self._file = open(self.path, "w+b", buffering=0)
        else:
            self._file = open(os.memfd_create("secagg"), "r+b", buffering=0)
            self.path = f"/proc/self/fd/{self._file.fileno()}"
        return self

    def __exit__(self, *details: object) -> None:
        self._file.close()
        if self._folder:
            self._folder.cleanup()

    def save(self, item: Any) -> bytes:
        item.save(self.path)
        self._file.seek(0)
        return self._file.readall()

    def load(self, item: Any, data: bytes) -> Any:
        self._file.seek(0)
        if self._file.write(data) != len(data):
            raise StorageError("there is no room for a temporary file; free some memory or disk")
        item.load(context(), self.path)
        return item

    def read(self, item: Any, *shape: int) -> Words:
        """Return a plaintext's or a ciphertext's residues, without writing them to a disk."""
        size = math.prod(shape)
        if self._folder:
            return np.fromiter(map(item.__getitem__, range(size)), np.uint64, size).reshape(shape)
        saved = self.save(item)
        body = saved[_HEADER:]
        if saved[5]:
            body = zstandard.decompress(body, max_output_size=8 * size + 128)
        return np.frombuffer(body, np.uint64, offset=len(body) - 8 * size).reshape(shape)


@cache
def _version() -> bytes:
    """Return the start of the installed SEAL's header. It refuses other releases' headers."""
    with _Passage() as passage:
        return passage.save(api.Plaintext())[:5]


def _serialised(fields: bytes, residues: Residues | Words) -> bytes:
    """Return an uncompressed SEAL object: a header, fields, and an array with its own header."""
    size = _HEADER + 8 + 8 * residues.size
    outer = _version() + pack("3xQ", _HEADER + len(fields) + size)
    inner = _version() + pack("3xQQ", size, residues.size)
    return b"".join([outer, fields, inner, raw(residues.astype(np.uint64))])


def ciphertext_bytes(residues: Residues | Words, seal_context: Any, scale: float = 1.0) -> bytes:
    """Serialise transformed residues [polynomial, prime, n] as a SEAL ciphertext or public key."""
    size, primes, degree = residues.shape
    fields = pack("4Q?3QdQ", *level(seal_context, primes), True, size, degree, primes, scale, 1)
    return _serialised(fields, residues)


def _load(item: Any, data: bytes) -> Any:
    with _Passage() as passage:
        return passage.load(item, data)


def read(item: Any, *shape: int) -> Words:
    with _Passage() as passage:
        return passage.read(item, *shape)


def secret_from_seed(seed: bytes) -> Any:
    # A seeded context repeats its randomness, so this one makes the secret key and nothing else.
    return api.KeyGenerator(_context(seed)).secret_key()


def secret_from_residues(residues: Residues) -> Any:
    if not HAS_MEMFD:
        raise RuntimeError("a secret key must not pass through a temporary file")
    fields = pack("4QQd", *context().key_parms_id(), residues.size, 1.0)
    return _load(api.SecretKey(), _serialised(fields, residues))


def public_residues(secret: Any) -> Residues:
    """Return the residues of a fresh public key for this secret key."""
    public = api.PublicKey()
    api.KeyGenerator(context(), secret).create_public_key(public)
    return read(public.data(), 2, 4, N).astype(np.uint32)


def encryptor(public: Residues) -> Any:
    return api.Encryptor(context(), _load(api.PublicKey(), ciphertext_bytes(public, context())))


def encrypt_zeros(seal_encryptor: Any, count: int) -> Residues:
    out = np.empty((count, 2, 3, N), np.uint32)
    zero, parms_id = api.Ciphertext(), level(context(), 3)
    with _Passage() as passage:
        for row in out:
            seal_encryptor.encrypt_zero(parms_id, zero)
            row[:] = passage.read(zero, *row.shape)
    return out


def decrypt(secret: Any, ciphertexts: Residues) -> Residues:
    """Return raw, transformed decryptions. Together with its ciphertext, each reveals the key."""
    decryptor = api.Decryptor(context(), secret)
    loaded, decrypted = api.Ciphertext(), api.Plaintext()
    out = np.empty((len(ciphertexts), *ciphertexts.shape[2:]), np.uint32)
    with _Passage() as inward, _Passage() as outward:
        for row, residues in zip(out, ciphertexts, strict=True):
            decryptor.decrypt(inward.load(loaded, ciphertext_bytes(residues, context())), decrypted)
            row[:] = outward.read(decrypted, *row.shape)
    return out
