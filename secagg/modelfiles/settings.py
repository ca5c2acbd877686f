"""Which settings decide what a model's tensors mean, and the form in which they are compared.

Every library has settings of its own, and sites add notes, so a setting is known by the words in
its name. One that has none of these words is not compared.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

Stated = Iterator[tuple[str, Any]]


def _words(listed: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])({'|'.join(listed.split())})(?![a-z])")


_STRUCTURAL = _words(
    "model_type problem_type prediction_type num_train_timesteps transformer_task "
    "act activations? activation_function nonlinearity gelu swiglu gated glu "
    "heads? layers? layer_types blocks? depths? hidden dims? dimension embd d_model d_kv d_ff "
    "intermediate channels kernels? strides? dilations? patch groups? experts? topk top_k_experts "
    "norm layernorm normalize eps epsilon bias residual scale scaling multiplier softcap(ping)? "
    "rope rotary theta alibi position_embedding(s_type|_type)? relative sinusoidal window "
    "causal is_decoder bidirectional pool(ing|er)? summary_type include_prompt "
    "vocab (true|false)_token_id structure architecture (attention|attn|att)_type "
    "feed_forward_proj scalar slope scoring_func clip_qkv select_strategy (rel|abs)_pos lags"
)
# These change how a model is trained, run or sampled from, and not what it computes once trained.
_HARMLESS = _words(
    r"\w*drop\w* init\w* loss lr learning grad\w* adam batch_size cache output_hidden_states chunk "
    "mask noise jitter guidance (un)?frozen (un)?freeze trainable train(ing|ed)?(?!_timesteps) "
    "data(set)? version path dir dtype impl(ementation)? fp32 fused flash quantization "
    "task_specific_params max_window_layers (custom|mamba)_kernels beam cutoff"
)
_NAMES = re.compile(  # of a classifier's rows, or of a table's columns
    r"(?i)((id|idx|index)(2|_to_)(label|class|word|token|char|tag)|itos|stoi"
    r"|(label|class|word|token|char|tag)(2|_to_)(id|idx|index)|labels|classes|categories"
    r"|(label|class|target|feature|column)_(names|list|map(ping)?)|features|columns|vocab(ulary)?)_?"
)
_NOTED = re.compile(r"(lora|(ss_)?network)_alpha|(modelspec\.)?(architecture|prediction_type)")
_SHAPING = re.compile(
    r"(n|num)_?(attention_)?heads?|activation(_fn|_function)?|hidden_act|rope_theta"
)
_ADAPTER_DEFAULTS = {  # what PEFT assumes if an older config lacks them
    "use_rslora": False,
    "use_dora": False,
    "alpha_pattern": {},
    "layer_replication": None,
    "trainable_token_indices": None,
    "alora_invocation_tokens": None,
}
_ADAPTER = re.compile(
    r"peft_type|r|(\w+_)?(alpha|scaling|prng_key)|(random_loc|projection|random)_seed"
)
_CHANGES_BASE = ("pissa", "olora", "corda", "loftq")  # ways to start LoRA that also change the base
_POOLING = {  # sentence-transformers' older flags, in the order in which it joins their outputs
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_SYNONYMS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}


def canonical(value: Any) -> Any:
    """Return JSON's form of a value, in which 8.0 is 8 and a key is a string."""
    if isinstance(value, Mapping):
        return {str(key): canonical(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [canonical(inner) for inner in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _rows(names: Any) -> dict[str, str] | None:
    """Return the name of each row, given a list or a mapping in either direction.

    Return None if there are no names, or only those that transformers makes up.
    """
    if isinstance(names, list | tuple):
        names = dict(enumerate(names))
    if not isinstance(names, Mapping):
        return None
    if not all(str(key).isdecimal() for key in names):
        names = {str(row): name for name, row in names.items()}
    rows = {str(row): str(name) for row, name in names.items()}
    return None if all(name == f"LABEL_{row}" for row, name in rows.items()) else rows


def of_config(config: Mapping[str, Any], prefix: str = "") -> Stated:
    """Yield the settings of a model's or a module's config, and of the configs in it."""
    if labels := _rows(config.get("id2label")) or _rows(config.get("label2id")):
        yield f"{prefix}id2label", labels
    if flags := {key for key in config if str(key).startswith("pooling_mode")}:
        modes = [mode for flag, mode in _POOLING.items() if config.get(f"pooling_mode_{flag}")]
        given = config.get("pooling_mode") or modes or "mean"
        yield f"{prefix}pooling_mode", [given] if isinstance(given, str) else given
    yield from _rope(config, prefix)
    done = {"id2label", "label2id", "rope_theta", "rope_scaling", "rope_parameters", *flags}
    for key, value in config.items():
        if key in done or not str(key).isidentifier() or key[0] == "_":
            continue
        if _HARMLESS.search(key.lower()):
            continue
        if _NAMES.fullmatch(key) and (rows := _rows(value)):
            yield prefix + key, rows
        elif isinstance(value, Mapping) and (key.endswith("config") or "model_type" in value):
            yield from of_config(value, f"{prefix}{key}.")
        elif _STRUCTURAL.search(key.lower()) and value is not None:  # None means a default
            if isinstance(value, str):  # a class may move between modules
                value = _SYNONYMS.get(
                    value, value.rpartition(".")[2] if "torch." in value else value
                )
            yield prefix + key, value


def _rope(config: Mapping[str, Any], prefix: str) -> Stated:
    """Yield the rotary embedding's settings, which transformers 5 has moved to rope_parameters."""
    given = config.get("rope_parameters") or config.get("rope_scaling")
    rope = dict(given) if isinstance(given, Mapping) else {}
    if any(isinstance(value, Mapping) for value in rope.values()):  # one for each kind of layer
        yield f"{prefix}rope_parameters", rope
        return
    if (theta := rope.get("rope_theta", config.get("rope_theta"))) is not None:
        yield f"{prefix}rope_theta", theta
    if rope or "rope_scaling" in config:
        kind = rope.get("rope_type") or rope.get("type") or "default"
        yield f"{prefix}rope_scaling", ["default" if kind == "mrope" else kind, rope.get("factor")]


def of_adapter(config: Mapping[str, Any]) -> Stated:
    """Yield the settings of a PEFT adapter, apart from its base model."""
    yield from ((key, value) for key, value in config.items() if _ADAPTER.fullmatch(str(key)))
    if config:
        yield from ((k, config.get(k) or default) for k, default in _ADAPTER_DEFAULTS.items())
        start = str(config.get("init_lora_weights")).lower()
        yield "init_lora_weights", [way for way in _CHANGES_BASE if start.startswith(way)]


def is_list_of_names(key: object) -> bool:
    return isinstance(key, str) and bool(_NAMES.fullmatch(key))


def is_note(key: object) -> bool:
    """Return whether `of_notes` has any use for this entry."""
    is_config = key in ("config", "lora_adapter_metadata", "names")
    return is_config or (isinstance(key, str) and any(p.fullmatch(key) for p in (_NAMES, _NOTED)))


def is_label_file(path: Path) -> bool:
    is_text = path.suffix in (".txt", ".json") and bool(_NAMES.fullmatch(path.stem))
    return is_text and bool(re.search("(?i)label|class|categories", path.stem))


def listed_names(value: Any, *, takes_numbers: bool = True) -> dict[str, str] | None:
    """Return the name of each row, unless this looks like a site's data, such as samples' labels.

    A list of classes may have a few repeats, as ImageNet's has.
    """
    if not (rows := _rows(value)):
        return None
    items = [*value.keys(), *value.values()] if isinstance(value, Mapping) else value
    if not all(isinstance(item, str | int) for item in items):
        return None
    if all(name.lstrip("-").isdecimal() for name in rows.values()):
        return rows if takes_numbers and len({*rows.values()}) == len(rows) else None
    return rows if len({*rows.values()}) > 0.75 * len(rows) else None


def of_notes(notes: Mapping[str, Any]) -> Stated:
    """Yield the settings among a safetensors file's metadata or a checkpoint's other entries.

    Most of those describe a training run, so few names count. One with a dot is from a nested
    entry, where numbered classes may be only those that the site has samples of.
    """
    for key, value in notes.items():
        if is_list_of_names(key.rpartition(".")[2]) or (key == "names" and isinstance(value, dict)):
            if isinstance(value, str):
                value = [name.strip() for name in value.split(",")] if "," in value else None
            if rows := listed_names(value, takes_numbers="." not in key):
                yield "id2label" if key == "label2id" else key, rows
        elif _NOTED.fullmatch(key):
            yield key, value
        elif key == "config" and isinstance(value, Mapping):
            yield from _of_saved_config(value)
        elif key == "lora_adapter_metadata" and isinstance(value, Mapping):  # as in unet.lora_alpha
            scaling = ("lora_alpha", "alpha_pattern", "use_rslora")
            yield key, {k: v for k, v in value.items() if str(k).endswith(scaling) and v}


def _of_saved_config(config: Mapping[str, Any]) -> Stated:
    """Unless transformers has made it, a config is a script's own, and mostly about training."""
    if "transformers_version" in config:
        yield from of_config(config, "config.")
        return
    yield from of_config({k: v for k, v in config.items() if _SHAPING.fullmatch(str(k))}, "config.")
    yield from of_notes({f"config.{k}": v for k, v in config.items() if is_list_of_names(k)})


def as_text(value: Any) -> str:
    return json.dumps(canonical(value), sort_keys=True)
