"""What is known of an adapter's base model, which each site may keep under a path of its own."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from secagg.errors import SecAggError
from secagg.modelfiles import formats, pretrained, shards
from secagg.modelfiles.pretrained import Folder
from secagg.modelfiles.settings import Stated

# The hub's names, with and without an owner. Relative paths that look like those are left out.
_HUB_NAME = re.compile(
    r"(?!(models?|checkpoints?|data|out(puts?)?|pretrained\w*|weights|cache|hf|base\w*|local)/)"
    r"\w[\w.-]*/(?!(base|model|base.model|final|merged|checkpoint.*)$)(?P<name>\w[\w.-]*)"
    r"|(?P<old>(distil)?gpt2(-(medium|large|xl))?|t5-(small|base|large|3b|11b)"
    r"|(distil|al|xlm-)?(bert|roberta)-(base|large)(-(un)?cased|-v\d)?)"
)
_CACHED = re.compile(r"models--([\w.-]+?)--([\w.-]+)[/\\]snapshots")
_SIGNS = 2**16
_LONGEST = 1024  # characters of a name


def of(name: object) -> Stated:
    """Yield a sample of the base's weights if it is a folder here, or else its name on the hub."""
    if not isinstance(name, str) or not 0 < len(name) < _LONGEST:
        return
    with suppress(SecAggError, OSError, ValueError):
        if not name.startswith(("//", "\\\\")) and pretrained.holds_model(Path(name)):
            yield from _signs(Folder.of(Path(name)))
            return
    if cached := _CACHED.search(name):
        name = "/".join(cached.groups())
    if found := _HUB_NAME.fullmatch(name.lower()):
        yield "base_model_name_or_path", found["name"] or found["old"]  # a mirror keeps the name


def _signs(base: Folder) -> Stated:
    """Yield the signs of the first values of the largest tensor, which is usually the embedding.

    Training changes some of those, and saving the model in another float dtype changes none.
    """
    is_quantised = "quantization_config" in pretrained.config_at(base.modules[""] / "config.json")
    if is_quantised or any(formats.of(path) != "safetensors" for path in base.shards):
        return
    tensors = shards.tensors_of(found := shards.of(base.components)).values()
    tensor = min(tensors, key=lambda t: (-t.size, "head" in t.name, t.name))
    values = np.empty(min(tensor.size, _SIGNS), tensor.dtype)
    shards.copy_into(found, {tensor.name: values})  # safetensors fills it with the first values
    yield "the weights of the base model", np.packbits(np.signbit(values.astype("f8"))).data.hex()
