"""Files that are written whole or not at all, with errors that name the path."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from secagg.errors import StorageError

PathLike = str | os.PathLike[str]


@contextmanager
def trying_to(action: str, ending: str = "", remedies: Iterable[str] = ()) -> Iterator[None]:
    """Turn an `OSError` in the block into a `StorageError`: "cannot {action}: {why}{ending}"."""
    try:
        yield
    except OSError as error:
        cause = f"cannot {action}: {error.strerror}{ending}"
        raise StorageError(cause, remedies=remedies) from error


def create(path: PathLike, data: bytes, *, private: bool) -> None:
    """Create a new file. It may hold a key, so this never overwrites or uses a temporary file."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
    try:
        descriptor = os.open(path, flags, 0o600 if private else 0o644)
    except FileExistsError:
        raise StorageError(f"{path} exists; delete it first, or choose another name") from None
    except OSError as error:
        raise StorageError(f"cannot create {path}: {error.strerror}") from error
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
    except OSError as error:
        os.unlink(path)
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def read(path: PathLike, *, limit: int | None = None) -> bytes:
    """Return the contents of a file or a pipe. Raise if it has more than `limit` bytes, which is
    found by reading, because a device such as /dev/zero states no size."""
    with trying_to(f"read {path}"), open(path, "rb") as file:
        data = file.read(-1 if limit is None else limit + 1)
    if limit is not None and len(data) > limit:
        raise StorageError(
            f"cannot read {path}: it is larger than {limit:,} bytes, which is the limit for such "
            "a file; check that it is the right one"
        )
    return data


def require_private(path: PathLike) -> None:
    """Raise if users other than the file's owner have any access to it."""
    if os.name == "posix" and os.stat(path).st_mode & 0o077:
        raise StorageError(
            f"{path} holds a secret key that other users can reach; run: chmod 600 {path}"
        )


@contextmanager
def atomic(path: Path, *, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that appears at `path` complete and synced to disk, or not at all. Without
    `replace`, an existing file is kept and the new one is discarded."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            partial.replace(path)
        else:
            with suppress(FileExistsError):
                os.link(partial, path)
        sync_folder(path.parent)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror}") from error
    finally:
        if partial.parent.is_dir():
            partial.unlink(missing_ok=True)


def write_once(path: Path, data: bytes) -> None:
    """Write the file unless it exists. Raise if it has other data, even from a concurrent call."""
    make_folder(path.parent)
    with atomic(path, replace=False) as file:
        file.write(data)
    if read(path) != data:
        raise StorageError(f"another process has just written {path}; try again")


def make_folder(folder: Path) -> None:
    """Create a folder that only its owner can use, and sync it so that it survives a power cut."""
    if not folder.is_dir():
        make_folder(folder.parent)
        with trying_to(f"keep state in {folder}", remedies=["choose another folder with {state}"]):
            folder.mkdir(0o700, exist_ok=True)
            sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
