"""The sizes of ciphertexts, keys and shares, which follow from a round's parameters."""

from dataclasses import dataclass
from typing import Self

from secagg.errors import UsageError
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters
from secagg.ring.packing import RESIDUE_WORDS
from secagg.ring.params import Residues, ciphertexts_for
from secagg.ring.products import PROBES
from secagg.ring.rounded import MOST_BITS, Rounded
from secagg.weights.layout import Kind

SEED = 32  # bytes
# A key encrypts more ciphertexts than it has polynomials. Otherwise a holder of the key could read
# a robust update from the query, and a lying holder could shift a linear result unseen.
SPARE_CIPHERTEXTS = 1
_BITS = 27  # for one client: 25 from zero to the bound, a sign, and half of the range to spare


def log2_up(number: int) -> int:
    return (number - 1).bit_length()


def headroom(parameters: Parameters) -> int:
    """Return h of spec §3: extra bits, because a stated count may be far below its cap."""
    return log2_up(max(parameters.degrees)) if parameters.declared else 0


def linear_format(parameters: Parameters) -> Rounded:
    """Return the ciphertext format of a linear round, with the width w = 27 + log(n) + h."""
    width = _BITS + log2_up(parameters.clients) + headroom(parameters)
    if width > MOST_BITS:  # [P5]
        most = MOST_BITS - _BITS - log2_up(parameters.clients)
        raise UsageError(
            f"{parameters.clients:,} clients can state degrees of up to 2^{most} at full precision",
            option="max_degree",
            remedies=["lower {max_degree}", "count the samples in larger units"],
        )
    return Rounded(width)


def key_count(parameters: Parameters) -> int:
    """Return how many keys a client draws. A robust round weighs the running statistics apart from
    the parameters, so they need a key of their own."""
    statistics = parameters.layout.span(Kind.RUNNING_MEAN, Kind.RUNNING_VAR)
    return 2 if parameters.mode is Mode.ROBUST and statistics.size else 1


def rank(parameters: Parameters) -> int:
    """Return R of spec §4, the number of polynomials in a key.

    Each pair that a client is measured in can leak 87 bits of its key, so 167 pairs can use up a
    polynomial. protocols/security.md derives these figures.
    """
    return 1 + -(-(parameters.clients - 32) // 166) if parameters.all_pairs else 1


def ciphertext_counts(parameters: Parameters) -> tuple[int, ...]:
    """Return how many ciphertexts each key of a robust round encrypts. A linear round has ()."""
    if parameters.mode is Mode.LINEAR:
        return ()
    layout, fewest = parameters.layout, rank(parameters) + SPARE_CIPHERTEXTS
    spans = layout.parameters, layout.span(Kind.RUNNING_MEAN, Kind.RUNNING_VAR)
    return tuple(max(ciphertexts_for(span.size), fewest) for span in spans if span.size)


@dataclass(frozen=True)
class SecretShape:
    """The shape of what one client shares among the key holders (spec §5)."""

    keys: int
    rank: int
    primes: int
    scalars: int  # for each key, the noise of its range probes

    @classmethod
    def of(cls, parameters: Parameters, keys: int) -> Self:
        if parameters.mode is Mode.ROBUST:
            return cls(keys, rank(parameters), 3, PROBES)
        return cls(keys, 1, linear_format(parameters).primes, 0)

    @property
    def polynomials(self) -> int:
        return self.keys * self.rank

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
