"""The robust scheme: whole ciphertexts b = a·s + e + m, which can be measured (spec §4).

The constants count steps of the encoding. They depend on each other, and protocols/security.md
derives them together.
"""

import math
from collections.abc import Callable

import numpy as np

from secagg._util.binary import pack
from secagg.ckks.engines import multiplier_of
from secagg.encoding.assembly import Assembly
from secagg.encoding.base import PARAMETERS, Block, Checked, cut
from secagg.encoding.robust import RobustEncoding
from secagg.protocol.messages.framing import digest_of
from secagg.protocol.parameters import Parameters
from secagg.protocol.ranges import NORM_LEVELS, Ranges, limit_of
from secagg.protocol.schemes.base import SEGMENT, KeyOf, Scheme, pieces, public_of
from secagg.protocol.weighing import Weighing
from secagg.ring import arithmetic, ntt, samplers, unrounded
from secagg.ring.params import MODULI, Floats, N, Residues, Whole, Words, padded
from secagg.ring.randomness import Stream
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key
from secagg.weights.flat import Flat

FULL_SCALE = 2.0**36  # the limit on a norm
MOST_SQUARE = 1.001 * FULL_SCALE**2
NOISE = 2.0**10  # the deviation of e
PROBE_LIMIT = 2.0**41


class RobustScheme(Scheme):
    encoding: RobustEncoding

    def __init__(
        self, parameters: Parameters, reference: Flat | None, ranges: Ranges | None, blurs: bool
    ) -> None:
        """Until a round with no `max_norm` has its `ranges`, its limit is the highest."""
        limit = parameters.limit or limit_of(ranges.levels[0] if ranges else NORM_LEVELS)
        encoding = RobustEncoding(
            parameters.layout, reference, limit, is_automatic=not parameters.limit, blurs=blurs
        )
        runs = [(group, 0, span.size, 1) for group, span in enumerate(encoding.spans)]
        super().__init__(parameters, encoding, cut(runs, SEGMENT))
        self.units = [limit / FULL_SCALE for limit in encoding.limits]  # the value of one step

    def words(self, block: Block) -> int:
        return unrounded.WORDS

    def public(self, round_id: bytes, block: Block) -> Uniform:
        return public_of(round_id, block, self.secrets.primes, self.secrets.rank)

    def keys(self, residues: Residues, engine: str) -> KeyOf:
        keys = [Key(each, multiplier_of(engine)) for each in self.secrets.split(residues)]
        return lambda block: keys[block.group]

    def blocks_of(self, group: int) -> list[Block]:
        return [block for block in self.blocks if block.group == group]

    def steps(self, update: Checked, piece: Block) -> Floats:
        """Return the message m, as [ciphertext, N]."""
        values = update.values(piece)
        values /= self.units[piece.group]
        return padded(np.rint(values, out=values), piece.count)

    def transformed(self, root: Checked, piece: Block) -> Residues:
        return ntt.forward(arithmetic.residues(self.steps(root, piece)))

    def last_row(self, round_id: bytes, block: Block) -> Uniform:
        """Return the polynomials g of the hash's last row: one for each ciphertext."""
        return Uniform(
            digest_of("g", round_id, pack("BI", block.group, block.index)), 3, block.first
        )

    def encrypt(
        self, key: Key, round_id: bytes, update: Checked, block: Block, degree: int
    ) -> tuple[Words, Words]:
        coins = Stream()

        def phases(piece: Block) -> Whole:
            steps = self.steps(update, piece)
            steps += samplers.normal(coins, steps.size, NOISE).reshape(steps.shape)
            return steps.astype(np.int64)

        return self._encrypted(key, round_id, block, phases)

    def hash_of(self, key: Key, round_id: bytes, block: Block, sums: Whole) -> Words:
        """Return the hash of a·S + y, which is Σ W·b if `key` is S and `sums` are the true y."""
        return self._encrypted(key, round_id, block, lambda p: sums[p.first :][: p.count])[1]

    def _encrypted(
        self, key: Key, round_id: bytes, block: Block, phases: Callable[[Block], Whole]
    ) -> tuple[Words, Words]:
        a, g = self.public(round_id, block), self.last_row(round_id, block)
        out = np.empty((block.count, unrounded.WORDS), np.uint64)
        hashed = np.zeros(self.secrets.hash_shape[1:], np.uint64)  # 64 products fit 64 bits
        for piece in pieces(block):
            target = out[piece.first : piece.first + piece.count].reshape(-1)
            unrounded.encrypt(key, a, g, phases(piece), target, hashed)
        hashed %= MODULI[:, None]
        return out.reshape(-1), hashed

    def store_sum(self, result: Assembly, block: Block, sums: Whole, weighing: Weighing) -> None:
        """Store a block of the one sum that a group's result is."""
        if block.size:
            noise = self.noise_bound(weighing.coefficients[None], block.group)
            values = sums.reshape(-1)[: block.size].astype(np.float64)
            values *= weighing.scale * self.units[block.group]
            self.encoding.store(result, block, values, 1.0, noise)

    def noise_share(self, group: int) -> float:
        """Return what e adds to a squared norm, on average."""
        return N * sum(block.count for block in self.blocks_of(group)) * NOISE**2

    def uncertainty(self, group: int) -> tuple[float, float]:
        """Return `Gram.floor` and `Gram.blur`: eight deviations of a squared distance's noise."""
        floor = 8 * NOISE * math.sqrt(8 * self.noise_share(group))
        return floor * self.units[group] ** 2, 8 * 8**0.5 * NOISE * self.units[group]

    def noise_bound(self, inputs: Floats, group: int) -> float:
        """Return a bound on a result's noise, with half a step for each client's rounding.

        `inputs` are the coefficients of the reducer's inputs. A coordinate-wise rule may take each
        value from any of them, so the worst one counts. The sums are exact, as a processor's own
        order of additions could change which values count as zero.
        """
        deviation = (8.1 if len(inputs) == 1 else 8.9) * NOISE
        each = (deviation * math.sqrt(math.fsum(c * c)) + 0.51 * math.fsum(c) for c in inputs)
        return max(each) * self.units[group]

    def noise_bounds(self, degree: int) -> dict[str, float]:
        if self.parameters.limit is None:
            return {}
        sums = 1 if self.parameters.reducer.name == "single" else 2
        members = self.parameters.min_clients  # the worst case is a sum of the fewest updates
        noise = self.noise_bound(np.full((sums, members), 1 / members), PARAMETERS)
        return {tensor.name: noise for tensor in self.parameters.layout.parameters.tensors}
