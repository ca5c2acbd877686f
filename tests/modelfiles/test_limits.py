"""Small files that would take a great deal of memory or time."""

import io
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from secagg import Weights
from secagg.errors import MessageError, StorageError, UsageError
from secagg.modelfiles import limits, modelfile, unpickling


@pytest.fixture(autouse=True)
def _small_limits(tmp_path, monkeypatch):
    """Inputs just past these limits end quickly even if a guard is missing."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(limits, "TEXT_BYTES", 10_000)
    monkeypatch.setattr(limits, "ITEMS", 1000)
    monkeypatch.setattr(limits, "_ANY_FILE", 100_000)
    monkeypatch.setattr(limits, "_INFLATION", 10)
    monkeypatch.setattr(unpickling, "_ITEMS", 1000)
    monkeypatch.setattr(unpickling, "_INFLATED_PICKLE", 1000)


def doubled(kind, times=12):
    value = kind([1.0])
    for _ in range(times):
        value = kind([value, value])
    return value


def endless():
    (value := []).append(value)
    return value


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("state", "words"),
    [
        ({"w": doubled(list)}, "limit of 1,000 items"),
        ({"w": endless()}, "32 levels"),
        ({"model": {"w": torch.ones(1)}, doubled(tuple): 0}, "limit of 1,000 items"),
        ({"w": torch.ones(1).expand(1000, 1000)}, "would take 4,000,"),
        ({"w": [torch.ones(1).expand(1000)] * 900}, "would take 3,600,"),
        ({"w": torch.zeros(500, 500).to_sparse()}, "would take 1,000,"),
    ],
    ids=["lists", "endless", "a key", "expanded", "repeated", "sparse"],
)
def test_a_checkpoint_that_claims_too_much_is_refused(state, words, is_zip):
    torch.save(state, "a.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(UsageError, match=rf"in a\.pt, .*{words}"):
        modelfile.read(Path("a.pt"))


def test_nested_lists_beside_the_state_count_only_if_the_output_would_have_them():
    torch.save({"state_dict": {"w": [1.0, 2.0]}, "hyper_parameters": doubled(list)}, "a.ckpt")
    weights = modelfile.read(Path("a.ckpt"))
    assert weights == Weights({"w": [1.0, 2.0]})
    with pytest.raises(UsageError, match="limit of 1,000 items"):
        modelfile.write(Path("b.ckpt"), weights, Path("a.ckpt"))


def test_a_folders_shards_share_one_limit():
    places = {name: f"{name}.bin" for name in "ab"}
    for name, shard in places.items():
        torch.save({name: torch.ones(1).expand(24_000)}, shard)
    Path("a.index.json").write_text(json.dumps({"weight_map": places}))
    assert modelfile.read(Path("a.bin")).layout.size == 24_000
    with pytest.raises(UsageError, match="would take 192,000"):
        modelfile.read(Path("a.index.json"))


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "member", "data", "method", "words"),
    [
        ("a.npz", "w.npy", npy(np.zeros(10**5)), zipfile.ZIP_DEFLATED, "would take 800,"),
        ("a.npz", "w.npy", npy(np.zeros(1)), zipfile.ZIP_BZIP2, "not deflate"),
        ("a.npz", "w.npy", npy(np.zeros(1)), zipfile.ZIP_LZMA, "not deflate"),
        ("a.pt", "a/data/0", bytes(10**6), zipfile.ZIP_DEFLATED, "would take 1,000,"),
        ("a.pt", "a/data.pkl", pickle.dumps([0] * 1000), zipfile.ZIP_DEFLATED, "pickle inflates"),
    ],
    ids=["zeros", "bzip2", "lzma", "storage", "pickle"],
)
def test_an_archive_that_inflates_too_far_is_refused(name, member, data, method, words):
    with zipfile.ZipFile(name, "w", method) as archive:
        archive.writestr(member, data)
    with pytest.raises(UsageError, match=words):
        modelfile.read(Path(name))


def test_an_array_cannot_claim_more_than_its_member_has():
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.writestr("w.npy", npy(np.zeros(9)).replace(b"(9,), }     ", b"(999999,), }"))
    with pytest.raises(MessageError, match="damaged"):
        modelfile.tensors_of(Path("a.npz"))


@pytest.mark.parametrize("place", ["a.safetensors", "model.safetensors.index.json"])
@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps({"a": " " * 10_000}), "10,000 bytes"),
        (json.dumps({"a": [0] * 1000}), "limit of 1,000 items"),
        ("[" * 33 + "]" * 33, "more than 32 deep"),
        ("[" * 999, "more than 32 deep"),
    ],
    ids=["long", "many", "deep", "deeper than Python goes"],
)
def test_a_header_or_an_index_has_limits(place, text, words):
    size = len(text).to_bytes(8, "little") * (place == "a.safetensors")
    Path(place).write_bytes(size + text.encode())
    with pytest.raises((UsageError, StorageError), match=words):
        modelfile.read(Path(place))


@pytest.mark.skipif(os.name != "posix", reason="it needs pipes and devices")
@pytest.mark.parametrize("make", ["pipe", "device"])
@pytest.mark.parametrize("name", ["a.npz", "a.pt", "model.safetensors", "a.index.json"])
def test_a_pipe_or_a_device_is_no_model(make, name):
    os.mkfifo(name) if make == "pipe" else os.symlink("/dev/zero", name)
    with pytest.raises(StorageError, match="not a regular file"):
        modelfile.read(Path() if name == "model.safetensors" else Path(name))
