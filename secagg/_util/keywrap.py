"""Serialise keys, either in clear or encrypted under a passphrase."""

import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt

from secagg._util.binary import Reader, pack
from secagg.errors import MessageError, UsageError

VERSION = 1
Passphrase = str | bytes | None
# How a front end that uses `environment_passphrase` spells the option in its messages.
ENVIRONMENT = {"passphrase": "SECAGG_PASSPHRASE"}
FILE_REMEDY = "check that this is the key's file, and restore it from a backup if it is"
_NONCE = bytes(12)  # a fixed nonce is safe, because each salt gives a key that encrypts only once


def environment_passphrase() -> str | None:
    return os.environ.get("SECAGG_PASSPHRASE") or None


def _cipher(passphrase: str | bytes, salt: bytes) -> AESGCM:
    if not isinstance(passphrase, str | bytes) or not passphrase:
        raise UsageError("a passphrase must be a string that is not empty", option="passphrase")
    secret = passphrase.encode() if isinstance(passphrase, str) else passphrase
    return AESGCM(Scrypt(salt, length=32, n=2**17, r=8, p=1).derive(secret))


def wrap(magic: bytes, body: bytes, passphrase: Passphrase) -> bytes:
    head = magic + pack("B?", VERSION, passphrase is not None)
    if passphrase is None:
        return head + body
    salt = os.urandom(16)
    return head + salt + _cipher(passphrase, salt).encrypt(_NONCE, body, head)


def unwrap(
    magic: bytes, data: bytes, passphrase: Passphrase, what: str, remedy: str | None = None
) -> Reader:
    reader = Reader(data, what, remedy)
    reader.preamble(magic, VERSION)
    if not reader.flag():
        if passphrase is not None:
            # Otherwise whoever relays an encrypted key could swap in their own, in clear.
            raise MessageError(
                "passphrase",
                f"{what} is not under a passphrase",
                option="passphrase",
                remedies=["if you expect that, do not set {passphrase}"],
            )
        return reader
    if passphrase is None:
        raise UsageError(
            f"{what} is under a passphrase", option="passphrase", remedies=["set {passphrase}"]
        )
    cipher = _cipher(passphrase, reader.one("16s"))
    try:
        return Reader(cipher.decrypt(_NONCE, reader.rest(), data[: len(magic) + 2]), what, remedy)
    except InvalidTag:
        raise MessageError(
            "passphrase",
            f"{what} does not open: the passphrase is wrong or the data is damaged",
            option="passphrase",
        ) from None
