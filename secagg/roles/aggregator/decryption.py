"""Adds the cohort's ciphertexts, and decrypts them with the sum of their keys (spec §7).

A decryption's `request` names the sums of keys that it needs. Given those, `decrypt` returns the
release, or the ranges if what it adds are statements.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice

import numpy as np

from secagg._util.pool import each, mapped, submitted
from secagg.ckks.engines import multiplier_of
from secagg.encoding.assembly import Assembly
from secagg.encoding.base import PARAMETERS, Block
from secagg.errors import RoundError
from secagg.protocol import weighing
from secagg.protocol.messages.release import Release
from secagg.protocol.messages.requests import ENTRY, Listing, SumRequest
from secagg.protocol.ranges import Ranges
from secagg.protocol.repeats import ServedSum
from secagg.protocol.schemes.base import PIECE, pieces
from secagg.protocol.schemes.robust import RobustScheme
from secagg.protocol.schemes.rounded import RoundedScheme
from secagg.ring import unrounded
from secagg.ring.params import Floats, Residues, Words
from secagg.ring.symmetric import Key
from secagg.roles.aggregator import norms, spool
from secagg.roles.aggregator.exchange import ClosedRound
from secagg.roles.aggregator.spool import Stored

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
        scheme: RoundedScheme,
        degrees: Floats,
        earlier: frozenset[ServedSum],
    ) -> None:
        self._closed = closed
        self._scheme = scheme
        self._degrees = degrees
        listing = Listing.of(closed.commitments, np.flatnonzero(degrees).tolist())
        self.request = SumRequest(listing, np.zeros(0, ENTRY), earlier)

    def decrypt(self, keys: Residues) -> Release | Ranges:
        closed, scheme = self._closed, self._scheme
        key_of = scheme.keys(keys[0], closed.configuration.engine)
        everything = [piece for block in scheme.blocks for piece in scheme.pieces(block)]

        def task(piece: Block) -> SumTask:
            stored = closed.stored(self.request.listing.clients, piece)
            return SumTask(stored, piece.count, scheme.format(piece).add)

        def each_piece(take: Callable[[Block, Floats], None]) -> None:
            def work(item: tuple[Block, Callable[[], Words]]) -> None:
                piece, total = item
                public = scheme.public(closed.opening.round_id, piece)
                take(piece, scheme.format(piece).decrypt(key_of(piece), public, total()))

            totals = _deferred(map(task, everything), closed.executor)
            each(work, zip(everything, totals, strict=True), scheme.useful_threads(closed.threads))

        return scheme.decoded(each_piece, self._degrees, closed.in_place)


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

    def decrypt(self, keys: Residues) -> Release:
        encoding, keys = self._scheme.encoding, self._scheme.secrets.split(keys)
        result = encoding.assembly(self._closed.parameters.result_layout, self._closed.in_place)
        for group, rows in enumerate(self.request.rows()):
            own, keys = keys[: len(rows)], keys[len(rows) :]
            squares = self._decrypt_group(group, rows, own, result)
            for square, row in zip(squares, rows, strict=True):
                self._require_predicted(square, row, self._matrices[group])
            if group == PARAMETERS and encoding.reference is None:
                self._require_apart(squares, rows)
        return Release(result.values, encoding.error_bound(result), result.moves)

    def _require_apart(self, squares: Floats, rows: list[dict[int, int]]) -> None:
        clients, rejected = self.request.listing.clients, self._closed.findings.rejected
        valid = [place for place, client in enumerate(clients) if client not in rejected]
        weights = np.array([[row.get(clients[place], 0) for place in valid] for row in rows], float)
        totals = weights.sum(axis=1)
        means = list(zip(weights / totals[:, None], squares / totals**2, strict=True))
        gram = self._matrices[PARAMETERS][np.ix_(valid, valid)]
        self._closed.findings.too_near = error = norms.too_near(self._scheme, gram, means)
        if error and self._closed.configuration.hides:  # one process can see if they are equal
            raise error

    def _decrypt_group(
        self, group: int, rows: list[dict[int, int]], residues: Residues, result: Assembly
    ) -> Floats:
        """Store the group's result, and return each sum's squared norm, padding included."""
        closed, scheme = self._closed, self._scheme
        keys = [Key(key, multiplier_of(closed.configuration.engine)) for key in residues]
        noise = scheme.noise_bound(self._selections[group], group)
        scales = np.array(self._scales[group])[:, None] * scheme.units[group]
        mix, count = self._selections[group].mix, max(1, min(PIECE, _MOST_TOTALS // len(rows)))
        everything = [piece for block in scheme.blocks_of(group) for piece in pieces(block, count)]

        def task(piece: Block, row: dict[int, int]) -> SumTask:
            add = partial(unrounded.add, weights=list(row.values()))
            return SumTask(closed.stored(list(row), piece), piece.count, add)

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
                scheme.encoding.store(result, piece, reduced, 1.0, noise)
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
