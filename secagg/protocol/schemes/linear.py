"""The linear scheme: each client weights its own values, and the aggregator only adds.

A client sends the top w bits of each coefficient of b = a·s + e + m (spec §4). The sum of the keys
decrypts the sum of the ciphertexts (spec §7). A valid sum fills only half of the range, so garbage
shows. protocols/security.md derives the error budget.
"""

from collections.abc import Iterator

import numpy as np

from secagg.ckks.engines import multiplier_of
from secagg.encoding.base import BUFFERS, PARAMETERS, Block, Checked, Encoding
from secagg.errors import RoundError
from secagg.protocol.parameters import Parameters
from secagg.protocol.schemes.base import Scheme, pieces
from secagg.protocol.sizes import headroom, linear_format, log2_up
from secagg.ring import arithmetic
from secagg.ring.params import Floats, Residues, Words, padded
from secagg.ring.randomness import Stream
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key

_ROUNDING = 0.505  # the steps of error that each client adds: half of one, e, and the finer grid
_FLOATS = 2.0**-50  # float64's own error, relative to the limit. A step can be finer than that
# A value of the buffers travels as its remainders by three or more of these moduli. The sums of the
# remainders reveal the sum and nothing more, whereas sums of digits would also reveal the carries.
_WIDE_MODULI = tuple(2**26 - gap for gap in (1, 3, 5, 9, 11))
_WIDE_BITS = 76  # from zero to the limit, without headroom


def _garbage(what: str) -> RoundError:
    return RoundError(
        f"the decrypted sum {what}, so nothing is released. A client's upload or key, or a key "
        "holder's answer, is garbage, and a linear round cannot tell whose",
        remedies=[
            "start a new round with the same clients",
            "find the client with a robust {rule}, and leave it out with {may_reveal}",
        ],
    )


class LinearScheme(Scheme):
    def __init__(self, parameters: Parameters, encoding: Encoding) -> None:
        self._moduli = _WIDE_MODULI[: 3 + -(-headroom(parameters) // 26)]
        super().__init__(parameters, encoding, len(self._moduli))
        self.format = linear_format(parameters)
        self.words = self.format.words
        self._range = 2.0**self.format.width  # in steps
        total = sum(parameters.degrees)
        # Each group's scale takes a value of 1 at a sample count of 1 to steps. For the buffers it
        # is a power of two, which keeps sums of integers exact.
        usual = self._range / 4 / encoding.limits[PARAMETERS] / total
        self._scales = (
            1 / encoding.step if parameters.noise else usual,
            2.0 ** (_WIDE_BITS + headroom(parameters) - log2_up(total)) / encoding.limits[BUFFERS],
        )

    def key(self, residues: Residues, engine: str) -> Key:
        return self.format.key(residues, multiplier_of(engine))

    def error(self, degrees: Floats) -> float:
        """Return the error bound for a cohort with these sample counts, before the final casts."""
        truncation = bool(self.parameters.noise)  # a private round loses up to one more step
        steps = (_ROUNDING + truncation) * np.count_nonzero(degrees)
        floats = _FLOATS * self.encoding.limits[PARAMETERS] * float(degrees.sum())
        return (steps / self._scales[PARAMETERS] + floats) / self.parameters.divisor(degrees)

    def expected_error(self, degree: int) -> float:
        most = degree if self.parameters.declared else np.inf
        return self.error(np.minimum(self.parameters.degrees, most))

    def pieces(self, block: Block) -> Iterator[Block]:
        return pieces(block) if block.group == PARAMETERS else iter([block])

    def encrypt(
        self, key: Key, a: Uniform, update: Checked, block: Block, degree: int
    ) -> tuple[Words, None]:
        out, coins = np.empty((block.count, self.words), np.uint64), Stream()
        for piece in self.pieces(block):
            values = update.values(piece)
            scale = degree * self._scales[block.group] * update.factors[block.group]
            if block.group == BUFFERS:
                values, scale = self._remainders(np.rint(values * scale)), self._range
            target = out[piece.first : piece.first + piece.count].reshape(-1)
            self.format.encrypt(key, a, coins, padded(values, piece.count), scale, target)
        return out.reshape(-1), None

    def _remainders(self, numbers: Floats) -> Floats:
        """Return each remainder, nearest zero, as a fraction of its modulus."""
        moduli = np.array(self._moduli, float)
        remainders = np.fmod(numbers[:, None], moduli)
        fractions: Floats = (remainders - np.rint(remainders / moduli) * moduli) / moduli
        return fractions

    def decode(self, piece: Block, steps: Floats, degrees: Floats) -> Floats:
        """Turn a decrypted piece into values. Raise unless valid uploads can add up to it."""
        steps, clients = steps.reshape(-1), int(np.count_nonzero(degrees))
        noise = _ROUNDING * clients
        used = piece.size * (1 if piece.group == PARAMETERS else len(self._moduli))
        if np.abs(steps[used:]).max(initial=0) > noise:  # [D1]
            raise _garbage("is not zero after its last value")
        totals, scale = steps[:used], self._scales[piece.group]
        if piece.group == BUFFERS:
            totals, noise = self._wide(totals, noise), clients
        most = self.encoding.limits[piece.group] * scale * degrees.sum() * (1 + 1e-12) + noise
        if max(totals.max(initial=0), -totals.min(initial=0)) > most:  # [D3]
            raise _garbage("is beyond the round's range")
        totals /= scale * self.parameters.divisor(degrees)
        return totals

    def _wide(self, steps: Floats, noise: float) -> Floats:
        """Rebuild the buffers' sums from their remainders."""
        moduli = np.array(self._moduli, float)
        remainders = steps.reshape(-1, len(moduli)) / self._range * moduli
        nearest = np.rint(remainders)
        if np.abs(remainders - nearest).max() > noise / self._range * 2**26 + 2.0**-12:  # [D2]
            raise _garbage("is off the grid of the buffers")
        rows = np.mod(nearest, moduli).astype(np.uint32).T[None]
        return arithmetic.lift(rows, self._moduli).reshape(-1)
