"""Read and write models as safetensors, .npz, torch checkpoints and Hugging Face folders.

Reading never runs code from a file. The writer takes another model's path as `like`, and copies
that model's metadata, its nesting, or its shards and configuration. Neither copies the model.
"""

from collections.abc import Mapping
from pathlib import Path

from secagg.errors import StorageError, UsageError
from secagg.modelfiles import formats, limits, pretrained, shards
from secagg.modelfiles.contents import Entry
from secagg.modelfiles.pretrained import Component, Folder
from secagg.weights import Layout, Weights, dtypes
from secagg.weights.flat import Flat, byte_size
from secagg.weights.layout import Tensor
from secagg.weights.names import counterparts
from secagg.weights.weights import weights_over


def format_of(path: Path, like: Path | None = None) -> str:
    """Return the path's format. A new path with no suffix is a "folder" if `like` is one."""
    if path.is_dir() or pretrained.is_index(path):
        return "folder"
    if kind := formats.of(path):
        return kind
    is_other_format = path.suffix[1:2].isalpha()  # as in .onnx, and not in llama-3.2-1b
    if like and pretrained.holds_model(like) and not (path.exists() or is_other_format):
        return "folder"
    raise UsageError(
        f"{path} has no known format; use .safetensors, .npz, {', '.join(formats.TORCH)}, or a "
        "Hugging Face folder"
    )


def components_of(path: Path) -> list[Component]:
    return Folder.of(path).components if format_of(path) == "folder" else [Component.at(path)]


def files_of(path: Path) -> list[Path]:
    """Return the files that hold the model's tensors."""
    return [file for component in components_of(path) for file in component.shards]


def opened(path: Path) -> tuple[Layout, list[shards.Shard]]:
    """Return the model's layout and its files. Raise whatever `read` would before the values."""
    if format_of(path) == "folder":
        Folder.of(path).require_whole()
    found = shards.of(components_of(path))
    with formats.reading(found[0].path):
        layout = Layout(shards.tensors_of(found).values())
        limits.require_plausible(byte_size(layout), *(shard.path for shard in found))
    return layout, found


def read(path: Path) -> Weights:
    """Return the model at `path`, without any wrapper's prefix that all of its names share.

    The names of a subfolder's tensors start with that of the subfolder, as in 2_Dense/linear.bias.
    """
    layout, found = opened(path)
    flat = Flat(layout)
    shards.copy_into(found, {tensor.name: flat.shaped(tensor.name) for tensor in layout.stored})
    return weights_over(flat)


def tensors_of(path: Path) -> Mapping[str, Tensor]:
    """Describe the model at `path`, without reading its values if the format allows that."""
    return shards.tensors_of(shards.of(components_of(path)))


def require_writable(path: Path, like: Path | None) -> None:
    """Raise if `write` cannot use this path. Call it before computing the model to write."""
    is_folder = not path.suffix or format_of(path, like) == "folder"
    if is_folder and not (like and pretrained.holds_model(like)):
        raise UsageError(
            f"{path} names a folder, and there is no Hugging Face folder to take its config from",
            remedies=["name one with {like}", "write a .safetensors file"],
        )
    if (
        like
        and pretrained.is_index(path)
        and path.name != (own := components_of(like)[0].entry).name
    ):
        raise UsageError(f"the output copies {own}, so it cannot be {path.name}; name its folder")
    if not (path.parent if pretrained.is_index(path) else path).absolute().parent.is_dir():
        raise StorageError(f"cannot write {path}: there is no such folder")


def write(path: Path, weights: Weights, like: Path | None = None, *, narrow: bool = False) -> None:
    """Write the model in the format that `path` names, replacing any model that is there.

    With `narrow`, the output has 16-bit floats wherever `like` has those.
    """
    entries = _entries(weights, tensors_of(like) if like and narrow else {})
    if format_of(path, like) != "folder":
        return formats.write(path, entries, like and files_of(like)[0])
    require_writable(path, like)
    assert like is not None
    shards.write(path.parent if pretrained.is_index(path) else path, entries, Folder.of(like))


def _entries(weights: Weights, like: Mapping[str, Tensor]) -> dict[str, Entry]:
    layout, halves = weights.layout, {}
    for name, theirs in counterparts(layout, like).items():
        if dtypes.is_float(layout[name].dtype) and dtypes.is_half(like[theirs].dtype):
            halves[layout[name].owner] = like[theirs].dtype
    own = {t.name: Entry(weights[t.name], halves.get(t.name, t.dtype)) for t in layout.stored}
    return {name: own[tensor.owner] for name, tensor in layout.items()}
