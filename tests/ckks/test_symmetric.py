"""Protocol 2's kernels, against SEAL, Python's integers and SciPy's distributions."""

import itertools
import math

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats
from support import P, integers

from secagg.ring import ntt
from secagg.ring import packing
from secagg.ring import products
from secagg.ring import rounded
from secagg.ring import samplers
from secagg.ckks import seal
from secagg.ring import shamir
from secagg.ring import unrounded
from secagg.ring.params import PRIMES, N
from secagg.ring.randomness import Stream
from secagg.ring.rounded import Rounded
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key
from secagg.errors import UsageError

SEED = bytes(range(32))


def unpacked(words, width):
    """One polynomial, by the specification's words."""
    lanes = (int.from_bytes(words[lane::8].tobytes(), "little") for lane in range(8))
    rows = [[lane >> width * row & 2**width - 1 for row in range(N // 8)] for lane in lanes]
    return np.array(rows, object).T.ravel()


def decrypted_by_seal(key, b, a):
    """The phase of SEAL's symmetric ciphertext (b, -a), transformed."""
    secret = seal.secret_from_residues(np.pad(key, ((0, 4 - len(key)), (0, 0))))
    return seal.decrypt(secret, np.stack([b, -a.astype(np.int64) % P[: len(key)]], axis=1))


def test_uniform_polynomials_are_the_key_stream_with_spares():
    stream = Cipher(algorithms.AES(SEED), modes.CTR(bytes(16))).encryptor()
    words = np.frombuffer(stream.update(bytes(4 * 30 * 4128)), "<u4").reshape(30, -1) % 2**29
    expected = []
    for row, p in zip(words.tolist(), itertools.cycle(PRIMES)):
        spares = (spare for spare in row[N:] if spare < p)
        expected.append([x if x < p else next(spares) for x in row[:N]])
    assert (np.array(expected) != words[:, :N]).sum() > 20
    np.testing.assert_array_equal(samplers.uniform(SEED, 10, 3).reshape(30, N), expected)
    np.testing.assert_array_equal(Uniform(SEED, 3, 7).take(1)[0, :, :N], expected[21:24])


def test_the_normal_sampler_is_box_and_mullers():
    count, deviation = 2**17, 2.0**37.5
    u, v = (Stream(SEED).words(count) >> np.uint64(11)).reshape(2, -1) * 2.0**-53
    radius, angle = deviation * np.sqrt(-2 * np.log(u + 2.0**-53)), 2 * np.pi * (v - 0.5)
    drawn = samplers.normal(Stream(SEED), count, deviation)
    exact = np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])
    assert np.abs(drawn - exact).max() < 0.51
    assert stats.kstest(drawn / deviation, "norm").pvalue > 0.01


def test_any_c_plus_one_shares_give_the_secret_and_fewer_do_not():
    secret, *others = samplers.uniform(SEED, 3, 3).astype(np.int64)
    at = [((secret + others[0] * x + others[1] * x * x) % P).astype(np.uint32) for x in range(33)]
    for places in ([0, 1, 2], [31, 4, 17], range(32)):
        shares = {h: at[h + 1][None] for h in places}
        np.testing.assert_array_equal(shamir.interpolated(shares, shamir.SECRET)[0], secret)
        np.testing.assert_array_equal(shamir.interpolated(shares, 9)[0], at[10])
    two = shamir.interpolated({0: at[1][None], 1: at[2][None]}, shamir.SECRET)
    assert (two[0] == secret).mean() < 0.01


@pytest.mark.parametrize("width", [27, 31, 45, 46, 56, 57, 63, 64, 65, 74])
def test_seal_decrypts_a_plain_ciphertext(rng, width):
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
        form.encrypt(form.key(key, engine), public, coins, values, 2.0**width, out)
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

    steps = form.decrypt(form.key(key, "native"), Uniform(SEED, form.primes), form.add([out], 1))
    assert np.abs(steps - values * 2.0**width)[0, 1:].max() <= 0.505 + 2.0 ** (width - 54)


def test_a_plain_ciphertext_has_seals_noise():
    """At 54 bits of two primes, a step is 16, and so the noise shows beside the rounding."""
    key, out = samplers.uniform(SEED[::-1], 1, 2)[0], np.empty((8, 54 * 64), np.uint64)
    factors, coins = Rounded(45).key(key, "native").factors, Stream(SEED).words(8 * N)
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
    steps = Rounded(54).decrypt(Rounded(45).key(key, "native"), Uniform(SEED, 2), totals)
    assert steps.var() == pytest.approx(1 / 12 + 10.5 / 16**2, rel=0.03)
    assert abs(steps.mean()) < 0.01


def test_seal_decrypts_a_robust_ciphertext(rng):
    key, phases = samplers.uniform(rng.bytes(32), 1, 3)[0], rng.integers(-(2**50), 2**50, (2, N))
    for engine in ("native", "seal"):
        out, b = np.empty(2 * unrounded.WORDS, np.uint64), np.empty((2, 3, N), np.uint32)
        unrounded.encrypt(Key(key, engine), Uniform(SEED, 3), phases.astype(float), out)
        packing.unpack_into(out, b)
        theirs = decrypted_by_seal(key, b, samplers.uniform(SEED, 2, 3))
        np.testing.assert_array_equal(integers(ntt.inverse(theirs)), phases)


def test_keys_never_reach_seal_through_a_file(monkeypatch):
    monkeypatch.setattr(seal, "HAS_MEMFD", False)
    with pytest.raises(UsageError, match=r"temporary file.*engine="):
        Key(samplers.uniform(SEED, 1, 3)[0], "seal")


def test_products_of_the_largest_residues_do_not_overflow():
    count, largest = products.MOST_CIPHERTEXTS, np.broadcast_to(P - 1, (3, N)).astype(np.uint32)
    stripe, sums = products.Stripe(3, count), products.Sums(3, True)
    stripe.fill([np.tile(packing.pack(largest), count)] * 3, count)
    for _ in range(3):
        sums.add_pairs(stripe)
    assert sums.pairs()[:, 2, :].tolist() == [[3 * count] * 3] * 3  # each is the constant -1
