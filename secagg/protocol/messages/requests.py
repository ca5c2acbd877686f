"""The bodies of the aggregator's three requests: the shares, the query and the sum (spec §6)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secagg._util.binary import Bytes, Reader, blob, pack, raw
from secagg.errors import MessageError, RoundError
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.framing import digest_of, flags, read_flags
from secagg.protocol.messages.proposal import Proposal
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters
from secagg.protocol.repeats import ServedSum, read_sums, sums_to_bytes
from secagg.protocol.sizes import rank
from secagg.ring import packing
from secagg.ring.params import N, Residues, Words
from secagg.ring.products import PROBES
from secagg.wire.envelope import Message, Subject

PARITIES = 2  # checks, for each client, that its shares lie on one polynomial
# A client has one entry for each key, so it cannot be in two sums.
ENTRY = np.dtype([("row", "<u2"), ("weight", "u1")])


@dataclass(frozen=True, repr=False)
class ShareRequest:
    """The request that hands one key holder its shares, with the round's offers."""

    opening: Opening
    holder: int
    shares: dict[int, tuple[Message, Bytes]]  # by client, an unverified commitment and a share

    @staticmethod
    def chunks(opening: Opening, holder: int, shares: Sequence[tuple[Bytes, Bytes]]) -> list[Bytes]:
        listed = (blob(part) for pair in shares for part in pair)
        return [opening.to_bytes(), blob(opening.stage), pack("BI", holder, len(shares)), *listed]

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal) -> Self:
        opening = Opening.read(reader, proposal).at(bytes(reader.blob()))
        parameters = proposal.parameters
        is_misplaced = opening.is_for_statements and parameters.mode is Mode.ROBUST
        if len(opening.stage) not in ((0,) if parameters.limit else (0, 32)) or is_misplaced:
            raise reader.malformed("the round has no such stage")  # [G2]
        holder = reader.choice(range(len(opening.offers)))
        shares: dict[int, tuple[Message, Bytes]] = {}
        for _ in range(reader.one("I")):
            commitment, encrypted = Message.parse(reader.blob(), Subject.COMMITMENT), reader.blob()
            if (client := proposal.indices.get(sender := commitment.sender)) is None:  # [H1]
                cause = f"{sender.hex()[:8]} has shares here, and is not on the roster"
                raise MessageError("stranger", cause, party=sender)
            if client in shares:  # [H2]
                raise MessageError("duplicate", f"client {client} is counted twice", party=client)
            shares[client] = commitment, encrypted
        reader.end()
        return cls(opening, holder, shares)


def read_panel(reader: Reader, opening: Opening, own: int, smallest: int) -> list[int]:
    """Read the key holders that a request is for, and check [M2]."""
    panel = read_flags(reader, len(opening.offers))
    if own not in panel:
        raise RoundError("the request is for a panel that this key holder is not in")
    if len(panel) < smallest:
        raise RoundError(
            f"the request names {len(panel)} key holders, and a panel needs {smallest}"
        )
    return panel


@dataclass(frozen=True)
class Listing:
    """The clients that a request is about, and a digest that names one upload of each."""

    clients: list[int]
    uploads: bytes

    @classmethod
    def of(cls, commitments: Mapping[int, bytes], clients: Iterable[int]) -> Self:
        """`commitments` has the digest of each client's share commitment."""
        clients = sorted(clients)
        return cls(clients, digest_of("uploads", *(commitments[client] for client in clients)))

    def to_bytes(self, parameters: Parameters) -> bytes:
        return flags(self.clients, parameters.clients) + self.uploads

    @classmethod
    def read(cls, reader: Reader, parameters: Parameters) -> Self:
        return cls(read_flags(reader, parameters.clients), reader.one("32s"))


@dataclass(frozen=True)
class QueryShape:
    """What a query measures under one key: pairs of clients, directions, and parities."""

    parameters: Parameters
    clients: int

    @property
    def directions(self) -> int:
        """The range probes, and then any root update."""
        return PROBES + self.parameters.rooted

    @property
    def polynomials(self) -> int:
        """The query's size: for each polynomial of a key, each u and each w."""
        return rank(self.parameters) * (self.clients + self.directions)

    @property
    def pairs(self) -> tuple[NDArray[np.intp], ...]:
        n = self.clients
        return np.tril_indices(n) if self.parameters.all_pairs else np.diag_indices(n)

    def measured(self, matrices: Words) -> Words:
        """Pick the measured pairs out of matrices [prime, i, j]."""
        rows, columns = self.pairs
        return matrices[:, rows, columns]

    @property
    def sizes(self) -> tuple[int, int, int]:
        """How many entries an answer has for the pairs, the directions and the parities."""
        n = self.clients
        pairs = n * (n + 1) // 2 if self.parameters.all_pairs else n
        return pairs, n * self.directions, n * PARITIES


@dataclass(frozen=True, repr=False)
class Query:
    """A robust round's request for the terms of the inner products that involve a key."""

    listing: Listing
    nonce: bytes  # the seed of the parity checks
    seeds: list[bytes]  # for each key, of its probe directions
    polynomials: list[Residues]  # for each key, each u and then each w, as [rank, index, prime, N]

    def chunks(self, parameters: Parameters) -> list[Bytes]:
        packed = (raw(packing.pack(group)) for group in self.polynomials)
        return [self.listing.to_bytes(parameters), self.nonce, *self.seeds, *packed]

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal) -> Self:
        listing, nonce = Listing.read(reader, proposal.parameters), reader.one("32s")
        count = QueryShape(proposal.parameters, len(listing.clients)).polynomials
        seeds, shape = list(reader.unpack("32s" * proposal.keys)), (proposal.secrets.rank, -1, 3, N)
        polynomials = [packing.read_any(reader, count, 3).reshape(shape) for _ in seeds]
        reader.end()
        return cls(listing, nonce, seeds, polynomials)


@dataclass(frozen=True, repr=False)
class SumRequest:
    """The request for weighted sums of the clients' keys."""

    listing: Listing
    entries: NDArray[np.void]  # [key, client] of ENTRY. A linear round has none: all weigh 1
    earlier: frozenset[ServedSum]  # what the panel has served on this topic before

    def to_bytes(self, parameters: Parameters) -> bytes:
        listing = self.listing.to_bytes(parameters)
        return listing + self.entries.tobytes() + sums_to_bytes(self.earlier)

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal) -> Self:
        listing = Listing.read(reader, proposal.parameters)
        keys = proposal.keys if proposal.parameters.mode is Mode.ROBUST else 0
        entries = reader.array(ENTRY, keys * len(listing.clients))
        earlier = read_sums(reader)
        reader.end()
        return cls(listing, entries.reshape(keys, len(listing.clients)), earlier)

    def rows(self) -> list[list[dict[int, int]]]:
        """Return, for each key and each of its sums, the positive weights by client index."""
        if not len(self.entries):
            return [[dict.fromkeys(self.listing.clients, 1)]]
        keys = []
        for entries in self.entries:
            rows: list[dict[int, int]] = [{} for _ in range(int(entries["row"].max(initial=0)) + 1)]
            for client, (row, weight) in zip(self.listing.clients, entries.tolist(), strict=True):
                if weight:
                    rows[row][client] = weight
            keys.append(rows)
        return keys
