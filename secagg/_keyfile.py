"""Keys as bytes and as files: under a passphrase, or readable by their owner alone."""

import os
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from secagg._binary import Reader, pack
from secagg.errors import MessageError, StorageError, UsageError

VERSION = 1
Passphrase = str | bytes | None
PathLike = str | os.PathLike[str]
_NONCE = bytes(12)  # each salt gives a key that encrypts once


def environment_passphrase() -> str | None:
    return os.environ.get("SECAGG_PASSPHRASE") or None


def _cipher(passphrase: str | bytes, salt: bytes) -> AESGCM:
    if not isinstance(passphrase, str | bytes) or not passphrase:
        raise UsageError("a passphrase must be a string that is not empty")
    secret = passphrase.encode() if isinstance(passphrase, str) else passphrase
    return AESGCM(Scrypt(salt, length=32, n=2**17, r=8, p=1).derive(secret))


def wrap(magic: bytes, body: bytes, passphrase: Passphrase) -> bytes:
    head = magic + pack("B?", VERSION, passphrase is not None)
    if passphrase is None:
        return head + body
    salt = os.urandom(16)
    return head + salt + _cipher(passphrase, salt).encrypt(_NONCE, body, head)


def unwrap(magic: bytes, data: bytes, passphrase: Passphrase, what: str) -> Reader:
    reader = Reader(data, what)
    reader.preamble(magic, VERSION)
    if not reader.flag():
        if passphrase is not None:
            # Otherwise whoever relays a sealed key could swap in an open one of their own.
            raise MessageError(
                "passphrase", f"{what} is not under a passphrase; if you expect that, pass none"
            )
        return reader
    if passphrase is None:
        raise UsageError(f"{what} is under a passphrase; pass passphrase=")
    cipher = _cipher(passphrase, reader.one("16s"))
    try:
        return Reader(cipher.decrypt(_NONCE, reader.rest(), data[: len(magic) + 2]), what)
    except InvalidTag:
        raise MessageError(
            "passphrase", f"{what} does not open: the passphrase is wrong or the data is damaged"
        ) from None


def write(path: PathLike, data: bytes, *, private: bool) -> None:
    """Create the file in place: no key is overwritten, and none passes through a temporary file."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    try:
        descriptor = os.open(path, flags, 0o600 if private else 0o644)
    except FileExistsError:
        raise StorageError(f"{path} exists; delete it first, or choose another name") from None
    except OSError as error:
        raise StorageError(f"cannot create {path}: {error.strerror}") from error
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
    except OSError as error:
        os.unlink(path)
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def read(path: PathLike) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error


def require_private(path: PathLike) -> None:
    if os.name == "posix" and os.stat(path).st_mode & 0o077:
        raise StorageError(
            f"{path} holds a secret key that other users can reach; run: chmod 600 {path}"
        )
