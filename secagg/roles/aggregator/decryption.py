"""The aggregator adds the cohort's ciphertexts, and decrypts them with the sum of their keys."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial, reduce
from itertools import islice

import numpy as np

from secagg._util.pool import each, mapped
from secagg.ring import unrounded
from secagg.ring.params import Floats, Residues, Words
from secagg.encoding.base import PARAMETERS, Block
from secagg.errors import RoundError
from secagg.roles.aggregator.adding import SumTask, deferred
from secagg.protocol import weighing
from secagg.roles.aggregator.exchange import Desk
from secagg.protocol.schemes.linear import PlainScheme
from secagg.protocol.messages.requests import ENTRY, Listing, Sums
from secagg.protocol.schemes.robust import RobustScheme
from secagg.protocol.schemes.base import PIECE, pieces
from secagg.weights.flat import Flat

_MOST_TOTALS = 256  # ciphertexts of all buckets together that one thread decrypts at once


class Releasing(ABC):
    sums: Sums  # to ask for

    @abstractmethod
    def decrypt(self, keys: Residues) -> tuple[Flat, float]:
        """The result and its error before the casts, from a key for each of the sums."""


class PlainRelease(Releasing):
    def __init__(self, desk: Desk, scheme: PlainScheme, degrees: Floats) -> None:
        self._desk = desk
        self._scheme = scheme
        self._degrees = degrees
        listing = Listing.of(desk.tickets, np.flatnonzero(degrees).tolist())
        self.sums = Sums(listing, np.zeros(0, ENTRY))

    def decrypt(self, keys: Residues) -> tuple[Flat, float]:
        desk, scheme, compute = self._desk, self._scheme, self._desk.opener.compute
        key = scheme.key(keys[0], compute.engine_name)
        result = scheme.encoding.new_result(desk.terms.result_layout)
        everything = [piece for block in scheme.blocks for piece in scheme.pieces(block)]

        def task(piece: Block) -> SumTask[Words]:
            stored = desk.stored(self.sums.listing.seats, piece, scheme.words)
            return SumTask(stored, piece.count, scheme.format.add)

        def work(item: tuple[Block, Callable[[], Words]]) -> None:
            piece, total = item
            steps = scheme.format.decrypt(key, scheme.public(desk.opened.round_id, piece), total())
            scheme.encoding.store(result, piece, scheme.decode(piece, steps, self._degrees))

        totals = deferred(map(task, everything), compute.executor)
        each(work, zip(everything, totals, strict=True), min(compute.threads, len(everything)))
        return result, scheme.error(self._degrees)


class RobustRelease(Releasing):
    def __init__(
        self, desk: Desk, scheme: RobustScheme, listing: Listing, matrices: list[Floats]
    ) -> None:
        """`matrices` are each group's exact products over the listing; NaN where unmeasured."""
        self._desk = desk
        self._scheme = scheme
        self._matrices = matrices
        self._selections = [choice.selection for choice in desk.tally.choices]
        self._scales: list[list[float]] = [[] for _ in matrices]
        entries = np.zeros((len(matrices), len(listing.seats)), ENTRY)
        for group, selection in enumerate(self._selections):
            for row, coefficients in enumerate(selection.sums[:, listing.seats]):
                weights, scale = weighing.whole(coefficients, desk.terms.min_clients)
                entries["row"][group, weights > 0] = row
                entries["weight"][group, weights > 0] = weights[weights > 0]
                self._scales[group].append(scale)
        self.sums = Sums(listing, entries)

    def decrypt(self, keys: Residues) -> tuple[Flat, float]:
        result = self._scheme.encoding.new_result(self._desk.terms.result_layout)
        keys = self._scheme.secrets.split(keys)
        for group, rows in enumerate(self.sums.rows()):
            own, keys = keys[: len(rows)], keys[len(rows) :]
            squares = self._decrypt_group(group, rows, own, result)
            for square, row in zip(squares, rows, strict=True):
                self._require_predicted(square, row, self._matrices[group])
        return result, self._scheme.error(self._selections[PARAMETERS])

    def _decrypt_group(
        self, group: int, rows: list[dict[int, int]], residues: Residues, result: Flat
    ) -> Floats:
        """Store the group's result, and return each sum's squared norm, padding included."""
        desk, scheme, compute = self._desk, self._scheme, self._desk.opener.compute
        keys = [scheme.key(key, compute.engine_name) for key in residues]
        scales = np.array(self._scales[group])[:, None] * scheme.units[group]
        mix, count = self._selections[group].mix, max(1, min(PIECE, _MOST_TOTALS // len(rows)))
        everything = [piece for block in scheme.blocks_of(group) for piece in pieces(block, count)]

        def task(piece: Block, row: dict[int, int]) -> SumTask[Words]:
            add = partial(unrounded.add, weights=list(row.values()))
            return SumTask(desk.stored(list(row), piece, scheme.words), piece.count, add)

        def work(item: tuple[Block, list[Callable[[], Words]]]) -> Floats:
            piece, totals = item
            public = partial(scheme.public, desk.opened.round_id, piece)
            pairs = zip(keys, totals, strict=True)
            sums = np.array(
                [unrounded.decrypt(key, public(), total()).ravel() for key, total in pairs]
            )
            inputs = sums[:, : piece.size] * scales
            if piece.size:
                reduced = desk.terms.reducer(inputs if mix is None else mix @ inputs)
                scheme.encoding.store(result, piece, reduced)
            squares: Floats = np.einsum("si,si->s", sums, sums)
            return squares

        tasks = (task(piece, row) for piece in everything for row in rows)
        totals = deferred(tasks, compute.executor)
        items = ((piece, list(islice(totals, len(rows)))) for piece in everything)
        return reduce(np.add, mapped(work, items, min(compute.threads, len(everything))))

    def _require_predicted(self, square: float, row: dict[int, int], matrix: Floats) -> None:
        """Both sides are exact, but for floats. Norms alone give just the triangle inequality."""
        places = np.searchsorted(self.sums.listing.seats, list(row))
        weights, products = np.array(list(row.values()), float), matrix[np.ix_(places, places)]
        most = (weights @ np.sqrt(np.diag(products))) ** 2
        miss = (
            square - most
            if np.isnan(products).any()
            else abs(square - weights @ products @ weights)
        )
        if not miss <= 1e-9 * most:
            raise RoundError(
                "the sum's norm is not what the Gram matrix predicts, so nothing is released",
                remedies=["check the key holders and the spool, and start a new round"],
            )
