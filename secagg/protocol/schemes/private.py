"""The scheme of a private round, which sends only the bits that its noise leaves of use."""

import math

import numpy as np

from secagg.encoding.base import PARAMETERS, Block, cut
from secagg.encoding.private import RANGE_BITS, PrivateEncoding
from secagg.protocol.parameters import Parameters
from secagg.protocol.privacy import Noise
from secagg.protocol.schemes.base import SEGMENT, Decrypted
from secagg.protocol.schemes.rounded import EachPiece, RoundedScheme, require_within
from secagg.protocol.sizes import log2_up
from secagg.ring.params import Floats
from secagg.ring.rounded import Rounded
from secagg.weights.flat import Flat

_KEPT = 6  # a ciphertext's step is 2⁻⁶ of the deviation of one client's noise


class PrivateScheme(RoundedScheme):
    encoding: PrivateEncoding

    def __init__(self, parameters: Parameters, reference: Flat | None, noise: Noise) -> None:
        kappa = math.sqrt(noise.honest(parameters.min_clients)) / noise.noise_multiplier  # spec §4
        layout, summed = parameters.layout, parameters.summed
        encoding = PrivateEncoding(layout, reference, summed, noise.clip_norm, kappa)
        dropped = encoding.noise_bits - _KEPT
        self._scale = 2.0**-dropped
        # The noisy values are added whole, and only the ciphertext is rounded. That takes two
        # primes, whose modulus is finer than the values' grid.
        width = RANGE_BITS + 2 + log2_up(parameters.clients) - dropped
        rounded = Rounded(width, parameters.clients, fewest_primes=2)
        blocks = cut([(PARAMETERS, 0, encoding.spans[PARAMETERS].size, 1)], SEGMENT)
        super().__init__(parameters, encoding, blocks, [rounded] * len(blocks))

    def _message(self, values: Floats, piece: Block, degree: int) -> tuple[Floats, float]:
        return values, self._scale

    def decoded(self, each_piece: EachPiece, degrees: Floats, in_place: bool = False) -> Decrypted:
        result = self.encoding.assembly(self.parameters.result_layout, in_place)
        clients, divisor = int(np.count_nonzero(degrees)), self.parameters.divisor(degrees)

        def store(piece: Block, steps: Floats) -> None:
            steps, rounding = self._unpadded(piece, steps, clients), self.format(piece).rounding
            require_within(steps, clients * (self.encoding.most_steps * self._scale + rounding))
            noise = clients * (rounding + self._scale)  # each client has also truncated its values
            self.encoding.store(result, piece, steps, 1 / (self._scale * divisor), noise)

        each_piece(store)
        return Decrypted(result.values, self.encoding.error_bound(result), result.moves)
