"""Read and write models as safetensors, .npz, torch checkpoints and Hugging Face folders.

Reading never runs code from a file. The writer takes another model's path as `like`, and copies
that model's metadata, its nesting, or its shards and configuration.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from secagg._util import extras, files
from secagg.errors import MessageError, SecAggError, StorageError, UsageError
from secagg.modelfiles import limits, npz, pretrained, safetensor
from secagg.modelfiles.contents import Contents, Entry
from secagg.modelfiles.pretrained import Folder
from secagg.weights import Layout, Weights, dtypes
from secagg.weights.flat import Flat
from secagg.weights.layout import Tensor
from secagg.weights.names import counterparts, matched, some, without_prefix
from secagg.weights.weights import weights_over

_TORCH = (".pt", ".pth", ".bin", ".ckpt", ".tar")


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
            f"state_dict in the {format_of(path)} format",
        ) from None


def _contents(path: Path) -> Contents:
    kind = format_of(path)
    with _reading(path):
        if kind == "torch":
            from secagg.modelfiles import checkpoints

            return checkpoints.contents(path)
        return npz.contents(path) if kind == "npz" else safetensor.contents(path)


def _shards(path: Path) -> dict[Path, Contents]:
    if format_of(path) != "folder":
        return {path: _contents(path)}
    folder = Folder.of(path)
    shards = {shard: _contents(shard) for shard in folder.shards}
    found = {(name, shard.name) for shard, held in shards.items() for name in held.tensors}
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
    tensors = {name: t for held in shards.values() for name, t in held.tensors.items()}
    names = dict(zip(tensors, without_prefix(list(tensors)), strict=True))
    with _reading(next(iter(shards))):
        flat = Flat(
            Layout(replace(t, name=names[n], owner=names[t.owner]) for n, t in tensors.items())
        )
    for shard, held in shards.items():
        stored = (name for name, tensor in held.tensors.items() if tensor.owner == name)
        with _reading(shard):
            held.copy_into({name: flat.shaped(names[name]) for name in stored})
    return weights_over(flat)


def tensors_of(path: Path) -> Mapping[str, Tensor]:
    """Describe the model at `path`, without reading its values if the format allows that."""
    return {name: t for held in _shards(path).values() for name, t in held.tensors.items()}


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


def write(path: Path, weights: Weights, like: Path | None = None, *, narrow: bool = False) -> None:
    """Write the model in the format that `path` names, replacing any model that is there.

    With `narrow`, the output has 16-bit floats wherever `like` has those.
    """
    entries = _entries(weights, tensors_of(like) if like and narrow else {})
    if format_of(path, like) == "folder":
        require_writable(path, like)
        assert like is not None
        return _write_folder(path, entries, like)
    _write_file(path, entries, like and files_of(like)[0])


def _entries(weights: Weights, like: Mapping[str, Tensor]) -> dict[str, Entry]:
    layout, halves = weights.layout, {}
    for name, theirs in counterparts(layout, like).items():
        if dtypes.is_float(layout[name].dtype) and dtypes.is_half(like[theirs].dtype):
            halves[layout[name].owner] = like[theirs].dtype
    own = {t.name: Entry(weights[t.name], halves.get(t.name, t.dtype)) for t in layout.stored}
    return {name: own[tensor.owner] for name, tensor in layout.items()}


def _write_file(path: Path, entries: Mapping[str, Entry], like: Path | None) -> None:
    kind = format_of(path)
    if kind == "npz" and any(entry.dtype.name == "bfloat16" for entry in entries.values()):
        raise UsageError(f"{path} cannot hold bfloat16; write .safetensors or .pt")
    source = like if like and format_of(like) == kind else None
    with files.atomic(path) as file:
        if kind == "npz":
            npz.write(file, entries)
        elif kind == "safetensors":
            safetensor.write(file, entries, _metadata(source) if source else {})
        else:
            from secagg.modelfiles import checkpoints

            frame = None
            if source and path.suffix.lower() == ".ckpt":
                with _reading(source):
                    frame = checkpoints.frame_of(source)
            checkpoints.write(file, entries, frame)


def _metadata(path: Path) -> dict[str, str]:
    with _reading(path):
        return safetensor.metadata_of(path)


def _write_folder(path: Path, entries: Mapping[str, Entry], like: Path) -> None:
    source, shards = Folder.of(like), {p: held.tensors for p, held in _shards(like).items()}
    names = matched(
        [name for shard in shards.values() for name in shard],
        entries,
        f"the model for {like}",
        whole=False,
    )
    parts = {shard: {name: names[name] for name in state} for shard, state in shards.items()}
    parts[source.shards[-1]] |= {name: name for name in entries.keys() - names.values()}
    with pretrained.staged(path.parent if pretrained.is_index(path) else path) as stage:
        for shard, part in parts.items():
            _write_file(stage / shard.name, {n: entries[own] for n, own in part.items()}, shard)
        if (index := source.index) is not None:
            places = {name: shard.name for shard, part in parts.items() for name in sorted(part)}
            size = sum(entry.nbytes for entry in entries.values())
            metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
            index = index | {"metadata": metadata | {"total_size": size}, "weight_map": places}
            (stage / source.entry.name).write_text(json.dumps(index, indent=2) + "\n")
        source.copy_rest(stage)
