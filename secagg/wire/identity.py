"""`Identity`: a party's Ed25519 signing key."""

from typing import NoReturn, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from secagg import _keyfile
from secagg._keyfile import Passphrase, PathLike
from secagg.errors import UsageError

_MAGIC = b"SAID"


class Identity:
    """A party's private signing key. Others know the party by the 32 bytes of `public`."""

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.public = key.public_key().public_bytes_raw()

    @classmethod
    def generate(cls) -> Self:
        return cls(Ed25519PrivateKey.generate())

    def save(self, path: PathLike, passphrase: Passphrase = None) -> None:
        """Write a new file that its owner alone can read."""
        data = _keyfile.wrap(_MAGIC, self._key.private_bytes_raw() + self.public, passphrase)
        _keyfile.write(path, data, private=True)

    @classmethod
    def load(cls, path: PathLike, passphrase: Passphrase = None) -> Self:
        reader = _keyfile.unwrap(_MAGIC, _keyfile.read(path), passphrase, f"the identity in {path}")
        private, public = reader.unpack("32s32s")
        reader.end()
        identity = cls(Ed25519PrivateKey.from_private_bytes(private))
        if identity.public != public:
            raise reader.malformed("its private key does not belong to its public key")
        if passphrase is None:
            _keyfile.require_private(path)
        return identity

    def __repr__(self) -> str:
        return f"<Identity {self.public.hex()[:8]}>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("an identity is never pickled; use save() and load()")


def sign(identity: Identity, data: bytes) -> bytes:
    return identity._key.sign(data)


def is_signed(public: bytes, signature: bytes, data: bytes) -> bool:
    try:
        Ed25519PublicKey.from_public_bytes(public).verify(signature, data)
    except InvalidSignature:
        return False
    return True


def own_identity(identity: object) -> Identity:
    if not isinstance(identity, Identity):
        raise UsageError(f"a role needs its own secagg.Identity, not {type(identity).__name__}")
    return identity


def public_identity(name: str, value: object) -> bytes:
    if not isinstance(value, bytes) or len(value) != 32:
        raise UsageError(f"{name} must be a public identity: the 32 bytes of Identity.public")
    return value
