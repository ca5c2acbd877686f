"""Files that are written whole or not at all, with errors that name the path."""

import errno
import os
import select
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from secagg.errors import StorageError

if sys.platform != "win32":
    import fcntl

PathLike = str | os.PathLike[str]
SMALL = 2**23  # the most bytes of a key, a certificate or a federation file
PIPE_SECONDS = 5.0  # for a program to open the other end of a named pipe
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY)  # by this file system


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
            _sync(descriptor)
        with suppress(PermissionError):  # a folder may be writable and not readable
            sync_folder(Path(path).parent)
    except OSError as error:
        os.unlink(path)
        raise StorageError(f"cannot write {path}: {error.strerror}") from error


def read(path: PathLike, *, limit: int | None = None) -> bytes:
    """Return the contents of a file or a pipe. Raise if it has more than `limit` bytes, which is
    found by reading, because a device such as /dev/zero states no size."""
    with trying_to(f"read {path}"):
        is_pipe = sys.platform != "win32" and Path(path).is_fifo()
        with open(path, "rb", opener=_open_pipe if is_pipe else None) as file:
            data = file.read(-1 if limit is None else limit + 1)
    if is_pipe and not data:
        raise StorageError(f"cannot read {path}: it is a pipe, and no program writes to it")
    _require_within(path, len(data), limit)
    return data


def _open_pipe(path: str, flags: int) -> int:
    """Open a pipe without waiting for ever for a writer. One that has come may take its time."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    (poll := select.poll()).register(descriptor, select.POLLIN)
    poll.poll(1000 * PIPE_SECONDS)
    os.set_blocking(descriptor, True)
    return descriptor


def _require_within(path: PathLike, size: int, limit: int | None) -> None:
    if limit is not None and size > limit:
        raise StorageError(
            f"cannot read {path}: it is larger than {limit:,} bytes, which is the limit for such "
            "a file; check that it is the right one"
        )


def ordinary_size(path: PathLike, *, limit: int | None = None) -> int:
    """Return the size of a file that a library is to open. Raise for a device or a pipe, on which
    that library could hang, and for more than `limit` bytes."""
    with trying_to(f"read {path}"):
        found = os.stat(path)
    if not stat.S_ISREG(found.st_mode):
        raise StorageError(f"cannot read {path}: it must be a file, not a folder, device or pipe")
    _require_within(path, found.st_size, limit)
    return found.st_size


def require_private(path: PathLike) -> None:
    """Raise if users other than the file's owner have any access to it."""
    if os.name == "posix" and os.stat(path).st_mode & 0o077:
        raise StorageError(
            f"{path} holds a secret key that other users can reach; run: chmod 600 {path}. If its "
            "mount does not allow that, mount it with that mode, or use a key under a passphrase"
        )


@contextmanager
def atomic(path: Path, *, replace: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that appears at `path` complete and synced to disk, or not at all. Without
    `replace`, an existing file is kept and the new one is discarded."""
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")
    try:
        with trying_to(f"write {path}"), nullcontext() if replace else _locked(path.parent):
            with partial.open("xb") as file:
                yield file
                file.flush()
                _sync(file.fileno())
            if replace:
                partial.replace(path)
            elif not path.exists():
                with suppress(FileExistsError):
                    partial.rename(path)
            sync_folder(path.parent)
    finally:
        with suppress(OSError):  # a read-only disk refuses this even if there is no such file
            partial.unlink()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Exclude the other threads and processes that lock this folder. A crash releases the lock.

    A hard link would need no lock, but exFAT and most cloud volumes have none. Windows needs
    neither, because its `rename` never replaces a file.
    """
    if sys.platform == "win32":
        yield
        return
    with open(folder / ".lock", "ab") as lock:  # NFS shares only the locks of writable files
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a child that was forked meanwhile keeps it open


def write_once(path: Path, data: bytes) -> None:
    """Write the file unless it exists. Raise if it has other data, even from a concurrent call."""
    make_folder(path.parent)
    with atomic(path, replace=False) as file:
        file.write(data)
    if read(path) != data:
        raise StorageError(f"another process has just written {path}; try again")


def erase(path: Path) -> None:
    """Overwrite a small file with zeros on the disk, and then delete it."""
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
        file.flush()
        _sync(file.fileno())
    path.unlink()


def temporary_folder() -> str:
    """Return the system's folder for temporary files, which a read-only container lacks."""
    with trying_to("spool", remedies=["name a folder with {spool}", "set TMPDIR to one"]):
        return tempfile.gettempdir()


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
            with _if_supported():  # SMB and some FUSE file systems sync only files
                _sync(descriptor)
        finally:
            os.close(descriptor)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # whose fsync leaves the data in the drive's cache
        with _if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


@contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
