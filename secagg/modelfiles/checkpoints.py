"""Torch checkpoints. Reading one takes only its tensors, and never runs code from the file."""

import re
import warnings
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from secagg.errors import UsageError
from secagg.modelfiles import limits, settings
from secagg.modelfiles.contents import Contents, Entry, described, slices
from secagg.modelfiles.unpickling import SETTINGS, Checkpoint, Inert, parts, texts_of
from secagg.weights import Weights, dtypes
from secagg.weights.dtypes import Array
from secagg.weights.names import require_printable, some

_NESTS = ("state_dict", "model_state_dict", "model", "module", "net")
_LIGHTNING = ("pytorch-lightning_version", "hparams_name", "hyper_parameters")
# Pages of a mapped file count as memory until it is unmapped. So the file is mapped anew for each
# share of the model, or for each `_LEAST_SHARE` bytes if that is more.
_SHARES, _LEAST_SHARE = 16, 2**24
# Only these are searched for nested names. The keys of other entries may be a site's own data.
_SETTINGS_KEY = re.compile(
    r"(\w+_)?(args|opts?|options|cfg|meta|hparams|hyper_parameters|settings)"
)
_SETTINGS_DEPTH, _SETTINGS_WIDTH, _LONGEST_KEY = 4, 2**16, 100

Frame = tuple[list[str], dict[str, Any]]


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


def _is_settings(value: object) -> bool:
    return isinstance(value, Inert) and value.stands_for in SETTINGS


def _not_a_tensor(name: str) -> UsageError:
    return UsageError(
        f"{name!r} is not a tensor, but may hold some; save a bare state_dict, or put it under one "
        f"of the keys {', '.join(_NESTS)}",
        tensor=name,
    )


def _claimed(value: object) -> int:
    """Return the bytes that a value takes in an array, even if it is expanded or sparse."""
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size()
    return 4 * len(value) if isinstance(value, str | bytes | bytearray) else 8


def _arrays(checkpoint: Checkpoint, path: Path) -> dict[str, Array]:
    """Return the state_dict as arrays, which are views of its tensors wherever they can be."""
    _, whole = _nest(checkpoint.load())
    state = {name: value for name, value in whole.items() if not _is_settings(value)}
    require_printable(state)
    for name, value in state.items():
        if isinstance(value, Inert | Mapping) or value is None:
            raise _not_a_tensor(name)
    limits.require_plausible(sum(map(_claimed, parts(whole))), path)
    for name in whole.keys() - state.keys():
        if any(isinstance(part, torch.Tensor) for part in parts(whole[name])):
            raise _not_a_tensor(name)
    if any(isinstance(value, list | tuple) for value in state.values()):
        return dict(Weights(state))  # which stacks each list, or names its items
    return {name: dtypes.as_array(name, value) for name, value in state.items()}


def _flat(array: Array, axes: Array) -> Any:
    """Return a one-dimensional view of the array, with its axes in this order."""
    array = array.transpose(axes)
    return array.reshape(-1) if array.flags.c_contiguous else array.flat


def contents(path: Path) -> Contents:
    arrays = _arrays(checkpoint := Checkpoint(path), path)
    owners, first = {}, dict[object, str]()
    for name, array in sorted(arrays.items()):  # tensors are tied if they view the same memory
        view = array.ctypes.data, array.shape, array.strides, array.dtype
        owners[name] = first.setdefault(view if array.size else name, name)
    tensors = {n: described(n, array.shape, array.dtype, owners[n]) for n, array in arrays.items()}

    def copy_into(targets: Mapping[str, Array]) -> None:
        nonlocal arrays
        share = max(_LEAST_SHARE, sum(target.nbytes for target in targets.values()) // _SHARES)
        copied = 0
        for name, target in targets.items():
            # Follow the order in which the file has the values, as for a transposed tensor.
            axes = np.argsort(arrays[name].strides, kind="stable")[::-1]
            for place in slices(target.size):
                if copied > share and checkpoint.is_mapped:
                    arrays, copied = _arrays(checkpoint, path), 0
                _flat(target, axes)[place] = _flat(arrays[name], axes)[place]
                copied += (place.stop - place.start) * target.itemsize
            del arrays[name]
        arrays = {}

    return Contents(tensors, copy_into)


def _within_limits(entries: dict[str, Any], path: Path) -> dict[str, Any]:
    limits.require_plausible(sum(map(_claimed, parts(entries, of_objects=False))), path)
    return entries


def _nested_names(entries: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the lists of names within settings such as `args`, each under its path with dots."""
    found, level = {}, list(entries.items())
    for _ in range(_SETTINGS_DEPTH):
        opened = ((path, each.state if _is_settings(each) else each) for path, each in level)
        mappings = ((path, each) for path, each in opened if isinstance(each, Mapping))
        inner = ((path, key, each[key]) for path, each in mappings for key in each)
        level = []
        for path, key, value in islice(inner, _SETTINGS_WIDTH):
            if settings.is_list_of_names(key):
                found[f"{path}.{key}"] = value
            elif isinstance(key, str) and len(key) <= _LONGEST_KEY:
                level.append((f"{path}.{key}", value))
    return found


def notes_of(path: Path) -> dict[str, Any]:
    """Return the entries beside the state_dict that may say what its tensors mean."""
    keys, _ = _nest(checkpoint := Checkpoint(path).load())
    beside = {key: value for key, value in checkpoint.items() if keys and isinstance(key, str)}
    given = beside.get("hyper_parameters")
    entries = {**(given if isinstance(given, Mapping) else {}), **beside}
    noted = {key: value for key, value in entries.items() if settings.is_note(key)}
    nested = _nested_names({k: v for k, v in beside.items() if _SETTINGS_KEY.fullmatch(k)})
    # Lightning's own level is among the `entries`, where it matches other checkpoints' names.
    nested = {k: v for k, v in nested.items() if k.removeprefix("hyper_parameters.") not in noted}
    notes = _within_limits({k: texts_of(v) for k, v in (noted | nested).items()}, path)
    return {key: value for key, value in notes.items() if _is_plain(value)}


def frame_of(path: Path) -> Frame:
    """Return the keys that lead to the state_dict, and the other entries that Lightning needs to
    load a model. The optimiser's state is left out, because it belongs to one site."""
    keys, _ = _nest(checkpoint := Checkpoint(path).load())
    beside = _within_limits(
        {k: checkpoint[k] for k in _LIGHTNING if keys and k in checkpoint}, path
    )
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
    return not any(isinstance(part, Inert | type) for part in parts(value))


def _tensor(name: str, entry: Entry) -> torch.Tensor:
    """Return the entry as a tensor, which shares its values unless they must be cast."""
    values = entry.values
    if values.dtype != entry.dtype or not values.size:  # an empty view has its neighbour's address
        values = np.empty(values.shape, entry.dtype)
        for place, piece in zip(slices(values.size), entry.pieces(name), strict=True):
            values.reshape(-1)[place] = piece
    with warnings.catch_warnings(action="ignore"):  # that the values are read-only
        if values.dtype.name == "bfloat16":
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values)


def write(file: BinaryIO, entries: Mapping[str, Entry], frame: Frame | None = None) -> None:
    names = {entry: name for name, entry in entries.items()}
    tensors = {entry: _tensor(name, entry) for entry, name in names.items()}
    saved: dict[str, Any] = {name: tensors[entry] for name, entry in entries.items()}
    keys, beside = frame or ([], {})
    for key in reversed(keys):
        saved = {key: saved}
    torch.save(saved | beside, file)
