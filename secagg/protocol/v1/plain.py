"""A plain round. Clients weight their own values, and the aggregator only adds.

Whole-number weights applied afterwards would let the key holder read one update off the sum, by
reducing it modulo the others' weights.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from secagg._util.binary import Reader
from secagg.ckks.compact import WIDE_COEFFICIENTS, WIDE_LIMIT, Compact
from secagg.ckks.engines import Engine
from secagg.ckks.params import MODULI, Floats, Words
from secagg.encoding.base import BUFFERS, PARAMETERS, Block, Checked, Encoding
from secagg.errors import RoundError
from secagg.protocol.choice import drop_towering
from secagg.protocol.release import Release
from secagg.protocol.terms import Terms
from secagg.protocol.v1.desk import Desk
from secagg.protocol.v1.scheme import Scheme, Sums, WrongSumError
from secagg.protocol.v1.summing import Sum, SumExchange
from secagg.rules.base import require_cohort


class PlainScheme(Scheme):
    def __init__(self, terms: Terms, encoding: Encoding) -> None:
        super().__init__(terms, encoding)
        # A stated degree may be far below its cap, so the steps must be that much finer.
        self.format = Compact.for_job(terms.clients, max(terms.degrees) if terms.declared else 1)
        self.words = self.format.words
        total = sum(terms.degrees)
        # Steps for a value of 1 at a degree of 1. A power of two keeps sums of integers exact.
        self._scales = (
            self.format.levels / encoding.limits[PARAMETERS] / total,
            WIDE_LIMIT / encoding.limits[BUFFERS] / 2 ** math.ceil(math.log2(total)),
        )

    def _error(self, degrees: Floats) -> float:
        """Half a step for each client, and a little for the floats that computed it."""
        steps = 0.505 * np.count_nonzero(degrees)
        return steps / self._scales[PARAMETERS] / self.terms.divisor(degrees)

    def expected_error(self, degree: int) -> float:
        most = degree if self.terms.declared else np.inf
        return self._error(np.minimum(self.terms.degrees, most))

    def encrypt(self, update: Checked, block: Block, degree: int, engine: Engine) -> Words:
        encode = self.format.encode if block.group == PARAMETERS else self.format.encode_wide
        scale = degree * self._scales[block.group] * update.factors[block.group]
        return self.format.encrypt(engine, encode(update.values(block), scale))

    def close(self, desk: Desk) -> SumExchange:
        degrees = np.zeros(self.terms.clients)
        for member in desk.intake.complete():
            degrees[member] = desk.intake.uploads[member].degree
        desk.tally.rejected |= drop_towering(self.terms, degrees)
        desk.tally.coefficients = degrees / self.terms.divisor(degrees)
        total = Sum(np.flatnonzero(degrees).tolist(), self.format.add)
        return SumExchange(desk, degrees.astype(np.uint64).tobytes(), [[total], [total]])

    def geometry(self) -> NoReturn:
        raise RoundError("a plain round measures nothing")

    def approve(self, head: Reader, verdict: object) -> Callable[[Sums], Release]:
        degrees = head.array(np.uint64, self.terms.clients)
        head.end()
        members = np.flatnonzero(degrees).tolist()
        if not all(self.terms.allows(member, int(degrees[member])) for member in members):
            raise head.malformed("it states a degree that the round does not allow")
        self.terms.require_quorum(len(members))
        require_cohort(degrees.astype(float), self.terms.min_clients)
        return partial(self._release, degrees.astype(float))

    def _release(self, degrees: Floats, sums: Sums) -> Release:
        result = self.encoding.new_result(self.terms.result_layout)

        def decode(block: Block, phases: Floats) -> None:
            """Exact: the sum of the clients' whole numbers, with no trace of the noise."""
            phases, scale, used = phases.reshape(-1), self._scales[block.group], block.size
            if block.group == PARAMETERS:
                total = self.format.decode(phases[:used])
            else:
                total, used = self.format.decode_wide(phases, used), used * WIDE_COEFFICIENTS
            most = self.encoding.limits[block.group] * scale * degrees.sum() * (1 + 1e-12)
            in_range = np.abs(total).max() <= most + np.count_nonzero(degrees)  # which NaN is not
            if not in_range or self.format.decode(phases[used:]).any():
                raise WrongSumError(
                    "the decrypted sum is beyond the round's range, so nothing is released. A "
                    "client's upload is garbage, and a plain round cannot tell whose",
                    remedies=["start a new round", "find the client with a robust {rule}"],
                )
            self.encoding.store(result, block, total / scale / self.terms.divisor(degrees))

        list(sums.decrypted(self.encoding.blocks, [1, 1], MODULI[:2], decode))
        return Release(result, self.encoding.finish(result, self._error(degrees)))
