"""The aggregator's part of a measurement: ⟨b_i, b_j⟩, ⟨b_i, ρ⟩, and u and w (spec §6)."""

import threading
from collections.abc import Iterator
from functools import partial, reduce

import numpy as np

from secagg._util.pool import mapped, submitted
from secagg.encoding.base import Block, Checked
from secagg.protocol.projections import coins_of
from secagg.protocol.schemes.base import SEGMENT, pieces
from secagg.protocol.schemes.robust import RobustScheme
from secagg.ring.params import N
from secagg.ring.products import Stripe, Sums
from secagg.roles.aggregator import spool
from secagg.roles.aggregator.exchange import ClosedRound
from secagg.roles.aggregator.spool import Stored

_STRIPE = 80  # ciphertexts (4 MB) of all clients together that a thread works on at once
_MEMORY = 20_000  # polynomials (1 GB) in all threads. Each thread has rank + 2 for every client
_NO_ROOT = np.empty((0, 3, N), np.uint32)


def _stripe_length(clients: int) -> int:
    return max(1, min(SEGMENT, _STRIPE // clients))


def pair_products(all_pairs: bool, stripes: list[tuple[list[Stored], int]]) -> Sums:
    """An executor's task: arithmetic on ciphertexts, with no key and no randomness."""
    clients = len(stripes[0][0])
    sums, stripe = Sums(clients, all_pairs), Stripe(clients, _stripe_length(clients))
    for stored, count in stripes:
        stripe.fill(spool.loaded(stored), count)
        sums.add_pairs(stripe)
    return sums


def products_of(
    closed: ClosedRound,
    scheme: RobustScheme,
    group: int,
    seed: bytes,
    clients: list[int],
    root: Checked | None,
) -> Sums:
    """Compute the products over one group's ciphertexts.

    The `seed` of the probe directions ρ must be drawn after the close. A client that knew them
    could hide an overflow from them.
    """
    executor, all_pairs = closed.executor, closed.parameters.all_pairs
    blocks = scheme.blocks_of(group)
    rank, length = scheme.secrets.rank, _stripe_length(len(clients))
    everything = [piece for block in blocks for piece in pieces(block, length)]
    waiting, lock = iter(everything), threading.Lock()

    def taken() -> Block | None:
        with lock:
            return next(waiting, None)

    def work(_: int) -> Sums:
        sums, stripe = Sums(len(clients), all_pairs, rank), Stripe(len(clients), length)
        while (piece := taken()) is not None:
            stripe.fill(spool.loaded(closed.stored(clients, piece)), piece.count)
            if executor is None:
                sums.add_pairs(stripe)
            a = scheme.public(closed.opening.round_id, piece).take(piece.count * rank)
            g = scheme.last_row(closed.opening.round_id, piece).take(piece.count)
            coins = coins_of(seed, piece)
            own = _NO_ROOT if root is None else scheme.transformed(root, piece)
            sums.add_directions(stripe, scheme.secrets.split(a), g, coins, own)
        return sums

    def tasks() -> Iterator[list[tuple[list[Stored], int]]]:
        for block in blocks:
            yield [(closed.stored(clients, p), p.count) for p in pieces(block, length)]

    threads = min(closed.threads, len(everything), _MEMORY // (len(clients) * (rank + 2)))
    sums = reduce(Sums.merged, mapped(work, range(threads), threads))
    if executor is not None:
        shares = submitted(executor, partial(pair_products, all_pairs), tasks(), 16)
        sums = reduce(Sums.merged, shares, sums)
    return sums
