"""Section 1: hashes, keys and polynomials.

A polynomial is an int64 array of (primes, N) transformed values.
"""

import math
from statistics import NormalDist

import numpy as np
from blake3 import blake3
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from . import ring
from .fields import identity, need
from .ring import PRIMES, N, P, small

ROW = 512 * 29  # the bytes of a packed polynomial, for each prime


def H(data):
    return blake3(data).digest()


def D(purpose, data):
    return H(b"secagg 2 " + purpose.encode() + data)


def log(x):
    return (x - 1).bit_length()


def secret(private, public):
    """Return the X25519 shared secret, or None if it is zero."""
    try:
        return private.exchange(X25519PublicKey.from_public_bytes(public))
    except ValueError:
        return None


def K(purpose, round, context, private, public):
    need(shared := secret(private, public), "malformed", "K1")
    info = purpose.encode() + round + context + b"".join(sorted([identity(private), public]))
    return HKDF(SHA256(), 32, None, info).derive(shared)


def seal(key, index, data):
    """Sealing again unseals."""
    counter = modes.CTR(index.to_bytes(8, "big") + bytes(8))
    return Cipher(algorithms.AES(key), counter).encryptor().update(data)


def U(seed, r, count):
    """Return the first `count` uniform polynomials."""
    stream = seal(seed, 0, bytes(4 * 4128 * r * count))
    words = np.frombuffer(stream, "<u4").astype(np.int64).reshape(count, r, 4128) & 2**29 - 1
    for polynomial in words:
        for row, p in zip(polynomial, PRIMES, strict=False):
            spares = iter(row[N:])
            for j in np.flatnonzero(row[:N] >= p):
                while row[j] >= p:
                    row[j] = next(spares, 0)
    return words[..., :N]


def pack(polynomials):
    return b"".join(ring.pack(row, 29) for row in np.reshape(polynomials, (-1, N)))


def unpack(data, r):
    rows = [ring.unpack(data[at : at + ROW], 29) for at in range(0, len(data), ROW)]
    return np.reshape(rows, (-1, r, N)) % P[:r]


def conj(x):
    return x[..., ::-1]


def dot(a, s):
    """Return a·s, for rows of R polynomials. `a` may be several such rows, as a matrix is."""
    return small(a * s).sum(axis=-3) % P[: s.shape[-2]]


def inner(x, y):
    """Return ⟨x, y⟩ modulo each of three primes, for two polynomials or two rows of them."""
    total = small(x * conj(y)).reshape(-1, 3, N).sum(axis=(0, 2)) % PRIMES[:3]
    return total * [pow(N, -1, p) for p in PRIMES[:3]] % PRIMES[:3]


def lagrange(points, point, at, r):
    """Return the weight of the value at `point` in the value at `at`, as a column over r primes."""
    above = math.prod(at - x for x in points if x != point)
    below = math.prod(point - x for x in points if x != point)
    return np.array([[above * pow(below, -1, p) % p] for p in PRIMES[:r]])


def below(n, random):
    """Return an integer below n that is uniform to within 2^-128."""
    return int.from_bytes(random(n.bit_length() // 8 + 17), "little") % n


def uniform(count, random):
    """Return floats from −½ to below ½, of 53 random bits each."""
    return np.frombuffer(random(8 * count), "<u8") // 2**11 / 2**53 - 0.5


def gaussians(count, deviation, random):
    """Return rounded Gaussians. `random(size)` gives that many random bytes."""
    shares = (np.frombuffer(random(8 * count), "<u8") // 2**12 + 0.5) / 2**52
    return np.array(list(map(round, map(NormalDist(0, deviation).inv_cdf, shares.tolist()))))
