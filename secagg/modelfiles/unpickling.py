"""Load a torch checkpoint without running its code, and within limits."""

import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from secagg.errors import UsageError
from secagg.modelfiles import limits

_SAFE = "2.10"  # older torch can run a file's code in spite of weights_only (CVE-2026-24747)
SETTINGS = ("argparse.Namespace", "types.SimpleNamespace")
_ITEMS = 2**20
_INFLATED_PICKLE = 2**22  # bytes. Each can be an instruction that makes an object
_OLD_PICKLES = 5  # at the start of a file in the format from before torch 1.6


class Inert:
    """A stand-in that does nothing, for a class or a function that the file's pickle names."""

    stands_for = ""
    state: object = None

    def __new__(cls, *args: object) -> Any:
        # Torch's safe unpickler adds items only to a real dict or list.
        if (name := cls.stands_for.lower()).endswith("dict"):
            return OrderedDict()
        return [] if name.endswith(("list", "deque")) else super().__new__(cls)

    def __setstate__(self, state: object) -> None:
        self.state = state


def texts_of(value: object) -> object:
    """Return a pickled NumPy vector of strings as a list, and any other value as it is."""
    if not (isinstance(value, Inert) and value.stands_for.endswith("multiarray._reconstruct")):
        return value
    match value.state:
        case (_, (_,), _, _, list(objects)):
            return objects
        case (_, (int(count),), Inert(state=(_, "<", _, _, _, int(width), *_)), _, bytes(data)):
            if width > 0 and width % 4 == 0 and len(data) == count * width:
                return np.frombuffer(data, f"<U{width // 4}").tolist()
    return value


def _too_nested() -> UsageError:
    return UsageError(
        f"lists, tuples or dicts exceed the limit of {_ITEMS:,} items, or of {limits.DEPTH} "
        "levels; save a state_dict that holds only tensors"
    )


def parts(value: object, *, of_objects: bool = True) -> Iterator[object]:
    """Yield the value and everything in it, up to a limit.

    A pickle can name one list many times, so a kilobyte can stand for 2^40 numbers.
    """
    level, count = [value], 0
    for _ in range(limits.DEPTH):
        inner: list[object] = []
        for each in level:
            yield each
            if isinstance(each, Mapping):
                inner += [*each.keys(), *each.values()]
            elif isinstance(each, list | tuple | set):
                inner += each
            elif isinstance(each, Inert) and of_objects:
                inner.append(each.state)
            if count + len(inner) > _ITEMS:
                raise _too_nested()
        if not inner:
            return
        level, count = inner, count + len(inner)
    raise _too_nested()


def _require_small_tuples(pickle: IO[bytes]) -> None:
    """Raise for tuples that `parts` would refuse, since merely loading one as a key hashes it all.

    This follows the pickle's stack, with each object's number of items and its depth in its place.
    """
    stack, marks, memo = list[tuple[int, int]](), list[int](), dict[object, tuple[int, int]]()
    for code, argument, _ in pickletools.genops(pickle):
        if code.name == "MARK":
            marks.append(len(stack))
        elif code.name.endswith("PUT") or code.name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif code.name.endswith("GET"):
            stack.append(memo[argument])
        else:
            before = code.stack_before
            start = len(stack) - len(before)
            if pickletools.markobject in before:
                start = marks.pop() - before.index(pickletools.markobject)
            held = stack[start:] if "TUPLE" in code.name else []
            size, depth = 1 + sum(n for n, _ in held), 1 + max((d for _, d in held), default=0)
            if size > _ITEMS or depth > limits.DEPTH:
                raise _too_nested()
            stack[start:] = [(size, depth)] * len(code.stack_after)


class Checkpoint:
    """A file that has passed the checks that come before loading it."""

    def __init__(self, path: Path) -> None:
        if torch.__version__ < _SAFE:
            raise UsageError(
                f"torch {torch.__version__} can be made to run a checkpoint's code; upgrade it to "
                f"{_SAFE} or later, or use a .safetensors file"
            )
        self._path, self._names = path, {*SETTINGS}
        self.is_mapped = False  # whether `load` maps the tensors, and does not read them
        with path.open("rb") as file:
            is_archive = file.read(4) == b"PK\3\4"
            file.seek(0)
            for _ in range(0 if is_archive else _OLD_PICKLES):
                _require_small_tuples(file)
        if is_archive:
            self._check_archive()

    def _check_archive(self) -> None:
        with zipfile.ZipFile(self._path) as archive:
            members = limits.members(archive, self._path)
            for member in members:
                if not member.filename.lower().endswith("/data.pkl"):
                    continue
                if member.file_size > max(_INFLATED_PICKLE, member.compress_size):
                    raise UsageError(
                        f"the pickle inflates past the limit of {_INFLATED_PICKLE:,} bytes; save "
                        "the model without compression"
                    )
                with archive.open(member) as pickle:
                    _require_small_tuples(pickle)
        # Torch would map a compressed tensor's bytes as if they were its values.
        self.is_mapped = all(member.compress_type == zipfile.ZIP_STORED for member in members)
        self._names.update(torch.serialization.get_unsafe_globals_in_checkpoint(self._path))

    def load(self) -> Any:
        stand_ins: Any = [(type("Inert", (Inert,), {"stands_for": n}), n) for n in self._names]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(self._path, "cpu", weights_only=True, mmap=self.is_mapped)
