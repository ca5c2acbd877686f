"""What a key holder computes on its shares, and the masks under which that leaves it."""

from collections.abc import Callable, Iterable

import numpy as np

from secagg._util.binary import Bytes, Reader, raw
from secagg.ring import packing
from secagg.ring import products
from secagg.ring import samplers
from secagg.ring import shamir
from secagg.ring.products import PROBES
from secagg.ring.params import MODULI, N, Residues, Words
from secagg.protocol.messages.framing import digest_of
from secagg.protocol.messages.opening import Opened
from secagg.protocol.messages.requests import PARITIES, Query, Shape
from secagg.wire.sealing import SealingKey, masked

_P = MODULI.astype(np.uint64)[:, None, None]
Share = tuple[Residues, Residues]  # of the keys, and of the probes' noise


def measured(
    query: Query, share_of: Callable[[int], Share], opened: Opened, panel: list[int], own: int
) -> Residues:
    """This holder's value for each entry of each group's `Shape`, in rows of N."""
    seats, secrets = query.listing.seats, opened.proposal.secrets
    shape = Shape(opened.proposal.terms, len(seats))
    keys = np.empty((len(seats), secrets.rank, 3, N), np.uint32)
    noise = np.empty((3, len(seats), PROBES), np.uint64)
    drawn = samplers.uniform(digest_of("parity", query.nonce), 2 * PARITIES * secrets.rank, 3)
    drawn = drawn.reshape(secrets.rank, 2, PARITIES, 3, N)
    gammas, extras = drawn[:, 0], drawn[0, 1].astype(np.uint64).transpose(1, 0, 2)
    duals = _duals(extras[..., PROBES : PROBES + len(panel) - opened.proposal.colluding - 1], own)
    entries = []
    for key, polynomials in enumerate(query.polynomials):
        for client, (share, scalars) in enumerate(map(share_of, seats)):
            keys[client], noise[:, client] = secrets.split(share)[key], scalars[key]
        rows = polynomials.reshape(secrets.rank, -1, 3, N)
        pairs, linear = products.on_shares(keys, rows, gammas, shape.terms.all_pairs)
        directions = _P - linear[..., : shape.directions]
        directions[..., :PROBES] += noise
        # Forty products of residues fit 64 bits.
        checks = (
            linear[..., shape.directions :] + noise @ extras[..., :PROBES].transpose(0, 2, 1)
        ) % _P
        entries += [shape.measured(pairs), directions % _P, checks * duals % _P]
    flat = np.concatenate([each.reshape(3, -1) for each in entries], axis=1)
    padded = np.pad(flat.astype(np.uint32), ((0, 0), (0, -flat.shape[1] % N)))
    return padded.reshape(3, -1, N).transpose(1, 0, 2)


def _duals(coefficients: Words, own: int) -> Words:
    """f at this holder's point, as [prime, 1, parity]. `coefficients` begin with that of degree 1.

    f(0) = 0, and f times a polynomial of degree c is still below the panel's size in degree.
    """
    value = np.zeros((3, 1, PARITIES), np.uint64)
    for degree in reversed(range(coefficients.shape[2])):
        value = (value + coefficients[:, None, :, degree]) * np.uint64(own + 1) % _P
    return value


def _seal(key: SealingKey, peer: bytes, opened: Opened, place: int, request: bytes) -> bytes:
    return key.agree(peer, opened.round_id, opened.holders[place] + request, b"secagg answer 2")


def hidden(
    value: Residues, key: SealingKey, opened: Opened, panel: list[int], own: int, request: bytes
) -> Bytes:
    """λ·value, under masks that cancel only if the whole panel answers this very request."""
    others = [place for place in panel if place != own]

    def terms() -> Iterable[Residues]:
        yield value
        for other in others:
            # With the two identities, a copied X25519 key cannot make two masks cancel.
            context = b"".join([*opened.identities(sorted((own, other))), request])
            seed = key.agree(opened.offers[other].key, opened.round_id, context, b"secagg mask 2")
            yield samplers.uniform(seed, *value.shape[:2])

    signs = [1 if own < other else -1 for other in others]
    answer = shamir.combined(terms(), [shamir.lagrange(panel)[panel.index(own)], *signs])
    seal = _seal(key, opened.proposal.sealing_key, opened, own, request)
    return raw(masked(seal, 0, raw(packing.pack(answer))))


def unsealed(
    reader: Reader, rows: int, key: SealingKey, opened: Opened, place: int, request: bytes
) -> Residues:
    """The aggregator's view of one holder's answer, which is still masked."""
    primes = opened.proposal.secrets.primes
    sealed = reader.take(rows * primes * 8 * packing.RESIDUE_WORDS)
    reader.end()
    seal = _seal(key, opened.offers[place].key, opened, place, request)
    packing.unpack_into(masked(seal, 0, sealed), out := np.empty((rows, primes, N), np.uint32))
    return out
