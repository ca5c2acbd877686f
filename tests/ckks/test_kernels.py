"""The kernels, against SEAL and against Python's integers."""

import os
import tempfile

import numpy as np
import pytest
import tenseal.sealapi as api
from scipy import stats
from support import P, coefficients, integers, residues

import secagg
from secagg._util.binary import Reader
from secagg.ckks import gram
from secagg.ring import ntt
from secagg.ring import packing
from secagg.ring import randomness
from secagg.ring import arithmetic
from secagg.ckks import seal
from secagg.ckks.compact import Compact
from secagg.ckks.engines import NativeEngine, SealEngine
from secagg.ckks.keys import PublicKey, SecretKey, blur
from secagg.ring.params import BATCH, MODULI, PRIMES, SPECIAL_PRIME, N, Q
from secagg.ckks.weighted import weighted_sum


@pytest.fixture(scope="module")
def keys():
    secret = SecretKey.generate()
    return secret, secret.make_public()


def test_parameters_are_seals_own_and_within_the_guidelines():
    chosen = [m.value() for m in api.CoeffModulus.Create(N, [29, 29, 29, 19])]
    assert chosen == [*PRIMES, SPECIAL_PRIME]
    assert (Q * SPECIAL_PRIME).bit_length() <= 106


def test_transform_equals_seals(rng):
    rows = rng.integers(0, P, (2, 3, N)).astype(np.uint32)
    rows[0, :, :50] = P - 1
    ciphertext = seal._load(api.Ciphertext(), seal.ciphertext_bytes(rows, seal.context()))
    api.Evaluator(seal.context()).transform_from_ntt_inplace(ciphertext)
    theirs = seal.read(ciphertext, 2, 3, N)
    np.testing.assert_array_equal(ntt.inverse(rows), theirs)
    np.testing.assert_array_equal(ntt.forward(theirs), rows)


def signed_small(values, p):
    return (np.asarray(values).astype(np.int64) + p // 2) % p - p // 2


def seals_draw(public):
    """One of SEAL's encryptions of zero before its division, and the u, e0 and e1 that it drew."""
    rigged = public.residues.copy()
    rigged[:, 3] = 1024  # the constant polynomial 1024, so this residue is 1024·u + e
    ciphertext = api.Ciphertext()
    seal.encryptor(rigged).encrypt_zero(seal.context().key_parms_id(), ciphertext)
    theirs = seal.read(ciphertext, 2, 4, N)
    p = SPECIAL_PRIME
    root = ntt._smallest_root(p)
    points = [pow(root, -(2 * int(f"{k:012b}"[::-1], 2) + 1), p) for k in range(N)]
    spelled, powers = np.empty((2, N), np.int64), np.full(N, pow(N, -1, p))
    for k in range(N):  # the inverse transform, by its definition
        spelled[:, k] = signed_small(theirs[:, 3].astype(np.int64) @ powers, p)
        powers = powers * points % p
    u = np.rint(spelled[0] / 1024).astype(np.int64)
    return theirs[:, :3], np.array([[u, *(spelled - 1024 * u)]], np.int32)


def test_native_equals_seal_bit_for_bit(keys, monkeypatch):
    theirs, drawn = seals_draw(keys[1])
    assert set(drawn[0, 0]) == {-1, 0, 1}
    assert 9.5 < drawn[0, 1:].var() < 11.5
    monkeypatch.setattr(randomness, "encryption_randomness", lambda count: drawn)
    engine = NativeEngine(keys[1])
    np.testing.assert_array_equal(engine.encrypt(np.zeros((1, 3, N), np.uint32))[0], theirs)
    np.testing.assert_array_equal(ntt.forward(engine.zeros(1))[0], theirs[:, :2])


def test_sampler_has_seals_distributions():
    u, *errors = randomness.encryption_randomness(256).transpose(1, 0, 2).reshape(3, -1)
    assert stats.chisquare(np.bincount(u + 1)).pvalue > 1e-7
    for error in errors:
        expected = np.diff([0, *stats.binom.cdf(np.arange(9, 33), 42, 0.5), 1]) * error.size
        assert stats.chisquare(np.bincount(error.clip(-12, 12) + 12), expected).pvalue > 1e-7
    series = [u, *errors, np.roll(u, 1), np.roll(u, N), *np.abs(errors)]
    assert np.abs(np.corrcoef(series) - np.eye(7)).max() < 6 / np.sqrt(u.size)


def test_sampler_redraws_the_one_value_that_would_bias_it(monkeypatch):
    real, draws = randomness.words, []

    def words(count):
        draws.append(real(count))
        if len(draws) == 1:
            draws[0][[5, N + 5]] = 0
        return draws[-1]

    monkeypatch.setattr(randomness, "words", words)
    randomness.encryption_randomness(1)
    assert len(draws) == 2


def test_gaussian_is_normal_down_to_its_last_bit():
    noise = randomness.gaussian(200_001, 2.0**42)
    assert stats.kstest(noise / 2**42, "norm").pvalue > 1e-7
    assert stats.chisquare(np.bincount(noise.astype(np.int64) % 64)).pvalue > 1e-7


@pytest.mark.parametrize("engine", [SealEngine, NativeEngine])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.system
def test_a_forked_child_does_not_repeat_its_parent(keys, engine):
    engine = engine(keys[1])
    engine.zeros(1)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writing, engine.zeros(1).tobytes()[:64])
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(reading, 64) != engine.zeros(1).tobytes()[:64]


@pytest.mark.parametrize(("engine", "deviation"), [(SealEngine, 15), (NativeEngine, 240)])
def test_noise_is_as_budgeted(keys, rng, engine, deviation):
    message = np.rint(rng.normal(0, 2**38, (8, N)))
    noise = keys[0].phases(engine(keys[1]).encrypt(arithmetic.residues(message))) - message
    assert 0.92 * deviation < noise.std() < 1.08 * deviation


def test_blur_adds_noise_and_then_rounds():
    out = blur(np.full(100_000, 3072.0), 1)  # one deviation short of the next grid point's half
    assert set(out) <= {-8192, 0, 8192}
    assert (out == 8192).mean() == pytest.approx(stats.norm.sf(1), abs=0.01)


@pytest.mark.parametrize("size", [1e3, 2.0**52 - 1, 2.0**85])
def test_residues_and_lift_agree_with_python_integers(rng, size):
    values = np.rint(rng.uniform(-size, size, (2, N)))
    values[0, :5] = size, -size, 0, -1, -PRIMES[0]
    expected = residues([int(v) for v in values.flat])
    np.testing.assert_array_equal(arithmetic.residues(values), expected)
    np.testing.assert_allclose(arithmetic.lift(expected), values, rtol=5e-16)


def test_combine_and_weighted_sum_agree_with_python_integers(rng):
    x, y = rng.integers(0, P, (2, 2, 2, 3, N)).astype(np.uint32)
    x[..., 0] = y[..., 0] = MODULI - 1
    expected = (x.astype(object) * (2**46 - 1) - y.astype(object)) % P
    np.testing.assert_array_equal(arithmetic.combine(x, y, 2**46 - 1, -1), expected)
    np.testing.assert_array_equal(
        weighted_sum(map(packing.pack, (x, y)), [2**46 - 1, -1], 2), expected
    )


def test_packing_follows_its_description(rng):
    rows = rng.integers(0, P, (1, 2, 3, N)).astype(np.uint32)
    words = packing.pack(rows)
    lane = int.from_bytes(words[3 : packing.RESIDUE_WORDS : 8].tobytes(), "little")
    assert [lane >> 29 * r & 2**29 - 1 for r in range(N // 8)] == rows[0, 0, 0, 3::8].tolist()
    np.testing.assert_array_equal(packing.read(Reader(words.tobytes(), "it"), 1, MODULI), rows)
    rows[0, 1, 0, 7] = PRIMES[0]
    with pytest.raises(secagg.SecAggError, match="not below its prime"):
        packing.read(Reader(packing.pack(rows).tobytes(), "it"), 1, MODULI)


@pytest.mark.parametrize(
    ("clients", "headroom"), [(1, 1), (10, 1), (200, 1), (10, 2**30), (4096, 1)]
)
def test_compact_noise_is_ten_deviations_inside_the_margin(keys, clients, headroom):
    form, engine = Compact.for_job(clients, headroom), NativeEngine(keys[1])
    uploads = (form.encrypt(engine, np.zeros((1, N), np.int64)) for _ in range(clients))
    noise = keys[0].phases(form.add(uploads, 1))
    assert 9.7 < form.spacing / 2 / np.sqrt((noise**2).mean()) < 25  # and no bits are wasted


@pytest.mark.parametrize("fill", ["random", "all ones"])
def test_products_agree_with_python_integers_on_a_full_batch(rng, fill):
    """All ones are the largest 29-bit fields, so they show any overflow in the lazy sums."""
    x = rng.integers(0, 2**29, (2, BATCH, 2, 3, N)).astype(np.uint32)
    if fill == "all ones":
        x[:] = 2**29 - 1
    products = gram.Products(2, 2)
    for threads in (1, 3):
        gram.add_block(
            packing.pack(x).reshape(2, -1),
            np.array([[1, 0], [1, 1]]),
            products,
            gram.Products(80, 1),
            threads,
        )
    heads, polynomials = products.take(0, 2)

    def term(a, b):
        return 2 * (a.astype(np.int64) * b[..., ::-1] % P).sum(0)

    for n, (a, b) in enumerate([(x[1], x[0]), (x[1], x[1])]):
        linear = term(a[:, 1], b[:, 0]) + term(b[:, 1], a[:, 0])
        np.testing.assert_array_equal(
            polynomials[n], np.array([linear, term(a[:, 1], b[:, 1])]) % P
        )
        assert heads[n].tolist() == ntt.inverse(term(a[:, 0], b[:, 0]) % P)[:, 0].tolist()


def test_opened_products_are_those_of_seals_decryptions(keys, rng):
    secret, public = keys
    engine = NativeEngine(public)
    x = engine.encrypt(arithmetic.residues(np.rint(rng.normal(0, 2**30, (6, N))))).reshape(2, 3, 2, 3, N)
    products = gram.Products(1, 2)
    gram.add_block(
        packing.pack(x).reshape(2, -1), np.array([[1, 0]]), products, gram.Products(0, 1), 1
    )
    products.blind(engine, 1)
    [opened] = gram.decrypt_products(
        *products.take(0, 1), gram.decryption_factors(secret.residues())
    )
    exact = (integers(secret.decrypt(x[0])) * integers(secret.decrypt(x[1]))).sum()
    assert abs(opened - exact) < 2400 + 1e-15 * abs(exact)


def test_probes_have_independent_entries_of_the_right_distribution():
    """Against the ciphertext (0, 1), a probe's polynomial is the direction itself."""
    one = np.zeros((1, 2, 3, N), np.uint32)
    one[:, 1] = 1
    probes = gram.Products(gram.PROBES, 1)
    gram.add_block(packing.pack(one)[None], np.zeros((0, 2), int), gram.Products(0, 2), probes, 2)
    directions = integers(ntt.inverse(probes.take(0, gram.PROBES)[1][:, 0])).astype(np.int64)
    counts = np.bincount(directions.ravel() + 1)
    assert stats.chisquare(counts, np.array([1, 2, 1]) * directions.size / 4).pvalue > 1e-7
    assert np.abs(np.corrcoef(directions) - np.eye(gram.PROBES)).max() < 7 / np.sqrt(N)
    for lag in (1, 8, 16, 128):
        assert abs((directions * np.roll(directions, lag, 1)).mean()) < 0.01


def test_secret_key_is_ternary_and_fresh(keys):
    other = SecretKey.generate()
    assert set(coefficients(other.residues()[0])) == {-1, 0, 1}
    assert not other.belongs_to(keys[1])
    assert PublicKey(keys[1].residues).id != keys[0].make_public().id


def test_without_memfd_no_secret_enters_a_file(monkeypatch, tmp_path):
    written, cleanup = [], tempfile.TemporaryDirectory.cleanup

    def spy(folder):
        written.extend(filter(None, (entry.stat().st_size for entry in os.scandir(folder.name))))
        cleanup(folder)

    made_here = secagg.Cipher.generate(engine="seal")
    made_here.save(tmp_path / "key")
    monkeypatch.setattr(seal, "HAS_MEMFD", False)
    monkeypatch.setattr(tempfile.TemporaryDirectory, "cleanup", spy)
    cipher = secagg.Cipher.load(tmp_path / "key")
    written.clear()
    encrypted = secagg.Weights({"w": np.arange(5.0)}).encrypted(cipher)
    np.testing.assert_allclose(encrypted.decrypted(cipher)["w"], np.arange(5.0), atol=1e-6)
    assert written == [113 + 8 * 2 * 4 * N, 113 + 8 * 2 * 3 * N]  # the public key; the ciphertext
    result = secagg.aggregate([np.ones(3), np.zeros(3)])
    np.testing.assert_allclose(result.weights.unboxed(), 0.5, atol=1e-6)


WORDS, RESIDUES = np.zeros(8, np.uint64), np.zeros((3, 4096), np.uint32)


@pytest.mark.parametrize(
    "call",
    [
        lambda: Compact.for_job(2).add([np.zeros(10**5, np.uint64)], 1),
        lambda: weighted_sum([np.zeros(10**5, np.uint64)], [1], 1),
        lambda: arithmetic.combine(RESIDUES, np.array([RESIDUES] * 2)),
        lambda: gram.add_block(WORDS[None], np.zeros((0, 2), int), *[gram.Products(0, 1)] * 2, 1),
    ],
)
def test_no_kernel_gets_a_wrong_shape(call):
    with pytest.raises(ValueError, match=r"wrong|differ"):
        call()
