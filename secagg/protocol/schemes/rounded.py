"""What the schemes of a linear round share: each client weights its values, and they are added.

A client sends the top w bits of each coefficient of b = a·s + e + m (spec §4). The sum of the keys
decrypts the sum of the ciphertexts (spec §7). A valid sum does not fill the whole range, so garbage
shows. protocols/security.md derives the error budget.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from secagg._util.binary import Bytes, raw
from secagg._util.pool import mapped
from secagg.ckks.engines import multiplier_of
from secagg.encoding.base import PARAMETERS, Block, Checked, Encoding
from secagg.errors import RoundError
from secagg.protocol.parameters import Parameters
from secagg.protocol.ranges import Ranges
from secagg.protocol.schemes import keycheck
from secagg.protocol.schemes.base import Decrypted, KeyOf, Scheme, pieces, public_of
from secagg.ring.arithmetic import reduced_sum
from secagg.ring.params import Floats, Residues, Words, padded
from secagg.ring.randomness import Stream
from secagg.ring.rounded import Rounded
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key
from secagg.weights.ranges import peak_of

# It calls its argument with each piece, and with that piece's decrypted sum in steps.
EachPiece = Callable[[Callable[[Block, Floats], None]], None]


@dataclass(frozen=True, repr=False)
class Total:
    """The sum of a cohort's uploads."""

    round_id: bytes
    degrees: Floats  # each client's sample count, or 0 if it is not in the cohort
    key: Residues
    check: Words  # the sum of the key checks
    sums: Iterable[
        Callable[[], Words]
    ]  # for each of the scheme's pieces, a call that gives its sum


class BadSumError(RoundError):
    """A sum must not be released. `what` says why, after the words "the sum"."""

    def __init__(self, message: str, what: str = "is swamped by noise", **details: Any) -> None:
        super().__init__(message, **details)
        self.what = what


def garbage(what: str) -> RoundError:
    return BadSumError(
        f"the decrypted sum {what}, so nothing is released. A client's upload or key, or a key "
        "holder's answer, is garbage, and a linear round cannot tell whose",
        what,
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
        self, key: Key, round_id: bytes, update: Checked, block: Block, degree: int
    ) -> tuple[Words, Words]:
        rounded, coins, a = self.format(block), Stream(), self.public(round_id, block)
        out = np.empty((block.count, rounded.words), np.uint64)
        hashed = np.zeros(self.secrets.hash_shape[1:], np.uint64)
        for piece in self.pieces(block):
            values, scale = self._message(update.values(piece), piece, degree)
            target = out[piece.first : piece.first + piece.count].reshape(-1)
            own = rounded.encrypt(key, a, coins, padded(values, piece.count), scale, target)
            hashed[0, : rounded.primes] += own
        return out.reshape(-1), hashed

    @property
    def check_format(self) -> Rounded:
        assert self.secrets.key_check is not None
        return self.secrets.key_check

    def key_check(self, residues: Residues, round_id: bytes) -> tuple[Bytes, Words]:
        key = self.check_format.key(residues)
        words, hashed = keycheck.encrypted(self.check_format, round_id, key)
        return raw(words), hashed[None, None].astype(np.uint64)

    @property
    def all_pieces(self) -> list[Block]:
        return [piece for block in self.blocks for piece in self.pieces(block)]

    def opened(
        self,
        total: Total,
        engine: str,
        threads: int,
        in_place: bool,
        keep: Callable[[Words], None] = lambda sums: None,
    ) -> tuple[Decrypted | Ranges, Residues]:
        """Decrypt and read a sum. Also return its hash, which the caller must compare.

        The aggregator and the clients all get the result from here, so they get the same bits.
        `keep` is called with each piece's sum in turn.
        """
        round_id, clients = total.round_id, int(np.count_nonzero(total.degrees))
        key = self.check_format.key(total.key)
        first = keycheck.hash_if_opened(self.check_format, round_id, key, total.check, clients)
        if first is None:
            raise garbage("is not zero in its key check")
        key_of, hashed = self.keys(total.key, engine), first.astype(np.uint64)

        def each_piece(take: Callable[[Block, Floats], None]) -> None:
            def work(item: tuple[Block, Callable[[], Words]]) -> tuple[Words, Residues]:
                piece, sums = item[0], item[1]()
                public = self.public(round_id, piece)
                steps, own = self.format(piece).decrypt(key_of(piece), public, sums)
                take(piece, steps)
                return sums, own

            items = zip(self.all_pieces, total.sums, strict=True)
            for sums, own in mapped(work, items, self.useful_threads(threads)):
                keep(sums)
                hashed[: len(own)] += own

        result = self.decoded(each_piece, total.degrees, in_place)
        return result, reduced_sum(hashed)[None, None]

    def hash_of(self, round_id: bytes, check: Words, sums: Iterable[Words]) -> Residues:
        """Return the hash of a sum whose key is not at hand."""
        zero = np.zeros(self.secrets.hash_shape[1:], np.uint32)
        formats = [self.check_format, *map(self.format, self.all_pieces)]
        others = (self.public(round_id, piece) for piece in self.all_pieces)
        publics = chain([keycheck.public(self.check_format, round_id)], others)
        hashed = np.zeros(self.secrets.hash_shape, np.uint64)
        for rounded, public, words in zip(formats, publics, chain([check], sums), strict=True):
            hashed[0, 0, : rounded.primes] += rounded.decrypt(rounded.key(zero), public, words)[1]
        return reduced_sum(hashed)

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
    ) -> Decrypted | Ranges:
        """Read the decrypted sum. Raise unless uploads with these sample counts can give it.

        A result `in_place` overwrites the reference.
        """
