"""The ciphertexts of linear and robust rounds, against SEAL's decryption."""

import math

import numpy as np
import pytest
from support import P, integers, numbers_in

from secagg.ckks import seal
from secagg.ckks.engines import multiplier_of
from secagg.ring import ntt, packing, samplers, unrounded
from secagg.ring.params import PRIMES, N
from secagg.ring.randomness import Stream
from secagg.ring.rounded import Rounded
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key

SEED = bytes(range(32))


def formats(*widths):
    return [Rounded(width, 3) for width in widths]


def decrypted_by_seal(key, b, a):
    """Return the transformed phase of SEAL's symmetric ciphertext (b, -a)."""
    secret = seal.secret_from_residues(np.pad(key, ((0, 4 - len(key)), (0, 0))))
    return seal.decrypt(secret, np.stack([b, -a.astype(np.int64) % P[: len(key)]], axis=1))


def encrypted(form, key, values, engine="native"):
    """Encrypt fractions of the modulus, with fixed coins and public polynomials."""
    out, public = np.empty(len(values) * form.words, np.uint64), Uniform(SEED, form.primes)
    key = form.key(key, multiplier_of(engine))
    form.encrypt(key, public, Stream(SEED[::-1]), values, 2.0**form.width, out)
    return out


def phase_by_seal(form, key, b):
    """Return b - a·s modulo the format's primes, for b in Python's integers."""
    moduli, modulus = PRIMES[: form.primes], math.prod(PRIMES[: form.primes])
    whole, a = (
        np.array([[b % p for p in moduli]], np.uint32),
        samplers.uniform(SEED, 1, form.primes),
    )
    rows = ntt.inverse(decrypted_by_seal(key, ntt.forward(whole), a))[0].astype(object)
    terms = (
        x * (modulus // p * pow(modulus // p, -1, p)) for x, p in zip(rows, moduli, strict=True)
    )
    return sum(terms) % modulus


def sample(rng, form):
    values = rng.uniform(-0.5, 0.5, (1, N))
    values[0, :4] = -0.5, 0.4999, 0, -1e-30
    return samplers.uniform(rng.bytes(32), 1, form.primes)[0], values


def test_both_engines_send_and_read_the_same_at_every_width(rng):
    for form in (*formats(*range(6, 75)), Rounded(16, 3, 2)):
        key, values = sample(rng, form)
        out = encrypted(form, key, values := values * 15 / 16)  # so that no rounding wraps
        np.testing.assert_array_equal(encrypted(form, key, values, "seal"), out)
        native, theirs = (
            form.decrypt(form.key(key, each), Uniform(SEED, form.primes), form.add([out], 1))[0]
            for each in (None, multiplier_of("seal"))
        )
        np.testing.assert_array_equal(native, theirs)
        error = np.abs(native - values * 2.0**form.width).max()
        assert error <= form.rounding + 2.0 ** (form.width - 53)


@pytest.mark.parametrize(
    "form",
    [
        *formats(6, 8, 19, 20, 21, 31, 45, 46, 56, 57, 63, 64, 65, 74),
        Rounded(16, 3, 2),
        Rounded(14, 3, 3),
    ],
    ids=lambda form: f"{form.width} bits of {form.primes}",
)
def test_seal_decrypts_a_linear_ciphertext(rng, form):
    width, modulus = form.width, math.prod(PRIMES[: form.primes])
    key, values = sample(rng, form)
    [b] = numbers_in(encrypted(form, key, values), width)
    phase = phase_by_seal(form, key, b * modulus >> width)
    # In 1,024ths of a step, around the circle.
    wanted, turn = np.array([int(x * 2.0**width * 1024) for x in values[0]], object), 1024 << width
    miss = (phase * turn // modulus - wanted + turn // 2) % turn - turn // 2
    assert 0.49 < np.abs(miss).max() / 1024 < form.rounding + 0.001


@pytest.mark.parametrize("form", formats(8, 20, 21, 45), ids=str)
def test_a_narrow_ciphertext_is_exactly_the_rounding_of_seals_product(rng, form):
    """The message is a multiple of 1/p under one prime, and of 2⁻⁵³ under two."""
    modulus, (key, values) = math.prod(PRIMES[: form.primes]), sample(rng, form)
    coins = Stream(SEED[::-1]).words(3 * N // 4)
    rest = coins.view(np.uint16)[2 * N :].reshape(-1, 2).T.ravel() & 1023
    heads = zip(coins.view(np.uint32)[:N].tolist(), rest.tolist(), strict=True)
    e = np.array([first.bit_count() + second.bit_count() - 21 for first, second in heads], object)
    grid = modulus if form.primes == 1 else 2**53
    m = np.array([round(x * grid) for x in values[0]], object)
    b = (e - phase_by_seal(form, key, 0 * e)) * grid + m * modulus  # in units of 1/(Q·grid)
    expected = ((b << form.width + 1) // (modulus * grid) + 1 >> 1) % 2**form.width
    # The kernel's fractions are up to 2⁻⁶² too low, which can decide a rounding at 45 bits.
    misses = np.count_nonzero(numbers_in(encrypted(form, key, values), form.width) != expected)
    assert misses <= (form.width == 45)


def test_a_linear_ciphertext_has_seals_noise():
    """At 54 bits of two primes, a step is 16, and so the noise shows beside the rounding."""

    class TwoPrimes(Rounded):
        primes = 2

    key, form = samplers.uniform(SEED[::-1], 1, 2)[0], TwoPrimes(54, 1)
    out = encrypted(form, key, np.zeros((8, N)))
    steps, _ = form.decrypt(form.key(key), Uniform(SEED, 2), form.add([out], 8))
    assert steps.var() == pytest.approx(1 / 12 + 10.5 / 16**2, rel=0.03)
    assert abs(steps.mean()) < 0.01


def test_seal_decrypts_a_robust_ciphertext(rng):
    key, phases = samplers.uniform(rng.bytes(32), 1, 3)[0], rng.integers(-(2**60), 2**60, (2, N))
    phases[0, :2] = -(2**60), 2**60
    for engine in ("native", "seal"):
        out, b = np.empty(2 * unrounded.WORDS, np.uint64), np.empty((2, 3, N), np.uint32)
        publics, hashed = (Uniform(SEED, 3), Uniform(SEED[::-1], 3)), np.zeros((2, 3, N), np.uint64)
        unrounded.encrypt(Key(key, multiplier_of(engine)), *publics, phases, out, hashed)
        packing.unpack_into(out, b)
        theirs = decrypted_by_seal(key, b, samplers.uniform(SEED, 2, 3))
        np.testing.assert_array_equal(integers(ntt.inverse(theirs)), phases)


def test_a_robust_sum_is_exact_up_to_half_of_two_primes(rng):
    """That is beyond 2⁵³, where a float would lose the last bits, which the hash needs."""
    half, weights = PRIMES[0] * PRIMES[1] // 2, [255, 1]
    wanted = rng.integers(-half, half, (1, N))
    wanted[0, :8] = half, -half, half - 1, 2**53 + 1, -(2**53) - 1, 0, 1, -1
    first = rng.integers(-(2**48), 2**48, (1, N))
    keys, uploads = samplers.uniform(rng.bytes(32), 2, 3), np.empty((2, unrounded.WORDS), np.uint64)
    for key, phases, out in zip(keys, (first, wanted - 255 * first), uploads, strict=True):
        publics, hashed = (Uniform(SEED, 3), Uniform(SEED[::-1], 3)), np.zeros((2, 3, N), np.uint64)
        unrounded.encrypt(Key(key), *publics, phases, out, hashed)
    key = Key((np.tensordot(weights, keys, 1) % P).astype(np.uint32))
    sums = unrounded.decrypt(key, Uniform(SEED, 3), unrounded.add(uploads, 1, weights))
    assert sums.tolist() == wanted.tolist()
    assert half.bit_length() + 1 == unrounded.PHASE_BITS
