"""Cohort attestations: the key holders' signatures on which clients were in a sum (spec §11).

With them, a reader of a round's record need not trust the aggregator's account of the cohort.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from hashlib import sha256
from typing import Self

from secagg.wire.identity import Identity, is_signed, sign

_MAGIC = b"SACW\1"
_SIGNATURE = 64  # bytes


def _statement(proposal: bytes, cohort: bytes) -> bytes:
    """The signed proposal stands for the round's label, roster, parameters and reference."""
    return _MAGIC + sha256(proposal).digest() + cohort


def attestation_of(identity: Identity, proposal: bytes, clients: Collection[int]) -> bytes:
    """Return a key holder's signature, followed by the cohort as `AttestedCohort.digits`."""
    members = set(clients)
    cohort = b"".join(b"%d" % (client in members) for client in range(max(members) + 1))
    return sign(identity, _statement(proposal, cohort)) + cohort


@dataclass(frozen=True)
class AttestedCohort:
    digits: str  # "1" or "0" for each client index, up to the last that is in the cohort
    signatures: Mapping[bytes, bytes]  # by key holder

    @classmethod
    def gathered(cls, proposal: bytes, attestations: Mapping[bytes, bytes]) -> Self:
        """Return the cohort that the most key holders have validly attested."""
        valid = {
            holder: (data[_SIGNATURE:].decode("ascii", "replace"), data[:_SIGNATURE])
            for holder, data in attestations.items()
            if is_signed(holder, data[:_SIGNATURE], _statement(proposal, data[_SIGNATURE:]))
        }
        [(digits, _)] = Counter(said for said, _ in valid.values()).most_common(1) or [("", 0)]
        signatures = {h: signature for h, (said, signature) in valid.items() if said == digits}
        return cls(digits, signatures)

    def signers(self, proposal: bytes) -> set[bytes]:
        """Return the identities whose signatures hold for the round with this proposal."""
        statement = _statement(proposal, self.digits.encode())
        return {h for h, signature in self.signatures.items() if is_signed(h, signature, statement)}
