"""Torch checkpoints, of which only the tensors are read. No code of the file's is run."""

import json
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from secagg.errors import UsageError
from secagg.torch.adapters import as_tensor
from secagg.weights import Weights

_SAFE = "2.10"  # before it, a file could run code in spite of weights_only (CVE-2026-24747)
_NESTS = ("state_dict", "model_state_dict", "model", "module", "net")
_SETTINGS = ("argparse.Namespace", "types.SimpleNamespace")
_LIGHTNING = ("pytorch-lightning_version", "hparams_name", "hyper_parameters")


class _Inert:
    """Stands for a class or a function that the file names, and forgets what it is given."""

    stands_for = ""

    def __new__(cls, *args: object) -> Any:
        # Torch lets a file put items only into a true dict.
        return OrderedDict() if cls.stands_for.lower().endswith("dict") else super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        pass


def _load(path: Path) -> Any:
    if torch.__version__ < _SAFE:
        raise UsageError(
            f"torch {torch.__version__} can be made to run a checkpoint's code; upgrade it to "
            f"{_SAFE} or later, or use a .safetensors file"
        )
    is_listable = zipfile.is_zipfile(path)  # the format from before torch 1.6 is not
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_listable else []
    stand_ins: Any = [(type("Inert", (_Inert,), {"stands_for": name}), name) for name in names]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _nest(checkpoint: Any) -> tuple[list[str], Mapping[Any, Any]]:
    """The keys that lead to the state, and the state."""
    keys, state = list[str](), checkpoint
    if not isinstance(state, Mapping):
        raise UsageError("it holds no state_dict; save the module's state_dict()")
    while key := next((key for key in _NESTS if isinstance(state.get(key), Mapping)), None):
        if len(keys) == len(_NESTS):
            break  # it holds itself
        keys, state = [*keys, key], state[key]
    return keys, state


def read(path: Path) -> dict[Any, Any]:
    _, state = _nest(_load(path))
    tensors = {}
    for name, value in state.items():
        if isinstance(value, _Inert) and value.stands_for in _SETTINGS:
            continue
        if not isinstance(name, str):
            raise UsageError("tensors' names must be printable strings")
        if isinstance(value, _Inert | Mapping) or value is None:
            raise UsageError(
                f"{name!r} is no tensor, and may hold some; save a bare state_dict, or put it "
                f"under one of the keys {', '.join(_NESTS)}",
                tensor=name,
            )
        tensors[name] = value
    return tensors


def frame_of(path: Path) -> tuple[list[str], dict[str, Any]]:
    """A checkpoint's nesting, and what Lightning needs beside the state to load a model.

    An optimiser's state is one site's, and is not kept.
    """
    keys, _ = _nest(checkpoint := _load(path))
    beside = {}
    for key in _LIGHTNING if keys else ():
        with suppress(KeyError, TypeError, ValueError):
            json.dumps(checkpoint[key])  # which takes plain data only
            beside[key] = checkpoint[key]
    return keys, beside


def write(
    file: BinaryIO, weights: Weights, frame: tuple[list[str], dict[str, Any]] | None = None
) -> None:
    own = {t.name: as_tensor(weights[t.name].copy()) for t in weights.layout.stored}
    saved: dict[str, Any] = {name: own[t.owner] for name, t in weights.layout.items()}
    keys, beside = frame or ([], {})
    for key in reversed(keys):
        saved = {key: saved}
    torch.save(saved | beside, file)
