"""Protocol 2's key, whose one use is the product a·s with a public polynomial a."""

from collections.abc import Sequence

import numpy as np

from secagg.ckks import seal
from secagg.ckks.modular import with_quotients
from secagg.ckks.params import MODULI, N, Residues
from secagg.ckks.samplers import Uniform
from secagg.errors import UsageError


def require_engine(engine: str) -> None:
    if engine == "seal" and not seal.HAS_MEMFD:
        raise UsageError(
            "on this system, protocol 2's keys could reach SEAL only through a temporary file",
            option="engine",
            remedies=["leave out {engine}"],
        )


class Key:
    """A key [prime, N], transformed, in the form in which kernels multiply by it.

    The product of `operands` and `factors` is a·s·scale. Under the `seal` engine, SEAL's decryptor
    has computed a·s already, and the factors are the scale alone.
    """

    def __init__(self, residues: Residues, engine: str, scales: Sequence[int] = (1, 1, 1)) -> None:
        require_engine(engine)
        self.primes = len(residues)
        self._secret = None
        if engine == "seal":
            padded = np.zeros((4, N), np.uint32)
            padded[: self.primes] = residues
            self._secret, residues = seal.secret_from_residues(padded), np.ones_like(residues)
        moduli = MODULI[: self.primes, None]
        scaled = residues * np.array(scales[: self.primes], np.uint64)[:, None] % moduli
        self.factors = with_quotients(scaled.astype(np.uint32), moduli)

    def operands(self, public: Uniform, count: int) -> Residues:
        a = public.take(count)
        if a.shape[1] != self.primes:
            raise ValueError("the key and the public polynomials have different primes")
        if self._secret is not None:
            ciphertexts = np.stack([np.zeros_like(a), a], axis=1)[..., :N]
            a[..., :N] = seal.decrypt(self._secret, ciphertexts)
        return a
