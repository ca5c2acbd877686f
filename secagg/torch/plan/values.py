"""Convert nested Python values to JSON and back.

A number, string, boolean, None or list stands for itself. Anything else is an object with one key:
{"ref": n} for the plan's value number n, or "tuple", "dict", "float", "dtype" or "format".
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from secagg.errors import UsageError
from secagg.torch import state
from secagg.weights import dtypes

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in dtypes.NAMES}
_NAMED: dict[str, dict[str, Any]] = {
    "dtype": DTYPES,
    "format": {
        name: getattr(torch, name)
        for name in ("contiguous_format", "preserve_format", "channels_last")
    },
    "float": {"inf": math.inf, "-inf": -math.inf, "nan": math.nan},
}
MAX_DEPTH = 16


def short(constant: object) -> str:
    return str(constant).removeprefix("torch.")


def encode(value: Any, number: Callable[[Any], int | None], depth: int = 0) -> Any:
    """Return `value` as JSON. `number` gives the number of a plan's value, or None for others."""
    if depth > MAX_DEPTH:
        raise UsageError(f"a plan's values nest at most {MAX_DEPTH} deep; flatten them")
    if (place := number(value)) is not None:
        return {"ref": place}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        items = [encode(item, number, depth + 1) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping) and all(type(key) in (str, int) for key in value):
        return {"dict": [[key, encode(item, number, depth + 1)] for key, item in value.items()]}
    for tag in ("dtype", "format"):
        if isinstance(value, torch.dtype | torch.memory_format) and short(value) in _NAMED[tag]:
            return {tag: short(value)}
    raise UsageError(
        f"a plan cannot hold a {type(value).__name__}; use tensors, numbers and strings, in "
        "lists, tuples and dicts with string or integer keys"
    )


def decode(tree: Any, value: Callable[[int], Any]) -> Any:
    """Invert `encode`, for a tree that `references` has accepted."""
    if isinstance(tree, list):
        return [decode(item, value) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((tag, body),) = tree.items()
    if tag == "ref":
        return value(body)
    if tag == "tuple":
        return tuple(decode(body, value))
    if tag == "dict":
        return {key: decode(item, value) for key, item in body}
    return _NAMED[tag][body]


def references(tree: Any, depth: int = 0) -> Iterator[int]:
    """Yield the numbers that a tree refers to, in order. Raise ValueError if it is malformed."""
    children: list[Any] = []
    if isinstance(tree, list):
        children = tree
    elif isinstance(tree, dict):
        match list(tree.items()):
            case [("ref", int(place))] if type(place) is int and place >= 0:
                yield place
            case [("tuple", list(items))]:
                children = items
            case [("dict", list(pairs))] if _are_pairs(pairs):
                children = [item for _, item in pairs]
            case [(tag, str(name))] if name in _NAMED.get(tag, ()):
                pass
            case _:
                raise ValueError("a value has an unknown form")
    elif type(tree) is int and not -(2**63) <= tree < 2**63:
        raise ValueError("an integer is beyond 64 bits")
    if children and depth >= MAX_DEPTH:
        raise ValueError("values nest too deeply")
    for child in children:
        yield from references(child, depth + 1)


def _are_pairs(pairs: list[Any]) -> bool:
    sound = all(type(p) is list and len(p) == 2 and type(p[0]) in (str, int) for p in pairs)
    return sound and len({key for key, _ in pairs}) == len(pairs)


def is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor | np.ndarray)


def as_tensor(name: str, value: Any) -> torch.Tensor:
    """Return a contiguous copy on the CPU. A traced `view` relies on contiguous strides."""
    return state.as_tensor(np.array(dtypes.as_array(name, value), order="C"))
