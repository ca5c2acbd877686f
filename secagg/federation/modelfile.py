"""Model files: safetensors, .npz and torch checkpoints. Reading one executes no code."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from secagg._util import extras, files
from secagg.errors import MessageError, SecAggError, StorageError, UsageError
from secagg.weights import Weights, dtypes

_TORCH = (".pt", ".pth", ".bin", ".ckpt", ".tar")
_NESTS = ("state_dict", "model_state_dict", "model", "module", "net")
_CODES = "F16 BF16 F32 F64 BOOL I8 I16 I32 I64 U8 U16 U32 U64"
_SAFETENSORS = dict(zip(_CODES.split(), dtypes.NAMES, strict=True))


def format_of(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _TORCH:
        extras.require("torch", "torch")
        return "torch"
    if suffix not in (".safetensors", ".npz"):
        raise UsageError(f"{path} has no known format; use .safetensors, .npz, {', '.join(_TORCH)}")
    return suffix[1:]


def _read(path: Path, kind: str) -> Any:
    if kind == "npz":
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    if kind == "safetensors":
        from safetensors import deserialize

        entries: Any = sorted(deserialize(path.read_bytes()))
        arrays = {}
        for name, entry in entries:
            dtype = dtypes.named(_SAFETENSORS[entry["dtype"]])
            arrays[name] = np.frombuffer(entry["data"], dtype).reshape(entry["shape"])
        return arrays
    import torch

    state = torch.load(path, map_location="cpu", weights_only=True)
    while isinstance(state, Mapping):
        nested = [state[key] for key in _NESTS if isinstance(state.get(key), Mapping)]
        if not nested:
            return state
        state = nested[0]
    raise UsageError("it holds no state_dict")


def read(path: Path) -> Weights:
    kind = format_of(path)
    try:
        with path.open("rb"):
            pass
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error
    try:
        state = _read(path, kind)
        # What DataParallel and torch.compile put in front of every name.
        for prefix in ("module.", "_orig_mod.", "module."):
            if all(str(name).startswith(prefix) for name in state):
                state = {name.removeprefix(prefix): value for name, value in state.items()}
        return Weights(state)
    except SecAggError as error:
        raise UsageError(f"in {path}, {error}", tensor=error.tensor) from None
    except Exception as error:  # each library has errors of its own, and may quote the file
        raise MessageError(
            "malformed",
            f"{path} is damaged, or holds more than tensors ({type(error).__name__}); save a bare "
            f"state_dict in the {kind} format",
        ) from None


def write(path: Path, weights: Weights) -> None:
    kind, arrays = format_of(path), dict(weights)
    if kind == "npz" and any(array.dtype.name == "bfloat16" for array in arrays.values()):
        raise UsageError(f"{path} cannot hold bfloat16; write .safetensors or .pt")
    with files.atomic(path) as file:
        if kind == "npz":
            _write_npz(file, arrays)
        elif kind == "safetensors":
            from safetensors.numpy import save

            file.write(save(arrays))
        else:
            import torch

            from secagg.torch.adapters import as_tensor

            own = {t.name: as_tensor(arrays[t.name].copy()) for t in weights.layout.stored}
            torch.save({name: own[t.owner] for name, t in weights.layout.items()}, file)


def _write_npz(file: BinaryIO, arrays: Mapping[str, dtypes.Array]) -> None:
    """np.savez would take a tensor named 'file' or 'allow_pickle' for its own argument."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
