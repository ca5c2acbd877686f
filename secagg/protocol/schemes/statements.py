"""What a client states before it uploads, and how a linear round encrypts that (spec §12).

A client sends a random number at each level up to its own, and zero above. So the sum is random up
to the highest level of any client, however many have it, and zero beyond. That is the encoding of a
maximum in Prio (Corrigan-Gibbs and Boneh, NSDI 2017).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from secagg.encoding.base import PARAMETERS, Block, Checked, cut
from secagg.encoding.changes import Changes, Peaks
from secagg.encoding.linear import require_fixed_point
from secagg.encoding.robust import RobustEncoding
from secagg.errors import RangeError
from secagg.protocol.ranges import LEVELS, NORM_LEVELS, Ranges, level_of, limit_of, linear_ranges
from secagg.protocol.schemes.base import SEGMENT, Scheme
from secagg.protocol.schemes.rounded import EachPiece, RoundedScheme
from secagg.protocol.sizes import stated_tensors, statement_width
from secagg.ring import randomness
from secagg.ring.params import Floats
from secagg.ring.rounded import Rounded
from secagg.weights.layout import Kind

_BLURRED_NORM = 1.5  # a blur is at most half of the change that it is added to
_NEGLIGIBLE = 2.0**-9  # of a range. A blur that is smaller may be cut at the range's end


@dataclass(frozen=True, repr=False)
class Statement:
    levels: Sequence[int]
    changes: dict[str, float]  # as `Checked.changes`, by which the client knows the update again


def _tensor_level(found: Peaks, blurs: bool) -> int:
    has_room = blurs and found.last_place > _NEGLIGIBLE * found.change
    return min(level_of(found.change + has_room * found.last_place / 2), LEVELS)


def norm_level(norm: float) -> int:
    if (level := level_of(_BLURRED_NORM * norm)) > NORM_LEVELS:
        most = limit_of(NORM_LEVELS) / _BLURRED_NORM
        raise RangeError(f"the norm of the parameters is over {most:.2g}; check the training")
    return level


def statement_of(scheme: Scheme, changes: Changes, clip: bool, threads: int) -> Statement:
    """Measure an update. Raise now for whatever no range could carry."""
    encoding = scheme.encoding
    if isinstance(encoding, RobustEncoding):
        checked = encoding.check(changes, clip, threads)
        return Statement([norm_level(checked.norm)], dict(checked.changes))
    peaks = changes.peaks(encoding.layout.stored, threads)
    for name, found in peaks.items():
        require_fixed_point(encoding.layout[name], found.change, encoding.reference is not None)
    levels = [
        _tensor_level(peaks[tensor.name], encoding.blurs)
        if tensor.kind is Kind.PARAMETER
        else int(peaks[tensor.name].change > 0)  # it travels in fixed point, if at all
        for tensor in stated_tensors(scheme.parameters)
    ]
    return Statement(levels, {name: found.change for name, found in peaks.items()})


class StatementScheme(RoundedScheme):
    def __init__(self, scheme: Scheme, may_drop_out: bool = True) -> None:
        """Unless clients `may_drop_out`, the ranges need no bits to spare for that."""
        parameters, self._may_drop_out = scheme.parameters, may_drop_out
        self._tensors = stated_tensors(parameters)
        blocks = cut([(PARAMETERS, 0, len(self._tensors) * LEVELS, 1)], SEGMENT)
        rounded = Rounded(statement_width(parameters), parameters.clients)
        super().__init__(parameters, scheme.encoding, blocks, [rounded] * len(blocks))

    @staticmethod
    def encoded(statement: Statement) -> Checked:
        is_reached = np.arange(LEVELS) < np.array(statement.levels)[:, None]
        fractions = (randomness.words(is_reached.size) >> np.uint64(11)) * 2.0**-53 - 0.5
        values = fractions * is_reached.reshape(-1)
        return Checked(lambda block: values[block.start : block.stop], {})

    def _message(self, values: Floats, piece: Block, degree: int) -> tuple[Floats, float]:
        return values, 2.0 ** self.format(piece).width

    def decoded(self, each_piece: EachPiece, degrees: Floats, in_place: bool = False) -> Ranges:
        """Read each tensor's highest level ([G12]), and choose the widths."""
        counts = {int(client): int(degrees[client]) for client in np.flatnonzero(degrees)}
        is_reached = np.empty(len(self._tensors) * LEVELS, bool)

        def store(piece: Block, steps: Floats) -> None:
            steps, noise = self._unpadded(piece, steps, len(counts)), self.format(piece).rounding
            is_reached[piece.start : piece.stop] = np.abs(steps) > noise * len(counts)

        each_piece(store)
        highest = (is_reached.reshape(-1, LEVELS) * np.arange(1, LEVELS + 1)).max(axis=1).tolist()
        levels = [
            level if tensor.kind is Kind.PARAMETER else min(level, 1)
            for tensor, level in zip(self._tensors, highest, strict=True)
        ]
        fewest = self.parameters.quorum if self._may_drop_out else len(counts)
        return linear_ranges(self.parameters, self.encoding.reference, counts, levels, fewest)
