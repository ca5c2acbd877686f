"""Torch checkpoints. Reading one takes only its tensors, and never runs code from the file."""

import warnings
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch

from secagg.errors import UsageError
from secagg.torch.adapters import as_tensor
from secagg.weights import Weights, tree
from secagg.weights.names import require_printable, some

_SAFE = "2.10"  # older torch can run a file's code in spite of weights_only (CVE-2026-24747)
_NESTS = ("state_dict", "model_state_dict", "model", "module", "net")
_SETTINGS = ("argparse.Namespace", "types.SimpleNamespace")
_LIGHTNING = ("pytorch-lightning_version", "hparams_name", "hyper_parameters")


class _Inert:
    """A stand-in that does nothing, for a class or a function that the file's pickle names."""

    stands_for = ""
    state: object = None

    def __new__(cls, *args: object) -> Any:
        # Torch's safe unpickler adds items only to a real dict or list.
        if (name := cls.stands_for.lower()).endswith("dict"):
            return OrderedDict()
        return [] if name.endswith(("list", "deque")) else super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        self.state = state


def _has_tensors(value: object) -> bool:
    held = (x for _, x in tree.leaves([value.state])) if isinstance(value, _Inert) else ()
    return isinstance(value, torch.Tensor) or any(map(_has_tensors, held))


def _load(path: Path) -> Any:
    if torch.__version__ < _SAFE:
        raise UsageError(
            f"torch {torch.__version__} can be made to run a checkpoint's code; upgrade it to "
            f"{_SAFE} or later, or use a .safetensors file"
        )
    is_listable = zipfile.is_zipfile(path)  # false for the format from before torch 1.6
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_listable else []
    stand_ins: Any = [
        (type("Inert", (_Inert,), {"stands_for": name}), name) for name in {*names, *_SETTINGS}
    ]
    with torch.serialization.safe_globals(stand_ins):
        return torch.load(path, map_location="cpu", weights_only=True)


def _nest(checkpoint: Any) -> tuple[list[str], Mapping[Any, Any]]:
    """Return the keys that lead to the checkpoint's state_dict, and the state_dict."""
    keys, state = list[str](), checkpoint
    if not isinstance(state, Mapping):
        raise UsageError("it holds no state_dict; save the module's state_dict()")
    while key := next((key for key in _NESTS if isinstance(state.get(key), Mapping)), None):
        if len(keys) == len(_NESTS):
            break  # the checkpoint contains itself
        keys, state = [*keys, key], state[key]
    return keys, state


def read(path: Path) -> dict[Any, Any]:
    _, state = _nest(_load(path))
    tensors = {}
    for name, value in state.items():
        if isinstance(value, _Inert) and value.stands_for in _SETTINGS and not _has_tensors(value):
            continue
        require_printable([name])
        if isinstance(value, _Inert | Mapping) or value is None:
            raise UsageError(
                f"{name!r} is not a tensor, but may hold some; save a bare state_dict, or put "
                f"it under one of the keys {', '.join(_NESTS)}",
                tensor=name,
            )
        tensors[name] = value
    return tensors


def frame_of(path: Path) -> tuple[list[str], dict[str, Any]]:
    """Return the keys that lead to the state_dict, and the other entries that Lightning needs to
    load a model. The optimiser's state is left out, because it belongs to one site."""
    keys, _ = _nest(checkpoint := _load(path))
    beside = {key: checkpoint[key] for key in _LIGHTNING if keys and key in checkpoint}
    lost = []
    if isinstance(given := beside.get("hyper_parameters"), Mapping):
        beside["hyper_parameters"] = {k: v for k, v in given.items() if _is_plain(v)}
        lost = [key for key in given if key not in beside["hyper_parameters"]]
    if lost := lost + [key for key, value in beside.items() if not _is_plain(value)]:
        warnings.warn(
            f"the output lacks {some(lost, 64)} of {path}, which only running the file's code "
            "could make; pass that to load_from_checkpoint yourself",
            stacklevel=1,
        )
    return keys, {key: value for key, value in beside.items() if _is_plain(value)}


def _is_plain(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.items())
    if isinstance(value, list | tuple | set):
        return all(map(_is_plain, value))
    return not isinstance(value, _Inert | type)


def write(
    file: BinaryIO, weights: Weights, frame: tuple[list[str], dict[str, Any]] | None = None
) -> None:
    own = {t.name: as_tensor(weights[t.name].copy()) for t in weights.layout.stored}
    saved: dict[str, Any] = {name: own[t.owner] for name, t in weights.layout.items()}
    keys, beside = frame or ([], {})
    for key in reversed(keys):
        saved = {key: saved}
    torch.save(saved | beside, file)
