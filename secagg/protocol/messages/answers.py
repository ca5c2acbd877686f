"""What a key holder computes on its shares, and the masks under which that leaves it (spec §6)."""

from collections.abc import Callable, Iterable

import numpy as np

from secagg._util.binary import Bytes, Reader, raw
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.messages.framing import digest_of
from secagg.protocol.messages.requests import PARITIES, Query, QueryShape
from secagg.protocol.messages.shares import Share
from secagg.ring import packing, products, samplers, shamir
from secagg.ring.params import MODULI, N, Residues, Words
from secagg.ring.products import PROBES
from secagg.wire.sealing import SealingKey, apply_seal

_P = MODULI.astype(np.uint64)[:, None, None]


def query_value(
    query: Query,
    squares: list[Residues],
    shares_of: Callable[[list[int]], Iterable[Share]],
    opening: Opening,
    panel: list[int],
    own: int,
) -> Residues:
    """Return this holder's entries for a query, N to a row, before they are masked.

    `squares` has each key's A. With s_i and g_i its shares of client i's key and probe noise, the
    entries under each key are (spec §6, "Query"):

        for each pair (i, j)            ⟨A·s_i, s_j⟩ − ⟨u_i, s_j⟩ − ⟨u_j, s_i⟩
        for each client and direction   g_i[ρ] − ⟨w_ρ, s_i⟩
        for each client and t = 0, 1    (⟨γ_t, s_i⟩ + Σ η_t[ρ]·g_i[ρ])·f_t(own point)

    The aggregator adds ⟨b_i, b_j⟩ and ⟨b_i, ρ⟩ to the totals of the first two. The total of the
    third is zero if the client's shares lie on one polynomial of degree c.
    """
    clients, secrets = query.listing.clients, opening.proposal.secrets
    shape = QueryShape(opening.proposal.parameters, len(clients))
    keys = np.empty((len(clients), secrets.rank, 3, N), np.uint32)
    noise = np.empty((3, len(clients), PROBES), np.uint64)
    drawn = samplers.uniform(digest_of("parity", query.nonce), 2 * PARITIES * secrets.rank, 3)
    drawn = drawn.reshape(secrets.rank, 2, PARITIES, 3, N)
    gammas, etas = drawn[:, 0], drawn[0, 1].astype(np.uint64).transpose(1, 0, 2)
    f = _at_point(etas[..., PROBES : PROBES + len(panel) - opening.colluding - 1], own)
    entries = []
    for key, polynomials in enumerate(query.polynomials):
        for row, (share, scalars) in enumerate(shares_of(clients)):
            keys[row], noise[:, row] = secrets.split(share)[key], scalars[key]
        rows = np.concatenate([squares[key], polynomials], axis=1)
        pairs, linear = products.on_shares(keys, rows, gammas, shape.parameters.all_pairs)
        directions = _P - linear[..., : shape.directions]
        directions[..., :PROBES] += noise
        # Forty products of residues fit 64 bits.
        parities = linear[..., shape.directions :] + noise @ etas[..., :PROBES].transpose(0, 2, 1)
        entries += [shape.measured(pairs), directions % _P, parities % _P * f % _P]
    flat = np.concatenate([each.reshape(3, -1) for each in entries], axis=1)
    padded = np.pad(flat.astype(np.uint32), ((0, 0), (0, -flat.shape[1] % N)))
    return padded.reshape(3, -1, N).transpose(1, 0, 2)


def _at_point(coefficients: Words, holder: int) -> Words:
    """Return each f_t at a holder's point, as [prime, 1, t]. The coefficients start at degree 1.

    f_t(0) is 0, and the degree of f_t times a share's polynomial is below the panel's size. So for
    consistent shares, the panel's interpolation of that product at 0 gives 0.
    """
    value = np.zeros((3, 1, PARITIES), np.uint64)
    for degree in reversed(range(coefficients.shape[2])):
        value = (value + coefficients[:, None, :, degree]) * np.uint64(holder + 1) % _P
    return value


def _seal(key: SealingKey, peer: bytes, opening: Opening, holder: int, request: bytes) -> bytes:
    return key.agree(peer, opening.round_id, opening.holders[holder] + request, b"secagg answer 2")


def masked_answer(
    value: Residues, key: SealingKey, opening: Opening, panel: list[int], own: int, request: bytes
) -> Bytes:
    """Return λ·value + Σ ±mask, sealed for the aggregator ([M4]).

    λ is this holder's Lagrange coefficient in the panel. It shares one mask with each other member,
    derived from the request's digest. So the masks cancel only if the whole panel answers this very
    request, and the aggregator learns nothing but the total.
    """
    others = [holder for holder in panel if holder != own]

    def terms() -> Iterable[Residues]:
        yield value
        for other in others:
            # With the two identities in the context, a copied X25519 key cannot cancel two masks.
            context = b"".join([*opening.identities(sorted((own, other))), request])
            seed = key.agree(opening.offers[other].key, opening.round_id, context, b"secagg mask 2")
            yield samplers.uniform(seed, *value.shape[:2])

    signs = [1 if own < other else -1 for other in others]
    answer = shamir.combined(terms(), [shamir.lagrange(panel)[panel.index(own)], *signs])
    seal = _seal(key, opening.proposal.sealing_key, opening, own, request)
    return raw(apply_seal(seal, 0, raw(packing.pack(answer))))


def unsealed_answer(
    reader: Reader, rows: int, key: SealingKey, opening: Opening, holder: int, request: bytes
) -> Residues:
    """Return one holder's answer as the aggregator sees it: unsealed, but still masked."""
    primes = opening.proposal.secrets.primes
    sealed = reader.take(rows * primes * 8 * packing.RESIDUE_WORDS)
    reader.end()
    seal = _seal(key, opening.offers[holder].key, opening, holder, request)
    packing.unpack_into(apply_seal(seal, 0, sealed), out := np.empty((rows, primes, N), np.uint32))
    return out
