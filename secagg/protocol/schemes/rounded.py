"""What the schemes of a linear round share: each client weights its values, and they are added.

A client sends the top w bits of each coefficient of b = a·s + e + m (spec §4). The sum of the keys
decrypts the sum of the ciphertexts (spec §7). A valid sum does not fill the whole range, so garbage
shows. protocols/security.md derives the error budget.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from secagg.ckks.engines import multiplier_of
from secagg.encoding.base import PARAMETERS, Block, Checked, Encoding
from secagg.errors import RoundError
from secagg.protocol.messages.release import Release
from secagg.protocol.parameters import Parameters
from secagg.protocol.ranges import Ranges
from secagg.protocol.schemes.base import KeyOf, Scheme, pieces, public_of
from secagg.ring.params import Floats, Residues, Words, padded
from secagg.ring.randomness import Stream
from secagg.ring.rounded import Rounded
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key
from secagg.weights.ranges import peak_of

# It calls its argument with each piece, and with that piece's decrypted sum in steps.
EachPiece = Callable[[Callable[[Block, Floats], None]], None]


def garbage(what: str) -> RoundError:
    return RoundError(
        f"the decrypted sum {what}, so nothing is released. A client's upload or key, or a key "
        "holder's answer, is garbage, and a linear round cannot tell whose",
        remedies=[
            "start a new round with the same clients",
            "find the client with a robust {rule}, and leave it out with {may_reveal}",
        ],
    )


def require_within(steps: Floats, most: float) -> None:
    if peak_of(steps) > most * (1 + 1e-12):  # [D3]
        raise garbage("is beyond the round's range")


class RoundedScheme(Scheme):
    def __init__(
        self,
        parameters: Parameters,
        encoding: Encoding,
        blocks: list[Block],
        formats: Sequence[Rounded],
    ) -> None:
        """`formats` has one for each block."""
        super().__init__(parameters, encoding, blocks)
        self._formats = formats

    def format(self, block: Block) -> Rounded:
        return self._formats[block.index]

    def words(self, block: Block) -> int:
        return self.format(block).words

    def public(self, round_id: bytes, block: Block) -> Uniform:
        return public_of(round_id, block, self.format(block).primes)

    def keys(self, residues: Residues, engine: str) -> KeyOf:
        by_primes = {each.primes: each for each in self._formats}
        keys = {n: each.key(residues, multiplier_of(engine)) for n, each in by_primes.items()}
        return lambda block: keys[self.format(block).primes]

    def pieces(self, block: Block) -> Iterator[Block]:
        return pieces(block) if block.group == PARAMETERS else iter([block])

    def encrypt(
        self, key: Key, a: Uniform, update: Checked, block: Block, degree: int
    ) -> tuple[Words, None]:
        rounded, coins = self.format(block), Stream()
        out = np.empty((block.count, rounded.words), np.uint64)
        for piece in self.pieces(block):
            values, scale = self._message(update.values(piece), piece, degree)
            target = out[piece.first : piece.first + piece.count].reshape(-1)
            rounded.encrypt(key, a, coins, padded(values, piece.count), scale, target)
        return out.reshape(-1), None

    def _unpadded(self, piece: Block, steps: Floats, clients: int, spread: int = 1) -> Floats:
        """Return the steps of a piece's values, each of which has `spread` coefficients."""
        steps, used = steps.reshape(-1), piece.size * spread
        if peak_of(steps[used:]) > self.format(piece).rounding * clients:  # [D1]
            raise garbage("is not zero after its last value")
        return steps[:used]

    def require_precise(self, degrees: Floats) -> None:
        """Raise if noise would swamp a sum with these sample counts, before it is decrypted."""

    @abstractmethod
    def _message(self, values: Floats, piece: Block, degree: int) -> tuple[Floats, float]:
        """Return a piece's coefficients, and the factor that takes them to steps."""

    @abstractmethod
    def decoded(
        self, each_piece: EachPiece, degrees: Floats, in_place: bool = False
    ) -> Release | Ranges:
        """Read the decrypted sum. Raise unless uploads with these sample counts can give it.

        A result `in_place` overwrites the reference.
        """
