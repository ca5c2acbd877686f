"""Compile kernels with Numba, and cache their machine code for the next process.

Numba's own cache checks only the file that defines a kernel, and it survives a pip upgrade. But a
kernel inlines code and constants from other files, and an outdated sampler must never run. So the
cache files here are named after a digest of this whole package's source, and carry a checksum.
"""

import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from importlib import resources
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from numba.core import caching, serialize

from secagg._util import files
from secagg.errors import StorageError

F = TypeVar("F", bound=Callable[..., Any])

_PACKAGE = __name__.rpartition(".")[0]


def _tag(value: object) -> str:
    return sha256(repr(value).encode()).hexdigest()[:24]


def _read_source() -> dict[str, bytes]:
    folder = resources.files(_PACKAGE)
    names = sorted(item.name for item in folder.iterdir() if re.fullmatch(r"\w+\.py", item.name))
    return {name: sha256((folder / name).read_bytes()).digest() for name in names}


class _Source:
    """The digests of the package's files at import. A frozen application has no such files."""

    def __init__(self) -> None:
        self._files = _read_source()
        self.tag = _tag((self._files, numba.__version__, llvmlite.__version__))
        self._defined: set[str] = set()

    def holds(self) -> bool:
        """Return whether the files are unchanged. After one edit, the answer stays False."""
        if self._files != _read_source():
            self._files = {}  # a module may have been reloaded, even if the edit is undone
        return bool(self._files)

    def covers(self, function: Callable[..., Any]) -> bool:
        """Return whether a new kernel comes from these files. Only a reload rereads them."""
        name = f"{function.__module__}.{function.__qualname__}"
        if name in self._defined:
            return self.holds()
        self._defined.add(name)
        return bool(self._files)


_SOURCE = _Source()


class _CacheFiles:
    """One kernel's cache files: one for each signature and processor.

    There is no index file, so processes that compile concurrently cannot mix up their entries.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._prefix = f"{name}.{sys.implementation.cache_tag}"

    def _path(self, key: object) -> Path:
        return self._folder / f"{self._prefix}.{_SOURCE.tag}.{_tag(key)}.nbc"

    @staticmethod
    def _checksum(path: Path, code: bytes) -> bytes:
        return sha256(path.name.encode() + code).digest()

    def load(self, key: object) -> Any:
        """Return the cached code. For a missing or damaged file return None, and Numba compiles."""
        path = self._path(key)
        with suppress(OSError):
            data = path.read_bytes()
            checksum, code = data[:32], data[32:]
            if checksum == self._checksum(path, code):
                return pickle.loads(code)  # as trusted as a .pyc file
        return None

    def save(self, key: object, compiled: Any) -> None:
        path, code = self._path(key), serialize.dumps(compiled)
        with files.atomic(path) as file:
            file.write(self._checksum(path, code) + code)
        for other in self._folder.glob(f"{self._prefix}.*.nbc"):
            if _SOURCE.tag not in other.name:
                other.unlink(missing_ok=True)

    def flush(self) -> None:
        for path in self._folder.glob(f"{self._prefix}.*.nbc"):
            path.unlink(missing_ok=True)


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """Numba's cache with our files. Numba still chooses the folder and serialises the code."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        module = function.__module__.removeprefix(f"{_PACKAGE}.")
        self._cache_file = _CacheFiles(Path(self.cache_path), f"{module}.{function.__name__}")

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError, StorageError):  # a full disk only costs the next process some time
            if _SOURCE.holds():
                super().save_overload(signature, compiled)


def _compiled(function: Callable[..., Any], **options: bool) -> Any:
    if function.__module__.rpartition(".")[0] != _PACKAGE:
        raise TypeError(f"move {function.__name__} into {_PACKAGE}, whose source keys the cache")
    return numba.njit(error_model="numpy", **options)(function)


def kernel(function: F) -> F:
    """Compile `function` on first use to run without the GIL, and cache the code if possible."""
    dispatcher = _compiled(function, nogil=True)
    if _SOURCE.covers(function):
        with suppress(RuntimeError):  # Numba raises this if no cache folder is writable
            dispatcher._cache = _Cache(function)
    return cast(F, dispatcher)


def inline(function: F) -> F:
    """Mark a helper that Numba compiles into each kernel that calls it."""
    return cast(F, _compiled(function, forceinline=True, _nrt=False))
