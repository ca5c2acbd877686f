"""The aggregator's side of a round's last exchange: the sums that it asks to have decrypted.

The head states who is in each sum, and with what weight. A part follows for each segment and sum.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from secagg._util.binary import pack, raw
from secagg._util.pool import mapped, submitted
from secagg.ckks import ntt, packing, randomness, ring
from secagg.ckks.compact import Compact
from secagg.ckks.params import Floats, N, Residues, Words
from secagg.ckks.weighted import weighted_sum
from secagg.roles import robust, spool
from secagg.roles.job import Scheme
from secagg.roles.plain import PlainScheme
from secagg.roles.scheme import Segment
from secagg.roles.spool import Stored
from secagg.rules.base import Selection
from secagg.wire.envelope import SeriesWriter


def plain_head(degrees: Floats) -> bytes:
    return degrees.astype(np.uint64).tobytes()


def robust_head(selections: list[Selection]) -> bytes:
    head = b""
    for selection in selections:
        mix = np.zeros((0, 0)) if selection.mix is None else selection.mix
        head += pack("II", len(selection.sums), len(mix))
        head += _multipliers(selection.sums).tobytes() + mix.tobytes()
    return head


def _multipliers(sums: Floats) -> Words:
    return np.rint(sums * robust.COEFFICIENT_SCALE).astype(np.uint64)


@dataclass(frozen=True)
class SumTask:
    """An executor's task: arithmetic on ciphertexts, with no key and no randomness."""

    stored: list[Stored]
    count: int
    how: Compact | list[int]  # a plain round's format, or a robust round's multipliers

    def run(self) -> Residues:
        size = self.stored[0].size
        buffer = np.empty(size, np.uint64) if isinstance(self.stored[0], spool.Extent) else None
        uploads = (spool.load(item, buffer) for item in self.stored)
        if isinstance(self.how, Compact):
            return self.how.add(uploads, self.count)
        return weighted_sum(uploads, self.how, self.count)


class Sums:
    """The parts of a request. They come out the same each time, so a repeat shows nothing new."""

    def __init__(
        self,
        scheme: Scheme,
        weights: list[Floats],
        stored: Callable[[list[int], Segment], list[Stored]],
        seed: bytes,
    ) -> None:
        """`weights` has rows [sum, member] for each group."""
        self._scheme, self._weights, self._stored = scheme, weights, stored
        self._seed = seed

    def _tasks(self) -> Iterator[SumTask]:
        scheme = self._scheme
        for segment in scheme.segments:
            for row in self._weights[segment.group]:
                members = np.flatnonzero(row).tolist()
                how: Compact | list[int] = (
                    scheme.format
                    if isinstance(scheme, PlainScheme)
                    else _multipliers(row[members]).tolist()
                )
                yield SumTask(self._stored(members, segment), segment.count, how)

    def _drown(self, total: Residues, number: int, deviation: float) -> None:
        """Without this noise, the key holder could read a clipped update off the sum."""
        seed = sha256(self._seed + pack("Q", number)).digest()
        noise = randomness.gaussian(len(total) * N, deviation, seed).reshape(-1, N)
        total[:, 0] = ring.combine(total[:, 0], ntt.forward(ring.residues(noise)))

    def messages(
        self, writer: SeriesWriter, threads: int, executor: Executor | None
    ) -> Iterator[bytes]:
        def part(item: tuple[int, tuple[Floats, SumTask | Residues]]) -> bytes:
            number, (row, work) = item
            total = work.run() if isinstance(work, SumTask) else np.array(work)
            if self._scheme.terms.robust:
                self._drown(total, number, float(robust.sum_noise(row)))
            return writer.part(number, raw(packing.pack(total)))

        yield writer.head
        work: Iterator[SumTask | Residues] = self._tasks()
        if executor is not None:
            work = submitted(executor, SumTask.run, self._tasks(), 32)
        rows = (row for segment in self._scheme.segments for row in self._weights[segment.group])
        yield from mapped(part, enumerate(zip(rows, work, strict=True)), threads)
