"""The bodies of the aggregator's requests, and the shape of what a query is answered with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secagg._util.binary import Bytes, Reader, blob, pack, raw
from secagg.ring import packing
from secagg.ring.products import PROBES
from secagg.ring.params import Residues, Words
from secagg.errors import MessageError, RoundError
from secagg.protocol.parameters import Policy
from secagg.protocol.messages.framing import ENVELOPE, digest_of
from secagg.protocol.messages.opening import Opened, Proposal
from secagg.protocol.sizes import rank
from secagg.wire.envelope import Message, Subject

PARITIES = 2
# A client has one entry, so it cannot be in two rows.
ENTRY = np.dtype([("row", "<u2"), ("weight", "u1")])
Entries = NDArray[np.void]  # [key, client], of ENTRY


def flags(members: Iterable[int], count: int) -> bytes:
    chosen = set(members)
    return bytes(member in chosen for member in range(count))


def read_flags(reader: Reader, count: int) -> list[int]:
    return [member for member in range(count) if reader.flag()]


@dataclass(frozen=True, repr=False)
class Handover:
    """The announcement's offers, and for one holder, each client's ticket and box."""

    opened: Opened
    place: int
    items: dict[int, tuple[Message, Bytes]]  # by seat; the tickets are not yet verified

    @staticmethod
    def chunks(opened: Opened, place: int, items: Sequence[tuple[Bytes, Bytes]]) -> list[Bytes]:
        listed = (blob(part) for item in items for part in item)
        return [opened.to_bytes(), pack("BI", place, len(items)), *listed]

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal) -> Self:
        opened = Opened.read(reader, proposal)
        place = reader.choice(range(len(opened.offers)))
        items: dict[int, tuple[Message, Bytes]] = {}
        for _ in range(reader.one("I")):
            ticket, box = ENVELOPE.parse(reader.blob(), Subject.TICKET), reader.blob()
            if (seat := proposal.outline.members.get(ticket.sender)) is None:
                cause = f"{ticket.sender.hex()[:8]} has shares here, and is not on the roster"
                raise MessageError("stranger", cause, party=ticket.sender)
            if seat in items:
                raise MessageError("duplicate", f"client {seat} is counted twice", party=seat)
            items[seat] = ticket, box
        reader.end()
        return cls(opened, place, items)


@dataclass(frozen=True)
class Listing:
    """The clients that a request is about, and which upload of each."""

    seats: list[int]
    uploads: bytes  # a digest

    @classmethod
    def of(cls, tickets: dict[int, bytes], seats: Iterable[int]) -> Self:
        """`tickets` are digests, by seat."""
        seats = sorted(seats)
        return cls(seats, digest_of("uploads", *(tickets[seat] for seat in seats)))

    def to_bytes(self, terms: Policy) -> bytes:
        return flags(self.seats, terms.clients) + self.uploads

    @classmethod
    def read(cls, reader: Reader, terms: Policy) -> Self:
        return cls(read_flags(reader, terms.clients), reader.one("32s"))


def read_panel(reader: Reader, opened: Opened, own: int, smallest: int) -> list[int]:
    panel = read_flags(reader, len(opened.offers))
    if own not in panel:
        raise RoundError("the request is for a panel that this key holder is not in")
    if len(panel) < smallest:
        raise RoundError(
            f"the request names {len(panel)} key holders, and a panel needs {smallest}"
        )
    return panel


@dataclass(frozen=True)
class Shape:
    """What is measured of one group, in the order of an answer: pairs, directions, parities."""

    terms: Policy
    clients: int

    @property
    def directions(self) -> int:
        return PROBES + self.terms.rooted

    @property
    def polynomials(self) -> int:
        """For each of a key's polynomials, a row of A, each u and each w."""
        return rank(self.terms) * (rank(self.terms) + self.clients + self.directions)

    @property
    def pairs(self) -> tuple[NDArray[np.intp], ...]:
        return (
            np.tril_indices(self.clients) if self.terms.all_pairs else np.diag_indices(self.clients)
        )

    def measured(self, matrices: Words) -> Words:
        """The pairs' entries of [prime, i, j]."""
        rows, columns = self.pairs
        return matrices[:, rows, columns]

    @property
    def sizes(self) -> tuple[int, int, int]:
        n = self.clients
        return n * (n + 1) // 2 if self.terms.all_pairs else n, n * self.directions, n * PARITIES


@dataclass(frozen=True, repr=False)
class Query:
    listing: Listing
    nonce: bytes
    polynomials: list[Residues]  # for each key, as `Shape.polynomials` counts them

    def chunks(self, terms: Policy) -> list[Bytes]:
        packed = (raw(packing.pack(group)) for group in self.polynomials)
        return [self.listing.to_bytes(terms), self.nonce, *packed]

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal) -> Self:
        listing, nonce = Listing.read(reader, proposal.terms), reader.one("32s")
        count = Shape(proposal.terms, len(listing.seats)).polynomials
        polynomials = [packing.read_any(reader, count, 3) for _ in range(proposal.keys)]
        reader.end()
        return cls(listing, nonce, polynomials)


@dataclass(frozen=True, repr=False)
class Sums:
    """The sums of keys that are asked for. A plain round's one sum has no entries."""

    listing: Listing
    entries: Entries

    def to_bytes(self, terms: Policy) -> bytes:
        return self.listing.to_bytes(terms) + self.entries.tobytes()

    @classmethod
    def read(cls, reader: Reader, proposal: Proposal) -> Self:
        listing = Listing.read(reader, proposal.terms)
        shape = proposal.keys if proposal.secrets.scalars else 0, len(listing.seats)
        entries = reader.array(ENTRY, shape[0] * shape[1]).reshape(shape)
        reader.end()
        return cls(listing, entries)

    def rows(self) -> list[list[dict[int, int]]]:
        """For each key and each of its sums, the positive weights by seat."""
        if not len(self.entries):
            return [[dict.fromkeys(self.listing.seats, 1)]]
        keys = []
        for entries in self.entries:
            rows: list[dict[int, int]] = [{} for _ in range(int(entries["row"].max(initial=0)) + 1)]
            for seat, (row, weight) in zip(self.listing.seats, entries.tolist(), strict=True):
                if weight:
                    rows[row][seat] = weight
            keys.append(rows)
        return keys
