"""The `engine=` option: the same functions, computed by our kernels or by Microsoft SEAL."""

from collections.abc import Callable

import numpy as np

from secagg.ckks import seal
from secagg.errors import UsageError
from secagg.ring import arithmetic, ntt
from secagg.ring.asymmetric import Encryptor
from secagg.ring.params import Residues
from secagg.ring.symmetric import Multiplier

DEFAULT_ENGINE = "native"


def checked_engine(name: str) -> str:
    if name not in ("seal", "native"):
        raise UsageError(f"engine must be 'seal' or 'native', not {name!r}", option="engine")
    return name


class SealEncryptor:
    """Public-key encryption by SEAL's `encrypt_zero`, with the interface of `Encryptor`."""

    def __init__(self, public_key: Residues) -> None:
        self._encryptor = seal.encryptor(public_key)

    def encrypt(self, messages: Residues) -> Residues:
        out = seal.encrypt_zeros(self._encryptor, len(messages))
        out[:, 0] = arithmetic.combine(out[:, 0], ntt.forward(messages))
        return out


def encryptor_of(engine: str, public_key: Residues) -> Encryptor | SealEncryptor:
    """Return the encryptor that a `Cipher` with this engine uses."""
    return (SealEncryptor if checked_engine(engine) == "seal" else Encryptor)(public_key)


def _seal_multiplier(key: Residues) -> Callable[[Residues], Residues]:
    """Return a function that computes a·s as SEAL's decryption of the ciphertext (0, a)."""
    secret = seal.secret_from_residues(np.pad(key, ((0, 4 - len(key)), (0, 0))))
    return lambda a: seal.decrypt(secret, np.stack([np.zeros_like(a), a], axis=1))


def multiplier_of(engine: str) -> Multiplier | None:
    """Return the engine's `Multiplier` for a round's keys, or None for our own kernels."""
    if checked_engine(engine) == "native":
        return None
    if not seal.HAS_MEMFD:
        raise UsageError(
            "on this system, a round's keys could reach SEAL only through a temporary file",
            option="engine",
            remedies=["leave out {engine}"],
        )
    return _seal_multiplier
