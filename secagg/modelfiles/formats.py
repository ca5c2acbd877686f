"""One file of tensors, in whichever format its suffix names."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from secagg._util import extras, files
from secagg.errors import MessageError, SecAggError, StorageError, UsageError
from secagg.modelfiles import limits, npz, safetensor, settings
from secagg.modelfiles.contents import Contents, Entry

TORCH = (".pt", ".pth", ".bin", ".ckpt", ".tar")


def of(path: Path) -> str | None:
    if (suffix := path.suffix.lower()) in TORCH:
        extras.require("torch", "torch")
        return "torch"
    return suffix[1:] if suffix in (".safetensors", ".npz") else None


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in the block into an error about this file."""
    limits.require_file(path)
    try:
        yield
    except StorageError:
        raise
    except SecAggError as error:
        raise UsageError(f"in {path}, {error}", tensor=error.tensor) from None
    except Exception as error:  # each library has its own errors, whose text may quote the file
        raise MessageError(
            "malformed",
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}); save a bare "
            f"state_dict in the {of(path)} format",
        ) from None


def contents(path: Path) -> Contents:
    kind = of(path)
    with reading(path):
        if kind == "torch":
            from secagg.modelfiles import checkpoints

            return checkpoints.contents(path)
        return npz.contents(path) if kind == "npz" else safetensor.contents(path)


def _metadata_of(path: Path) -> dict[str, str]:
    with reading(path):
        return safetensor.metadata_of(path) if of(path) == "safetensors" else {}


def notes_of(path: Path) -> dict[str, Any]:
    """Return what the file has beside its tensors that may say what they mean."""
    if of(path) == "torch":
        from secagg.modelfiles import checkpoints

        with reading(path):
            return checkpoints.notes_of(path)
    notes: dict[str, Any] = {k: v for k, v in _metadata_of(path).items() if settings.is_note(k)}
    for key, text in notes.items():
        with suppress(UsageError):  # metadata is text, which is often JSON
            notes[key] = limits.parsed(text.encode(), key)
    return notes


def _frame_of(path: Path) -> tuple[list[str], dict[str, Any]]:
    from secagg.modelfiles import checkpoints

    with reading(path):
        return checkpoints.frame_of(path)


def inherited(path: Path) -> Mapping[Any, Any]:
    """Return the metadata or the hyperparameters that `write` would take from this file."""
    if path.suffix.lower() != ".ckpt":
        return _metadata_of(path)
    with warnings.catch_warnings(action="ignore"):  # `write` warns of what it leaves out
        _, beside = _frame_of(path)
    return given if isinstance(given := beside.get("hyper_parameters"), Mapping) else beside


def write(path: Path, entries: Mapping[str, Entry], like: Path | None) -> None:
    kind = of(path)
    if kind == "npz" and any(entry.dtype.name == "bfloat16" for entry in entries.values()):
        raise UsageError(f"{path} cannot hold bfloat16; write .safetensors or .pt")
    source = like if like and of(like) == kind else None
    with files.atomic(path) as file:
        if kind == "npz":
            npz.write(file, entries)
        elif kind == "safetensors":
            safetensor.write(file, entries, _metadata_of(source) if source else {})
        else:
            from secagg.modelfiles import checkpoints

            is_framed = path.suffix.lower() == ".ckpt"
            checkpoints.write(file, entries, _frame_of(source) if source and is_framed else None)
