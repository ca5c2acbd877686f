"""Transformers and PEFT models beside the files that those libraries save of them."""

import copy

import pytest
import torch
from safetensors.torch import load_file
from trial import Trial

from secagg import Weights, aggregate
from secagg.errors import MismatchError
from secagg.net.site.loading import Loader, update_of
from secagg.torch import get_weights, set_weights

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
UNUSED = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGES = SMALL | {"intermediate_size": 12, "image_size": 4, "patch_size": 2}
TEXT = SMALL | {"vocab_size": 12, "intermediate_size": 6, "num_key_value_heads": 2}
CONFIGS = {
    "ViTForImageClassification": IMAGES,  # saving renames its tensors,
    "Dinov2Model": IMAGES | {"use_swiglu_ffn": True},  # joins them,
    "MixtralForCausalLM": TEXT | {"num_local_experts": 11},  # or splits them
    "GPT2LMHeadModel": SMALL | {"vocab_size": 12, "n_positions": 4},
    "T5ForConditionalGeneration": {"d_model": 8, "d_ff": 4, "num_layers": 1, "vocab_size": 12},
}


def built(name, seed, **changes):
    import transformers

    kind = getattr(transformers, name)
    torch.manual_seed(seed)
    return kind(kind.config_class(**CONFIGS[name] | changes))


def saved(model, folder):
    model.save_pretrained(folder)
    return load_file(next(folder.glob("*.safetensors")))


def assert_alike(found, expected):
    ours, theirs = ({n: torch.as_tensor(x) for n, x in each.items()} for each in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_saved_folder_and_its_module_convert_both_ways(name, tmp_path):
    source = built(name, 0)
    first = Weights(file := saved(source, tmp_path))
    assert file.keys() != source.state_dict().keys()
    for load in (
        lambda m: set_weights(m, file),
        lambda m: Loader(torch.nn.DataParallel(m)).load(first),
    ):
        load(module := built(name, 1))
        assert_alike(module.state_dict(), source.state_dict())
    trained = built(name, 2)
    assert_alike(update_of(trained, first.layout), saved(trained, tmp_path))


@pytest.mark.system
def test_a_federation_starts_from_a_saved_folder_and_its_sites_train_the_module(tmp_path):
    name = "ViTForImageClassification"
    first = saved(built(name, 0), tmp_path / "first")
    trial = Trial(tmp_path, [0.0], 2, bound=1)
    trial.edit("model.safetensors", "first")
    with trial:
        for site, step in zip(trial.sites, (0.25, 0.75), strict=True):
            current = next(trial.connect(site).rounds(module := built(name, 1)))
            for parameter in module.parameters():
                parameter.data += step
            assert current.submit(module, degree=10**6)
        assert_alike(trial.result(), {name: tensor + 0.5 for name, tensor in first.items()})


def test_a_conversion_that_lacks_a_tensor_is_refused_and_changes_nothing(tmp_path):
    file = saved(built("MixtralForCausalLM", 0), tmp_path)
    del file["model.layers.0.block_sparse_moe.experts.3.w1.weight"]
    before = get_weights(module := built("MixtralForCausalLM", 1))
    with pytest.raises(MismatchError, match="experts"):
        set_weights(module, file)
    assert get_weights(module) == before


def test_a_base_models_folder_loads_into_a_classifier_on_request(tmp_path):
    source, module = (built("ViTForImageClassification", seed) for seed in (0, 1))
    with pytest.raises(MismatchError, match=r"'classifier\.weight' are missing.*partial=True"):
        set_weights(module, file := saved(source.vit, tmp_path))
    set_weights(module, file, partial=True)
    assert_alike(module.vit.state_dict(), source.vit.state_dict())


def assert_a_round_works(first, sites):
    """The sites are the model in `first`, and have been trained since."""
    mean = [(a + b) / 2 for a, b in zip(*(site.parameters() for site in sites), strict=True)]
    models = [sites[0], sites[1].state_dict()]
    sent = [Weights(update_of(model, first.layout, reference=first)) for model in models]
    for updates in ([get_weights(sites[0]), models[1]], sent):
        result = aggregate(updates, reference=first, plaintext=True).weights
        assert list(result) == list(first)
        for load in (
            set_weights,
            lambda m, w: Loader(m).load(w),
            lambda m, w: Loader(m.state_dict()).load(w),
        ):
            module = copy.deepcopy(sites[0])
            load(module, result)
            torch.testing.assert_close(list(module.parameters()), mean, atol=1e-5, rtol=1e-6)
    return result


def test_a_first_model_may_have_a_tensor_that_no_module_reads(tmp_path):
    first, *sites = (built("T5ForConditionalGeneration", seed) for seed in range(3))
    first = Weights(saved(first, tmp_path) | {UNUSED: torch.ones(3)})
    assert assert_a_round_works(first, sites)[UNUSED].tolist() == [1, 1, 1]


@pytest.mark.long
def test_the_hubs_t5_small_is_a_first_model():
    from huggingface_hub import hf_hub_download
    from transformers import T5ForConditionalGeneration

    first = Weights(load_file(hf_hub_download("google-t5/t5-small", "model.safetensors")))
    module = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    module.shared.weight.data += 1
    for model in (module, module.state_dict()):
        update = update_of(model, first.layout, reference=first)
        assert (update[UNUSED] == first[UNUSED]).all()
        assert update["shared.weight"].equal(module.shared.weight)
    result = aggregate([module.state_dict()] * 2, reference=first)
    module.shared.weight.data.zero_()
    set_weights(module, result.weights)
    error = module.lm_head.weight.detach().numpy() - (first["shared.weight"] + 1)
    assert abs(error).max() <= result.error_bound < 0.01


def test_a_site_may_lack_a_head_that_the_first_model_has_as_a_copy(tmp_path):
    first, site = (built("GPT2LMHeadModel", seed) for seed in (0, 1))
    first = Weights({n: x + 1e-6 * torch.randn_like(x) for n, x in first.state_dict().items()})
    update = update_of(file := saved(site, tmp_path), first.layout, reference=first)
    assert update["lm_head.weight"].equal(site.lm_head.weight)
    untied = get_weights(built("GPT2LMHeadModel", 0, tie_word_embeddings=False))
    with pytest.raises(MismatchError, match=r"'lm_head\.weight' is missing from the update"):
        update_of(file, untied.layout, reference=untied)
    with pytest.raises(MismatchError, match=r"'lm_head\.weight' is missing from the weights"):
        set_weights(built("GPT2LMHeadModel", 0, tie_word_embeddings=False), file)


@pytest.mark.parametrize("targets", [["wte"], ["lm_head", "c_attn"]])
def test_an_adapter_on_an_embedding_or_the_head(targets, tmp_path):
    from peft import LoraConfig, get_peft_model

    def adapted(seed):
        model = get_peft_model(built("GPT2LMHeadModel", 0), LoraConfig(r=2, target_modules=targets))
        torch.manual_seed(seed)
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.data.normal_()
        return model

    (source := adapted(0)).save_pretrained(tmp_path, save_embedding_layers=True)
    first = Weights(load_file(tmp_path / "adapter_model.safetensors"))
    assert any("base_layer" in name for name in first)
    for option in (None, True):
        set_weights(module := adapted(1), first, trainable_only=option)
        assert_alike(module.state_dict(), source.state_dict())
    trainable = [get_weights(adapted(seed), trainable_only=True) for seed in (1, 2)]
    sent = [update_of(each, first.layout, reference=first) for each in trainable]
    mean = aggregate(trainable, reference=first, plaintext=True).weights
    assert_alike(mean, {name: (sent[0][name] + sent[1][name]) / 2 for name in first})
    set_weights(module, mean)
    assert_alike(update_of(module, first.layout), mean)
    assert aggregate([first] * 2, reference=trainable[0]).weights.keys() == trainable[0].keys()


@pytest.mark.system
def test_sites_send_back_the_tensor_that_no_module_reads(tmp_path):
    name = "T5ForConditionalGeneration"
    first = saved(built(name, 0), tmp_path / "first") | {UNUSED: torch.ones(3)}
    with Trial(tmp_path, first, 2, bound=1) as trial:
        for site, step in zip(trial.sites, (0.25, 0.75), strict=True):
            module = built(name, 1)
            own = module if step < 0.5 else module.state_dict()
            current = next(trial.connect(site).rounds(own))
            for parameter in module.parameters():
                parameter.data += step
            assert current.submit(own, degree=10**6)
        assert_alike(trial.result(), {n: x + 0.5 * (n != UNUSED) for n, x in first.items()})
