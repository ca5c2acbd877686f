"""Each party's step in a robust round."""

from collections.abc import Callable
from functools import partial

import numpy as np

from secagg._util.binary import Reader
from secagg.ckks import packing, ring
from secagg.ckks.engines import Engine
from secagg.ckks.gram_kernels import CIPHERTEXT_WORDS
from secagg.ckks.params import Words, padded
from secagg.encoding.base import Block, Checked, Encoding
from secagg.errors import RoundError
from secagg.protocol.release import Release
from secagg.protocol.terms import Terms
from secagg.protocol.v1.desk import Desk
from secagg.protocol.v1.robust import decrypting
from secagg.protocol.v1.robust.geometry import Geometry
from secagg.protocol.v1.robust.selecting import QueryExchange
from secagg.protocol.v1.robust.verdict import Verdict
from secagg.protocol.v1.scheme import Scheme, Sums
from secagg.rules.base import Selection


class RobustScheme(Scheme):
    words = CIPHERTEXT_WORDS

    def __init__(self, terms: Terms, encoding: Encoding) -> None:
        super().__init__(terms, encoding)
        self._geometry = Geometry(terms, encoding)

    def expected_error(self, degree: int) -> float:
        sums = 1 if self.terms.reducer.name == "single" else 2
        n = self.terms.clients
        return decrypting.error_of(self._geometry, Selection(np.full((sums, n), 1 / n)))

    def encrypt(self, update: Checked, block: Block, degree: int, engine: Engine) -> Words:
        values = update.values(block)
        values *= update.factors[block.group] / self._geometry.units[block.group]
        return packing.pack(engine.encrypt(ring.residues(padded(np.rint(values, out=values)))))

    def close(self, desk: Desk) -> QueryExchange:
        return QueryExchange(desk, self)

    def geometry(self) -> Geometry:
        return self._geometry

    def approve(self, head: Reader, verdict: Verdict | None) -> Callable[[Sums], Release]:
        if verdict is None:
            raise RoundError("a robust round must be measured before it releases")
        selections = decrypting.read_selections(head, self._geometry, verdict)
        return partial(decrypting.release, self._geometry, verdict, selections)
