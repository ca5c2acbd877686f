"""The sizes of ciphertexts, keys and shares, which follow from a round's parameters."""

import math
from dataclasses import dataclass
from typing import Self

from secagg.encoding.robust import STATISTICS, spans_of
from secagg.errors import UsageError
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters
from secagg.ring.packing import RESIDUE_WORDS
from secagg.ring.params import N, Residues, ciphertexts_for
from secagg.ring.products import PROBES
from secagg.ring.rounded import Rounded, widest
from secagg.weights.layout import Kind, Tensor

SEED = 32  # bytes
CHECK_CIPHERTEXTS, _CHECK_BITS = 3, 12  # of the key check, with the bits of each client's share
_BITS = 27  # for each client's share of a bounded value, or of a remainder
_FILL = 15 / 32  # of the modulus, on each side of zero. Garbage shows in what is left
# A tensor of up to this many values travels in fixed point. Its level would tell too much of one
# site's statistic, and the statistics in a sum may have unlike sizes.
_SMALL, SMALL_SUM, _SMALL_WITH_BITS = 256, 2**14, 32
_MISS_BITS = 31  # a round misses a client's level with a probability below 2⁻³⁰


def log2_up(number: int) -> int:
    return (number - 1).bit_length()


def amplitude(rounded: Rounded, clients: int) -> float:
    """Return the steps from zero to the limit of a range, which leave room for the noise."""
    return _FILL * 2.0**rounded.width - rounded.rounding * clients


def least_bits(clients: int) -> int:
    """Return the fewest `bits` at which a mean's error bound is a quarter of the range at most."""
    formats = (Rounded(width, clients) for width in range(1, widest(3, clients)))
    return next(f.width for f in formats if 4 * f.rounding * clients <= amplitude(f, clients))


def require_enough_bits(parameters: Parameters) -> None:
    bits, clients = parameters.bits, parameters.clients
    if bits and bits < (least := least_bits(clients)):  # [P18]
        raise UsageError(
            f"noise would swamp the result of {clients:,} clients at {bits} bits a value",
            option="bits",
            remedies=[f"raise {{bits}} to {least}"],
        )


def remainder_width(parameters: Parameters) -> int:
    return _BITS + log2_up(parameters.clients)


def bounded_width(parameters: Parameters) -> int:
    """Return the width under a user's `bound`.

    Nobody knows the total of stated sample counts there, and a count may be far below its cap.
    """
    usual = parameters.bits or remainder_width(parameters)
    width = usual + (log2_up(max(parameters.degrees)) if parameters.declared else 0)
    if width > (most := widest(3, parameters.clients)):  # [P5]
        raise UsageError(
            f"under a bound, {parameters.clients:,} clients can state degrees of up to "
            f"2^{most - usual} at full precision",
            option="max_degree",
            remedies=["leave out {bound}", "lower {max_degree}", "count samples in larger units"],
        )
    return width


def stated_tensors(parameters: Parameters) -> list[Tensor]:
    """Return the tensors for which the clients of a linear round state a level."""
    if parameters.limit is not None or parameters.mode is Mode.ROBUST:
        return []
    small = _SMALL_WITH_BITS if parameters.bits else SMALL_SUM if parameters.summed else _SMALL
    return [tensor for tensor in parameters.layout.stored if tensor.size > small]


def has_statements(parameters: Parameters) -> bool:
    """Return whether clients state their updates' sizes, and wait for the round's ranges."""
    is_robust = parameters.mode is Mode.ROBUST
    return parameters.limit is None and (is_robust or bool(stated_tensors(parameters)))


def statement_width(parameters: Parameters) -> int:
    return _MISS_BITS + log2_up(len(stated_tensors(parameters)) * (parameters.clients + 1))


def is_double(parameters: Parameters, tensor: Tensor) -> bool:
    """Return whether a tensor that has a range gets the precision of float64."""
    is_precise = parameters.summed or tensor.dtype.itemsize == 8
    return is_precise and tensor.kind is Kind.PARAMETER and not parameters.bits


def key_primes(parameters: Parameters) -> int:
    """Return how many primes a key has: as many as any of the round's ciphertexts may need."""
    stated = stated_tensors(parameters)
    if parameters.mode is Mode.ROBUST or any(is_double(parameters, tensor) for tensor in stated):
        return 3
    if parameters.limit is not None:
        return Rounded(bounded_width(parameters), parameters.clients, 2).primes
    return Rounded(statement_width(parameters), parameters.clients).primes if stated else 2


def key_count(parameters: Parameters) -> int:
    """Return how many keys a client draws. A robust round weighs the running statistics apart from
    the parameters, so they need a key of their own."""
    is_robust = parameters.mode is Mode.ROBUST
    return 2 if is_robust and spans_of(parameters.layout)[STATISTICS].size else 1


def rank(parameters: Parameters) -> int:
    """Return R of spec §4, the number of polynomials in a key.

    Each pair that a client is measured in can leak 87 bits of its key, so 167 pairs can use up a
    polynomial. protocols/security.md derives these figures.
    """
    return 1 + -(-(parameters.clients - 32) // 166) if parameters.all_pairs else 1


def fewest_ciphertexts(parameters: Parameters) -> int:
    """Return the fewest ciphertexts of values that a key encrypts.

    That is more than a robust hash has rows, or a holder of the key could solve the hash for the
    update. A linear hash has the key check for that.
    """
    return rank(parameters) + 2 if parameters.mode is Mode.ROBUST else 1


def ciphertext_counts(parameters: Parameters) -> tuple[int, ...]:
    """Return how many ciphertexts each key of a robust round encrypts. A linear round has ()."""
    if parameters.mode is Mode.LINEAR:
        return ()
    spans, fewest = spans_of(parameters.layout), fewest_ciphertexts(parameters)
    return tuple(max(ciphertexts_for(span.size), fewest) for span in spans if span.size)


@dataclass(frozen=True)
class SecretShape:
    """The shape of what one client shares among the key holders (spec §5)."""

    keys: int
    rank: int
    primes: int
    scalars: int  # for each key, the noise of its range probes
    key_check: Rounded | None = None  # the format of a linear upload's last ciphertexts

    @classmethod
    def of(cls, parameters: Parameters, keys: int, primes: int) -> Self:
        if parameters.mode is Mode.ROBUST:
            return cls(keys, rank(parameters), primes, PROBES)
        clients = parameters.clients
        return cls(keys, 1, primes, 0, Rounded(_CHECK_BITS + log2_up(clients), clients, primes))

    @property
    def polynomials(self) -> int:
        return self.keys * self.rank

    @property
    def hash_shape(self) -> tuple[int, int, int, int]:
        """The shape of an upload's hash, as [key, row, prime, N]."""
        return self.keys, self.rank + (self.key_check is None), self.primes, N

    @property
    def hash_words(self) -> int:
        return math.prod(self.hash_shape[:-1]) * RESIDUE_WORDS

    @property
    def projection_bytes(self) -> int:
        """The size of the digest of u in a share commitment. Only a robust round has one."""
        return 32 if self.scalars else 0

    def split(self, polynomials: Residues) -> Residues:
        """Reshape keys that lie end to end as [key, rank, prime, N]."""
        return polynomials.reshape(-1, self.rank, *polynomials.shape[1:])

    def share_bytes(self, holder: int, colluding: int) -> int:
        """Return the size of one holder's share. The first c + 1 get a seed in place of keys."""
        keys = SEED if holder <= colluding else self.polynomials * self.primes * 8 * RESIDUE_WORDS
        return keys + self.keys * self.primes * 4 * self.scalars
