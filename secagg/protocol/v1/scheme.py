"""`Scheme`: what each party does in a round of one mode. plain.py and robust/ have the two."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from secagg._util.binary import Bytes, Reader
from secagg._util.pool import mapped
from secagg.ckks import packing
from secagg.ckks.engines import Engine
from secagg.ckks.keys import SecretKey
from secagg.ckks.params import Floats, N, Residues, Words
from secagg.encoding.base import Block, Checked, Encoding
from secagg.errors import RoundError
from secagg.protocol.interface import Exchange
from secagg.protocol.release import Release
from secagg.protocol.terms import Terms
from secagg.protocol.v1.desk import Desk
from secagg.wire.envelope import Series

if TYPE_CHECKING:
    from secagg.protocol.v1.robust.geometry import Geometry
    from secagg.protocol.v1.robust.verdict import Verdict

R = TypeVar("R")


class WrongSumError(RoundError):
    """The decrypted sum is not the one that the aggregator stated."""


class Sums:
    """The parts of a request for sums, at the key holder that is to decrypt them."""

    def __init__(self, series: Series, key: SecretKey, threads: int) -> None:
        self._series = series
        self._key = key
        self._threads = threads

    def decrypted(
        self,
        blocks: list[Block],
        rows: Sequence[int],
        moduli: Residues,
        decode: Callable[[Block, Floats], R],
    ) -> Iterator[R]:
        """Give `decode` each block's raw decryptions [sum, coefficient]; `rows` sums a group."""

        def work(task: tuple[Block, list[tuple[int, Bytes]]]) -> R:
            block, parts = task
            phases = np.empty((len(parts), block.count * N))
            for row, part in zip(phases, parts, strict=True):
                reader = self._series.verified(part)
                ciphertexts = packing.read(reader, block.count, moduli)
                reader.end()
                row[:] = self._key.phases(ciphertexts).reshape(-1)
            return decode(block, phases)

        tasks = ((block, list(self._series.parts(rows[block.group]))) for block in blocks)
        yield from mapped(work, tasks, self._threads)
        self._series.end()


class Scheme(ABC):
    words: int  # of one ciphertext in an upload

    def __init__(self, terms: Terms, encoding: Encoding) -> None:
        self.terms = terms
        self.encoding = encoding

    @abstractmethod
    def expected_error(self, degree: int) -> float: ...

    @abstractmethod
    def encrypt(self, update: Checked, block: Block, degree: int, engine: Engine) -> Words:
        """The client's step."""

    @abstractmethod
    def close(self, desk: Desk) -> Exchange[Any]:
        """The aggregator's step."""

    @abstractmethod
    def geometry(self) -> "Geometry":
        """What the key holder measures by, if the round is measured at all."""

    @abstractmethod
    def approve(self, head: Reader, verdict: "Verdict | None") -> Callable[[Sums], Release]:
        """The key holder's step: check who is in the sums, and return what decrypts them."""
