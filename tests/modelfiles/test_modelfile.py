"""Model files in each format."""

import subprocess
import sys
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from secagg import Weights
from secagg.errors import UsageError
from secagg.modelfiles import checkpoints, contents, modelfile


def test_bfloat16_ties_and_awkward_names_survive_their_formats(tmp_path):
    weights = Weights({"b": np.array([1.5], ml_dtypes.bfloat16), "file": np.array(True)})
    for name in ("x.safetensors", "x.pt"):
        modelfile.write(tmp_path / name, weights)
        assert modelfile.read(tmp_path / name) == weights
    modelfile.write(tmp_path / "x.npz", Weights({"file": [1.0]}))
    assert np.load(tmp_path / "x.npz")["file"] == [1]
    shared = torch.ones(3)
    modelfile.write(tmp_path / "tied.pt", Weights({"a": shared, "b": shared}))
    assert modelfile.read(tmp_path / "tied.pt").layout.size == 3


def test_npz_cannot_hold_bfloat16(tmp_path):
    with pytest.raises(UsageError, match="cannot hold bfloat16"):
        modelfile.write(tmp_path / "x.npz", Weights(np.ones(1, ml_dtypes.bfloat16)))


def awkward():
    values = torch.arange(120.0)
    return {
        "empty": torch.zeros(0, 3, dtype=torch.int8),
        "flag": torch.tensor(True),
        "half": values[:7].half(),
        "channels last": values.reshape(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        "transposed": values.reshape(10, 12).T,
        "every third": values[1::3],
        "expanded": torch.arange(4).expand(3, 4),
    }


def save_npz(state, path):
    arrays = {name: tensor.numpy() for name, tensor in state.items()}
    np.savez_compressed(path, **arrays | {"half": arrays["half"].astype(">f2")})


def save_deflated(state, path):
    torch.save(state, plain := path.with_name("plain.pt"))
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def load_npz(path):
    return {name: torch.from_numpy(array) for name, array in np.load(path).items()}


FORMATS = {
    "a.safetensors": (
        lambda state, path: save_file({n: t.contiguous() for n, t in state.items()}, path),
        load_file,
    ),
    "a.npz": (save_npz, load_npz),
    "a.pt": (torch.save, torch.load),
    "deflated.pt": (save_deflated, torch.load),
    "old.pt": (lambda *args: torch.save(*args, _use_new_zipfile_serialization=False), torch.load),
}


@pytest.mark.parametrize("name", FORMATS)
def test_pieces_add_up_to_what_the_formats_own_library_saves_and_loads(tmp_path, monkeypatch, name):
    monkeypatch.setattr(contents, "_PIECE", 50)
    monkeypatch.setattr(checkpoints, "_LEAST_SHARE", 300)
    save, load = FORMATS[name]
    save(awkward(), path := tmp_path / name)
    weights = modelfile.read(path)
    assert weights == Weights(awkward())
    modelfile.write(path, weights)
    torch.testing.assert_close(load(path), awkward(), rtol=0, atol=0)
    modelfile.write(like := tmp_path / "like.npz", Weights({"transposed": np.ones(1, "f2")}))
    modelfile.write(path, weights, like, narrow=True)
    narrowed = awkward() | {"transposed": awkward()["transposed"].half()}
    torch.testing.assert_close(load(path), narrowed, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.pt", "folder"])
def test_reading_allocates_the_model_once_and_writing_not_at_all(tmp_path, monkeypatch, name):
    monkeypatch.setattr(contents, "_PIECE", 2**12)
    weights, size = Weights({"w": np.ones(2**20, "f4")}), 2**22
    (like := tmp_path / "like").mkdir()
    modelfile.write(like / "model.safetensors", Weights({"w": np.ones(1, "f2")}))
    modelfile.write(path := tmp_path / name, weights, like)
    modelfile.read(path)  # which imports what it needs
    tracemalloc.start()
    try:
        for narrow in {name != "a.pt", False}:
            modelfile.write(path, weights, like, narrow=narrow)
        assert tracemalloc.get_traced_memory()[1] < 0.1 * size
        modelfile.write(path, weights, like)
        modelfile.read(path)
        assert tracemalloc.get_traced_memory()[1] < 1.1 * size
    finally:
        tracemalloc.stop()


RESIDENT = """
import pathlib, re, sys, torch
from secagg.modelfiles import modelfile
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before, path = peak(), pathlib.Path(sys.argv[1])
modelfile.write(path, modelfile.read(path))
print(peak() - before)
"""


@pytest.mark.long
@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["a.safetensors", "a.npz", "a.pt"])
def test_mapped_pages_do_not_double_the_resident_memory(tmp_path, name):
    modelfile.write(tmp_path / name, Weights({"w": np.ones(50_000_000, "f4")}))
    peak = subprocess.check_output([sys.executable, "-c", RESIDENT, tmp_path / name])
    assert 0.9 < int(peak) / 200e6 < 1.2
