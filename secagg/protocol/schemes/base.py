"""`Scheme`: what the two schemes share, which is how an upload is cut into segments (spec §4)."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace

from secagg._util.binary import pack
from secagg.encoding.base import Block, Checked, Encoding
from secagg.protocol.committee import Committee
from secagg.protocol.messages.framing import UPLOAD_FIELDS, digest_of
from secagg.protocol.messages.shares import ShareBundle
from secagg.protocol.parameters import Parameters
from secagg.protocol.sizes import SPARE_CIPHERTEXTS, SecretShape, key_count
from secagg.ring.params import N, Residues, Words
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key
from secagg.wire.envelope import OVERHEAD

SEGMENT = 64  # ciphertexts: enough that a signature costs little, and within 4 MiB
PIECE = 32  # ciphertexts at once: more leave the cache, and with fewer, threads wait for the GIL


def pieces(block: Block, count: int = PIECE) -> Iterator[Block]:
    """Cut a block that has one value in each coefficient into pieces of `count` ciphertexts."""
    for first in range(0, block.count, count):
        start, stop = (min(block.start + at * N, block.stop) for at in (first, first + count))
        yield Block(block.index, block.group, start, stop, first, min(count, block.count - first))


def public_of(round_id: bytes, block: Block, secrets: SecretShape) -> Uniform:
    """Return the public polynomials a of a block or a piece: `rank` for each ciphertext."""
    seed = digest_of("a", round_id, pack("BI", block.group, block.index))
    return Uniform(seed, secrets.primes, block.first * secrets.rank)


class Scheme(ABC):
    """One round's encryption. `encoding` holds the reference, and `blocks` has each segment's."""

    words: int  # the size of one ciphertext

    def __init__(self, parameters: Parameters, encoding: Encoding, spread: int) -> None:
        """A value of the buffers takes `spread` coefficients."""
        self.parameters = parameters
        self.encoding = encoding
        self.secrets = SecretShape.of(parameters, key_count(parameters))
        self.blocks = encoding.cut(SEGMENT, spread)
        fewest = self.secrets.rank + SPARE_CIPHERTEXTS
        for key in range(self.secrets.keys):
            own = [block for block in self.blocks if self.key_of(block) == key]
            if sum(block.count for block in own) < fewest:
                self.blocks[own[0].index] = replace(own[0], count=fewest)

    def key_of(self, block: Block) -> int:
        return min(block.group, self.secrets.keys - 1)

    def sizes(self, holders: int, colluding: int) -> list[int]:
        """Return the size in words of each segment of an upload. The last is the share bundle."""
        bundle = ShareBundle(self.secrets, holders, colluding)
        return [*(block.count * self.words for block in self.blocks), bundle.words]

    def segment_bytes(self, committee: Committee) -> list[int]:
        """Return the size of each message of an upload, if every key holder makes an offer."""
        sizes = self.sizes(len(committee.members), committee.colluding)
        return [8 * size + OVERHEAD + UPLOAD_FIELDS.size for size in sizes]

    def public(self, round_id: bytes, block: Block) -> Uniform:
        return public_of(round_id, block, self.secrets)

    @abstractmethod
    def key(self, residues: Residues, engine: str) -> Key:
        """Prepare a key, or a sum of keys, for the kernels."""

    @abstractmethod
    def expected_error(self, degree: int) -> float:
        """Return the error bound before the final casts, if every client sends.

        If clients state their sample counts, each is taken to state `degree`.
        """

    @abstractmethod
    def encrypt(
        self, key: Key, a: Uniform, update: Checked, block: Block, degree: int
    ) -> tuple[Words, Words | None]:
        """Encrypt one block of an update. A robust scheme also returns the block's part of u."""
