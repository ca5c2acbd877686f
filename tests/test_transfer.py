"""Payloads, segments and key files."""

import os
import stat

import numpy as np
import pytest
from support import batchnorm_like, refused

import secagg
from secagg import Cipher, Identity, Payload, Weights, segments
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


@pytest.mark.parametrize("size", [0, 1, 4 * 2**20, 9 * 2**20])
def test_segments_carry_any_bytes_within_4_mib(size):
    data = os.urandom(size)
    parts = list(segments.split(data))
    assert max(map(len, parts)) <= 4 * 2**20
    assert segments.join(reversed(parts)) == data


def test_a_bad_segment_is_named():
    parts, others = (list(segments.split(os.urandom(500), 200)) for _ in range(2))
    for code, replacement in [
        ("missing", []),
        ("truncated", [parts[2][:-1]]),
        ("altered", [parts[2][:-1] + bytes([parts[2][-1] ^ 1])]),
        ("altered", [parts[2] + b"x"]),
        ("foreign", [others[2]]),
    ]:
        with refused(code, "segment 2"):
            segments.join([*replacement, *parts[:2], *parts[3:]])


def test_no_flipped_bit_in_a_segment_goes_unnoticed():
    first, second = segments.split(b"0123456789", 98)
    for position in range(len(first)):
        damaged = bytearray(first)
        damaged[position] ^= 1
        with pytest.raises(secagg.errors.MessageError):
            segments.join([damaged, second])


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
