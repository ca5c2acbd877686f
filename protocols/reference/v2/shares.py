"""Section 5: keys and their shares, boxes, tickets and the parcel."""

import struct

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ..ring import N, P
from ..wire import Reader, Refusal, identity
from .messages import TICKET, envelope, sign
from .primitives import ROW, D, H, K, U, gaussians, lagrange, pack, unpack

FIELDS = struct.Struct("<QI")  # the degree and the attempt


def interpolate(known, at, r):
    """`known` maps points to values, whose last two axes are the primes and the values."""
    return sum(lagrange(known, x, at, r) * y % P[:r] for x, y in known.items()) % P[:r]


def by_key(t, polynomials):
    """A row of R for each key."""
    return polynomials.reshape(t.keys, t.R, t.r, N)


def expand(t, seed):
    return by_key(t, U(seed, t.r, t.keys * t.R))


def packed_length(t):
    return t.keys * t.R * t.r * ROW


def deal(t, random):
    """The keys, and each place's share."""
    seeds = [random(32) for _ in range(t.c + 1)]
    known = {j + 1: expand(t, seed) for j, seed in enumerate(seeds)}
    shares = seeds + [pack(interpolate(known, j + 1, t.r)) for j in range(t.c + 1, t.k)]
    if t.robust:
        # Uniform values at c points, and the noise at 0, make a uniform polynomial.
        noise = {j + 1: U(random(32), 3, t.keys)[..., :40] for j in range(t.c)}
        noise[0] = gaussians(40 * t.keys, 2**37.5, random).reshape(t.keys, 1, 40) % P[:3]
        for j in range(t.k):
            shares[j] += interpolate(noise, j + 1, 3).astype("<u4").tobytes()
    return interpolate(known, 0, t.r), shares


def box_length(t, place):
    return (32 if place <= t.c else packed_length(t)) + t.robust * t.keys * 3 * 40 * 4 + 16


def parcel_lengths(t):
    """Of the ticket, each box and the zeros."""
    lengths = [114 + FIELDS.size + 32 * t.k + 64, *(box_length(t, j) for j in range(t.k))]
    return [*lengths, -sum(lengths) % 8]


def box_key(t, client, fields, place, private, public):
    return K("secagg share 2", t.id, client + fields + t.holders[place], private, public)


def box(t, client, fresh, fields, place, share):
    key = box_key(t, client, fields, place, fresh, t.round_keys[place])
    return AESGCM(key).encrypt(bytes(12), share, None)


def ticket(t, key, fresh, fields, boxes):
    return sign(key, TICKET, fields + b"".join(map(H, boxes)), t.id, identity(fresh))


def parcel(t, key, fresh, fields, shares):
    boxes = [box(t, identity(key), fresh, fields, j, share) for j, share in enumerate(shares)]
    return ticket(t, key, fresh, fields, boxes) + b"".join(boxes) + bytes(parcel_lengths(t)[-1])


def open_share(t, place, round_key, ticket, box):
    """The degree, and the shares of the keys and of the noise. None if [H5] does not hold."""
    try:
        m = envelope(ticket, [TICKET], t.roster, t.id)
        with Reader(m.body) as r:
            fields, digests = r.take(FIELDS.size), [r.take(32) for _ in range(t.k)]
        degree, _ = FIELDS.unpack(fields)
        key = box_key(t, m.sender, fields, place, round_key, m.series)
        sound = len(box) == box_length(t, place) and H(box) == digests[place]
        if not (t.allows(t.roster.index(m.sender), degree) and sound):
            return None
        r = Reader(AESGCM(key).decrypt(bytes(12), box, None))
    except (Refusal, InvalidTag):
        return None
    s = expand(t, r.take(32)) if place <= t.c else by_key(t, unpack(r.take(packed_length(t)), t.r))
    return degree, s, r.array("<u4", t.keys, 3, 40) % P[:3] if t.robust else np.empty(0)


def uploads_digest(tickets, seats):
    """`tickets` maps seats to their tickets' digests."""
    return D("uploads", b"".join(tickets[seat] for seat in seats))
