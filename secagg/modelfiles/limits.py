"""The limits that keep a small model file from taking a great deal of memory or time."""

import json
import stat
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from secagg._util import files
from secagg.errors import StorageError, UsageError

TEXT_BYTES = 2**26  # twice the largest tokenizer.json in common use
ITEMS = 2**22  # in one JSON document. That tokenizer has under half as many
DEPTH = 32
_ANY_FILE = 2**28  # bytes of tensors that even the smallest file may hold
_INFLATION = 64  # weights hardly compress at all, but masks and ties do


def require_file(path: Path) -> None:
    """Raise unless this is a readable file. A pipe would block, and a device may never end."""
    with files.trying_to(f"read {path}"):
        if not stat.S_ISREG(path.stat().st_mode):
            raise StorageError(f"cannot read {path}: it is not a regular file; copy it to one")
        path.open("rb").close()


def read_small(path: Path) -> bytes:
    """Return the bytes of a config, an index or a tokenizer's file."""
    require_file(path)
    return files.read(path, limit=TEXT_BYTES)


def parsed(data: bytes, what: object) -> Any:
    """Parse JSON. `what` names it in errors."""
    if sum(map(data.count, b",[{")) > ITEMS:
        raise UsageError(f"{what} has more than the limit of {ITEMS:,} items; save the model again")
    with suppress(ValueError, RecursionError):
        level = [document := json.loads(data)]
        for _ in range(DEPTH):
            inner = (each.values() if isinstance(each, dict) else each for each in level)
            branches = (each for each in inner if not isinstance(each, str | int | float | None))
            if not (level := [x for each in branches for x in each if isinstance(x, dict | list)]):
                return document
    raise UsageError(
        f"{what} is not JSON, or is nested more than {DEPTH} deep; save the model again"
    )


def read_json(path: Path) -> Any:
    return parsed(read_small(path), path)


def require_plausible(size: int, *paths: Path) -> None:
    """Raise if `size` bytes of tensors are out of all proportion to the files that claim them."""
    if size > (most := max(_ANY_FILE, _INFLATION * sum(path.stat().st_size for path in paths))):
        raise UsageError(
            f"the contents would take {size:,} bytes, and the limit for files of this size is "
            f"{most:,}; save each tensor in full, without compression"
        )


def members(archive: zipfile.ZipFile, path: Path) -> list[zipfile.ZipInfo]:
    """Return an archive's members, if it is safe to inflate them."""
    found = archive.infolist()
    # Python inflates bzip2 and LZMA without regard to the size that a member states.
    if {member.compress_type for member in found} - {zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED}:
        raise UsageError("the compression is not deflate; save the model without compression")
    require_plausible(sum(member.file_size for member in found), path)
    return found
