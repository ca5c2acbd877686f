"""Adds the cohort's ciphertexts, and decrypts them with the sum of their keys (spec §7).

A decryption's `request` names the sums of keys that it needs. Given those, `decrypt` returns the
result, and its error bound before the casts.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice

import numpy as np

from secagg._util.pool import each, mapped, submitted
from secagg.encoding.base import PARAMETERS, Block
from secagg.errors import RoundError
from secagg.protocol import weighing
from secagg.protocol.messages.requests import ENTRY, Listing, SumRequest
from secagg.protocol.repeats import ServedSum
from secagg.protocol.schemes.base import PIECE, pieces
from secagg.protocol.schemes.linear import LinearScheme
from secagg.protocol.schemes.robust import RobustScheme
from secagg.ring import unrounded
from secagg.ring.params import Floats, Residues, Words
from secagg.roles.aggregator import spool
from secagg.roles.aggregator.exchange import ClosedRound
from secagg.roles.aggregator.spool import Stored
from secagg.weights.flat import Flat

_MOST_TOTALS = 256  # ciphertexts of all buckets together that one thread decrypts at once


@dataclass(frozen=True)
class SumTask:
    """An executor's task: arithmetic on ciphertexts, with no key and no randomness."""

    stored: list[Stored]
    count: int
    add: Callable[[Iterable[Words], int], Words]

    def run(self) -> Words:
        return self.add(spool.loaded(self.stored), self.count)


def _deferred(tasks: Iterable[SumTask], executor: Executor | None) -> Iterator[Callable[[], Words]]:
    """Return a call for each task's total. Without an executor, that call does the work."""
    if executor is None:
        return (task.run for task in tasks)
    totals = submitted(executor, SumTask.run, tasks, 32)
    return (partial(np.array, total) for total in totals)  # a worker's result may be read-only


class LinearDecryption:
    def __init__(
        self,
        closed: ClosedRound,
        scheme: LinearScheme,
        degrees: Floats,
        earlier: frozenset[ServedSum],
    ) -> None:
        self._closed = closed
        self._scheme = scheme
        self._degrees = degrees
        listing = Listing.of(closed.commitments, np.flatnonzero(degrees).tolist())
        self.request = SumRequest(listing, np.zeros(0, ENTRY), earlier)

    def decrypt(self, keys: Residues) -> tuple[Flat, float]:
        closed, scheme = self._closed, self._scheme
        key = scheme.key(keys[0], closed.configuration.engine)
        result = scheme.encoding.new_result(closed.parameters.result_layout)
        everything = [piece for block in scheme.blocks for piece in scheme.pieces(block)]

        def task(piece: Block) -> SumTask:
            stored = closed.stored(self.request.listing.clients, piece, scheme.words)
            return SumTask(stored, piece.count, scheme.format.add)

        def work(item: tuple[Block, Callable[[], Words]]) -> None:
            piece, total = item
            public = scheme.public(closed.opening.round_id, piece)
            steps = scheme.format.decrypt(key, public, total())
            scheme.encoding.store(result, piece, scheme.decode(piece, steps, self._degrees))

        totals = _deferred(map(task, everything), closed.executor)
        each(work, zip(everything, totals, strict=True), min(closed.threads, len(everything)))
        return result, scheme.error(self._degrees)


class RobustDecryption:
    def __init__(
        self,
        closed: ClosedRound,
        scheme: RobustScheme,
        listing: Listing,
        matrices: list[Floats],
        earlier: frozenset[ServedSum],
    ) -> None:
        """`matrices` has each group's Gram matrix over the listing, with NaN where unmeasured."""
        self._closed = closed
        self._scheme = scheme
        self._matrices = matrices
        self._selections = [choice.selection for choice in closed.findings.choices]
        self._scales: list[list[float]] = [[] for _ in matrices]
        entries = np.zeros((len(matrices), len(listing.clients)), ENTRY)
        for group, selection in enumerate(self._selections):
            for row, coefficients in enumerate(selection.sums[:, listing.clients]):
                weights, scale = weighing.whole(coefficients, closed.parameters.min_clients)
                entries["row"][group, weights > 0] = row
                entries["weight"][group, weights > 0] = weights[weights > 0]
                self._scales[group].append(scale)
        self.request = SumRequest(listing, entries, earlier)

    def decrypt(self, keys: Residues) -> tuple[Flat, float]:
        result = self._scheme.encoding.new_result(self._closed.parameters.result_layout)
        keys = self._scheme.secrets.split(keys)
        for group, rows in enumerate(self.request.rows()):
            own, keys = keys[: len(rows)], keys[len(rows) :]
            squares = self._decrypt_group(group, rows, own, result)
            for square, row in zip(squares, rows, strict=True):
                self._require_predicted(square, row, self._matrices[group])
        return result, self._scheme.error(self._selections[PARAMETERS])

    def _decrypt_group(
        self, group: int, rows: list[dict[int, int]], residues: Residues, result: Flat
    ) -> Floats:
        """Store the group's result, and return each sum's squared norm, padding included."""
        closed, scheme = self._closed, self._scheme
        keys = [scheme.key(key, closed.configuration.engine) for key in residues]
        scales = np.array(self._scales[group])[:, None] * scheme.units[group]
        mix, count = self._selections[group].mix, max(1, min(PIECE, _MOST_TOTALS // len(rows)))
        everything = [piece for block in scheme.blocks_of(group) for piece in pieces(block, count)]

        def task(piece: Block, row: dict[int, int]) -> SumTask:
            add = partial(unrounded.add, weights=list(row.values()))
            return SumTask(closed.stored(list(row), piece, scheme.words), piece.count, add)

        def work(item: tuple[Block, list[Callable[[], Words]]]) -> Floats:
            piece, totals = item
            public = partial(scheme.public, closed.opening.round_id, piece)
            pairs = zip(keys, totals, strict=True)
            sums = np.array(
                [unrounded.decrypt(key, public(), total()).ravel() for key, total in pairs]
            )
            inputs = sums[:, : piece.size] * scales
            if piece.size:
                reduced = closed.parameters.reducer(inputs if mix is None else mix @ inputs)
                scheme.encoding.store(result, piece, reduced)
            squares: Floats = np.einsum("si,si->s", sums, sums)
            return squares

        tasks = (task(piece, row) for piece in everything for row in rows)
        totals = _deferred(tasks, closed.executor)
        items = ((piece, list(islice(totals, len(rows)))) for piece in everything)
        return reduce(np.add, mapped(work, items, min(closed.threads, len(everything))))

    def _require_predicted(self, square: float, row: dict[int, int], matrix: Floats) -> None:
        """Check [D4], which catches a key holder that has lied about a sum.

        The squared norm must be WᵀGW, up to float64's rounding. If only norms were measured, the
        triangle inequality is all that can be checked.
        """
        indices = np.searchsorted(self.request.listing.clients, list(row))
        weights, products = np.array(list(row.values()), float), matrix[np.ix_(indices, indices)]
        most = (weights @ np.sqrt(np.diag(products))) ** 2
        predicted = weights @ products @ weights
        miss = square - most if np.isnan(products).any() else abs(square - predicted)
        if not miss <= 1e-9 * most:
            raise RoundError(
                "the sum's norm is not what the Gram matrix predicts, so nothing is released",
                remedies=["check the key holders and the spool, and start a new round"],
            )


Decryption = LinearDecryption | RobustDecryption
