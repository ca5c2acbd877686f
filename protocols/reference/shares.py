"""Section 5: keys and their shares, and the share bundle."""

import struct
from collections import namedtuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from . import encoding, hashing
from .fields import Reader, Refusal, identity, need
from .messages import COMMITMENT, envelope, sign
from .primitives import ROW, D, H, K, U, gaussians, lagrange, pack, unpack
from .ring import N, P

FIELDS = struct.Struct("<QI")  # the sample count and the attempt

Share = namedtuple("Share", "degree projection s g")  # s is of the keys, and g of the probe noise
Commitment = namedtuple("Commitment", "envelope degree fields digests projection hash")
Bundle = namedtuple("Bundle", "commitment encrypted_shares key_check hash")


def interpolate(known, at, r):
    """Return the value at the point `at`. `known` maps points to polynomials over r primes."""
    return sum(lagrange(known, x, at, r) * y % P[:r] for x, y in known.items()) % P[:r]


def by_key(params, polynomials):
    """Return a row of R polynomials for each key."""
    return polynomials.reshape(params.keys, params.R, params.r, N)


def expand(params, seed):
    return by_key(params, U(seed, params.r, params.keys * params.R))


def packed_length(params):
    return params.keys * params.R * params.r * ROW


def deal(params, random):
    """Return fresh keys, and each key holder's share as bytes."""
    seeds = [random(32) for _ in range(params.c + 1)]
    known = {j + 1: expand(params, seed) for j, seed in enumerate(seeds)}
    shares = seeds + [
        pack(interpolate(known, j + 1, params.r)) for j in range(params.c + 1, params.k)
    ]
    if params.robust:
        # Uniform values at c points, and the noise at 0, make a uniform polynomial.
        noise = {j + 1: U(random(32), 3, params.keys)[..., :40] for j in range(params.c)}
        noise[0] = gaussians(40 * params.keys, 2**37.5, random).reshape(params.keys, 1, 40) % P[:3]
        for j in range(params.k):
            shares[j] += interpolate(noise, j + 1, 3).astype("<u4").tobytes()
    return interpolate(known, 0, params.r), shares


def encrypted_length(params, index):
    keys = 32 if index <= params.c else packed_length(params)
    noise = params.keys * 3 * 40 * 4 if params.robust else 0
    return keys + noise + 16


def commitment_length(params):
    return 114 + FIELDS.size + 32 * (params.k + params.robust + 1) + 64


def bundle_lengths(params):
    """Return the lengths of a `Bundle`'s fields, with one for each share, and that of the zeros."""
    lengths = [
        commitment_length(params),
        *(encrypted_length(params, j) for j in range(params.k)),
        0 if params.robust else encoding.length(params, params.key_check()),
        hashing.length(params),
    ]
    return [*lengths, -sum(lengths) % 8]


def read_bundle(params, data):
    commitment, *encrypted, key_check, hashed, _ = map(Reader(data).take, bundle_lengths(params))
    return Bundle(commitment, encrypted, key_check, hashed)


def share_key(params, client, fields, index, private, public):
    return K("secagg share 2", params.id, client + fields + params.holders[index], private, public)


def encrypt_share(params, client, fresh, fields, index, share):
    key = share_key(params, client, fields, index, fresh, params.round_keys[index])
    return AESGCM(key).encrypt(bytes(12), share, None)


def commit(params, key, fresh, fields, encrypted_shares, projection, hashed):
    """`projection` is the projection digest, which is empty in a linear round."""
    body = fields + b"".join(map(H, encrypted_shares)) + projection + hashing.digest(hashed)
    return sign(key, COMMITMENT, body, params.id, identity(fresh))


def bundle(params, key, fresh, fields, shares, projection, key_check, hashed):
    encrypted = [
        encrypt_share(params, identity(key), fresh, fields, j, share)
        for j, share in enumerate(shares)
    ]
    commitment = commit(params, key, fresh, fields, encrypted, projection, hashed)
    return b"".join([commitment, *encrypted, key_check, hashed, bytes(bundle_lengths(params)[-1])])


def read_commitment(params, data, senders):
    """Return a valid share commitment's fields. Each caller has its own code for a refusal."""
    m = envelope(data, [COMMITMENT], senders, params.id)
    with Reader(m.body) as r:
        fields, digests = r.take(FIELDS.size), [r.take(32) for _ in range(params.k)]
        projection, hashed = r.take(32 * params.robust), r.take(32)
    degree, _ = FIELDS.unpack(fields)
    need(params.allows(params.roster.index(m.sender), degree), "degree", "U3")
    return Commitment(m, degree, fields, digests, projection, hashed)


def open_share(params, index, round_key, commitment, encrypted):
    """Return a `Share`, or None if [H5] fails."""
    try:
        m, degree, fields, digests, projection, _ = read_commitment(
            params, commitment, params.roster
        )
        key = share_key(params, m.sender, fields, index, round_key, m.series)
        if len(encrypted) != encrypted_length(params, index) or H(encrypted) != digests[index]:
            return None
        r = Reader(AESGCM(key).decrypt(bytes(12), encrypted, None))
    except (Refusal, InvalidTag):
        return None
    if index <= params.c:
        s = expand(params, r.take(32))
    else:
        s = by_key(params, unpack(r.take(packed_length(params)), params.r))
    g = r.array("<u4", params.keys, 3, 40) % P[:3] if params.robust else None
    return Share(degree, projection, s, g)


def uploads_digest(commitments, clients):
    """`commitments` maps client indices to the digests of their share commitments."""
    return D("uploads", b"".join(commitments[client] for client in clients))
