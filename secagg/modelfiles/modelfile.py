"""Read and write models as safetensors, .npz, torch checkpoints and Hugging Face folders.

Reading never runs code from a file. The writer takes another model's path as `like`, and copies
that model's metadata, its nesting, or its shards and configuration.
"""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from secagg._util import extras, files
from secagg.errors import MessageError, SecAggError, StorageError, UsageError
from secagg.modelfiles import pretrained
from secagg.modelfiles.pretrained import Folder
from secagg.weights import Layout, Weights, dtypes
from secagg.weights.flat import Flat
from secagg.weights.layout import Tensor, kind_of
from secagg.weights.names import matched, require_printable, some, without_prefix
from secagg.weights.weights import weights_over

_TORCH = (".pt", ".pth", ".bin", ".ckpt", ".tar")
_CODES = "F16 BF16 F32 F64 BOOL I8 I16 I32 I64 U8 U16 U32 U64"
_SAFETENSORS = dict(zip(_CODES.split(), dtypes.NAMES, strict=True))
_METADATA = {"format": "pt"}  # some releases of transformers refuse a file without this


def format_of(path: Path, like: Path | None = None) -> str:
    """Return the path's format. A new path with no suffix is a "folder" if `like` is one."""
    suffix = path.suffix.lower()
    if path.is_dir() or pretrained.is_index(path):
        return "folder"
    if suffix in _TORCH:
        extras.require("torch", "torch")
        return "torch"
    if suffix in (".safetensors", ".npz"):
        return suffix[1:]
    is_other_format = suffix[1:2].isalpha()  # as in .onnx, and not in llama-3.2-1b
    if like and pretrained.holds_model(like) and not (path.exists() or is_other_format):
        return "folder"
    raise UsageError(
        f"{path} has no known format; use .safetensors, .npz, {', '.join(_TORCH)}, or a Hugging "
        "Face folder"
    )


def files_of(path: Path) -> list[Path]:
    """Return the files that hold the model's tensors."""
    return Folder.of(path).shards if format_of(path) == "folder" else [path]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    with files.trying_to(f"read {path}"):
        path.open("rb").close()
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
            f"state_dict in the {format_of(path)} format",
        ) from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from safetensors import safe_open

    with _reading(path), safe_open(path, "np") as file:
        yield file


def _header(path: Path) -> Iterator[Tensor]:
    with _opened(path) as file:
        for name in sorted(file.keys()):
            entry = file.get_slice(name)
            if (code := entry.get_dtype()) not in _SAFETENSORS:
                raise UsageError(
                    f"tensor {name!r} is {code.replace('F8_', 'float8_').lower()} ({code}), which "
                    "cannot be averaged; save it as bfloat16 or float32, with any scale applied",
                    tensor=name,
                )
            require_printable([name])
            dtype = dtypes.named(_SAFETENSORS[code])
            yield Tensor(name, tuple(entry.get_shape()), dtype, kind_of(name, dtype), name)


def _state(path: Path) -> Mapping[str, Any]:
    """Return a file's tensors by name. For safetensors, return only the header's entries."""
    if (kind := format_of(path)) == "safetensors":
        return {tensor.name: tensor for tensor in _header(path)}
    with _reading(path):
        if kind == "npz":
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive)
        from secagg.modelfiles import checkpoints

        return checkpoints.read(path)


def _shards(path: Path) -> dict[Path, Mapping[str, Any]]:
    if format_of(path) != "folder":
        return {path: _state(path)}
    folder = Folder.of(path)
    shards = {shard: _state(shard) for shard in folder.shards}
    found = {(name, shard.name) for shard, state in shards.items() for name in state}
    if folder.index and (odd := sorted({name for name, _ in found ^ folder.places.items()})):
        raise UsageError(
            f"{folder.entry} and its shards disagree on {some(odd)}; save the model again",
            tensor=odd[0],
        )
    if len({shard.suffix for shard in shards}) > 1:
        raise UsageError(f"{folder.entry} names shards of two formats; save the model again")
    return shards


def read(path: Path) -> Weights:
    """Return the model at `path`, without any wrapper's prefix that all of its names share."""
    shards = _shards(path)
    state = {name: value for shard in shards.values() for name, value in shard.items()}
    first = next(iter(shards))
    with _reading(first):
        names = dict(zip(state, without_prefix(list(state)), strict=True))
        if format_of(first) != "safetensors":
            return Weights({names[name]: value for name, value in state.items()})
        flat = Flat(Layout(replace(t, name=names[n], owner=names[n]) for n, t in state.items()))
    for shard, tensors in shards.items():
        with _opened(shard) as file:
            for name in tensors:
                flat.shaped(names[name])[...] = file.get_tensor(name)
    return weights_over(flat)


def tensors_of(path: Path) -> Mapping[str, Tensor]:
    """Describe the model at `path`. Of safetensors, this reads only the headers."""
    if format_of(files_of(path)[0]) != "safetensors":
        return read(path).layout
    return {name: tensor for shard in _shards(path).values() for name, tensor in shard.items()}


def require_writable(path: Path, like: Path | None) -> None:
    """Raise if `write` cannot use this path. Call it before computing the model to write."""
    if format_of(path, like) == "folder" and not (like and pretrained.holds_model(like)):
        raise UsageError(
            f"{path} is a folder, and there is no Hugging Face folder to take its config from",
            remedies=["name one with {like}", "write a .safetensors file"],
        )
    if like and pretrained.is_index(path) and path.name != (own := Folder.of(like).entry).name:
        raise UsageError(f"the output copies {own}, so it cannot be {path.name}; name its folder")
    if not (path.parent if pretrained.is_index(path) else path).absolute().parent.is_dir():
        raise StorageError(f"cannot write {path}: there is no such folder")


def write(path: Path, weights: Weights, like: Path | None = None) -> None:
    """Write the model in the format that `path` names, replacing any model that is there."""
    if (kind := format_of(path, like)) == "folder":
        require_writable(path, like)
        assert like is not None
        return _write_folder(path, weights, like)
    if kind == "npz" and any(t.dtype.name == "bfloat16" for t in weights.layout.stored):
        raise UsageError(f"{path} cannot hold bfloat16; write .safetensors or .pt")
    source = like and files_of(like)[0]
    if source and format_of(source) != kind:
        source = None
    with files.atomic(path) as file:
        if kind == "npz":
            _write_npz(file, weights)
        elif kind == "safetensors":
            from safetensors.numpy import save

            file.write(save(dict(weights), _metadata(source)))
        else:
            from secagg.modelfiles import checkpoints

            frame = None
            if source and path.suffix.lower() == ".ckpt":
                with _reading(source):
                    frame = checkpoints.frame_of(source)
            checkpoints.write(file, weights, frame)


def _metadata(path: Path | None) -> dict[str, str]:
    if path is None:
        return _METADATA
    with _opened(path) as file:
        return _METADATA | dict(file.metadata() or {})


def _write_folder(path: Path, weights: Weights, like: Path) -> None:
    source, shards = Folder.of(like), _shards(like)
    names = matched(
        [name for shard in shards.values() for name in shard],
        weights,
        f"the model for {like}",
        whole=False,
    )
    parts = {shard: {name: names[name] for name in state} for shard, state in shards.items()}
    parts[source.shards[-1]] |= {name: name for name in weights.keys() - names.values()}
    with pretrained.staged(path.parent if pretrained.is_index(path) else path) as stage:
        for shard, part in parts.items():
            write(stage / shard.name, Weights({n: weights[own] for n, own in part.items()}), shard)
        if (index := source.index) is not None:
            places = {name: shard.name for shard, part in parts.items() for name in sorted(part)}
            size = sum(values.nbytes for values in weights.values())
            metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
            index = index | {"metadata": metadata | {"total_size": size}, "weight_map": places}
            (stage / source.entry.name).write_text(json.dumps(index, indent=2) + "\n")
        source.copy_rest(stage)


def _write_npz(file: BinaryIO, arrays: Mapping[str, dtypes.Array]) -> None:
    """Do what np.savez does, which cannot save a tensor named 'file' or 'allow_pickle'."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
