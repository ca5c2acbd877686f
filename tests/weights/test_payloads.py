"""Payloads, segments and key files."""

import pickle
import stat
import struct

import numpy as np
import pytest
import tenseal as ts
from support import batchnorm_like, refused

import secagg
from secagg import Cipher, Identity, Payload, Weights
from secagg.ckks import seal
from secagg.errors import MismatchError, StorageError, UsageError


@pytest.mark.parametrize("state", ["plain", "halved", "encrypted"])
def test_a_payload_survives_any_order_and_repeats(cipher, rng, state):
    weights = Weights(batchnorm_like(rng))
    weights = {"plain": weights, "halved": weights / 2, "encrypted": weights.encrypted(cipher)}[
        state
    ]
    payload = weights.for_remote()
    parts = payload.with_degree(600).to_segments(5000)
    assert max(map(len, parts)) == 5000
    arrived = Payload.from_segments(parts[i] for i in rng.permutation(2 * len(parts)) // 2)
    assert (arrived.get_degree(), payload.get_degree()) == (600, 1)
    assert arrived.weights == weights
    assert list(arrived.weights) == list(weights)


def test_a_payload_is_a_snapshot():
    weights = Weights([1.0])
    payload = weights.for_remote()
    weights *= 2
    assert payload.weights.unboxed() == [1]


@pytest.mark.parametrize("degree", [0, -1, 1.5, True, "3", None])
def test_a_degree_is_a_sample_count(degree):
    with pytest.raises(UsageError, match="degree"):
        Weights([1.0]).for_remote().with_degree(degree)


def test_a_receiver_with_a_cipher_refuses_plain_and_foreign_weights(cipher):
    weights = Weights([1.0])
    with refused("plaintext"):
        Payload.from_segments(weights.for_remote().to_segments(), cipher=cipher.public())
    with pytest.raises(MismatchError, match="keys differ"):
        Payload.from_bytes(
            weights.encrypted(Cipher.generate()).for_remote().to_bytes(), cipher=cipher
        )


@pytest.mark.parametrize("passphrase", [None, "corréct horse"])
def test_keys_save_and_load(cipher, tmp_path, passphrase):
    identity = Identity.generate()
    for item, name in (cipher, "cipher"), (identity, "identity"):
        item.save(tmp_path / name, passphrase)
        assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600
        with pytest.raises(StorageError, match="exists"):
            item.save(tmp_path / name)
    assert Identity.load(tmp_path / "identity", passphrase).public == identity.public
    loaded = Cipher.load(tmp_path / "cipher", passphrase)
    assert Weights([2.5]).encrypted(cipher).decrypted(loaded).unboxed() == pytest.approx([2.5])
    in_clear = cipher._secret.to_bytes()[:32] in (tmp_path / "cipher").read_bytes()
    assert in_clear == (passphrase is None)


def test_an_open_secret_file_is_refused_and_a_public_one_is_not(cipher, tmp_path):
    for item, name in (cipher, "secret"), (Identity.generate(), "id"), (cipher.public(), "public"):
        item.save(tmp_path / name)
        (tmp_path / name).chmod(0o644)
    assert Cipher.load(tmp_path / "public").key_id == cipher.key_id
    for kind, name in (Cipher, "secret"), (Identity, "id"):
        with pytest.raises(StorageError, match="chmod 600"):
            kind.load(tmp_path / name)
    with pytest.raises(StorageError, match="cannot read"):
        Cipher.load(tmp_path / "absent")


def test_a_secret_key_travels_only_sealed(cipher):
    with pytest.raises(UsageError, match="passphrase="):
        cipher.to_bytes()
    sealed = cipher.to_bytes("right")
    with pytest.raises(UsageError, match="passphrase="):
        Cipher.from_bytes(sealed)
    with refused("passphrase", "wrong"):
        Cipher.from_bytes(sealed, "wrong")
    with refused("passphrase", "not under a passphrase"):
        Cipher.from_bytes(Cipher.generate()._wrapped(None), "right")


def test_a_damaged_secret_key_is_refused(cipher):
    data = np.frombuffer(cipher._wrapped(None), np.uint8).copy()
    data[-4 * 4 * 4096] ^= 1
    with refused("malformed", "does not belong"):
        Cipher.from_bytes(data.tobytes())


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def test_stored_fields_out_of_range(cipher, monkeypatch):
    key = cipher._wrapped(None)
    with refused("malformed", "bound"):
        Cipher.from_bytes(patched(key, 6, bytes(8)))
    with refused("malformed", "below its prime"):
        Cipher.from_bytes(key[:-4] + b"\xff" * 4)
    with refused("malformed", "no dtype that widens"):
        Payload.from_bytes(patched(Weights([1.0]).for_remote().to_bytes(), 5, b"\1"))
    flag = Weights([True]).for_remote().to_bytes()
    for words, data in [
        ("neither 0 nor 1", flag[:-1] + b"\2"),
        ("degree is zero", patched(flag, 6, b"\0")),
    ]:
        with refused("malformed", words):
            Payload.from_bytes(data)
    monkeypatch.setattr(seal, "HAS_MEMFD", False)
    with pytest.raises(StorageError, match="cannot rebuild"):
        Cipher.from_bytes(patched(key, len(key) - 65536 - 64, bytes(64)))
    with pytest.raises(RuntimeError, match="temporary file"):
        seal.secret_from_residues(cipher._secret.residues())


def test_tenseal_vectors_are_checked_and_not_pickled():
    context = ts.context(ts.SCHEME_TYPE.CKKS, 4096, coeff_mod_bit_sizes=[60, 49])
    context.global_scale = 2**30
    stock = secagg.TenSEALCipher(context)
    weights = Weights(np.zeros(3000)).encrypted(stock)
    data, scale = weights.for_remote().to_bytes(), struct.pack("<d", 2**30)
    for at, value in [(data.index(scale), 2.0**70), (data.rindex(scale), 2.0**31)]:
        with refused("malformed", "scale"):
            Payload.from_bytes(patched(data, at, struct.pack("<d", value)), cipher=stock)
    with pytest.raises(UsageError, match="use for_remote"):
        pickle.dumps(weights)


MISUSES = {
    "must be bytes": lambda: Payload.from_bytes("text"),
    "not empty": lambda: Cipher.generate().to_bytes(""),
    "to add a number": lambda: Weights([1.0]) + 1,
}


@pytest.mark.parametrize("words", MISUSES)
def test_misuse_is_refused_with_its_cause(words):
    with pytest.raises(UsageError, match=words):
        MISUSES[words]()
