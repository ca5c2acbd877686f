"""`Scheme`: what all schemes share, which is how an upload is cut into segments (spec §4)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from secagg._util.binary import Bytes, pack
from secagg.encoding.assembly import Move
from secagg.encoding.base import PARAMETERS, Block, Checked, Encoding
from secagg.protocol.committee import Committee
from secagg.protocol.messages.framing import UPLOAD_FIELDS, digest_of
from secagg.protocol.messages.shares import ShareBundle
from secagg.protocol.parameters import Parameters
from secagg.protocol.sizes import SecretShape, fewest_ciphertexts, key_count, key_primes
from secagg.ring.params import N, Residues, Words
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key
from secagg.weights.flat import Flat
from secagg.wire.envelope import OVERHEAD

SEGMENT = 64  # ciphertexts: enough that a signature costs little, and within 4 MiB
PIECE = 32  # ciphertexts at once: more leave the cache, and with fewer, threads wait for the GIL
KeyOf = Callable[[Block], Key]  # gives the key that a block is under


@dataclass(frozen=True, repr=False)
class Decrypted:
    """A round's result."""

    values: Flat
    error_bound: float
    moves: Sequence[Move] = ()  # from the reference, if the result has overwritten that


def pieces(block: Block, count: int = PIECE) -> Iterator[Block]:
    """Cut a block that has one value in each coefficient into pieces of `count` ciphertexts."""
    for first in range(0, block.count, count):
        start, stop = (min(block.start + at * N, block.stop) for at in (first, first + count))
        yield Block(block.index, block.group, start, stop, first, min(count, block.count - first))


def public_of(round_id: bytes, block: Block, primes: int, rank: int = 1) -> Uniform:
    """Return the public polynomials a of a block or a piece: `rank` for each ciphertext."""
    seed = digest_of("a", round_id, pack("BI", block.group, block.index))
    return Uniform(seed, primes, block.first * rank)


class Scheme(ABC):
    """One round's encryption. `encoding` holds the reference, and `blocks` has each segment's."""

    def __init__(self, parameters: Parameters, encoding: Encoding, blocks: list[Block]) -> None:
        self.parameters, self.encoding = parameters, encoding
        self.secrets = SecretShape.of(parameters, key_count(parameters), key_primes(parameters))
        self.blocks = blocks or [Block(0, PARAMETERS, 0, 0, 0, 0)]  # if nobody has changed anything
        fewest = fewest_ciphertexts(parameters)
        for key in range(self.secrets.keys):
            own = [block for block in self.blocks if self.key_of(block) == key]
            if sum(block.count for block in own) < fewest:
                self.blocks[own[0].index] = replace(own[0], count=fewest)

    def key_of(self, block: Block) -> int:
        return min(block.group, self.secrets.keys - 1)

    def useful_threads(self, threads: int) -> int:
        """Return how many threads are worth starting, which is one for each whole piece at most."""
        return max(1, min(threads, sum(block.count for block in self.blocks) // PIECE))

    def sizes(self, holders: int, colluding: int) -> list[int]:
        """Return the size in words of each segment of an upload. The last is the share bundle."""
        bundle = ShareBundle(self.secrets, holders, colluding)
        return [*(block.count * self.words(block) for block in self.blocks), bundle.words]

    def segment_bytes(self, committee: Committee) -> list[int]:
        """Return the size of each message of an upload, if every key holder makes an offer."""
        sizes = self.sizes(len(committee.members), committee.colluding)
        return [8 * size + OVERHEAD + UPLOAD_FIELDS.size for size in sizes]

    @abstractmethod
    def words(self, block: Block) -> int:
        """Return the size of one of the block's ciphertexts."""

    @abstractmethod
    def public(self, round_id: bytes, block: Block) -> Uniform: ...

    @abstractmethod
    def keys(self, residues: Residues, engine: str) -> KeyOf:
        """Prepare a client's keys, which lie end to end, for the kernels."""

    @abstractmethod
    def encrypt(
        self, key: Key, round_id: bytes, update: Checked, block: Block, degree: int
    ) -> tuple[Words, Words]:
        """Encrypt one block of an update. Also return its part of the key's hash, not reduced."""

    def key_check(self, residues: Residues, round_id: bytes) -> tuple[Bytes, Words]:
        """Return the ciphertexts that show a wrong key, if there are any, and their hash."""
        return b"", np.zeros(self.secrets.hash_shape, np.uint64)

    def noise_bounds(self, degree: int) -> dict[str, float]:
        """Return the noise in each tensor of the result that a user's limit causes.

        It is that of a mean of all clients. If they state their sample counts, each has `degree`.
        """
        return {}
