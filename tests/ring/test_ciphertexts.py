"""The ciphertexts of linear and robust rounds, against SEAL's decryption."""

import math

import numpy as np
import pytest
from support import P, integers

from secagg.ckks import seal
from secagg.ckks.engines import multiplier_of
from secagg.ring import ntt, packing, rounded, samplers, unrounded
from secagg.ring.params import PRIMES, N
from secagg.ring.randomness import Stream
from secagg.ring.rounded import Rounded
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key

SEED = bytes(range(32))


def unpacked(words, width):
    """Unpack one polynomial as the specification describes, without the package's kernels."""
    lanes = (int.from_bytes(words[lane::8].tobytes(), "little") for lane in range(8))
    rows = [[lane >> width * row & 2**width - 1 for row in range(N // 8)] for lane in lanes]
    return np.array(rows, object).T.ravel()


def decrypted_by_seal(key, b, a):
    """Return the transformed phase of SEAL's symmetric ciphertext (b, -a)."""
    secret = seal.secret_from_residues(np.pad(key, ((0, 4 - len(key)), (0, 0))))
    return seal.decrypt(secret, np.stack([b, -a.astype(np.int64) % P[: len(key)]], axis=1))


@pytest.mark.parametrize("width", [27, 31, 45, 46, 56, 57, 63, 64, 65, 74])
def test_seal_decrypts_a_linear_ciphertext(rng, width):
    form = Rounded(width)
    moduli, modulus = PRIMES[: form.primes], math.prod(PRIMES[: form.primes])
    key, a = (
        samplers.uniform(rng.bytes(32), 1, form.primes)[0],
        samplers.uniform(SEED, 1, form.primes),
    )
    values = rng.uniform(-0.5, 0.5, (1, N))
    values[0, :4] = -0.5, 0.4999, 0, -1e-30
    sent = []
    for engine in ("native", "seal"):
        sent.append(out := np.empty(form.words, np.uint64))
        public, coins = Uniform(SEED, form.primes), Stream(SEED[::-1])
        form.encrypt(form.key(key, multiplier_of(engine)), public, coins, values, 2.0**width, out)
    np.testing.assert_array_equal(*sent)

    top = min(width, 56)
    b = unpacked(out[: top * 64], top) << width - top
    b += unpacked(out[top * 64 :], width - top) if width > top else 0
    whole = np.array([[(b * modulus >> width) % p for p in moduli]], np.uint32)
    rows = ntt.inverse(decrypted_by_seal(key, ntt.forward(whole), a))[0].astype(object)
    phase = sum(
        x * (modulus // p * pow(modulus // p, -1, p)) for x, p in zip(rows, moduli, strict=True)
    )
    # In 1,024ths of a step, around the circle.
    wanted, turn = np.array([int(x * 2.0**width * 1024) for x in values[0]], object), 1024 << width
    miss = (phase * turn // modulus - wanted + turn // 2) % turn - turn // 2
    assert 0.49 < np.abs(miss).max() / 1024 < 0.506

    steps = form.decrypt(form.key(key), Uniform(SEED, form.primes), form.add([out], 1))
    assert np.abs(steps - values * 2.0**width)[0, 1:].max() <= 0.505 + 2.0 ** (width - 54)


def test_one_prime_rounds_a_whole_number():
    """A fraction of the message would shift which steps have 511 residues, and so be seen."""
    form, sent = Rounded(20), []
    key = form.key(samplers.uniform(SEED[::-1], 1, 1)[0])
    for units in (-(2**27), 0.45 - 2**27, 0.55 - 2**27):
        sent.append(out := np.empty(8 * form.words, np.uint64))
        values = np.full((8, N), units / PRIMES[0])
        form.encrypt(key, Uniform(SEED, 1), Stream(SEED), values, 2.0**20, out)
    assert (sent[0] == sent[1]).all()
    assert (sent[0] != sent[2]).any()
    steps = form.decrypt(key, Uniform(SEED, 1), form.add([sent[0]], 8))
    assert abs(steps + 2**47 / PRIMES[0]).max() <= form.rounding


def test_a_linear_ciphertext_has_seals_noise():
    """At 54 bits of two primes, a step is 16, and so the noise shows beside the rounding."""
    key, out = samplers.uniform(SEED[::-1], 1, 2)[0], np.empty((8, 54 * 64), np.uint64)
    factors, coins = Rounded(45).key(key).factors, Stream(SEED).words(8 * N)
    rounded._encrypt(
        Uniform(SEED, 2).take(8),
        factors,
        ntt.tables()[1],
        coins.view(np.uint32),
        np.zeros((8, N)),
        1.0,
        54,
        out.reshape(-1),
    )
    totals = Rounded(54).add([out.reshape(-1)], 8)
    steps = Rounded(54).decrypt(Rounded(45).key(key), Uniform(SEED, 2), totals)
    assert steps.var() == pytest.approx(1 / 12 + 10.5 / 16**2, rel=0.03)
    assert abs(steps.mean()) < 0.01


def test_seal_decrypts_a_robust_ciphertext(rng):
    key, phases = samplers.uniform(rng.bytes(32), 1, 3)[0], rng.integers(-(2**50), 2**50, (2, N))
    for engine in ("native", "seal"):
        out, b = np.empty(2 * unrounded.WORDS, np.uint64), np.empty((2, 3, N), np.uint32)
        u = np.zeros((1, 3, N), np.uint64)
        unrounded.encrypt(
            Key(key, multiplier_of(engine)), Uniform(SEED, 3), phases.astype(float), out, u
        )
        packing.unpack_into(out, b)
        theirs = decrypted_by_seal(key, b, samplers.uniform(SEED, 2, 3))
        np.testing.assert_array_equal(integers(ntt.inverse(theirs)), phases)
