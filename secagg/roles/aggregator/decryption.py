"""Adds the cohort's ciphertexts, and decrypts them with the sum of their keys (spec §7).

A decryption's `request` names the sums of keys that it needs. Given those, `decrypt` returns the
result, or the ranges if what it adds are statements. It writes the sum into the release, and makes
sure that the clients will be able to verify it.
"""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial, reduce
from itertools import islice

import numpy as np

from secagg._util.binary import raw
from secagg._util.pool import mapped, submitted
from secagg.ckks.engines import multiplier_of
from secagg.encoding.assembly import Assembly
from secagg.encoding.base import PARAMETERS, Block
from secagg.errors import RoundError
from secagg.protocol import weighing
from secagg.protocol.messages.framing import flags
from secagg.protocol.messages.release import phases_field, weighing_field
from secagg.protocol.messages.requests import ENTRY, Listing, SumRequest
from secagg.protocol.ranges import Ranges
from secagg.protocol.repeats import ServedSum
from secagg.protocol.schemes.base import PIECE, Decrypted, pieces
from secagg.protocol.schemes.robust import RobustScheme
from secagg.protocol.schemes.rounded import RoundedScheme, Total
from secagg.protocol.sizes import CHECK_CIPHERTEXTS
from secagg.protocol.verification import read_hash
from secagg.protocol.weighing import Weighing
from secagg.ring import packing, unrounded
from secagg.ring.arithmetic import reduced_sum
from secagg.ring.params import Floats, Residues, Whole, Words
from secagg.ring.symmetric import Key
from secagg.roles.aggregator import norms, spool
from secagg.roles.aggregator.exchange import ClosedRound
from secagg.roles.aggregator.spool import Stored
from secagg.wire.envelope import MAX_BODY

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


def _list(closed: ClosedRound, clients: list[int]) -> None:
    """Begin a sum in the release."""
    closed.release.begin(closed.opening.stage)
    closed.release.write(flags(clients, closed.parameters.clients))


def _signed_hashes(closed: ClosedRound, clients: list[int]) -> Iterator[Residues]:
    """Write each client's commitment and hash into the release, and yield that hash."""
    for bundle in closed.bundles(clients):
        closed.release.write(bundle.commitment, bundle.hashed)
        yield read_hash(bundle.hashed, closed.scheme.secrets.hash_shape)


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

    def decrypt(self, keys: Residues) -> Decrypted | Ranges:
        closed, clients = self._closed, list(self.request.listing.clients)
        _list(closed, clients)
        signed = np.zeros(self._scheme.secrets.hash_shape, np.uint64)
        for hashed in _signed_hashes(closed, clients):
            signed += hashed
        check = self._key_check(clients)
        closed.release.write(raw(packing.pack(keys)), raw(check))
        sums = _deferred(self._tasks(clients), closed.executor)
        result, hashed = self._scheme.opened(
            Total(closed.opening.round_id, self._degrees, keys, check, sums),
            closed.configuration.engine,
            closed.threads,
            closed.in_place,
            lambda piece: closed.release.write(raw(piece)),
        )
        if not np.array_equal(hashed, reduced_sum(signed)):  # [D6]
            raise self._misstated(clients)
        return result

    def _key_check(self, clients: list[int]) -> Words:
        each = (np.frombuffer(bytes(b.key_check), np.uint64) for b in self._closed.bundles(clients))
        return self._scheme.check_format.add(map(np.array, each), CHECK_CIPHERTEXTS)

    def _tasks(self, clients: list[int]) -> Iterator[SumTask]:
        for piece in self._scheme.all_pieces:
            stored = self._closed.stored(clients, piece)
            yield SumTask(stored, piece.count, self._scheme.format(piece).add)

    def _misstated(self, clients: list[int]) -> RoundError:
        """Hash the uploads one by one, to name a client that has signed another hash."""
        closed, scheme = self._closed, self._scheme
        for client in clients:
            sums = (task.run() for task in self._tasks([client]))
            hashed = scheme.hash_of(closed.opening.round_id, self._key_check([client]), sums)
            signed = read_hash(next(closed.bundles([client])).hashed, hashed.shape)
            if not np.array_equal(hashed, signed):
                return RoundError(
                    f"client {client} has signed a hash that is not its upload's, so nobody could "
                    "verify the sum, and nothing is released",
                    party=client,
                    remedies=["start a new round, and leave it out if it does so again"],
                )
        return RoundError(
            "the sum is not that of the uploads, so nothing is released",
            remedies=["check the executor's workers, and start a new round"],
        )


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
        self._weighings: list[list[Weighing]] = [[] for _ in matrices]  # by group and by sum
        entries = np.zeros((len(matrices), len(listing.clients)), ENTRY)
        for group, selection in enumerate(self._selections):
            for row, coefficients in enumerate(selection.sums[:, listing.clients]):
                weights, _ = own = weighing.whole(coefficients, closed.parameters.min_clients)
                entries["row"][group, weights > 0] = row
                entries["weight"][group, weights > 0] = weights[weights > 0]
                self._weighings[group].append(own)
        self.request = SumRequest(listing, entries, earlier)

    def decrypt(self, keys: Residues) -> Decrypted:
        closed, encoding = self._closed, self._scheme.encoding
        result = encoding.assembly(closed.parameters.result_layout, closed.in_place)
        # The release lists the clients that have a weight.
        weights = self.request.entries["weight"]
        listed = np.flatnonzero(weights.any(axis=0))
        _list(closed, clients := [self.request.listing.clients[place] for place in listed])
        if closed.parameters.reducer.name == "single":
            own = [Weighing(each.weights[listed], each.scale) for [each] in self._weighings]
            squares = self._decrypt_weighted(clients, own, keys, result)
        else:
            squares = self._decrypt_buckets(clients, self._scheme.secrets.split(keys), result)
        for group, rows in enumerate(self.request.rows()):
            for square, row in zip(squares[group], rows, strict=True):
                self._require_predicted(square, row, self._matrices[group])
            if group == PARAMETERS and encoding.reference is None:
                self._require_apart(squares[group], rows)
        return Decrypted(result.values, encoding.error_bound(result), result.moves)

    def _task(self, piece: Block, row: dict[int, int]) -> SumTask:
        add = partial(unrounded.add, weights=list(row.values()))
        return SumTask(self._closed.stored(list(row), piece), piece.count, add)

    def _decrypt_weighted(
        self, clients: list[int], weighings: list[Weighing], keys: Residues, result: Assembly
    ) -> list[Floats]:
        """Store the one sum of each group, and return their squared norms, padding included."""
        closed, scheme, round_id = self._closed, self._scheme, self._closed.opening.round_id
        closed.release.write(*map(weighing_field, weighings))
        weights = np.array([each.weights for each in weighings], np.uint64).T
        signed, hashed = np.zeros((2, *scheme.secrets.hash_shape), np.uint64)
        for own, weight in zip(_signed_hashes(closed, clients), weights, strict=True):
            signed += own * weight[:, None, None, None]
        closed.release.write(raw(packing.pack(keys)))
        key_of, rows = scheme.keys(keys, closed.configuration.engine), self.request.rows()
        tasks = (self._task(block, rows[block.group][0]) for block in scheme.blocks)

        def work(item: tuple[Block, Callable[[], Words]]) -> tuple[int, Whole, Words]:
            block, total = item
            sums = unrounded.decrypt(key_of(block), scheme.public(round_id, block), total())
            scheme.store_sum(result, block, sums, weighings[block.group])
            return block.group, sums, scheme.hash_of(key_of(block), round_id, block, sums)

        items = zip(scheme.blocks, _deferred(tasks, closed.executor), strict=True)
        squares = np.zeros((len(weighings), 1))
        for group, sums, part in mapped(work, items, scheme.useful_threads(closed.threads)):
            closed.release.write(phases_field(sums))
            squares[group] += np.einsum("ij,ij", sums, sums, dtype=np.float64)
            hashed[group] += part
        if not np.array_equal(reduced_sum(hashed), reduced_sum(signed)):  # [D6]
            raise _wrong_key("hash is not that of the uploads")
        return list(squares)

    def _decrypt_buckets(
        self, clients: list[int], keys: Residues, result: Assembly
    ) -> list[Floats]:
        """Store the result of a coordinate-wise rule, and return each sum's squared norm."""
        squares = []
        for group, rows in enumerate(self.request.rows()):
            own, keys = keys[: len(rows)], keys[len(rows) :]
            squares.append(self._decrypt_group(group, rows, own, result))
        release, values = self._closed.release, raw(result.values.buffer)
        release.write(*(bytes(bundle.commitment) for bundle in self._closed.bundles(clients)))
        release.write(*(values[at : at + MAX_BODY] for at in range(0, len(values), MAX_BODY)))
        return squares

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
        noise = scheme.noise_bound(self._selections[group].inputs, group)
        scales = np.array([[each.scale] for each in self._weighings[group]]) * scheme.units[group]
        mix, count = self._selections[group].mix, max(1, min(PIECE, _MOST_TOTALS // len(rows)))
        everything = [piece for block in scheme.blocks_of(group) for piece in pieces(block, count)]

        def work(item: tuple[Block, list[Callable[[], Words]]]) -> Floats:
            piece, totals = item
            public = partial(scheme.public, closed.opening.round_id, piece)
            pairs = zip(keys, totals, strict=True)
            sums = np.array(
                [unrounded.decrypt(key, public(), total()).ravel() for key, total in pairs],
                np.float64,
            )
            inputs = sums[:, : piece.size] * scales
            if piece.size:
                chosen = closed.parameters.reducer(inputs if mix is None else mix @ inputs)
                scheme.encoding.store(result, piece, chosen, 1.0, noise)
            squares: Floats = np.einsum("si,si->s", sums, sums)
            return squares

        tasks = (self._task(piece, row) for piece in everything for row in rows)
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
            raise _wrong_key("norm is not what the Gram matrix predicts")


def _wrong_key(sign: str) -> RoundError:
    return RoundError(
        f"the sum's {sign}, so nothing is released",
        remedies=["check the key holders and the spool, and start a new round"],
    )


Decryption = LinearDecryption | RobustDecryption
