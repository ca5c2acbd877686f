"""The bridge to Microsoft SEAL, which saves and loads by path only.

SEAL's parser sees nothing but headers made here around residues that were checked. Secrets pass
through anonymous memory; where the system has none, they are read one residue at a time.
"""

import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tenseal.sealapi as api
import zstandard

from secagg._binary import pack, raw
from secagg.ckks.params import PRIMES, SPECIAL_PRIME, N, Residues, Words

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


def level(seal_context: Any, primes: int) -> Any:
    """SEAL's id for the level that has this many primes, or None."""
    data = seal_context.key_context_data()
    while data is not None and len(data.parms().coeff_modulus()) != primes:
        data = data.next_context_data()
    return data and data.parms_id()


@contextmanager
def _file() -> Iterator[Path]:
    """Anonymous memory if there is any. Otherwise a temporary file, which no secret may enter."""
    if HAS_MEMFD:
        descriptor = os.memfd_create("secagg")
        try:
            yield Path(f"/proc/self/fd/{descriptor}")
        finally:
            os.close(descriptor)
    else:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder, "public")


def _saved(item: Any) -> bytes:
    with _file() as path:
        item.save(str(path))
        return path.read_bytes()


@cache
def _version() -> bytes:
    """Each SEAL release refuses the others' headers, so take ours from this one."""
    return _saved(api.Plaintext())[:5]


def _serialised(fields: bytes, residues: Residues | Words) -> bytes:
    """An uncompressed SEAL object: a header, its fields, and an array with a header of its own."""
    size = _HEADER + 8 + 8 * residues.size
    outer = _version() + pack("3xQ", _HEADER + len(fields) + size)
    inner = _version() + pack("3xQQ", size, residues.size)
    return b"".join([outer, fields, inner, raw(residues.astype(np.uint64))])


def ciphertext_bytes(residues: Residues | Words, seal_context: Any, scale: float = 1.0) -> bytes:
    """A ciphertext, or a public key, from transformed residues [polynomial, prime, n]."""
    size, primes, degree = residues.shape
    fields = pack("4Q?3QdQ", *level(seal_context, primes), True, size, degree, primes, scale, 1)
    return _serialised(fields, residues)


def _load(item: Any, data: bytes) -> Any:
    with _file() as path:
        path.write_bytes(data)
        item.load(context(), str(path))
    return item


def read(item: Any, *shape: int) -> Words:
    """The residues of a plaintext or a ciphertext, by a way that is fit for secrets."""
    size = math.prod(shape)
    if not HAS_MEMFD:
        return np.fromiter(map(item.__getitem__, range(size)), np.uint64, size).reshape(shape)
    saved = _saved(item)
    body = saved[_HEADER:]
    if saved[5]:
        body = zstandard.decompress(body, max_output_size=8 * size + 128)
    return np.frombuffer(body, np.uint64, offset=len(body) - 8 * size).reshape(shape)


def secret_from_seed(seed: bytes) -> Any:
    # A seeded context repeats its randomness, so this one makes the secret key and nothing else.
    return api.KeyGenerator(_context(seed)).secret_key()


def secret_from_residues(residues: Residues) -> Any:
    if not HAS_MEMFD:
        raise RuntimeError("a secret key must not pass through a temporary file")
    fields = pack("4QQd", *context().key_parms_id(), residues.size, 1.0)
    return _load(api.SecretKey(), _serialised(fields, residues))


def secret_residues(secret: Any) -> Residues:
    return read(secret.data(), 4, N).astype(np.uint32)


def public_residues(secret: Any) -> Residues:
    """A fresh public key for this secret key."""
    public = api.PublicKey()
    api.KeyGenerator(context(), secret).create_public_key(public)
    return read(public.data(), 2, 4, N).astype(np.uint32)


def encryptor(public: Residues) -> Any:
    return api.Encryptor(context(), _load(api.PublicKey(), ciphertext_bytes(public, context())))


def encrypt_zeros(seal_encryptor: Any, count: int, primes: int) -> Residues:
    out = np.empty((count, 2, primes, N), np.uint32)
    zero, parms_id = api.Ciphertext(), level(context(), primes)
    for row in out:
        seal_encryptor.encrypt_zero(parms_id, zero)
        row[:] = read(zero, 2, primes, N)
    return out


def decrypt(secret: Any, ciphertexts: Residues) -> Residues:
    """Raw decryptions, transformed. With its ciphertext, each one gives away the key."""
    decryptor, plain = api.Decryptor(context(), secret), api.Plaintext()
    out = np.empty((len(ciphertexts), *ciphertexts.shape[2:]), np.uint32)
    for row, residues in zip(out, ciphertexts, strict=True):
        decryptor.decrypt(_load(api.Ciphertext(), ciphertext_bytes(residues, context())), plain)
        row[:] = read(plain, *row.shape)
    return out
