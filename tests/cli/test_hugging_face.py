"""Files that transformers and PEFT write, and results that they load."""

import copy
import json
from pathlib import Path

import pytest
import torch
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
