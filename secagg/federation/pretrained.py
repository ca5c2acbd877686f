"""Hugging Face folders: which files hold the model, and which belong beside them."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from secagg._util import files
from secagg.errors import StorageError, UsageError

INDEX = ".index.json"
# For each kind of model, its files in the order in which its library prefers them.
_FAMILIES = (
    ("model.safetensors", "pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
    ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
)
_BESIDE = (".json", ".txt", ".model", ".tiktoken", ".jinja", ".py", ".md")
_TRAINING = ("trainer_state.json",)  # one site's logs


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(INDEX)


def _entries(folder: Path) -> list[list[Path]]:
    """For each kind of model in the folder, the files that reading it could begin with."""
    paths = ([folder / (n + end) for n in names for end in ("", INDEX)] for names in _FAMILIES)
    return [found for family in paths if (found := [path for path in family if path.exists()])]


def holds_model(path: Path) -> bool:
    return path.exists() if is_index(path) else path.is_dir() and bool(_entries(path))


@dataclass(frozen=True)
class Folder:
    entry: Path  # the index, or the one file
    index: dict[str, Any] | None

    @classmethod
    def of(cls, path: Path) -> Self:
        """From a folder or an index."""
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
        """By the index, each tensor's shard."""
        return {} if self.index is None else dict(self.index["weight_map"])

    def copy_rest(self, target: Path) -> None:
        """The configuration and the tokenizer."""
        for path in self.entry.parent.iterdir():
            is_other = is_index(path) or path.name in _TRAINING or path.name.startswith(".")
            if path.suffix in _BESIDE and path.is_file() and not is_other:
                shutil.copyfile(path, target / path.name)


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index = json.loads(files.read(path))
    except (ValueError, RecursionError):
        raise UsageError(f"{path} is not JSON; save the model again") from None
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not places or not isinstance(places, dict):
        raise UsageError(f"{path} has no weight_map; save the model again")
    for shard in places.values():
        is_beside = isinstance(shard, str) and shard.isprintable() and not set(shard) & set("/\\:")
        if not is_beside or not shard.endswith((".safetensors", ".bin")):
            raise UsageError(f"{path} names {shard!r}, which is no shard in the same folder")
    return dict(index)


def _replaced(target: Path, stage: Path) -> set[Path]:
    """The target's safetensors of the new model's kind. Loaders might prefer them to the new."""
    names = [n for n, other in _FAMILIES if {*stage.glob(f"{n}*"), *stage.glob(f"{other}*")}]
    entries = (target / (name + end) for name in names for end in ("", INDEX))
    folders = [Folder.of(entry) for entry in entries if entry.exists()]
    return {path for folder in folders for path in (folder.entry, *folder.shards)}


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """A folder to fill. Only when that has worked do its files replace the target's model."""
    target = target.resolve()
    stage = (target if target.is_dir() else target.parent) / f".{os.urandom(4).hex()}.partial"
    try:
        stage.mkdir()
        yield stage
        if not target.exists():
            stage.rename(target)
            return
        stale = _replaced(target, stage)
        for path in sorted(stage.iterdir(), key=is_index):
            stale.discard(path.replace(target / path.name))
        for path in stale:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
