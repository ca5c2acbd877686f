"""The safetensors format.

The library checks a file. The values are read and written here, because the library maps the file
or copies each tensor, and either doubles the resident memory.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from secagg.errors import UsageError
from secagg.modelfiles import limits
from secagg.modelfiles.contents import Contents, Entry, described
from secagg.weights import dtypes
from secagg.weights.dtypes import Array

_LISTED = "F16 BF16 F32 F64 BOOL I8 I16 I32 I64 U8 U16 U32 U64"
_CODES = dict(zip(dtypes.NAMES, _LISTED.split(), strict=True))
_DTYPES = {code: name for name, code in _CODES.items()}
_METADATA = "__metadata__"


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """Return the file's header, and the place where its values begin."""
    from safetensors import safe_open

    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        if size > path.stat().st_size:
            raise EOFError
        if size > limits.TEXT_BYTES:
            raise UsageError(
                f"the header is larger than the limit of {limits.TEXT_BYTES:,} bytes; save the "
                "model with less metadata"
            )
        header = limits.parsed(file.read(size), "the header")
    with safe_open(path, "np"):  # raises unless the tensors fill the rest of the file exactly
        return header, 8 + size


def metadata_of(path: Path) -> dict[str, str]:
    return dict(_header(path)[0].get(_METADATA) or {})


def contents(path: Path) -> Contents:
    header, start = _header(path)
    tensors = {}
    for name in sorted(header.keys() - {_METADATA}):
        if (code := header[name]["dtype"]) not in _DTYPES:
            raise UsageError(
                f"tensor {name!r} is {code.replace('F8_', 'float8_').lower()} ({code}), which "
                "cannot be averaged; save it as bfloat16 or float32, with any scale applied",
                tensor=name,
            )
        tensors[name] = described(name, tuple(header[name]["shape"]), dtypes.named(_DTYPES[code]))

    def copy_into(targets: Mapping[str, Array]) -> None:
        with path.open("rb") as file:
            for name, target in targets.items():
                file.seek(start + header[name]["data_offsets"][0])
                if file.readinto(target.reshape(-1).view(np.uint8).data) != target.nbytes:
                    raise EOFError

    return Contents(tensors, copy_into)


def write(file: BinaryIO, entries: Mapping[str, Entry], metadata: Mapping[str, str]) -> None:
    if _METADATA in entries:
        raise UsageError(f"safetensors has no room for a tensor named {_METADATA}; write .npz")
    # Some releases of transformers refuse a file that states no format.
    header: dict[str, Any] = {_METADATA: {"format": "pt", **metadata}}
    # Wider dtypes come first, so that every tensor is aligned.
    names, end = sorted(entries, key=lambda name: (-entries[name].dtype.itemsize, name)), 0
    for name in names:
        entry = entries[name]
        start, end = end, end + entry.nbytes
        code = _CODES[entry.dtype.name]
        header[name] = {"dtype": code, "shape": entry.values.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.writelines(piece.view(np.uint8).data for piece in entries[name].pieces(name))
