"""A federation's model as a part of what a site holds."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from secagg.errors import RangeError
from secagg.weights import dtypes, tree
from secagg.weights.labels import labels_of
from secagg.weights.layout import Layout
from secagg.weights.names import matched
from secagg.weights.weights import Weights, flat_of, weights_over

_DEEPEST = 16


class Slot(NamedTuple):
    """Where a tensor is held."""

    container: Any
    key: Any
    value: Any


def slots(model: Any, names: Collection[str]) -> dict[str, Slot]:
    """Every leaf of nested dicts and lists, by name. What has one of `names` is a leaf."""

    def walk(branch: Any, entries: Any, prefix: str, depth: int) -> Iterator[tuple[str, Slot]]:
        for key, value in entries:
            name = f"{prefix}{key}"
            if name in names or depth == _DEEPEST or (inner := tree.children(value)) is None:
                yield name, Slot(branch, key, value)
            else:
                yield from walk(value, inner, f"{name}.", depth + 1)

    return dict(walk(model, tree.children(model) or (), "", 0))


def part_of(model: Any, layout: Layout, *, widens: bool = False, spoils: bool = False) -> Any:
    """The tensors of `layout` in a mapping that may have more, and floats of another width.

    `widens` is for a sum's layout, which takes integers of any width too. `spoils` is for a private
    round, in which no value may cause an error: a tensor that does not fit becomes one that the
    round replaces.
    """
    if not isinstance(model, Mapping) and not tree.children(model):
        return model
    if isinstance(model, Weights):  # whose arrays do not show their labels
        model = weights_over(flat_of(model, "the update").aligned(layout, "the update"))
    found = slots(model, layout)
    pairs = matched(layout, found, "the update", whole=not isinstance(model, Mapping))
    return {
        name: _as(name, found[own].value, layout[name].dtype, widens, spoils)
        for name, own in pairs.items()
    }


def _as(name: str, value: Any, dtype: dtypes.DType, widens: bool, spoils: bool) -> Any:
    array = dtypes.as_array(name, value)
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
