"""The transform, residues, packing and sharing, against SEAL and Python's integers."""

import math

import numpy as np
import pytest
import tenseal.sealapi as api
from support import P, residues

import secagg
from secagg._util.binary import Reader
from secagg.ckks import seal
from secagg.ring import (
    arithmetic,
    ntt,
    packing,
    products,
    samplers,
    shamir,
    unrounded,
)
from secagg.ring.params import MODULI, PRIMES, SPECIAL_PRIME, N
from secagg.ring.randomness import Stream
from secagg.ring.rounded import Rounded
from secagg.ring.samplers import Uniform
from secagg.ring.symmetric import Key

SEED = bytes(range(32))


def test_parameters_are_seals_own_and_within_the_guidelines():
    chosen = [m.value() for m in api.CoeffModulus.Create(N, [29, 29, 29, 19])]
    assert chosen == [*PRIMES, SPECIAL_PRIME]
    assert math.prod(chosen).bit_length() <= 106


def test_transform_equals_seals(rng):
    rows = rng.integers(0, P, (2, 3, N)).astype(np.uint32)
    rows[0, :, :50] = P - 1
    ciphertext = seal._load(api.Ciphertext(), seal.ciphertext_bytes(rows, seal.context()))
    api.Evaluator(seal.context()).transform_from_ntt_inplace(ciphertext)
    theirs = seal.read(ciphertext, 2, 3, N)
    np.testing.assert_array_equal(ntt.inverse(rows), theirs)
    np.testing.assert_array_equal(ntt.forward(theirs), rows)


@pytest.mark.parametrize("size", [1e3, 2.0**52 - 1, 2.0**85])
def test_residues_and_lift_agree_with_python_integers(rng, size):
    values = np.rint(rng.uniform(-size, size, (2, N)))
    values[0, :5] = size, -size, 0, -1, -PRIMES[0]
    expected = residues([int(v) for v in values.flat])
    np.testing.assert_array_equal(arithmetic.residues(values), expected)
    np.testing.assert_allclose(arithmetic.lift(expected), values, rtol=5e-16)


def test_combine_agrees_with_python_integers(rng):
    x, y = rng.integers(0, P, (2, 2, 2, 3, N)).astype(np.uint32)
    x[..., 0] = y[..., 0] = MODULI - 1
    expected = (x.astype(object) * (2**46 - 1) - y.astype(object)) % P
    np.testing.assert_array_equal(arithmetic.combine(x, y, 2**46 - 1, -1), expected)


def test_packing_follows_its_description(rng):
    rows = rng.integers(0, P, (1, 2, 3, N)).astype(np.uint32)
    words = packing.pack(rows)
    lane = int.from_bytes(words[3 : packing.RESIDUE_WORDS : 8].tobytes(), "little")
    assert [lane >> 29 * r & 2**29 - 1 for r in range(N // 8)] == rows[0, 0, 0, 3::8].tolist()
    np.testing.assert_array_equal(packing.read(Reader(words.tobytes(), "it"), 1, MODULI), rows)
    rows[0, 1, 0, 7] = PRIMES[0]
    with pytest.raises(secagg.SecAggError, match="not below its prime"):
        packing.read(Reader(packing.pack(rows).tobytes(), "it"), 1, MODULI)


@pytest.mark.parametrize("width", [1, 2, 31, 32, 33, 55, 56, 57, 58])
def test_signed_numbers_are_packed_at_the_least_width(rng, width):
    half = 2 ** (width - 1)
    for extreme in (-half, half - 1):
        numbers = rng.integers(-(half // 2), max(half // 2, 1), (2, N))
        numbers[1, -1] = extreme
        found, words = packing.pack_signed(numbers)
        assert found == width
        for lane in range(8):
            bits = int.from_bytes(words[lane::8].tobytes(), "little")
            expected = (numbers.ravel()[lane::8] + half).tolist()
            assert [bits >> width * row & 2**width - 1 for row in range(N // 4)] == expected
        np.testing.assert_array_equal(packing.unpack_signed(words, width), numbers)


def test_any_c_plus_one_shares_give_the_secret_and_fewer_do_not():
    secret, *others = samplers.uniform(SEED, 3, 3).astype(np.int64)
    at = [((secret + others[0] * x + others[1] * x * x) % P).astype(np.uint32) for x in range(33)]
    for places in ([0, 1, 2], [31, 4, 17], range(32)):
        shares = {h: at[h + 1][None] for h in places}
        np.testing.assert_array_equal(shamir.interpolated(shares, shamir.SECRET)[0], secret)
        np.testing.assert_array_equal(shamir.interpolated(shares, 9)[0], at[10])
    two = shamir.interpolated({0: at[1][None], 1: at[2][None]}, shamir.SECRET)
    assert (two[0] == secret).mean() < 0.01


WORDS, RESIDUES = np.zeros(8, np.uint64), np.zeros((3, N), np.uint32)
VALUES, WIDE = np.zeros((1, N)), Rounded(50, 2)


def robust_encryption(phases=np.int64, words=unrounded.WORDS, rows=2):
    publics, hashed = (Uniform(SEED, 3), Uniform(SEED, 3)), np.zeros((rows, 3, N), np.uint64)
    out = np.zeros(words, np.uint64)
    unrounded.encrypt(Key(RESIDUES), *publics, VALUES.astype(phases), out, hashed)


def linear_decryption(words, key=RESIDUES):
    WIDE.decrypt(Key(key), Uniform(SEED, 3), np.zeros(words, np.uint64))


def directions(a=1, g=1):
    (stripe := products.Stripe(2, 1)).fill(np.zeros((2, unrounded.WORDS), np.uint64), 1)
    publics = Uniform(SEED, 3).take(a)[:, None], Uniform(SEED, 3).take(g)
    products.Sums(2, True).add_directions(stripe, *publics, Stream(), RESIDUES[:0])


WRONG_SHAPES = {
    "combine": lambda: arithmetic.combine(RESIDUES, np.array([RESIDUES] * 2)),
    "unpack": lambda: packing.unpack_into(WORDS, RESIDUES[None].copy()),
    "interpolate": lambda: shamir.combined([RESIDUES[None], RESIDUES[None, :2]], [1, 1]),
    "linear sum": lambda: WIDE.add([WORDS], 1),
    "linear sum of too many": lambda: WIDE.add(np.zeros((3, WIDE.words), np.uint64), 1),
    "linear encryption": lambda: WIDE.encrypt(
        Key(RESIDUES), Uniform(SEED, 3), Stream(), VALUES, 1.0, WORDS
    ),
    "linear decryption": lambda: linear_decryption(WIDE.words),
    "linear key": lambda: linear_decryption(WIDE.sum_words, RESIDUES[:2]),
    "linear hash of too many": lambda: linear_decryption(65 * WIDE.sum_words),
    "robust sum": lambda: unrounded.add([WORDS], 1, [1]),
    "robust encryption": lambda: robust_encryption(words=8),
    "robust phases": lambda: robust_encryption(phases=np.float64),
    "robust hash": lambda: robust_encryption(rows=1),
    "operands": lambda: Key(RESIDUES).operands(Uniform(SEED, 2), 1),
    "directions": lambda: directions(a=2, g=2),
    "last row": lambda: directions(g=2),
}


@pytest.mark.parametrize("case", WRONG_SHAPES)
def test_no_kernel_gets_a_wrong_shape(case):
    """A kernel checks no bounds, so its wrapper must."""
    with pytest.raises(ValueError, match=r"wrong|differ|too many"):
        WRONG_SHAPES[case]()
