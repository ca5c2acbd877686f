"""Sections 5 and 7, for a client. A model maps each stored name to (dtype, the values' bytes)."""

import math
import os
import struct
from fractions import Fraction

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from . import ring, wire
from .ring import Q2, N
from .wire import ZERO, need

MODULI = (2**26 - 1, 2**26 - 3, 2**26 - 5)
EPSILON = 1e-5
PART = 4194048


def numbers(model, name):
    dtype, data = model[name]
    values = np.frombuffer(data, wire.DTYPES[dtype])
    return (values.astype("<u4") << 16).view("<f4") if dtype == 1 else values


def differences(tensor, model, reference):
    """x − r, exactly."""
    x = numbers(model, tensor.name).tolist()
    r = numbers(reference, tensor.name).tolist() if reference else [0] * tensor.size
    return [0 if a == b else Fraction(a) - Fraction(b) for a, b in zip(x, r, strict=True)]


def encode_plain(t, g, model, reference, degree):
    z = [v for tensor in t.groups[g] for v in differences(tensor, model, reference)]
    if any(abs(v) > (2**40 if g else t.limit) for v in z):
        raise ValueError("a value is outside the round's range")
    if g == 0:
        scale = degree * t.L / (Fraction(t.limit) * t.D)
        return [t.delta * round(v * scale) for v in z]
    wide = [round(v * degree * 2**36 / t.D2) for v in z]
    return [round(Fraction(Q2 * (M % m), m)) for M in wide for m in MODULI]


def encode_robust(t, g, model, reference, scale=2**38):
    variances = {v.name: v.shape for v in t.stored if v.kind == wire.RUNNING_VARIANCE}
    z = []
    for tensor in t.groups[g]:
        x, variance = numbers(model, tensor.name).astype(float), tensor.name in variances
        r = numbers(reference, tensor.name).astype(float) if reference else float(variance)
        if variance:
            if (x < 0).any():
                raise ValueError("a running variance is negative")
            z.extend(np.log((x + EPSILON) / (r + EPSILON)))
        elif tensor.kind == wire.RUNNING_MEAN:
            name = tensor.name.removesuffix("mean") + "var"
            paired = reference and variances.get(name) == tensor.shape
            v = numbers(reference, name).astype(float) if paired else 1
            z.extend(np.arcsinh((x - r) / np.sqrt(v + EPSILON)))
        else:
            z.extend(x - r)
    limit = 16 * math.sqrt(len(z)) if g else t.limit
    if not math.hypot(*z) <= limit:
        raise ValueError("the update's norm is above the round's limit")
    return [round(v * scale / limit) for v in z]


def encrypt(t, coefficients, random):
    data = b""
    for first in range(0, len(coefficients), N):
        m = np.array((coefficients[first : first + N] + [0] * N)[:N])
        if t.robust:
            data += ring.pack_full(ring.encrypt(t.key, m, 3, random))
            continue
        for c, b in zip(ring.encrypt(t.key, m, 2, random), t.dropped, strict=True):
            c = ring.untransform(c)
            data += ring.pack((c + (1 << b - 1) - 1 + (c >> b & 1)) >> b, 58 - b)  # halves to even
    return data


def seal(t, sender, fresh, index, data):
    secret = fresh.exchange(X25519PublicKey.from_public_bytes(t.sealing))
    keys = b"".join(sorted([wire.identity(fresh), t.sealing]))
    key = HKDF(SHA256(), 32, None, b"secagg upload 1" + t.round + sender + keys).derive(secret)
    counter = modes.CTR(index.to_bytes(8, "big") + bytes(8))
    return Cipher(algorithms.AES(key), counter).encryptor().update(data)


def tensors(stored, data):
    """Cuts the values of a release or a payload into a model."""
    order = sorted(stored, key=lambda t: -wire.DTYPES[t.dtype].itemsize)
    with wire.Reader(data) as r:
        return {t.name: (t.dtype, r.array(wire.DTYPES[t.dtype], t.size).tobytes()) for t in order}


def read_release(t, series):
    """The error bound and the result."""
    with wire.Reader(series.head.body) as r:
        bound = float(r.array("<f8"))
    wire.need(0 <= bound < float("inf"), "malformed", "R3")
    stored, data = t.stored, b""
    if t.mode == wire.TOTAL:
        stored = [s._replace(dtype=8 if s.dtype > 3 else max(s.dtype, 2)) for s in stored]
    size = sum(s.size * wire.DTYPES[s.dtype].itemsize for s in stored)
    while len(data) < size:
        with series.part() as r:
            data += r.take(min(PART, size - len(data)))
    series.end()
    return bound, tensors(stored, data)


class Client:
    """`key` is the client's Ed25519 private key, and `key_holder` the identity that it trusts."""

    def __init__(self, key, key_holder, min_clients, plan=ZERO):
        self.key, self.key_holder, self.min_clients, self.plan = key, key_holder, min_clients, plan

    def check(self, announcement, reference=None):
        t = wire.announced(announcement, self.key_holder)
        need(wire.identity(self.key) in t.roster, "stranger", "A3")
        need(t.min_clients >= self.min_clients, "policy", "A4")
        need(t.plan == self.plan, "mismatch", "A5")
        need(t.reference == wire.reference_digest(t.stored, reference), "mismatch", "A5")
        return t

    def upload(
        self, announcement, model, reference=None, degree=None, attempt=0, random=os.urandom
    ):
        t, me, messages = self.check(announcement, reference), wire.identity(self.key), []
        degree = t.degrees[t.roster.index(me)] if degree is None else degree
        need(t.allows(t.roster.index(me), degree), "degree", "U3")
        if t.robust:
            groups = [encode_robust(t, g, model, reference) for g in (0, 1)]
        else:
            groups = [encode_plain(t, g, model, reference, degree) for g in (0, 1)]
        fresh = X25519PrivateKey.from_private_bytes(random(32))
        for index, (g, first, end, _) in enumerate(t.segments):
            width = len(groups[g]) // t.sizes[g]
            data = encrypt(t, groups[g][width * first : width * end], random)
            body = struct.pack("<QI", degree, attempt) + seal(t, me, fresh, index, data)
            series = wire.identity(fresh)
            messages.append(wire.sign(self.key, wire.UPLOAD, body, t.round, series, index))
        return messages

    def result(self, announcement, release):
        t = wire.announced(announcement, self.key_holder)
        return read_release(t, wire.Series(release, [wire.RELEASE], self.key_holder, t.round))
