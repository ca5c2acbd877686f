"""Flatten nested dicts, lists and tuples of arrays to named leaves, and rebuild the nesting."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any, Self

import numpy as np

from secagg._util.binary import Reader, pack, text
from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.weights import dtypes, labels
from secagg.weights.dtypes import Array

# A payload encodes a form as its index here, so only append.
_FORMS = ("array", "number", "none", "dict", "list", "tuple")
_DEEPEST = 64


def _is_numbers(value: Any, depth: int = 0) -> bool:
    """Return whether this is a number or nested lists of numbers, which make one tensor."""
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return bool(value) and all(_is_numbers(item, depth + 1) for item in value)
    return isinstance(value, Number | np.generic)


def children(value: Any) -> list[tuple[Any, Any]] | None:
    """Return a branch's keys and values, or None for a leaf."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple) and not _is_numbers(value):
        return list(enumerate(value))
    return [] if value is None else None


def _has_labels(value: Any, depth: int = 0) -> bool:
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return any(_has_labels(x, depth + 1) for x in value if not _is_plain_number(x))
    return not labels.are_alike(labels.labels_of(value), ())


def _is_no_tensor(value: Any) -> bool:
    """Return whether a branch cannot be one tensor. A list of equal-shaped arrays can be."""
    if not isinstance(value, list | tuple) or _has_labels(value):
        return True
    try:
        dtypes.as_array("", value)
    except UsageError:
        return True
    return False


def is_nested(values: Any) -> bool:
    """Return whether this is deeper than one tensor, or one mapping or list of tensors."""
    if not (entries := children(values)):
        return False
    if not isinstance(values, Mapping) and any(_is_plain_number(value) for _, value in entries):
        return _is_no_tensor(values)
    return any(children(value) is not None and _is_no_tensor(value) for _, value in entries)


def _is_plain_number(value: Any) -> bool:
    return type(value) in (int, float, bool)


def leaves(values: Any, prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its name, which is the keys that lead to it, joined by dots."""
    if depth == _DEEPEST:
        raise UsageError(f"the model is nested more than {_DEEPEST} deep, or holds itself")
    for key, value in children(values) or ():
        if children(value) is None:
            yield f"{prefix}{key}", value
        else:
            yield from leaves(value, f"{prefix}{key}.", depth + 1)


def by_name(option: str, entries: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    """Flatten an option that is given by tensor name, since TOML nests a name with dots."""
    named: dict[Any, Any] = {}
    for key, value in entries:
        for name, leaf in (
            leaves(value, f"{key}.") if isinstance(value, Mapping) else [(key, value)]
        ):
            if name in named:
                raise UsageError(f"{option} names {shown(name)} twice; keep one", option=option)
            named[name] = leaf
    return named


@dataclass(frozen=True)
class Tree:
    """The nesting of a model. It identifies the leaves by their order, and not by name."""

    form: str
    branches: tuple[tuple[str | int, Self], ...] = ()

    @classmethod
    def of(cls, value: Any) -> Self:
        if (entries := children(value)) is None:
            return cls("number" if _is_plain_number(value) else "array")
        for key, _ in entries:
            if not (isinstance(key, str) or (type(key) is int and abs(key) < 2**63)):
                raise UsageError(f"a nested model's keys must be strings or integers, not {key!r}")
        forms = (Mapping, "dict"), (list, "list"), (tuple, "tuple")
        form = next((form for kind, form in forms if isinstance(value, kind)), "none")
        return cls(form, tuple((key, cls.of(child)) for key, child in entries))

    def __len__(self) -> int:
        return 1 if self.form in ("array", "number") else sum(len(t) for _, t in self.branches)

    def names(self, prefix: str = "") -> Iterator[str]:
        """Yield the name that `leaves` gives each leaf."""
        for key, tree in self.branches:
            if tree.form in ("array", "number"):
                yield f"{prefix}{key}"
            yield from tree.names(f"{prefix}{key}.")

    def filled(self, arrays: Iterator[Array]) -> Any:
        if self.form in ("array", "number"):
            array = next(arrays)
            return array.item() if self.form == "number" and not array.ndim else array
        if self.form == "dict":
            return {key: tree.filled(arrays) for key, tree in self.branches}
        items = [tree.filled(arrays) for _, tree in self.branches]
        return {"list": items, "tuple": tuple(items), "none": None}[self.form]

    def to_bytes(self) -> bytes:
        chunks = [pack("B", _FORMS.index(self.form))]
        if self.form in ("dict", "list", "tuple"):
            chunks.append(pack("I", len(self.branches)))
        for key, tree in self.branches:
            if self.form == "dict":
                chunks.append(b"\1" + text(key) if isinstance(key, str) else pack("Bq", 0, key))
            chunks.append(tree.to_bytes())
        return b"".join(chunks)

    @classmethod
    def read(cls, reader: Reader, depth: int = 0) -> Self:
        if depth > _DEEPEST:
            raise reader.malformed("it is nested too deeply")
        form, branches = reader.choice(_FORMS), {}
        for index in range(reader.one("I") if form in ("dict", "list", "tuple") else 0):
            key = index if form != "dict" else reader.text() if reader.flag() else reader.one("q")
            if key in branches:
                raise reader.malformed("a key is repeated")
            branches[key] = cls.read(reader, depth + 1)
        return cls(form, tuple(branches.items()))
