"""Pick a federation's model out of a site's own, which may have more tensors."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from secagg.errors import RangeError
from secagg.weights import dtypes, tree
from secagg.weights.flat import Flat
from secagg.weights.labels import labels_of
from secagg.weights.layout import Layout, Tensor
from secagg.weights.names import counterparts, matched
from secagg.weights.weights import Weights, flat_of, weights_over

_DEEPEST = 16


class Slot(NamedTuple):
    """A tensor's place in a nested model: `container[key]` is `value`."""

    container: Any
    key: Any
    value: Any


class Part(dict[str, Any]):
    """Tensors by name. `trained_as` has the dtype that each had before any cast."""

    def __init__(self) -> None:
        self.trained_as: dict[str, dtypes.DType] = {}


def slots(model: Any, names: Collection[str]) -> dict[str, Slot]:
    """Return each leaf of nested dicts and lists by name. Anything in `names` is a leaf."""

    def walk(branch: Any, entries: Any, prefix: str, depth: int) -> Iterator[tuple[str, Slot]]:
        for key, value in entries:
            name = f"{prefix}{key}"
            if name in names or depth == _DEEPEST or (inner := tree.children(value)) is None:
                yield name, Slot(branch, key, value)
            else:
                yield from walk(value, inner, f"{name}.", depth + 1)

    return dict(walk(model, tree.children(model) or (), "", 0))


def part_of(model: Any, layout: Layout, *, widens: bool = False, spoils: bool = False) -> Any:
    """Return the tensors of `model` that `layout` names, with floats cast to its dtypes.

    `widens` is for a sum, and also casts integers of any width. `spoils` is for a private round,
    where no value may cause an error. A tensor that does not fit its dtype is then filled with an
    out-of-range value, which the round replaces.
    """
    if not isinstance(model, Mapping) and not tree.children(model):
        return model
    if isinstance(model, Weights):  # its labels are in its layout, and not on its arrays
        model = weights_over(flat_of(model, "the update").aligned(layout, "the update"))
    found = slots(model, layout)
    pairs = matched(layout, found, "the update", whole=not isinstance(model, Mapping))
    part = Part()
    for name, own in pairs.items():
        array = dtypes.as_array(name, value := found[own].value)
        part[name] = _as(name, value, array, layout[name].dtype, widens, spoils)
        part.trained_as[name] = array.dtype
    return part


def with_dtypes(model: Weights, layout: Layout) -> Weights:
    """Return the model in `layout`, which differs from its own only in dtypes."""
    if layout == model.layout:
        return model
    flat = Flat(layout)
    for tensor in layout.stored:
        flat.shaped(tensor.name)[...] = dtypes.cast(tensor.name, model[tensor.name], tensor.dtype)
    return weights_over(flat)


def narrowed(model: Weights, like: Mapping[str, Tensor]) -> Weights:
    """Return the model with 16-bit floats wherever `like` has those."""
    layout, halves = model.layout, dict[str, dtypes.DType]()
    for name, theirs in counterparts(layout, like).items():
        if dtypes.is_float(layout[name].dtype) and dtypes.is_half(like[theirs].dtype):
            halves[layout[name].owner] = like[theirs].dtype
    tensors = (replace(t, dtype=halves.get(t.owner, t.dtype)) for t in layout.values())
    return with_dtypes(model, layout.with_tensors(tensors))


def _as(
    name: str, value: Any, array: dtypes.Array, dtype: dtypes.DType, widens: bool, spoils: bool
) -> Any:
    is_widened = widens and np.can_cast(array.dtype, dtype, "same_kind")
    is_cast = array.dtype != dtype and (
        is_widened or all(map(dtypes.is_float, (array.dtype, dtype)))
    )
    try:
        return dtypes.cast(name, array, dtype) if is_cast and not labels_of(value) else value
    except RangeError:
        if not spoils:
            raise
        return np.full(array.shape, np.nan if dtypes.is_float(dtype) else 2**62, dtype)
