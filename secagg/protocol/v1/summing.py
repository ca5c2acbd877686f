"""The aggregator's side of a round's last exchange: the sums that it asks to have decrypted.

The head states who is in each sum, and with what weight. A part follows for each block and sum.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import sha256

from secagg._util.binary import pack, raw
from secagg._util.pool import mapped
from secagg.ckks import ntt, packing, randomness, ring
from secagg.ckks.params import N, Residues
from secagg.protocol.adding import Adder, SumTask, deferred
from secagg.protocol.interface import Answers, Released
from secagg.protocol.phases import Step
from secagg.protocol.release import Release
from secagg.protocol.v1.desk import Asking, Desk
from secagg.wire.envelope import Subject


@dataclass(frozen=True)
class Sum:
    """One sum over a group's blocks."""

    members: list[int]
    add: Adder[Residues]
    noise: float = 0  # the deviation of what is added to it


class SumExchange(Asking[Released]):
    """Its parts come out the same each time, so a repeat shows nothing new."""

    step = Step.RELEASE

    def __init__(self, desk: Desk, head: bytes, sums: list[list[Sum]]) -> None:
        """`sums` has a list for each group."""
        super().__init__(desk)
        self._seed = desk.opener.vault.seed("noise")
        self._writer = desk.request(Subject.SUM, head)
        blocks = desk.opener.job.encoding.blocks
        self._parts = [(block, each) for block in blocks for each in sums[block.group]]

    def _tasks(self) -> Iterator[SumTask[Residues]]:
        for block, each in self._parts:
            yield SumTask(
                self._desk.intake.stored(each.members, block.index), block.count, each.add
            )

    def _drown(self, total: Residues, number: int, deviation: float) -> None:
        """Without this noise, the key holder could read a clipped update off a weighted sum."""
        seed = sha256(self._seed + pack("Q", number)).digest()
        noise = randomness.gaussian(len(total) * N, deviation, seed).reshape(-1, N)
        total[:, 0] = ring.combine(total[:, 0], ntt.forward(ring.residues(noise)))

    def request(self, holder: bytes) -> Iterator[bytes]:
        def part(item: tuple[int, Callable[[], Residues]]) -> bytes:
            number, work = item
            total = work()
            _, each = self._parts[number]
            if each.noise:
                self._drown(total, number, each.noise)
            return self._writer.part(number, raw(packing.pack(total)))

        yield self._writer.head
        compute = self._desk.opener.compute
        work = deferred(self._tasks(), compute.executor)
        yield from mapped(part, enumerate(work), compute.threads)

    def read(self, answers: Answers) -> Released:
        answer = self._desk.sole(answers)
        series = self._desk.answer_to(self._writer, answer, Subject.RELEASE)
        release = Release.read(series, self._desk.opener.job.terms.result_layout)
        return Released(release.values, release.error_bound, list(map(bytes, answer)))

    def follow(self, answer: Released) -> Released:
        return answer
