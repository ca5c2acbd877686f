"""Files that disagree on what a row or a tensor means, and differences that do no harm."""

import json
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from folders import files_in, folder, labelled
from safetensors.numpy import load_file, save_file
from trial import Trial

from secagg.errors import StorageError, UsageError
from secagg.modelfiles import meaning, screening
from secagg.modelfiles.meaning import differences, meaning_of, meaning_of_config


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def config(**settings):
    return {"config.json": settings}


def adapter(**settings):
    return {"adapter_config.json": {"r": 2, "lora_alpha": 8} | settings}


def base(name):
    return adapter(base_model_name_or_path=name)


def tokenizer(*tokens, added=(), **rest):
    vocab = {token: row for row, token in enumerate(tokens)}
    added = [{"id": row, "content": token} for row, token in enumerate(added, len(tokens))]
    return {"tokenizer.json": {"model": {"vocab": vocab}, "added_tokens": added, **rest}}


def metadata(**entries):
    return {"model.safetensors": entries}


def module(kind, **settings):
    listed = [{"path": "", "type": "st.Transformer"}, {"path": "1_Module", "type": kind}]
    return {"modules.json": listed, "1_Module/config.json": settings}


@pytest.mark.parametrize(
    ("ours", "theirs", "aspect"),
    [
        (labelled("benign", "malign"), labelled("malign", "benign"), "id2label in config.json"),
        (labelled("a", "b"), config(label2id={"a": 1, "b": 0}), "id2label"),
        (config(label_names=["a", "b"]), config(label_names=["b", "a"]), "label_names"),
        (config(hidden_act="relu"), config(hidden_act="gelu"), "hidden_act"),
        (config(n_head=2), config(n_head=4), "n_head"),
        (config(text_config={"eps": 1}), config(text_config={"eps": 2}), "text_config.eps"),
        (config(rope_theta=1e4), config(rope_parameters={"rope_theta": 5e5}), "rope_theta"),
        (config(rope_scaling=None), config(rope_scaling={"type": "yarn"}), "rope_scaling"),
        (adapter(), adapter(lora_alpha=64), "lora_alpha in adapter_config.json"),
        (adapter(), adapter(use_rslora=True), "use_rslora"),
        (adapter(), adapter(init_lora_weights="pissa_niter_4"), "init_lora_weights"),
        (adapter(trainable_token_indices=[1]), adapter(trainable_token_indices=[2]), "trainable"),
        (base("meta-llama/Llama-3-8B"), base("meta-llama/Llama-3-8B-Instruct"), "base_model"),
        (base("gpt2"), base("/hub/models--distilbert--distilgpt2/snapshots/1f"), "base_model"),
        (tokenizer("a", "b"), tokenizer("b", "a"), "the tokenizer's vocabulary"),
        (tokenizer("a", "b"), {"vocab.txt": b"b\na\n"}, "the tokenizer's vocabulary"),
        (tokenizer("a", added="xy"), tokenizer("a", added="yx"), "the tokenizer's vocabulary"),
        ({"added_tokens.json": {"x": 1}}, {"added_tokens.json": {"y": 1}}, "the tokens in added"),
        ({"spiece.model": b"a"}, {"spiece.model": b"b"}, "the vocabulary in spiece.model"),
        (
            module("st.Pooling", pooling_mode_cls_token=True),
            module("st.Pooling", pooling_mode="mean"),
            "pooling_mode in 1_Module/config.json",
        ),
        (module("st.Pooling"), module("st.Normalize"), "the modules in modules.json"),
        (metadata(labels='["a", "b"]'), metadata(labels="b,a"), "labels in the metadata"),
        ({"labels.txt": b"a\nb\n"}, {"labels.txt": b"b\na\n"}, "the names in labels.txt"),
        ({"label_map.json": {"a": 0, "b": 1}}, {"label_map.json": ["b", "a"]}, "the names in"),
        (metadata(ss_network_alpha="1"), metadata(ss_network_alpha="16"), "ss_network_alpha"),
    ],
)
def test_folders_that_disagree_are_refused_by_the_aspect(ours, theirs, aspect):
    with pytest.raises(UsageError, match=f"a and b differ in {aspect}"):
        screening.require_alike([folder("silent"), folder("a", ours), folder("b", theirs)])


HARMLESS = {
    "transformers_version": ("4.2", "5.0"),
    "dtype": ("float16", "float32"),
    "hidden_dropout_prob": (0, 0.1),
    "_name_or_path": ("/a", "/b"),
    "use_cache": (True, False),
    "pad_token_id": (None, 0),
    "architectures": (["T5WithLMHeadModel"], ["T5ForConditionalGeneration"]),
    "hospital": ("East", "West"),
    "num_frozen_layers": (0, 2),
    "head_dim": (None, 8),
    "rope_theta": (10000, 10000.0),
    "hidden_act": ("swish", "silu"),
}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        [config(**{key: pair[side] for key, pair in HARMLESS.items()}) for side in (0, 1)],
        (labelled("a", "b"), labelled("LABEL_0", "LABEL_1")),
        (labelled("a", "b"), {"config.json": b'\xef\xbb\xbf{"id2label":\r\n{"1":"b", "0":"a"}}'}),
        (config(rope_scaling=None), config(rope_parameters={"rope_type": "default"})),
        (adapter(lora_dropout=0.1), adapter(lora_alpha=8.0, use_rslora=False, alpha_pattern={})),
        (base("gpt2"), base("openai-community/gpt2")),
        (base("meta-llama/Llama-3-8B"), base("/data/llama")),
        (base("meta-llama/Llama-3-8B"), base("models/llama")),
        (base("./base"), base("C:\\models\\llama")),
        (base("llama"), base("my-llama")),
        (tokenizer("a", "b", padding={"length": 9}), {"vocab.txt": b"\xef\xbb\xbfa\r\nb\r\n"}),
        (tokenizer("a", added="x"), {"vocab.json": {"a": 0}, "added_tokens.json": {"x": 1}}),
        (
            module("st.models.Pooling", pooling_mode_mean_tokens=True),
            module("st.modules.pooling.Pooling", pooling_mode="mean"),
        ),
        ({"labels.txt": b"\xef\xbb\xbfa\r\nb\r\n\r\n"}, {"labels.txt": b"a\nb"}),
        ({"labels.txt": b"a\nb\na\na\n"}, {"labels.txt": b"b\nb\na\n"}),
        ({"labels.json": b"{"}, {"labels.json": ["a", "b"]}),
        (metadata(site="a", labels='["a","b"]'), metadata(site="b", labels='["a", "b"]')),
    ],
)
def test_harmless_differences_are_none(ours, theirs):
    assert not differences(meaning_of(folder("a", ours)), meaning_of(folder("b", theirs)))


def test_a_base_that_is_here_is_known_by_its_weights_and_not_by_its_path(rng):
    values = rng.normal(size=(50, 8))
    for name, table in {"a": values, "copy": values.astype("f2"), "tuned": values + 0.1}.items():
        save_file({"wte": table, "bias": np.ones(3)}, folder(name) / "model.safetensors")
    ours, copy, tuned = (meaning_of(folder(f"on-{n}", base(n))) for n in ("a", "copy", "tuned"))
    assert ours == copy
    assert differences(ours, tuned) == ["the weights of the base model in adapter_config.json"]


def test_a_weight_file_has_its_folders_meaning_and_a_loaded_config_that_of_its_file():
    path = folder("a", labelled("x", "y", n_head=2) | {"other.safetensors": {}})
    loaded = meaning_of_config({"id2label": {0: "x", 1: "y"}, "n_head": 2, "dtype": torch.half})
    assert meaning_of(path) == meaning_of(path / "model.safetensors") == loaded
    assert list(loaded) == ["id2label in config.json", "n_head in config.json"]
    assert meaning_of(path / "other.safetensors") == {}


def test_checkpoints_state_their_classes():
    state = {"state_dict": {"w": torch.ones(1)}}
    torch.save(state | {"class_to_idx": {"x": 0, "y": 1}, "epoch": 1}, "a.pt")
    torch.save(state | {"hyper_parameters": {"class_to_idx": {"x": 1, "y": 0}}}, "b.ckpt")
    with pytest.raises(UsageError, match="differ in class_to_idx"):
        screening.require_alike([Path("a.pt"), Path("b.ckpt")])


def stated_beside(name, entries):
    torch.save({"state_dict": {"w": torch.ones(1)}} | entries, name)
    return meaning_of(Path(name))


@pytest.mark.parametrize(
    ("beside", "aspect"),
    [
        (lambda names: {"args": Namespace(classes=names)}, "args.classes"),
        (lambda names: {"hyper_parameters": {"cfg": {"data": {"classes": names}}}}, "hyper_par"),
        (lambda names: {"datamodule_hyper_parameters": {"columns": names}}, "datamodule_hyper"),
        (lambda names: {"meta": {"CLASSES": tuple(names)}}, "meta.CLASSES"),
        (lambda names: {"config": {"classes": names}}, "config.classes"),
        (lambda names: {"config": {"activation": names[0]}}, "config.activation"),
        (lambda names: {"config": {"transformers_version": "5", "eps": names}}, "config.eps"),
        (lambda names: {"classes_": np.array(names)}, "classes_"),
        (lambda names: {"columns": np.array(names, object)}, "columns"),
        (lambda names: {"names": dict(enumerate(names))}, "names"),
        (lambda names: {"stoi": {name: row for row, name in enumerate(names)}}, "stoi"),
    ],
)
def test_names_count_wherever_a_checkpoint_usually_has_them(beside, aspect):
    ours, theirs = (stated_beside("a.pt", beside(list(names))) for names in ("xy", "yx"))
    [found] = differences(ours, theirs)
    assert found.startswith(aspect)


@pytest.mark.parametrize(
    "entries",
    [
        {"labels": [1, 1, 0]},
        {"labels": ["cat", "dog", "cat", "cat"]},
        {"features": [0.25, 0.5]},
        {"args": Namespace(classes=[3, 4])},
        {"config": {"wandb_group": "north", "eps": 1e-8, "clip_norm": 1, "layer_decay": 0.7}},
        {"labels": np.arange(3)},
        {"results": {"patient 17": {"labels": ["asthma", "gout"]}}},
        {"features": np.ones(3, "f4")},
        {"names": ["first.png", "second.png"]},
    ],
    ids=str,
)
def test_a_sites_own_data_beside_the_state_means_nothing(entries):
    assert stated_beside("a.pt", entries) == {}


def test_settings_that_contain_themselves_are_searched_only_so_far():
    wide = {}
    wide |= {f"key {number}": wide for number in range(1000)}
    assert stated_beside("a.pt", {"args": wide}) == {}


def test_a_folder_without_a_model_is_told_what_it_has(run):
    folder("named", {"model.safetensors": None, "site/adapter_model.safetensors": {}})
    assert "such as named/site" in run("aggregate named named -o out", 2)
    half = "unet/diffusion_pytorch_model.fp16.safetensors"
    folder("half", {"model.safetensors": None, half: {}, "model_index.json": {"unet": ["a", "b"]}})
    assert "save the pipeline with no variant" in run("aggregate half half -o out", 2)
    run("init trial --model " + str(folder("a") / "model.safetensors"))
    assert "--like" in run("fetch trial/federation.toml -i trial/site-1.key -o new", 2)


def test_a_config_is_a_regular_file_with_a_limited_number_of_settings(monkeypatch):
    (folder("a") / "config.json").symlink_to("/dev/zero")
    with pytest.raises(StorageError, match="not a regular file"):
        meaning_of(Path("a"))
    monkeypatch.setattr(meaning, "_MOST_ASPECTS", 1)
    with pytest.raises(UsageError, match="limit of 1 settings"):
        meaning_of(folder("b", labelled("x", n_head=2)))


def test_aggregate_refuses_before_it_reads_any_values(run, monkeypatch):
    folder("a", labelled("x", "y")), folder("b", labelled("y", "x")), folder("plain", config())
    run("aggregate plain a b --degrees 1,1,0 -o out")
    assert json.loads(Path("out/config.json").read_text())["id2label"] == {"0": "x", "1": "y"}
    monkeypatch.delattr("secagg.modelfiles.modelfile.read")
    for line in ("a b", "a a --reference b", "a a b b --rule multi-krum(f=0)"):
        assert "differ in id2label" in run(f"aggregate {line} -o new", 2)
    assert "differ in id2label" in run("aggregate a a a a b --rule multi-krum(f=1) -o new", 2)


@pytest.mark.parametrize(
    ("files", "outcome"),
    [
        (labelled("y", "x"), "rejected: bad and good differ in id2label"),
        ({"config.json": b"{"}, "rejected: bad/config.json is not JSON"),
        (labelled("x", "y", auto_map={"AutoModel": "own.Model"}) | {"own.py": b""}, "selected"),
        ({"generation_config.json": b"{"}, "rejected: bad/generation_config.json is not JSON"),
        ({"config.json": {"label2id": {"x": []}}}, "rejected: bad and good differ in id2label"),
        ({}, "selected"),
    ],
    ids=["labels", "damaged", "code", "damaged elsewhere", "nonsense", "no config"],
)
def test_one_bad_config_neither_stops_a_robust_round_nor_reaches_its_output(run, files, outcome):
    folder("bad", files), folder("good", labelled("x", "y"))
    report = run("aggregate bad good good --rule norm-bound -o out --json")
    assert report["updates"][0]["outcome"].startswith(outcome)
    assert files_in("out") == files_in("good")
    assert Path("out/config.json").read_text() == Path("good/config.json").read_text()
    assert load_file("out/model.safetensors")["w"] == pytest.approx([17, 17], rel=1e-4)


def test_hyperparameters_that_one_site_has_added_are_not_the_most_usual():
    for name, more in (("bad", {"_instantiator": "own.code"}), ("good", {})):
        given = {"width": 2} | more
        torch.save({"state_dict": {"w": torch.ones(1)}, "hyper_parameters": given}, f"{name}.ckpt")
    bad, good = Path("bad.ckpt"), Path("good.ckpt")
    assert screening.most_usual([bad, good, good]) == good


def test_in_a_robust_round_the_reference_decides_and_no_tie_is_broken_by_order():
    x, y, silent = folder("x", labelled("x")), folder("y", labelled("y")), folder("silent")
    models = dict(enumerate([x, y, silent, silent, silent]))
    assert list(screening.misfits(models, None, 3)) == [0, 1]
    assert list(screening.misfits(models, y, 3)) == [0]


@pytest.mark.system
def test_submit_and_fetch_compare_with_the_first_model(run, tmp_path):
    folder("first", labelled("x", "y")), folder("own", labelled("y", "x"))
    Trial(tmp_path, [0.0]).edit("model.safetensors", "first")
    us = "federation.toml -i site-1.key --patience 0"
    for line in (f"submit {us} own", f"fetch {us} -o out --like own", f"fetch {us} -o own"):
        assert "own and the first model" in run(line, 2)


def test_check_compares_with_the_first_model(run):
    folder("first", labelled("x", "y")), folder("own", labelled("y", "x"))
    run("init trial --model first")
    assert "differ in id2label" in run("check trial/federation.toml own", 2)
