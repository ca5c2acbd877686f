"""Protocol 2's key, whose one use is the product a·s with a public polynomial a."""

from collections.abc import Sequence

import numpy as np

from secagg.ckks import seal
from secagg.ckks.compiler import kernel
from secagg.ckks.modular import below, times, with_quotients
from secagg.ckks.params import MODULI, PRIMES, N, Residues
from secagg.ckks.samplers import Uniform
from secagg.ckks.simd import LANES, load, store
from secagg.errors import UsageError


def require_engine(engine: str) -> None:
    if engine == "seal" and not seal.HAS_MEMFD:
        raise UsageError(
            "on this system, protocol 2's keys could reach SEAL only through a temporary file",
            option="engine",
            remedies=["leave out {engine}"],
        )


@kernel
def _add_products(a: Residues, factors: Residues, out: Residues) -> None:
    rank, primes = factors.shape[:2]
    for n in range(len(a)):
        for k in range(primes):
            p, s, operand, total = PRIMES[k], factors[n % rank, k], a[n, k], out[n // rank, k]
            for i in range(0, N, LANES):
                x = load(total, i) + times(load(operand, i), load(s, i), load(s, N + i), p)
                store(total, i, below(below(x, 2 * p), p))


class Key:
    """A key [prime, N] or [rank, prime, N], transformed, in the form that kernels multiply by.

    The product of `operands` and `factors` is a·s·scale, where a·s is a sum over the rank. Above
    rank 1, or under the `seal` engine, the operands are a·s already, and the factors the scale.
    """

    def __init__(self, residues: Residues, engine: str, scales: Sequence[int] = (1, 1, 1)) -> None:
        require_engine(engine)
        self.primes = residues.shape[-2]
        residues, moduli = residues.reshape(-1, self.primes, N), MODULI[: self.primes, None]
        self._rank, self._secrets, self._terms = len(residues), [], None
        if engine == "seal":
            padded = np.pad(residues, ((0, 0), (0, 4 - self.primes), (0, 0)))
            self._secrets = list(map(seal.secret_from_residues, padded))
            residues = np.ones_like(residues)
        if self._rank > 1:
            self._terms, residues = with_quotients(residues, moduli), np.ones_like(residues)
        scaled = residues[0] * np.array(scales[: self.primes], np.uint64)[:, None] % moduli
        self.factors = with_quotients(scaled.astype(np.uint32), moduli)

    def operands(self, public: Uniform, count: int) -> Residues:
        a = public.take(count * self._rank)
        if a.shape[1] != self.primes:
            raise ValueError("the key and the public polynomials have different primes")
        for place, secret in enumerate(self._secrets):
            own = a[place :: self._rank, :, :N]
            own[:] = seal.decrypt(secret, np.stack([np.zeros_like(own), own], axis=1))
        if self._terms is None:
            return a
        _add_products(a, self._terms, out := np.zeros_like(a[:count]))
        return out
