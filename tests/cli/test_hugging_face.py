"""Files that transformers and PEFT write, and results that they load."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from trial import Trial

from secagg.modelfiles import modelfile
from secagg.torch import get_weights, set_weights

pytestmark = pytest.mark.slow


@pytest.fixture
def peft():
    import peft  # it takes seconds, which `make quick` need not spend

    return peft


def gpt2(seed=0, kind="GPT2LMHeadModel"):
    import transformers

    torch.manual_seed(seed)
    sizes = {"vocab_size": 50, "n_positions": 8, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    return getattr(transformers, kind)(config)


def adapted(peft, name="default", kind="GPT2LMHeadModel", **options):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True, **options)
    return peft.get_peft_model(gpt2(kind=kind), config, name)


@torch.no_grad()
def moved(model, step):
    for parameter in model.parameters():
        parameter += step * parameter.requires_grad
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sharded_folders_average_into_one_that_from_pretrained_loads(run, dtype):
    first, second = (gpt2(seed).to(dtype) for seed in (1, 2))
    first.save_pretrained("first", max_shard_size="2KB")
    second.save_pretrained("second")
    run("aggregate first second -o out")
    assert len(list(Path("out").glob("*.safetensors"))) > 1
    loaded = type(first).from_pretrained("out", dtype="auto").state_dict()
    ours, theirs = first.state_dict(), second.state_dict()
    torch.testing.assert_close(loaded, {name: (ours[name] + theirs[name]) / 2 for name in ours})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"name": "site"},
        {"use_dora": True},
        {"kind": "GPT2ForSequenceClassification", "task_type": "SEQ_CLS"},
    ],
    ids=["lora", "named", "dora", "with a head"],
)
def test_set_weights_takes_an_adapters_file(peft, tmp_path, options):
    trained, fresh = moved(adapted(peft, **options), 0.5), adapted(peft, **options)
    trained.save_pretrained(tmp_path)
    [path] = tmp_path.rglob("adapter_model.safetensors")
    set_weights(torch.nn.DataParallel(fresh), modelfile.read(path))
    assert get_weights(fresh) == get_weights(trained)


@pytest.mark.system
@pytest.mark.parametrize("name", ["default", "site"])
def test_an_adapters_file_is_the_first_model_and_the_result_loads(peft, run, tmp_path, name):
    (start := adapted(peft)).save_pretrained("adapter")
    trial = Trial(tmp_path, [0.0], 2, holders=1)
    trial.edit("model.safetensors", "adapter/adapter_model.safetensors")
    with trial:
        for site, step in zip(trial.sites, (0.25, 0.75), strict=True):
            own = moved(adapted(peft), 9)  # which the first model must overwrite
            if name != "default":
                own.add_adapter(name, own.peft_config["default"])
                own.set_adapter(name)
            current = next(trial.connect(site).rounds(own))
            assert current.submit(moved(own, step), degree=1000)
        run("fetch federation.toml -i site-1.key --final -o result --like adapter")
    loaded = peft.PeftModel.from_pretrained(gpt2(), "result")
    torch.testing.assert_close(loaded.state_dict(), moved(copy.deepcopy(start), 0.5).state_dict())


@pytest.mark.system
def test_the_commands_run_a_federation_on_folders(peft, run, tmp_path):
    adapted(peft).save_pretrained("adapter")
    run("init trial --model adapter --key-holders 1")
    assert json.loads(Path("trial/model/adapter_config.json").read_text())["r"] == 2
    trial = Trial(tmp_path, [0.0], holders=1, min_clients=2)
    trial.edit("model.safetensors", "trial/model")
    with trial:
        for k, site in enumerate(trial.sites):
            moved(adapted(peft), k).save_pretrained(site)
            said = run(f"submit federation.toml {site} -i {site}.key --degree {1000 * k}")
            assert ("goes on without it" in said) == (k == 0)
        run("fetch federation.toml -i site-1.key --final -o result")
    loaded = peft.PeftModel.from_pretrained(gpt2(), "result")
    torch.testing.assert_close(loaded.state_dict(), moved(adapted(peft), 5 / 3).state_dict())


def vit(seed):
    import transformers

    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 4, "patch_size": 2}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.ViTForImageClassification(config)


def with_head(model, name):
    """Save the tied head too, as older releases of transformers do."""
    model.save_pretrained(name)
    tensors = load_file(path := f"{name}/model.safetensors")
    save_file(tensors | {"lm_head.weight": model.lm_head.weight.detach()}, path, {"format": "pt"})


def assert_is_mean(loaded, models, tolerance=1e-6):
    states = [model.state_dict() for model in models]
    for name, values in loaded.state_dict().items():
        mean = np.mean([state[name].double().numpy() for state in states], 0)
        np.testing.assert_allclose(values.numpy(), mean, tolerance, tolerance, err_msg=name)


@pytest.mark.parametrize("line", ["a b", "b a", "a a b b --reference a", "a b --reference b"])
def test_a_folder_with_its_tied_head_averages_with_one_without(run, line):
    with_head(first := gpt2(1), "a")
    (second := gpt2(2)).save_pretrained("b")
    run(f"aggregate {line} -o out")
    assert_is_mean(type(first).from_pretrained("out"), [first, second])


@pytest.mark.parametrize("reference", ["", "--reference a"])
def test_vit_folders_in_two_16_bit_dtypes_give_a_mean_that_loads_in_full(run, reference):
    models = vit(1).half(), vit(2).bfloat16()
    for model, name in zip(models, "ab", strict=True):
        model.save_pretrained(name)
    run(f"aggregate a b {reference} -o out")
    assert_is_mean(type(models[0]).from_pretrained("out", dtype="auto"), models)


def on_embedding(peft, step):
    config = peft.LoraConfig(r=2, target_modules=["wte", "c_attn"], fan_in_fan_out=True)
    return moved(peft.get_peft_model(gpt2(), config), step)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("line", ["a a b b", "b b a a", "a b --reference a", "a b --reference b"])
def test_lora_on_an_embedding_averages_with_or_without_its_base_layer(peft, run, line):
    models = on_embedding(peft, 1), on_embedding(peft, 2)
    models[0].save_pretrained("a", save_embedding_layers=True)
    models[1].save_pretrained("b", save_embedding_layers=False)
    run(f"aggregate {line} -o out")
    assert_is_mean(peft.PeftModel.from_pretrained(gpt2(), "out"), models)


def federated(run, tmp_path, first, folders):
    """Run one round through `init`, `check`, `submit` and `fetch`, which writes the folder out."""
    run(f"init trial --model {first} --key-holders 1")
    for own in folders:
        assert "The model fits" in run(f"check trial/federation.toml {own}")
    trial = Trial(tmp_path, [0.0], len(folders), bound=1)
    trial.edit("model.safetensors", "trial/model")
    with trial:
        for site, own in zip(trial.sites, folders, strict=True):
            assert "lacks" not in run(f"submit federation.toml {own} -i {site}.key --degree 1000")
        run("fetch federation.toml -i site-1.key --final -o out")
        run(f"fetch federation.toml -i site-1.key -o own --like {folders[0]}")


@pytest.mark.system
@pytest.mark.parametrize("order", ["ab", pytest.param("ba", marks=pytest.mark.long)])
def test_a_federation_takes_folders_with_and_without_the_tied_head(run, tmp_path, order):
    with_head(first := gpt2(1), "a")
    (second := gpt2(2)).save_pretrained("b")
    federated(run, tmp_path, order[1], order)
    for name in ("out", "own"):
        assert_is_mean(type(first).from_pretrained(name), [first, second], 1e-5)


@pytest.mark.long
@pytest.mark.system
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("first", "ab")
def test_a_federation_takes_lora_on_an_embedding(peft, run, tmp_path, first):
    models = on_embedding(peft, 0.25), on_embedding(peft, 0.5)
    models[0].save_pretrained("a", save_embedding_layers=True)
    models[1].save_pretrained("b", save_embedding_layers=False)
    federated(run, tmp_path, first, "ab")
    for name in ("out", "own"):
        assert_is_mean(peft.PeftModel.from_pretrained(gpt2(), name), models, 1e-5)


@pytest.mark.long
@pytest.mark.system
def test_a_federation_takes_vit_folders_in_two_16_bit_dtypes(run, tmp_path):
    models = vit(1).half(), vit(2).bfloat16()
    for model, name in zip((*models, vit(3)), "abc", strict=True):
        model.save_pretrained(name)
    federated(run, tmp_path, "c", "ab")
    assert_is_mean(type(models[0]).from_pretrained("out", dtype="auto"), models, 5e-3)  # the blur
    assert type(models[0]).from_pretrained("own", dtype="auto").dtype == torch.float16


@pytest.mark.long
@pytest.mark.system
def test_the_hubs_t5_small_is_the_start_for_sites_that_have_saved_it_again(run, tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer, T5ForConditionalGeneration

    patterns = ["*.json", "model.safetensors", "spiece.model"]
    hub = snapshot_download("google-t5/t5-small", allow_patterns=patterns, ignore_patterns="*/*")
    models = [moved(T5ForConditionalGeneration.from_pretrained(hub), step) for step in (0.1, 0.3)]
    for model, name in zip(models, "ab", strict=True):
        model.save_pretrained(name)
        AutoTokenizer.from_pretrained(hub).save_pretrained(name)
    run(f"aggregate a b --reference {hub} -o mean")
    federated(run, tmp_path, hub, "ab")
    for name in ("mean", "out", "own"):
        assert_is_mean(T5ForConditionalGeneration.from_pretrained(name), models, 1e-5)
        assert AutoTokenizer.from_pretrained(name)("a b") == AutoTokenizer.from_pretrained(hub)(
            "a b"
        )
