"""Checkpoints and safetensors files as training code leaves them."""

import argparse
import collections
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from trial import Trial

from secagg.errors import UsageError
from secagg.modelfiles import modelfile


class Touch:
    """Unpickled in the usual way, it makes a file."""

    def __reduce__(self):
        return open, ("touched", "w")


def state(k):
    return {"w": torch.full((2,), float(k))}


EXTRAS = {
    "args": argparse.Namespace(lr=0.1, data=Path("data")),
    "best": np.float64(0.5),
    "rng": np.arange(3),
    "counts": collections.defaultdict(list, a=[1]),
    "recent": collections.deque([1, 2]),
    "hook": Touch(),
}


@pytest.mark.parametrize(
    "shape", [lambda s: {"model": s} | EXTRAS, lambda s: s | {"args": argparse.Namespace(lr=0.1)}]
)
def test_a_checkpoints_tensors_are_read_and_its_code_is_not_run(run, shape):
    for k in (1, 3):
        checkpoint = shape(state(k))
        is_zip = k == 1 or "model" in checkpoint
        torch.save(checkpoint, f"{k}.pt", _use_new_zipfile_serialization=is_zip)
    run("aggregate 1.pt 3.pt -o out.pt")
    torch.testing.assert_close(torch.load("out.pt"), state(2))
    assert not Path("touched").exists()


@pytest.mark.parametrize(
    "checkpoint",
    [
        state(1) | {"more": np.ones(2)},
        state(1) | {"hook": Touch()},
        {"model": torch.nn.Linear(1, 1), "epoch": 3},
        state(1) | {"head": argparse.Namespace(layers=[state(1)])},
        {"generator": state(1), "critic": state(1)},
    ],
    ids=["array", "code", "module", "namespace", "two models"],
)
def test_what_may_hold_weights_is_not_passed_over(run, checkpoint):
    torch.save(checkpoint, "a.pt")
    assert "is not a tensor, but may hold some" in run("aggregate a.pt a.pt -o out.pt", 2)
    assert not Path("touched").exists()


def test_a_ckpt_keeps_lightnings_nesting(run):
    frame = {"pytorch-lightning_version": "2.5.0", "hyper_parameters": {"width": 2}}
    for k in (1, 3):
        own = {"state_dict": state(k), "optimizer_states": [{"m": torch.ones(1)}], "epoch": k}
        torch.save(own | frame, f"{k}.ckpt")
    run("aggregate 1.ckpt 3.ckpt -o out.ckpt")
    saved = torch.load("out.ckpt")
    torch.testing.assert_close(saved.pop("state_dict"), state(2))
    assert saved == frame
    run("aggregate 1.ckpt 3.ckpt -o out.pt")
    assert list(torch.load("out.pt")) == ["w"]


@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize(
    ("given", "kept", "lost"),
    [
        (
            {"act": "tanh", "data": [Path()], "kind": torch.optim.SGD},
            {"act": "tanh"},
            "'data', 'kind'",
        ),
        (argparse.Namespace(act="tanh"), None, "'hyper_parameters'"),
    ],
)
def test_hyperparameters_that_are_objects_are_named_and_the_rest_kept(run, given, kept, lost):
    torch.save({"state_dict": state(1), "hyper_parameters": given}, "a.ckpt")
    torch.save(state(0), "bare.pt")
    assert f"lacks {lost} of a.ckpt" in run(
        "aggregate a.ckpt a.ckpt --reference bare.pt -o out.ckpt"
    )
    assert torch.load("out.ckpt").get("hyper_parameters") == kept


@pytest.mark.parametrize(("version", "code"), [("2.6.0", 2), ("2.9.1+cu128", 2), ("2.10.0", 0)])
def test_an_unsafe_torch_reads_no_checkpoint(run, monkeypatch, version, code):
    torch.save(state(1), "a.pt")
    save_file(state(1), "a.safetensors")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    assert ("upgrade it to 2.10" in run("aggregate a.pt a.pt -o out.npz", code)) == bool(code)
    run("aggregate a.safetensors a.safetensors -o out.pt")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("save", [save_file, torch.save], ids=["safetensors", "pt"])
def test_float8_is_named_and_is_not_damage(run, dtype, save):
    name = "a.pt" if save is torch.save else "a.safetensors"
    save(state(1) | {"q.weight": torch.ones(2).to(dtype)}, name)
    message = run(f"aggregate {name} {name} -o out.npz", 2)
    assert "'q.weight'" in message
    assert str(dtype).removeprefix("torch.").removesuffix("fn") in message
    assert "damaged" not in message


@pytest.mark.filterwarnings("default::UserWarning")
def test_the_flags_take_bounds_kinds_and_a_degree_of_zero(run):
    for k in (1, 3, 50):
        np.savez(f"{k}.npz", np.r_[k * 1e-7], np.r_[k * 900.0])
    line = "aggregate 1.npz 3.npz 50.npz --degrees 1,1,0 -o out.npz"
    assert "running_var with --kinds" in run(f"{line} --bound 64", 2)
    line += " --kinds 1=running_var"
    report = run(f"{line} --bound 0=1e-6 --key-holders 1 --json")
    assert list(report["rejected"]) == ["2"]
    assert [x.item() for x in np.load("out.npz").values()] == pytest.approx(
        [2e-7, 1800], rel=1e-6, abs=0
    )
    assert "cut values of 'arr_0'" in run(f"{line} --bound 2e-7 --clip")
    assert "set --bound" in run(f"{line} --max-norm 1 --clip")


@pytest.mark.parametrize(
    "text", ["--bound big", "--bound a=", "--bound a=1,b", "--bound a=x", "--kinds 2"]
)
def test_a_mistyped_mapping_is_shown_an_example(run, text):
    np.savez("a.npz", a=[1.0])
    assert "must look like" in run(f"aggregate a.npz a.npz -o out.npz {text}", 2)
    assert "names 'a' twice" in run("aggregate a.npz a.npz -o out.npz --bound a=1,a=2", 2)


def folder(name, k, shards=2):
    """As `save_pretrained` leaves it, beside a trainer's files."""
    (path := Path(name)).mkdir()
    tensors = {"a": torch.full((2,), k, dtype=torch.bfloat16), "b": torch.full((1,), 10.0 * k)}
    metadata = {"format": "pt", "site": name}
    if shards == 1:
        save_file(tensors, path / "model.safetensors", metadata)
    else:
        places = {key: f"model-{n}-of-2.safetensors" for n, key in enumerate(tensors, 1)}
        for key, shard in places.items():
            save_file({key: tensors[key]}, path / shard, metadata)
        index = {"metadata": {"total_size": 8, "total_parameters": 3}, "weight_map": places}
        (path / "model.safetensors.index.json").write_text(json.dumps(index))
    (path / "additional_chat_templates").mkdir()
    for other in (
        "additional_chat_templates/tools.jinja",
        "config.json",
        "merges.txt",
        "patients.json",
        "optimizer.pt",
    ):
        (path / other).write_text(f'"{name}"')
    return path


def names_in(path):
    return {each.name for each in Path(path).rglob("*")}


@pytest.mark.parametrize("end", ["", "/model.safetensors.index.json"])
def test_a_sharded_folder_is_read_and_written_whole(run, end):
    folder("one", 1), folder("three", 3, shards=1)
    run(f"aggregate one{end} three -o out-1.5b{end}")
    out = Path("out-1.5b")
    assert names_in(out) == names_in("one") - {"patients.json", "optimizer.pt"}
    index = "model.safetensors.index.json"
    assert json.loads((out / index).read_text()) == json.loads(Path("one", index).read_text())
    assert load_file(out / "model-1-of-2.safetensors")["a"].equal(torch.full((2,), 2).bfloat16())
    with safe_open(out / "model-2-of-2.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "site": "one"}
        assert file.get_tensor("b").item() == pytest.approx(20)


def test_an_earlier_model_in_the_output_folder_is_replaced_and_the_rest_kept(run):
    folder("one", 1), folder("out", 5, shards=1)
    run("aggregate one one -o out")
    assert names_in("out") == names_in("one")
    assert Path("out/patients.json").read_text() == '"out"'
    assert modelfile.read(Path("out"))["b"] == pytest.approx([10])


def test_the_config_is_never_that_of_a_model_that_was_turned_down(run):
    folder("bad", 6), folder("good", 1)
    run("aggregate bad good good --rule norm-bound -o out")
    assert Path("out/config.json").read_text() == '"good"'


def test_a_folder_that_cannot_be_written_leaves_the_old_one(run):
    weights, before = modelfile.read(folder("one", 1)), names_in(folder("out", 5, shards=1))
    Path("one/model-2-of-2.safetensors").write_bytes(b"cut")
    with pytest.raises(Exception, match="damaged"):
        modelfile.write(Path("out"), weights, Path("one"))
    assert names_in("out") == before
    with pytest.raises(UsageError, match="'b' is missing from the model for"):
        modelfile.write(Path("new"), type(weights)({"a": weights["a"]}), Path("out"))
    assert {path.name for path in Path().iterdir()} == {"one", "out"}


@pytest.mark.parametrize(
    ("old", "new", "code", "words"),
    [
        ("model-2", "../one/model-2", 2, "not a shard in its folder"),
        ("model-2", "model-3", 5, "cannot read one/model-3"),
        ('"b"', '"c"', 2, "disagree on 'b', 'c'"),
        ("weight_map", "map", 2, "has no weight_map"),
        ("{", "[", 2, "is not JSON"),
    ],
)
def test_a_bad_index_is_refused_with_its_cause(run, old, new, code, words):
    index = folder("one", 1) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(old, new))
    assert words in run("aggregate one one -o out", code)
    assert not Path("out").exists()


def test_an_index_of_two_formats_is_refused(run):
    index = folder("one", 1) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model-2-of-2.safetensors", "b.bin"))
    torch.save({"b": torch.ones(1)}, "one/b.bin")
    assert "shards of two formats" in run("aggregate one one -o out", 2)


def test_an_index_of_another_name_would_overwrite_the_shards_and_is_refused(run):
    folder("one", 1), folder("three", 3)
    assert "name its folder" in run("aggregate one three -o one/merged.index.json", 2)
    assert modelfile.read(Path("one"))["b"] == 10


def test_a_folder_must_hold_one_model_and_an_output_folder_needs_a_config(run):
    Path("empty").mkdir()
    save_file(state(1), "a.safetensors")
    assert "has no model.safetensors" in run("aggregate empty empty -o out.npz", 2)
    assert "name one with --reference" in run("aggregate a.safetensors a.safetensors -o empty", 2)
    save_file(state(1), folder("both", 1) / "adapter_model.safetensors")
    assert "no known format" in run("aggregate both both -o out.onnx", 2)
    assert "name the one that you mean" in run("aggregate both both -o out", 2)


def test_check_takes_the_federations_part_of_a_larger_file_and_says_so(run):
    save_file(state(0), "first.safetensors")
    save_file({"module.w": torch.ones(2).half(), "frozen": torch.ones(9)}, "own.safetensors")
    run("init trial --model first.safetensors --key-holders 1")
    file = Path("trial/federation.toml")
    file.write_text(file.read_text().replace("bound = 64.0", 'bound.w = 2\nkinds.w = "parameter"'))
    output = run("check trial/federation.toml own.safetensors")
    assert "The model fits" in output
    assert "model lacks 'frozen' of own.safetensors" in output


@pytest.mark.system
@pytest.mark.filterwarnings("default::UserWarning")
@pytest.mark.parametrize("first", ["first.ckpt", "model.safetensors"])
def test_fetch_writes_a_ckpt_like_the_first_model_or_says_that_it_is_bare(run, tmp_path, first):
    torch.save({"state_dict": state(0)}, "first.ckpt")
    (trial := Trial(tmp_path, state(0), holders=1)).edit("model.safetensors", first)
    with trial:
        is_told = "add --like" in run("fetch federation.toml -i site-1.key -o out.ckpt")
    assert (is_told, *torch.load("out.ckpt")) == (
        (False, "state_dict") if "ckpt" in first else (True, "w")
    )
