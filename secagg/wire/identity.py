"""`Identity`: a party's Ed25519 signing key."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from nacl.exceptions import CryptoError
from nacl.signing import VerifyKey

from secagg._util import files, keywrap
from secagg._util.files import PathLike
from secagg._util.keywrap import Passphrase
from secagg._util.wording import wording
from secagg.errors import StorageError, UsageError

if TYPE_CHECKING:
    from cryptography.x509 import Certificate, CertificateBuilder

KEY_FILE_MAGIC = b"SAID"
# The folders of /dev/stdin and of a process substitution, in which no state would last.
_DESCRIPTORS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


class Identity:
    """A party's private signing key. Others know the party by the 32 bytes of `public`."""

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self._file: Path | None = None
        self.public = key.public_key().public_bytes_raw()

    @classmethod
    def generate(cls) -> Self:
        """Make a new identity from the operating system's randomness."""
        return cls(Ed25519PrivateKey.generate())

    def save(self, path: PathLike, passphrase: Passphrase = None) -> None:
        """Write a new file that its owner alone can read."""
        data = keywrap.wrap(KEY_FILE_MAGIC, self._key.private_bytes_raw() + self.public, passphrase)
        files.create(path, data, private=True)
        self._file = self._file or Path(path).absolute()

    @classmethod
    def load(cls, path: PathLike, passphrase: Passphrase = None) -> Self:
        """Open what `save` wrote."""
        return cls._opened(path, files.read(path, limit=files.SMALL), passphrase)

    @classmethod
    def _opened(cls, path: PathLike, data: bytes, passphrase: Passphrase) -> Self:
        what = f"the identity in {path}"
        reader = keywrap.unwrap(KEY_FILE_MAGIC, data, passphrase, what, keywrap.FILE_REMEDY)
        private, public = reader.unpack("32s32s")
        reader.end()
        identity = cls(Ed25519PrivateKey.from_private_bytes(private))
        if identity.public != public:
            raise reader.malformed("its private key does not belong to its public key")
        if passphrase is None:
            files.require_private(path)
        identity._file = Path(path).absolute()
        return identity

    def __repr__(self) -> str:
        return f"<Identity {self.public.hex()[:8]}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("an identity is never pickled; use save() and load()")


def load_identity(path: PathLike, passphrase: Passphrase = None) -> Identity:
    """Open a key file. If it needs a passphrase and none is given, use SECAGG_PASSPHRASE."""
    data = files.read(path, limit=files.SMALL)  # a pipe can be read only once
    try:
        return Identity._opened(path, data, passphrase)
    except UsageError as error:
        if error.option != "passphrase" or passphrase is not None:
            raise
    with wording({"passphrase": "passphrase= or SECAGG_PASSPHRASE"}):
        return Identity._opened(path, data, keywrap.environment_passphrase())


def has_file(identity: Identity) -> bool:
    return identity._file is not None


def state_folder(identity: Identity, chosen: PathLike | None) -> Path:
    """Return a party's state folder. The default is beside its key, where all processes see it."""
    if chosen is not None:
        return Path(chosen).absolute()
    if identity._file is None or identity._file.parent in _DESCRIPTORS:
        raise UsageError(
            f"{identity!r} has no key file, beside which to keep its state",
            option="state",
            remedies=["name a lasting folder with {state}"],
        )
    return identity._file.with_suffix(".state")


def folder_of(identity: Identity, aggregator: bytes, chosen: PathLike | None) -> Path:
    """Return a party's folder for one aggregator. A key may serve several, or be replaced."""
    return state_folder(identity, chosen) / f"{identity.public.hex()[:8]}-{aggregator.hex()[:8]}"


def sign(identity: Identity, data: bytes) -> bytes:
    return identity._key.sign(data)


def sign_certificate(identity: Identity, builder: "CertificateBuilder") -> "Certificate":
    return builder.sign(identity._key, None)


def _storage_key(identity: Identity) -> bytes:
    """Derive, from a party's private key, the key under which it stores its secrets."""
    secret = identity._key.private_bytes_raw()
    return HKDF(SHA256(), 32, None, b"secagg storage 1").derive(secret)


def encrypt_stored(identity: Identity, secret: bytes, context: bytes) -> bytes:
    nonce = os.urandom(12)
    return nonce + AESGCM(_storage_key(identity)).encrypt(nonce, secret, context)


def decrypt_stored(identity: Identity, data: bytes, context: bytes) -> bytes:
    try:
        return AESGCM(_storage_key(identity)).decrypt(data[:12], data[12:], context)
    except (InvalidTag, ValueError):
        raise StorageError("the stored state is damaged, or belongs to another identity") from None


def is_signed(public: bytes, signature: bytes, data: bytes) -> bool:
    """libsodium takes half of OpenSSL's time, and refuses keys under which anything verifies."""
    try:
        VerifyKey(public).verify(data, signature)
    except CryptoError:
        return False
    return True


def own_identity(identity: object) -> Identity:
    if not isinstance(identity, Identity):
        raise UsageError(f"a role needs its own secagg.Identity, not {type(identity).__name__}")
    return identity


def from_hex(name: str, text: object) -> bytes:
    """Read a public identity as people pass it on, in 64 hexadecimal digits."""
    if not isinstance(text, str) or not re.fullmatch("[0-9a-fA-F]{64}", text.strip()):
        raise UsageError(f"{name} must be the 64 hexadecimal digits that `secagg identity` prints")
    return bytes.fromhex(text)


def public_identity(option: str, value: object, name: str = "") -> bytes:
    if not isinstance(value, bytes) or len(value) != 32:
        raise UsageError(
            f"{name or option} must be a public identity: the 32 bytes of Identity.public",
            option=option,
        )
    return value


def public_identities(members: Iterable[object], option: str = "roster") -> tuple[bytes, ...]:
    if not isinstance(members, Iterable) or isinstance(members, bytes | str):
        raise UsageError(f"{option} must be a list of public identities", option=option)
    name = "a roster member" if option == "roster" else f"each of {option}"
    return tuple(public_identity(option, member, name) for member in members)
