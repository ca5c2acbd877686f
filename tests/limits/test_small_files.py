"""A device, a pipe, a huge file or a damaged one in place of a key or another small file."""

import dataclasses
import os
import threading
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization
from proxies import certificate
from support import FIXTURES, refused

import secagg
from secagg._util import files
from secagg.audit import bundle
from secagg.audit.seen import SeenRecords
from secagg.errors import MessageError, StorageError, UsageError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.http import tls
from secagg.wire.identity import Identity, load_identity, state_folder

FILE = FIXTURES / "federation-v5.toml"
SERVER, OWN = Federation.load(FILE).aggregator, Identity.generate()
READERS = {
    "federation": Federation.load,
    "earlier federation": Federation.load_past,
    "identity": Identity.load,
    "a site's identity": load_identity,
    "cipher": secagg.Cipher.load,
    "authority": lambda path: tls.client_context(dataclasses.replace(SERVER, certificate=path)),
    "certificate": lambda path: tls.server_context(OWN, Path(), (path, FILE)),
    "certificate's key": lambda path: tls.server_context(OWN, Path(), (FILE, path)),
}


def piped(data):
    """Return a path like that of a shell's process substitution."""
    reading, writing = os.pipe()
    with open(writing, "wb") as file:
        file.write(data)
    return Path(f"/dev/fd/{reading}")


@pytest.mark.parametrize("read", READERS.values(), ids=READERS)
def test_what_has_no_end_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIPE_SECONDS", 0)
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(2**36)
    for path, words in [
        (Path("/dev/zero"), "larger than 8,388,608 bytes|not a folder, device or pipe"),
        (tmp_path / "huge", "larger than 8,388,608 bytes"),
        (tmp_path / "pipe", "no program writes to it|not a folder, device or pipe"),
    ]:
        with pytest.raises(StorageError, match=f"cannot read {path}: .*({words})"):
            read(path)


def test_a_device_is_no_bundle():
    with pytest.raises(StorageError, match="must be a file"):
        bundle.verified(Path("/dev/zero"), [])


def test_a_key_under_a_passphrase_comes_through_a_pipe_and_needs_a_state(tmp_path, monkeypatch):
    monkeypatch.setenv("SECAGG_PASSPHRASE", "secret")
    Identity.generate().save(path := tmp_path / "site.key", "secret")
    identity = load_identity(piped(path.read_bytes()))
    assert state_folder(identity, tmp_path) == tmp_path
    with pytest.raises(UsageError, match="name a lasting folder with state="):
        state_folder(identity, None)


def test_a_named_pipe_may_get_its_writer_late(tmp_path):
    (identity := Identity.generate()).save(tmp_path / "site.key")
    os.mkfifo(pipe := tmp_path / "pipe", 0o600)
    threading.Timer(0.05, pipe.write_bytes, [(tmp_path / "site.key").read_bytes()]).start()
    assert Identity.load(pipe).public == identity.public


def test_a_federation_file_from_a_pipe_is_read_once():
    watched = Watched(Federation.load_past(piped(FILE.read_bytes())))
    assert (watched.read().aggregator, watched.fault) == (SERVER, None)


def test_a_certificates_key_may_be_a_pipe_or_under_a_passphrase(tmp_path, monkeypatch):
    chain, path = certificate(tmp_path, "own")
    key = serialization.load_pem_private_key(path.read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"secret")
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    with pytest.raises(StorageError, match="set SECAGG_PASSPHRASE"):
        tls.server_context(OWN, tmp_path, (chain, piped(pem)))
    monkeypatch.setenv("SECAGG_PASSPHRASE", "secret")
    for data in (pem, path.read_bytes()):
        tls.server_context(OWN, tmp_path, (chain, piped(data)))
    with pytest.raises(StorageError, match=r"other\.pem with the key .*MISMATCH"):
        tls.server_context(OWN, tmp_path, (certificate(tmp_path, "other")[0], path))
    assert not (tmp_path / "tls.pem").exists()


@pytest.mark.parametrize("data", [b"", b"SASN\1\2\0\0\0cut", b"SASN\1\0\0\0\0more", bytes(49)])
def test_the_remedy_for_a_damaged_seen_works(tmp_path, data):
    (path := tmp_path / "seen").write_bytes(data)
    with pytest.raises(MessageError, match=f"{path} is .*; delete that file") as caught:
        SeenRecords(tmp_path).recall()
    assert "get it again" not in str(caught.value)
    path.unlink()
    assert SeenRecords(tmp_path).recall() == 0


def test_a_key_that_is_cut_short_comes_from_a_backup(tmp_path, cipher):
    for key in (Identity.generate(), cipher):
        key.save(path := tmp_path / type(key).__name__)
        os.truncate(path, 40)
        with refused("truncated", f"{path} is truncated; .*restore it from a backup if it is$"):
            type(key).load(path)
