"""The first exchange of a robust round: the aggregator's query and the key holder's verdict.

The query's head lists the clients. Its parts hold, for each group, the blinded products of the
pairs and then the noisy probes. The verdict gives a finding for each client and the noisy products.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from secagg._util.binary import Bytes, Reader, raw
from secagg._util.pool import mapped, submitted
from secagg.ckks import gram, randomness
from secagg.ckks.engines import Engine
from secagg.ckks.gram import Products
from secagg.ckks.gram_kernels import PROBES, Pairs
from secagg.ckks.keys import SecretKey
from secagg.ckks.params import MODULI, NOISE, Floats, N, Residues, Words
from secagg.roles import robust, spool
from secagg.roles.robust import GROUPS, RobustScheme
from secagg.roles.scheme import Segment
from secagg.roles.spool import Stored
from secagg.wire.envelope import Series, SeriesWriter

_PART = 32  # products in a message
_TASK = 4  # segments in an executor's task, which returns 96 KiB for each pair however few it gets
_FINDINGS = (
    "",
    *(f"the norm of the {name} is over its limit" for name in GROUPS),
    *(f"the {name} failed a range probe: the values are far out of range" for name in GROUPS),
)


def _stacked(segments: list[list[Stored]]) -> Iterator[Words]:
    """Each segment of every client as one array, in a buffer that the next overwrites."""
    buffer = np.empty(len(segments[0]) * segments[0][0].size, np.uint64)
    for stored in segments:
        packed = buffer[: len(stored) * stored[0].size].reshape(len(stored), -1)
        for row, item in zip(packed, stored, strict=True):
            spool.load(item, row)
        yield packed


def pair_products(pairs: Pairs, segments: list[list[Stored]]) -> Products:
    """An executor's task: arithmetic on ciphertexts, with no key and no randomness."""
    products = Products(len(pairs), 2)
    for packed in _stacked(segments):
        gram.add_segment(packed, pairs, products, Products(0, 1), 1)
    return products


def compute(
    scheme: RobustScheme,
    clients: int,
    stored: Callable[[Segment], list[Stored]],
    engine: Engine,
    threads: int,
    executor: Executor | None,
) -> list[Products]:
    """The aggregator's side. Probes are drawn here, after the close, and never leave this
    process."""
    pairs, query = scheme.pairs(clients), []
    for group in scheme.groups:
        products, probes = Products(len(pairs), 2), Products(clients * PROBES, 1)
        segments = [stored(segment) for segment in scheme.segments_of(group)]
        if executor is None:
            for packed in _stacked(segments):
                gram.add_segment(packed, pairs, products, probes, threads)
        else:
            tasks = [segments[start : start + _TASK] for start in range(0, len(segments), _TASK)]
            ahead = max(2, min(64, 2**29 // products.nbytes))
            results = submitted(executor, partial(pair_products, pairs), tasks, ahead)
            for task, partial_products in zip(tasks, results, strict=True):
                products.merge(partial_products)
                for packed in _stacked(task):
                    gram.add_segment(packed, pairs[:0], Products(0, 2), probes, threads)
        products.blind(engine, threads)
        probes.add_noise(robust.PROBE_NOISE)
        query += [products, probes]
    return query


def query_head(roster_size: int, clients: list[int]) -> bytes:
    return np.isin(np.arange(roster_size), clients).tobytes()


def read_query_head(reader: Reader, roster_size: int) -> list[int]:
    clients = [member for member in range(roster_size) if reader.flag()]
    reader.end()
    return clients


def query_messages(writer: SeriesWriter, query: list[Products], threads: int) -> Iterator[bytes]:
    def part(task: tuple[int, tuple[Products, int]]) -> bytes:
        number, (products, start) = task
        return writer.part(number, *map(raw, products.take(start, start + _PART)))

    yield writer.head
    blocks = ((products, start) for products in query for start in range(0, products.count, _PART))
    yield from mapped(part, enumerate(blocks), threads)


def _open(series: Series, count: int, terms: int, factors: Residues, threads: int) -> Floats:
    def block(task: tuple[int, tuple[int, Bytes]]) -> Floats:
        start, part = task
        reader, size = series.opened(part), min(_PART, count - start)
        heads = reader.array(np.uint32, 3 * size).reshape(size, 3)
        polynomials = reader.array(np.uint32, size * terms * 3 * N).reshape(size, terms, 3, N)
        reader.end()
        if (heads >= MODULI).any() or (polynomials.max(axis=-1) >= MODULI).any():
            raise reader.malformed("a residue is not below its prime")
        return gram.open_products(heads, polynomials, factors)

    starts = range(0, count, _PART)
    tasks = zip(starts, series.parts(len(starts)), strict=True)
    return np.concatenate(list(mapped(block, tasks, threads)))


@dataclass(frozen=True, repr=False)
class Verdict:
    clients: list[int]
    findings: NDArray[np.uint8]  # for each client, an index into _FINDINGS
    products: Floats  # [group, pair], in steps squared

    @classmethod
    def reach(
        cls, scheme: RobustScheme, clients: list[int], series: Series, key: SecretKey, threads: int
    ) -> Self:
        """The key holder's side. This verdict is raw: only `blurred` may leave."""
        n, factors = len(clients), gram.opening_factors(key.residues())
        pairs, findings, products = scheme.pairs(n), np.zeros(n, np.uint8), []
        for group in scheme.groups:
            products.append(_open(series, len(pairs), 2, factors, threads))
            probes = _open(series, n * PROBES, 1, factors, threads).reshape(n, PROBES)
            squares = products[-1][pairs[:, 0] == pairs[:, 1]][:n]
            low, high = robust.SQUARE_RANGE
            findings[(squares < low) | (squares > high)] = 1 + group
            findings[(np.abs(probes) > robust.PROBE_LIMIT).any(axis=1)] = 1 + len(GROUPS) + group
        series.end()
        return cls(clients, findings, np.array(products))

    def blurred(self, scheme: RobustScheme) -> Self:
        """With fresh noise, and with nothing about rejected updates, whose products may be
        anything."""
        noise = randomness.gaussian(self.products.size, robust.GRAM_NOISE)
        hidden = np.append(self.findings, 0)[scheme.pairs(len(self.clients))].any(axis=1)
        products = np.where(hidden, 0.0, self.products + noise.reshape(self.products.shape))
        return type(self)(self.clients, self.findings, products)

    def to_bytes(self) -> bytes:
        return self.findings.tobytes() + raw(self.products)

    @classmethod
    def read(cls, reader: Reader, scheme: RobustScheme, clients: list[int]) -> Self:
        findings, groups = reader.array(np.uint8, len(clients)), len(scheme.groups)
        products = reader.array(float, groups * len(scheme.pairs(len(clients)))).reshape(groups, -1)
        reader.end()
        if findings.max() >= len(_FINDINGS) or not np.isfinite(products).all():
            raise reader.malformed("a finding or a product is out of range")
        return cls(clients, findings, products)

    @property
    def valid(self) -> list[int]:
        return [self.clients[i] for i in np.flatnonzero(self.findings == 0)]

    @property
    def rejected(self) -> dict[int, str]:
        return {self.clients[i]: _FINDINGS[self.findings[i]] for i in np.flatnonzero(self.findings)}

    def matrix(self, scheme: RobustScheme, group: int) -> Floats:
        """The Gram matrix of the valid updates, and the root; NaN where nothing was measured."""
        rows, columns = scheme.pairs(len(self.clients)).T
        full = np.full((rows[-1] + 1, rows[-1] + 1), np.nan)
        full[rows, columns] = full[columns, rows] = self.products[group]
        kept = np.flatnonzero(np.append(self.findings, 0)[: len(full)] == 0)
        return full[np.ix_(kept, kept)]


def uncertainty(scheme: RobustScheme, group: int) -> tuple[float, float]:
    """`Gram.floor` and `Gram.blur`: eight deviations of the noise in a squared distance."""
    floor = 8 * 6**0.5 * robust.GRAM_NOISE + 2.5 * scheme.length(group) * NOISE**2
    return floor * scheme.units[group] ** 2, 8 * 8**0.5 * NOISE * scheme.units[group]
