"""Folders with weights in subfolders, and with files that are no part of the model."""

import json
from pathlib import Path

import numpy as np
import pytest
from folders import files_in, folder
from safetensors.numpy import load_file, save_file
from trial import Trial

from secagg import Weights
from secagg.errors import UsageError
from secagg.modelfiles import modelfile, pretrained


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def listing(*paths):
    return {"modules.json": [{"path": path, "type": "custom_st.Module"} for path in paths]}


DENSE = listing("", "1_Pooling", "2_Dense") | {
    "1_Pooling/config.json": {},
    "2_Dense/config.json": {},
    "2_Dense/model.safetensors": {},
    "custom_st.py": b"from .layers import Block",
    "layers.py": b"",
    "bpe.codes": b"",
    "sentence_roberta_config.json": {},
}
ROUTER = listing("") | {
    "model.safetensors": None,
    "router_config.json": {"types": {"query_0_Dense": "Dense", "document_0_Transformer": "T"}},
    "query_0_Dense/model.safetensors": {},
    "document_0_Transformer/model.safetensors": {},
    "document_0_Transformer/vocab.txt": b"a",
}
PIPELINE = {
    "model.safetensors": None,
    "model_index.json": {"unet": ["diffusers", "UNet"], "tokenizer": ["t", "T"], "vae": [None] * 2},
    "unet/diffusion_pytorch_model.safetensors": {},
    "tokenizer/merges.txt": b"",
}
PRIVATE = {
    "checkpoint-5/model.safetensors": {},
    "best_model/model.safetensors": {},
    "3_Notes/config.json": {},
    "eval/results.csv": b"",
    "optimizer.pt": b"",
    "train.py": b"",
    "README.md": b"",
}


@pytest.mark.parametrize("files", [DENSE, ROUTER, PIPELINE], ids=["dense", "router", "pipeline"])
def test_every_modules_weights_are_averaged_and_nothing_private_is_copied(run, files):
    private = PRIVATE | ({"3_Notes/config.json": None} if files is PIPELINE else {})
    folder("a", files | private), folder("b", files, 3)
    assert "warning" not in run("aggregate a b -o out")
    assert files_in("out") == files_in("b")
    for place in (place for place in files_in("b") if place.endswith(".safetensors")):
        assert load_file(f"out/{place}")["w"] == pytest.approx([2 * len(place)] * 2)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"other/adapter_model.safetensors": {}}, "a/other holds weights"),
        ({"value_head.safetensors": {}}, "value_head.safetensors holds weights"),
        (listing("", "1_Own") | {"1_Own/own.pt": b""}, "own.pt holds weights"),
        (listing("../b"), "'../b', which is not a subfolder"),
        (listing(".."), "'..', which is not a subfolder"),
        ({"modules.json": {}}, "not a list of modules"),
    ],
)
def test_a_folder_that_cannot_be_read_whole_is_refused_by_name(files, words):
    with pytest.raises(UsageError, match=words):
        modelfile.read(folder("a", files))


def test_a_file_that_may_be_weights_is_named():
    with pytest.warns(UserWarning, match="ema.pt is left out") as seen:
        modelfile.read(folder("a", {"ema.pt": b"", "model.fp16.safetensors": {}}))
    assert len(seen) == 1


def test_a_module_that_contains_itself_ends(monkeypatch):
    monkeypatch.setattr(pretrained, "_MOST_MODULES", 4)
    (folder("a") / "1_Loop").symlink_to(".")
    with pytest.raises(UsageError, match="limit of 4 modules"):
        modelfile.read(Path("a"))


def test_a_subfolders_weights_go_nowhere_else():
    weights = modelfile.read(folder("a", DENSE))
    assert list(weights) == ["w", "2_Dense/w"]
    with pytest.raises(UsageError, match="no place for '2_Dense/w'"):
        modelfile.write(Path("out"), weights, folder("b"))
    save_file(dict(weights), "a/model.safetensors")
    with pytest.raises(UsageError, match="both have '2_Dense/w'"):
        modelfile.read(Path("a"))


def test_a_subfolders_old_weights_do_not_outlive_the_new_ones():
    folder("a", DENSE | {"2_Dense/model.safetensors": None})
    modelfile.write(Path("a/2_Dense/pytorch_model.bin"), Weights({"w": [5.0]}))
    modelfile.write(folder("out", DENSE), modelfile.read(Path("a")), Path("a"))
    assert files_in("out") == files_in("a")


def test_a_templates_tied_head_follows_the_embedding_and_its_config_the_dtype(rng):
    table, path = rng.normal(size=(5, 2)).astype("f2"), folder("a", {"config.json": b""})
    save_file({"wte": table, "head": table, "position_ids": np.arange(2)}, "a/model.safetensors")
    (path / "config.json").write_text('{"torch_dtype": "float16", "inner": {"dtype": "float16"}}')
    modelfile.write(Path("out"), Weights({"wte": np.ones((5, 2), "f4")}), path)
    saved = {name: values.tolist() for name, values in load_file("out/model.safetensors").items()}
    assert saved == {"wte": [[1, 1]] * 5, "head": [[1, 1]] * 5, "position_ids": [0, 1]}
    config = json.loads(Path("out/config.json").read_text())
    assert config == {"torch_dtype": "float32", "inner": {"dtype": "float32"}}


@pytest.mark.system
@pytest.mark.filterwarnings("default::UserWarning")
def test_a_federation_that_began_without_the_subfolders_goes_on_without_them(run, tmp_path):
    folder("first", DENSE), folder("own", DENSE, 3)
    trial = Trial(tmp_path, {"w": np.zeros(2, "f4")}, 2, bound=64)
    with trial:  # which stores what earlier releases read of such a folder
        pass
    trial.edit("model.safetensors", "first")
    with trial:
        for site in trial.sites:
            said = run(f"submit federation.toml own -i {site}.key --degree 1000")
            assert "model lacks '2_Dense/w'" in said
        assert "has no 2_Dense/" in run("fetch federation.toml -i site-1.key --final -o out")
    assert files_in("out") == files_in("first")
    assert load_file("out/model.safetensors")["w"] == pytest.approx([51, 51], rel=1e-4)
