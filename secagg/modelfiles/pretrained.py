"""Hugging Face folders: which files hold the model, and which others must be copied with it."""

import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from secagg.errors import StorageError, UsageError
from secagg.modelfiles import limits

INDEX = ".index.json"
# For each kind of model, its files in the order in which its library prefers them.
_FAMILIES = (
    ("model.safetensors", "pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
    ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
)
# The other files that `save_pretrained` writes. Anything else in a site's folder may be private.
_BESIDE = re.compile(
    r"((adapter|generation|tokenizer|(video_)?preprocessor|processor|sentence_bert)_)?config\.json"
    r"|additional_chat_templates/.*\.jinja|(modules|config_sentence_transformers)\.json"
    r"|\d+_\w+/config\.json"
    r"|(tokenizer|special_tokens_map|added_tokens|normalizer|chat_template)\.json"
    r"|vocab\.(json|txt)|merges\.txt|chat_template\.jinja|[^/]*\.(tiktoken|spm)"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model"
    r"|(configuration|modeling|tokenization|(image_)?processing)_\w+\.py"
)
_SCALING = ("lora_alpha", "use_rslora", "alpha_pattern")


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(INDEX)


def _entries(folder: Path) -> list[list[Path]]:
    """Return, for each kind of model in the folder, its weight files and shard indexes."""
    paths = ([folder / (n + end) for n in names for end in ("", INDEX)] for names in _FAMILIES)
    return [found for family in paths if (found := [path for path in family if path.exists()])]


def holds_model(path: Path) -> bool:
    return path.exists() if is_index(path) else path.is_dir() and bool(_entries(path))


@dataclass(frozen=True)
class Folder:
    entry: Path  # the index of the shards, or the only weight file
    index: dict[str, Any] | None

    @classmethod
    def of(cls, path: Path) -> Self:
        """Return the model in a folder, or the one whose index or weight file is `path`."""
        if path.is_dir():
            if not (found := _entries(path)):
                raise UsageError(
                    f"{path} has no model.safetensors, adapter_model.safetensors or index of "
                    "shards; name the model's file"
                )
            if len(found) > 1:
                names = " and ".join(family[0].name for family in found)
                raise UsageError(f"{path} has both {names}; name the one that you mean")
            path = found[0][0]
        return cls(path, _read_index(path) if is_index(path) else None)

    @property
    def shards(self) -> list[Path]:
        if self.index is None:
            return [self.entry]
        return [self.entry.with_name(name) for name in sorted(set(self.places.values()))]

    @property
    def places(self) -> dict[str, str]:
        """The name of each tensor's shard, according to the index."""
        return {} if self.index is None else dict(self.index["weight_map"])

    def copy_rest(self, target: Path) -> None:
        """Copy the configuration and the tokenizer's files into `target`."""
        folder = self.entry.parent
        for path in (*folder.glob("*"), *folder.glob("*/*")):
            if _BESIDE.fullmatch(name := path.relative_to(folder).as_posix()) and path.is_file():
                (target / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target / name)


def _read_json(path: Path) -> dict[str, Any]:
    if isinstance(document := limits.read_json(path), dict):
        return document
    raise UsageError(f"{path} is not a JSON object; save the model again")


def require_one_scaling(models: Iterable[Path]) -> None:
    """Raise if LoRA adapters differ in scaling, since their tensors cannot then be averaged."""
    folders = (
        p if p.is_dir() else p.parent for p in models if p.is_dir() or "adapter_model" in p.name
    )
    paths = (folder / "adapter_config.json" for folder in folders)
    configs = {path: _read_json(path) for path in paths if path.exists()}
    for (first, ours), (second, theirs) in pairwise(configs.items()):
        for key in _SCALING:
            if (ours.get(key) or None) != (theirs.get(key) or None):
                raise UsageError(
                    f"{first} and {second} differ in {key}, so the adapters cannot be averaged; "
                    "train with one config, or leave one out"
                )


def _read_index(path: Path) -> dict[str, Any]:
    places = (index := _read_json(path)).get("weight_map")
    if not places or not isinstance(places, dict):
        raise UsageError(f"{path} has no weight_map; save the model again")
    for shard in places.values():
        is_beside = isinstance(shard, str) and shard.isprintable() and not set(shard) & set("/\\:")
        if not is_beside or not shard.endswith((".safetensors", ".bin")):
            raise UsageError(f"{path} names {shard!r}, which is not a shard in its folder")
    return index


def _replaced(target: Path, stage: Path) -> set[Path]:
    """Return the target's old safetensors files, which a loader might prefer to the new model."""
    names = [n for n, other in _FAMILIES if {*stage.glob(f"{n}*"), *stage.glob(f"{other}*")}]
    entries = (target / (name + end) for name in names for end in ("", INDEX))
    folders = [Folder.of(entry) for entry in entries if entry.exists()]
    return {path for folder in folders for path in (folder.entry, *folder.shards)}


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a folder to fill. Its files replace the target's model only if the block succeeds."""
    target = target.resolve()
    stage = (target if target.is_dir() else target.parent) / f".{os.urandom(4).hex()}.partial"
    try:
        stage.mkdir()
        yield stage
        if not target.exists():
            stage.rename(target)
            return
        stale = _replaced(target, stage)
        for path in sorted(filter(Path.is_file, stage.rglob("*")), key=is_index):
            (place := target / path.relative_to(stage)).parent.mkdir(exist_ok=True)
            stale.discard(path.replace(place))
        for path in stale:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
