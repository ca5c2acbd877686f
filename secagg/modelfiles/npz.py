"""NumPy's .npz archives. `np.load` would make a copy of each tensor, and `np.savez` cannot save one
that is named 'file' or 'allow_pickle'."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from secagg.modelfiles import limits
from secagg.modelfiles.contents import Contents, Entry, described, slices
from secagg.weights import dtypes
from secagg.weights.dtypes import Array, DType


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], bool, DType]:
    """Return an array's shape, whether it is in Fortran's order, and its dtype."""
    readers = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
    shape, is_fortran, dtype = readers[npy.read_magic(member)](member)
    if dtype.hasobject or min(shape, default=0) < 0:
        raise ValueError
    return shape, is_fortran, dtype


def contents(path: Path) -> Contents:
    tensors, members = {}, {}
    with zipfile.ZipFile(path) as archive:
        for info in limits.members(archive, path):
            name = info.filename.removesuffix(".npy")
            with archive.open(info) as member:
                shape, _, dtype = _header(member)
                tensor = described(name, shape, dtypes.as_array(name, np.empty(0, dtype)).dtype)
                if member.tell() + tensor.size * dtype.itemsize != info.file_size:
                    raise EOFError
            tensors[name], members[name] = tensor, info

    def copy_into(targets: Mapping[str, Array]) -> None:
        with zipfile.ZipFile(path) as archive:
            for name, target in targets.items():
                with archive.open(members[name]) as member:
                    _, is_fortran, dtype = _header(member)
                    values = target.T.flat if is_fortran else target.reshape(-1)
                    for place in slices(target.size):
                        count = place.stop - place.start
                        data = member.read(count * dtype.itemsize)
                        values[place] = np.frombuffer(data, dtype, count)

    return Contents(tensors, copy_into)


def write(file: BinaryIO, entries: Mapping[str, Entry]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, entry in entries.items():
            header = {"descr": entry.dtype.str, "fortran_order": False, "shape": entry.values.shape}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header)
                member.writelines(piece.view(np.uint8).data for piece in entry.pieces(name))
