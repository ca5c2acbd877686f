"""The key holder's check that a query is the true one for the clients' uploads (spec §6).

Each entry of the answer is a linear form in a client's key. If the aggregator could choose A, u or
w, it could make those forms spell out the client's update.
"""

import secrets
from collections.abc import Iterator, Sequence

import numpy as np

from secagg._util.pool import mapped
from secagg.encoding.base import Block
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.requests import Query
from secagg.protocol.schemes.base import SEGMENT, pieces, public_of
from secagg.ring.params import MODULI, Residues, Words
from secagg.ring.products import COIN_WORDS, MIX_BITS, PROBES, public_terms
from secagg.ring.randomness import Stream

_P = MODULI.astype(np.uint64)[:, None]
_PIECE = 8  # ciphertexts at once, whose public polynomials and coins stay in the cache


def coins_of(seed: bytes, piece: Block) -> Stream:
    """Return the coins of the probe directions, from the piece's first ciphertext on."""
    return Stream(seed, (piece.index * SEGMENT + piece.first) * COIN_WORDS)


def _segments(ciphertexts: Sequence[int], key: int) -> Iterator[Block]:
    before = sum(-(-count // SEGMENT) for count in ciphertexts[:key])
    for index, first in enumerate(range(0, ciphertexts[key], SEGMENT), before):
        yield Block(index, key, 0, 0, 0, min(SEGMENT, ciphertexts[key] - first))


def checked_squares(query: Query, key: int, opening: Opening, threads: int) -> Residues | None:
    """Return one key's A as [rank, rank, prime, N], or None if its w are not its seed's ([Q8]).

    To compute each w = Σ conj(a)·ρ would take 120 transforms for each ciphertext. This takes 3,
    since it checks one mix of them, with secret random factors κ: Σ κ·w = Σ conj(a)·(Σ κ·ρ).
    """
    shape, seed = opening.proposal.secrets, query.seeds[key]
    factors = np.array([secrets.randbits(MIX_BITS) for _ in range(PROBES)], np.uint32)

    def terms(block: Block) -> Words:
        a = public_of(opening.round_id, block, shape.primes, shape.rank)
        coins = coins_of(seed, block)
        counts = (piece.count for piece in pieces(block, _PIECE))
        return public_terms((shape.split(a.take(n * shape.rank)) for n in counts), coins, factors)

    blocks = _segments(opening.proposal.require_safeguards().ciphertexts, key)
    totals = np.asarray(sum(mapped(terms, blocks, threads))) % _P
    first = len(query.listing.clients)
    w = query.polynomials[key][:, first : first + PROBES]
    mixed = np.einsum("j,rjpn->rpn", factors.astype(np.uint64), w) % _P
    return totals[:, :-1].astype(np.uint32) if np.array_equal(mixed, totals[:, -1]) else None
