"""What a model's files say that its tensors mean. Models that disagree in that have no mean.

A *meaning* maps each aspect that a model states, such as "id2label in config.json", to a digest.
Two models are compared only in the aspects that both state.
"""

import hashlib
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from secagg.errors import SecAggError, UsageError
from secagg.modelfiles import (
    bases,
    companions,
    formats,
    limits,
    modelfile,
    pretrained,
    settings,
    vocabulary,
)
from secagg.modelfiles.pretrained import Folder, config_at
from secagg.modelfiles.settings import Stated

Meaning = dict[str, str]

START_ALIKE = (
    "start from the first model, with its labels, tokenizer and config, which the coordinator has "
    "and `fetch` does not bring"
)
_MOST_ASPECTS = 4096
_MODULE_CONFIG = re.compile(r"((sentence_bert|router|cnn|lstm|scheduler)_)?config\.json")


def digest(value: Any) -> str:
    return hashlib.sha256(settings.as_text(value).encode()).hexdigest()[:32]


def _meaning(stated: Stated, place: str) -> Meaning:
    return {f"{aspect[:100]} in {place}": digest(value) for aspect, value in stated}


def meaning_of_config(config: Mapping[str, Any], place: str = "config.json") -> Meaning:
    """Return the meaning of a loaded config, whose file in the model's folder is `place`."""
    if place.endswith("adapter_config.json"):
        base = _meaning(bases.of(config.get("base_model_name_or_path")), place)
        return _meaning(settings.of_adapter(config), place) | base
    return _meaning(settings.of_config(config), place)


def _names_in(path: Path) -> dict[str, str] | None:
    """Read a file such as labels.txt. No library loads it, so it may as well hold anything else."""
    with suppress(SecAggError):
        if path.suffix == ".json":
            return settings.listed_names(limits.read_json(path))
        return settings.listed_names(vocabulary.lines_of(path))
    return None


def _of_module(folder: Path, saved: list[Path], prefix: str) -> Meaning:
    meaning: Meaning = {}
    for path in saved:
        if _MODULE_CONFIG.fullmatch(path.name) or path.name == "adapter_config.json":
            meaning |= meaning_of_config(config_at(path), prefix + path.name)
        elif path.name == "modules.json":
            listed = pretrained.listed_modules(folder)
            kinds = [str(module.get("type")).rpartition(".")[2] for module in listed]
            meaning[f"the modules in {prefix}modules.json"] = digest(kinds)
    for path in filter(settings.is_label_file, sorted(folder.glob("*"))):
        if rows := _names_in(path):
            meaning[f"the names in {prefix}{path.name}"] = digest(rows)
    where = f" of {prefix[:-1]}" if prefix else ""
    return meaning | {a + where: digest(tokens) for a, tokens in vocabulary.of(folder, saved)}


def meaning_of(path: Path) -> Meaning:
    """Return the meaning that a model's file or folder states, without reading its tensors."""
    if modelfile.format_of(path) == "folder":
        folder = Folder.of(path)
        modules, files = folder.modules, {c.prefix: c.shards[0] for c in folder.components}
    else:  # the configs beside a file are its own only if it has a name that goes with them
        modules, files = {"": path.parent} if pretrained.is_entry(path) else {}, {"": path}
    meaning: Meaning = {}
    for prefix, module in modules.items():
        meaning |= _of_module(module, companions.in_module(module), prefix)
    for prefix, file in files.items():
        place = f"the metadata of {prefix[:-1]}" if prefix else "the metadata"
        meaning |= _meaning(settings.of_notes(formats.notes_of(file)), place)
    if len(meaning) > _MOST_ASPECTS:
        raise UsageError(f"{path} has more than the limit of {_MOST_ASPECTS:,} settings")
    return meaning


def differences(ours: Meaning, theirs: Meaning) -> list[str]:
    return [aspect for aspect, value in ours.items() if theirs.get(aspect, value) != value]


def disagreement(first: object, second: object, aspects: list[str]) -> str:
    """Return the cause of a refusal. `first` and `second` name the two models."""
    listed = ", ".join(aspects[:3]) + (f" and {len(aspects) - 3} more" if aspects[3:] else "")
    return f"{first} and {second} differ in {listed}, so their tensors do not mean the same"


def require_like_first(path: Path, first: Path | None) -> None:
    """Raise if a model disagrees with a federation's first model, where a site has that."""
    if (own := meaning_of(path)) and first and first.exists():
        try:
            odd = differences(own, meaning_of(first))
        except SecAggError as error:  # a site does not need the first model
            return warnings.warn(f"{path} is not compared with {first}: {error}", stacklevel=1)
        if odd:
            raise UsageError(
                disagreement(path, f"the first model, {first},", odd),
                remedies=[START_ALIKE, "name that model with {like}"],
            )
