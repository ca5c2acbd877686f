"""A `Cipher`'s keys and its two engines, against SEAL."""

import os
import tempfile

import numpy as np
import pytest
import tenseal.sealapi as api
from scipy import stats
from support import coefficients, quotient, residues

import secagg
from secagg.ckks import seal
from secagg.ckks.engines import encryptor_of
from secagg.ckks.keys import PublicKey, SecretKey, blur
from secagg.errors import UsageError
from secagg.ring import arithmetic, ntt, randomness
from secagg.ring.params import PRIMES, SPECIAL_PRIME, N


@pytest.fixture(scope="module")
def keys():
    secret = SecretKey.generate()
    return secret, secret.make_public()


def signed_small(values, p):
    return (np.asarray(values).astype(np.int64) + p // 2) % p - p // 2


def seals_draw(public):
    """Return SEAL's encryption of zero before its division, and the u, e0 and e1 that it drew."""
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
    engine = encryptor_of("native", keys[1].residues)
    np.testing.assert_array_equal(engine.encrypt(np.zeros((1, 3, N), np.uint32))[0], theirs)


@pytest.mark.parametrize("engine", ["seal", "native"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.system
def test_a_forked_child_does_not_repeat_its_parent(keys, engine):
    encryptor, zero = encryptor_of(engine, keys[1].residues), np.zeros((1, 3, N), np.uint32)
    encryptor.encrypt(zero)
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.write(writing, encryptor.encrypt(zero).tobytes()[:64])
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(reading, 64) != encryptor.encrypt(zero).tobytes()[:64]


@pytest.mark.parametrize(("engine", "deviation"), [("seal", 15), ("native", 240)])
def test_noise_is_as_budgeted(keys, rng, engine, deviation):
    message = np.rint(rng.normal(0, 2**38, (8, N)))
    encryptor = encryptor_of(engine, keys[1].residues)
    noise = keys[0].phases(encryptor.encrypt(arithmetic.residues(message))) - message
    assert 0.92 * deviation < noise.std() < 1.08 * deviation


def test_blur_adds_noise_and_then_rounds():
    out = blur(np.full(100_000, 3072.0), 1)  # one deviation short of the next grid point's half
    assert set(out) <= {-8192, 0, 8192}
    assert (out == 8192).mean() == pytest.approx(stats.norm.sf(1), abs=0.01)


@pytest.mark.parametrize("blurred", [True, False])
def test_a_decryption_gives_away_the_key_only_unblurred(cipher, rng, monkeypatch, blurred):
    """c0 + c1·s is the raw decryption, so s = (decryption - c0) / c1."""
    if not blurred:
        monkeypatch.setattr("secagg.ckks.cipher.blur", lambda values, unit: values)
    encrypted, p = secagg.Weights(rng.normal(size=N)).encrypted(cipher), PRIMES[0]
    phase = encrypted.decrypted(cipher).unboxed() / encrypted._store.unit
    transformed = ntt.forward(residues([int(x) for x in phase]))[0, 0].astype(np.int64)
    c0, c1 = encrypted._store.ciphertexts[0, :, 0]
    guess = quotient((transformed - c0) % p, c1, p)
    assert ((guess == cipher._secret.residues()[0]).mean() > 0.99) != blurred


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


def test_a_rounds_keys_never_reach_seal_through_a_file(monkeypatch):
    monkeypatch.setattr(seal, "HAS_MEMFD", False)
    with pytest.raises(UsageError, match=r"temporary file.*engine="):
        secagg.aggregate([np.ones(3), np.zeros(3)], engine="seal")
