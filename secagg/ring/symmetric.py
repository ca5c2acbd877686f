"""An upload's secret key s, which is used only for products a·s with public a (spec §4)."""

from collections.abc import Callable, Sequence

import numpy as np

from secagg.ring.compiler import kernel
from secagg.ring.modular import below, times, with_quotients
from secagg.ring.params import MODULI, PRIMES, N, Residues
from secagg.ring.samplers import Uniform
from secagg.ring.simd import LANES, load, store

# Another implementation of the product, such as SEAL's. It takes one polynomial s of a key, and
# returns the function that multiplies polynomials [count, prime, N] by s.
Multiplier = Callable[[Residues], Callable[[Residues], Residues]]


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
    """A transformed key [prime, N] or [rank, prime, N], prepared for the kernels.

    A kernel multiplies `operands()` by `factors` to get a·s·scale, where a·s sums over the rank.
    Above rank 1, or with a `multiplier`, the operands are a·s and the factors are the scale.
    """

    def __init__(
        self,
        residues: Residues,
        multiplier: Multiplier | None = None,
        scales: Sequence[int] = (1, 1, 1),
    ) -> None:
        self.primes = residues.shape[-2]
        residues, moduli = residues.reshape(-1, self.primes, N), MODULI[: self.primes, None]
        self.rank, self._products, self._terms = len(residues), [], None
        if multiplier is not None:
            self._products = list(map(multiplier, residues))
            residues = np.ones_like(residues)
        if self.rank > 1:
            self._terms, residues = with_quotients(residues, moduli), np.ones_like(residues)
        scaled = residues[0] * np.array(scales[: self.primes], np.uint64)[:, None] % moduli
        self.factors = with_quotients(scaled.astype(np.uint32), moduli)

    def operands(self, public: Uniform, count: int) -> Residues:
        """Return the operands [count, prime, STRIDE] for the next `count` ciphertexts."""
        return self.operands_of(public.take(count * self.rank))

    def operands_of(self, a: Residues) -> Residues:
        """Return the operands for these public polynomials, which stay as they are."""
        if a.shape[1] != self.primes:
            raise ValueError("the key and the public polynomials have different primes")
        a = a.copy() if self._products else a
        for index, multiply in enumerate(self._products):
            own = a[index :: self.rank, :, :N]
            own[:] = multiply(own)
        if self._terms is None:
            return a
        _add_products(a, self._terms, out := np.zeros_like(a[: len(a) // self.rank]))
        return out
