"""The release: all that a client needs to verify a round's result and to compute it (spec §7).

Its head has the ranges. Its parts, end to end, have each *sum* of the round: that of any linear
statements, and then that of the uploads. `secagg.protocol.verification` reads those.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from secagg._util.binary import Bytes, Reader, pack, raw
from secagg.protocol.messages.announcement import Announcement
from secagg.protocol.weighing import Weighing
from secagg.ring import packing, unrounded
from secagg.ring.params import N, Residues, Whole, Words
from secagg.wire.envelope import Series, Subject, signed_series
from secagg.wire.identity import Identity

_WHAT = "the release message"


def signed_release(
    identity: Identity, round_id: bytes, ranges: bytes, parts: Iterable[Bytes]
) -> Iterator[bytes]:
    return signed_series(identity, Subject.RELEASE, round_id, ranges, parts)[0]


def weighing_field(weighing: Weighing) -> bytes:
    return weighing.weights.astype(np.uint8).tobytes() + pack("d", weighing.scale)


def phases_field(sums: Whole) -> bytes:
    width, words = packing.pack_signed(sums)
    return pack("B", width) + raw(words)


class ReleaseReader:
    """Reads the fields of the announced round's release. It holds one part at a time."""

    def __init__(self, messages: Iterable[Bytes], announcement: Announcement) -> None:
        aggregator, round_id = announcement.proposal.aggregator, announcement.opening.round_id
        self._series = Series(messages, aggregator, round_id, Subject.RELEASE)
        self.head, self._rest = self._series.head.body, memoryview(b"")

    def into(self, target: memoryview) -> None:
        """Fill `target` with the next bytes."""
        while target:
            if not self._rest:
                self._rest = self._series.part().body
                if not self._rest:  # [V1]
                    raise Reader(b"", _WHAT).malformed("a part is empty")
            size = min(len(target), len(self._rest))
            target[:size], target, self._rest = self._rest[:size], target[size:], self._rest[size:]

    def fields(self, size: int) -> Reader:
        self.into(data := memoryview(bytearray(size)))
        return Reader(data, _WHAT)

    def words(self, count: int) -> Words:
        self.into(raw(out := np.empty(count, np.uint64)))
        return out

    def polynomials(self, count: int, primes: int) -> Residues:
        size = 8 * count * primes * packing.RESIDUE_WORDS
        return packing.read_any(self.fields(size), count, primes)

    def weighing(self, clients: int) -> Weighing:
        reader = self.fields(clients + 8)
        return Weighing(reader.array(np.uint8, clients).astype(np.int64), reader.one("d"))

    def phases(self, count: int) -> Whole:
        """Read one segment of a robust sum, as [count, N]."""
        reader = self.fields(1)
        if not 1 <= (width := reader.one("B")) <= unrounded.PHASE_BITS:  # [V9]
            raise reader.malformed(f"its numbers cannot have {width} bits")
        return packing.unpack_signed(self.words(count * width * N // 64), width)

    def end(self) -> None:
        Reader(self._rest, _WHAT).end()
        self._series.end()
