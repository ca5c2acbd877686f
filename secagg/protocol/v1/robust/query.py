"""The aggregator's query: the updates' inner products, still under encryption.

Its head lists the clients. Its parts hold, for each group, the blinded products of the pairs and
then the noisy probes.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from secagg._util.binary import Reader, raw
from secagg._util.pool import mapped, submitted
from secagg.ckks import gram
from secagg.ckks.engines import Engine
from secagg.ckks.gram import Products
from secagg.ckks.gram_kernels import PROBES, Pairs
from secagg.ckks.params import Words
from secagg.encoding.base import Block
from secagg.protocol import spool
from secagg.protocol.settings import Compute
from secagg.protocol.spool import Stored
from secagg.protocol.v1.robust.geometry import PROBE_NOISE, Geometry
from secagg.wire.envelope import SeriesWriter

PART = 32  # products in a message
_TASK = 4  # blocks in an executor's task, which returns 96 KiB for each pair however few it gets


def _stacked(blocks: list[list[Stored]]) -> Iterator[Words]:
    """Each block of every client as one array, in a buffer that the next overwrites."""
    buffer = np.empty(len(blocks[0]) * blocks[0][0].size, np.uint64)
    for stored in blocks:
        packed = buffer[: len(stored) * stored[0].size].reshape(len(stored), -1)
        for row, item in zip(packed, stored, strict=True):
            spool.load(item, row)
        yield packed


def pair_products(pairs: Pairs, blocks: list[list[Stored]]) -> Products:
    """An executor's task: arithmetic on ciphertexts, with no key and no randomness."""
    products = Products(len(pairs), 2)
    for packed in _stacked(blocks):
        gram.add_block(packed, pairs, products, Products(0, 1), 1)
    return products


def compute_query(
    geometry: Geometry,
    clients: int,
    stored: Callable[[Block], list[Stored]],
    engine: Engine,
    compute: Compute,
) -> list[Products]:
    """Probes are drawn here, after the close, and never leave this process."""
    pairs, threads, query = geometry.pairs(clients), compute.threads, []
    for group in geometry.groups:
        products, probes = Products(len(pairs), 2), Products(clients * PROBES, 1)
        blocks = [stored(block) for block in geometry.encoding.blocks_of(group)]
        if compute.executor is None:
            for packed in _stacked(blocks):
                gram.add_block(packed, pairs, products, probes, threads)
        else:
            tasks = [blocks[start : start + _TASK] for start in range(0, len(blocks), _TASK)]
            ahead = max(2, min(64, 2**29 // products.nbytes))
            results = submitted(compute.executor, partial(pair_products, pairs), tasks, ahead)
            for task, partial_products in zip(tasks, results, strict=True):
                products.merge(partial_products)
                for packed in _stacked(task):
                    gram.add_block(packed, pairs[:0], Products(0, 2), probes, threads)
        products.blind(engine, threads)
        probes.add_noise(PROBE_NOISE)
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
        return writer.part(number, *map(raw, products.take(start, start + PART)))

    yield writer.head
    runs = ((products, start) for products in query for start in range(0, products.count, PART))
    yield from mapped(part, enumerate(runs), threads)
