"""What follows from a round's terms for the size of its ciphertexts and its keys."""

from dataclasses import dataclass
from typing import Self

from secagg.ring.products import PROBES
from secagg.ring.packing import RESIDUE_WORDS
from secagg.ring.params import Residues
from secagg.ring.rounded import MOST_BITS, Rounded
from secagg.errors import UsageError
from secagg.protocol.modes import ROBUST
from secagg.protocol.parameters import Policy, Terms
from secagg.weights.layout import Kind

SEED = 32  # bytes
_BITS = 27  # for one client: 25 from zero to the bound, a sign, and half of the range to spare


def log2_up(number: int) -> int:
    return (number - 1).bit_length()


def headroom(policy: Policy) -> int:
    """A stated degree may be far below its cap, so steps must be finer by this many bits."""
    return log2_up(max(policy.degrees)) if policy.declared else 0


def plain_format(policy: Policy) -> Rounded:
    width = _BITS + log2_up(policy.clients) + headroom(policy)
    if width > MOST_BITS:
        most = MOST_BITS - _BITS - log2_up(policy.clients)
        raise UsageError(
            f"{policy.clients:,} clients can state degrees of up to 2^{most} at full precision",
            option="max_degree",
            remedies=["lower {max_degree}", "count the samples in larger units"],
        )
    return Rounded(width)


def key_count(terms: Terms) -> int:
    """In a robust round each group has weights of its own, and so needs a key of its own."""
    statistics = terms.layout.span(Kind.RUNNING_MEAN, Kind.RUNNING_VAR)
    return 2 if terms.mode is ROBUST and statistics.size else 1


def rank(policy: Policy) -> int:
    """The polynomials in a key. Each of a client's pairs can leak 87 bits of its key, and 167 of
    them can use up a polynomial. protocols/security-2.md derives these steps."""
    return 1 + -(-(policy.clients - 32) // 166) if policy.all_pairs else 1


@dataclass(frozen=True)
class Secrets:
    """The shape of what one client shares: keys, and for each the noise of its probes."""

    keys: int
    rank: int
    primes: int
    scalars: int

    @classmethod
    def of(cls, policy: Policy, keys: int) -> Self:
        if policy.mode is ROBUST:
            return cls(keys, rank(policy), 3, PROBES)
        return cls(keys, 1, plain_format(policy).primes, 0)

    @property
    def polynomials(self) -> int:
        return self.keys * self.rank

    def split(self, polynomials: Residues) -> Residues:
        """Keys end to end, as [key, rank, prime, N]."""
        return polynomials.reshape(-1, self.rank, *polynomials.shape[1:])

    def share_bytes(self, place: int, colluding: int) -> int:
        """The first c + 1 holders get a seed for their shares of the keys."""
        keys = SEED if place <= colluding else self.polynomials * self.primes * 8 * RESIDUE_WORDS
        return keys + self.keys * self.primes * 4 * self.scalars
