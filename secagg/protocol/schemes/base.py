"""`Scheme`: how values become ciphertexts and back. plain.py and robust.py have the two."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from secagg._util.binary import pack
from secagg.ring.params import N, Residues, Words, ciphertexts_for
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key
from secagg.encoding.base import BUFFERS, PARAMETERS, Block, Checked, Encoding
from secagg.protocol.parameters import Terms
from secagg.protocol.messages.framing import digest_of
from secagg.protocol.messages.shares import Parcel
from secagg.protocol.sizes import Secrets, key_count

SEGMENT = 64  # ciphertexts: enough that a signature costs little, and within 4 MiB
PIECE = 32  # ciphertexts at once: more leave the cache, and with fewer, threads wait for the GIL
# With no more ciphertexts than a key has polynomials, a holder of the key reads a robust update
# from the query, and a lying holder can shift a plain result unseen.
SPARE_CIPHERTEXTS = 1


def pieces(block: Block, count: int = PIECE) -> Iterator[Block]:
    """A block of one value a coefficient, cut up. A piece's `first` counts within the block."""
    for first in range(0, block.count, count):
        start, stop = (min(block.start + at * N, block.stop) for at in (first, first + count))
        yield Block(block.index, block.group, start, stop, first, min(count, block.count - first))


class Scheme(ABC):
    words: int  # of one ciphertext

    def __init__(self, terms: Terms, encoding: Encoding, spread: int) -> None:
        """A value of the buffers takes `spread` coefficients. There is a block for each segment."""
        self.terms = terms
        self.encoding = encoding
        self.secrets = Secrets.of(terms, key_count(terms))
        self.blocks: list[Block] = []
        for group, each in ((PARAMETERS, 1), (BUFFERS, spread)):
            size, step = encoding.spans[group].size, SEGMENT * N // each
            for start in range(0, size, step):
                stop = min(start + step, size)
                count = ciphertexts_for(each * (stop - start))
                self.blocks.append(Block(len(self.blocks), group, start, stop, 0, count))
        fewest = self.secrets.rank + SPARE_CIPHERTEXTS
        for key in range(self.secrets.keys):
            own = [block for block in self.blocks if self.key_of(block) == key]
            if sum(block.count for block in own) < fewest:
                self.blocks[own[0].index] = replace(own[0], count=fewest)

    def key_of(self, block: Block) -> int:
        return min(block.group, self.secrets.keys - 1)

    def sizes(self, holders: int, colluding: int) -> list[int]:
        """Of an upload's segments, in words."""
        parcel = Parcel(self.secrets, holders, colluding)
        return [*(block.count * self.words for block in self.blocks), parcel.words]

    def public(self, round_id: bytes, block: Block) -> Uniform:
        """The polynomials a of a block, or of a piece of one: `rank` for each ciphertext."""
        seed = digest_of("a", round_id, pack("BI", block.group, block.index))
        return Uniform(seed, self.secrets.primes, block.first * self.secrets.rank)

    @abstractmethod
    def key(self, residues: Residues, engine: str) -> Key: ...

    @abstractmethod
    def expected_error(self, degree: int) -> float: ...

    @abstractmethod
    def encrypt(self, key: Key, a: Uniform, update: Checked, block: Block, degree: int) -> Words:
        """The client's step."""
