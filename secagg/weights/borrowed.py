"""`Borrowed`: a model's values, read where their owner keeps them, to save the memory of a copy."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from secagg.weights.dtypes import Array, DType
from secagg.weights.flat import Flat, described, places_of
from secagg.weights.layout import Layout
from secagg.weights.parts import Part
from secagg.weights.weights import Weights, weights_over


class Borrowed(Flat):
    """An array may have a narrower dtype than the layout's, if that holds its values exactly."""

    def __init__(self, layout: Layout, arrays: Mapping[str, Array]) -> None:
        self.layout, self.working = layout, False
        self._places, _ = places_of(layout, working=False)
        self._arrays = {tensor.name: arrays[tensor.name].reshape(-1) for tensor in layout.stored}

    def __getitem__(self, name: str) -> Array:
        return self._arrays[self.layout[name].owner]

    @cached_property
    def buffer(self) -> Array:  # type: ignore[override]
        """A copy of the values, for the rare work that needs them in one piece."""
        flat = Flat(self.layout)
        for tensor, values in flat:
            values[:] = self[tensor.name]
        return flat.buffer


def borrowed(values: Any) -> Weights:
    """Return `Weights` that read these tensors, which must not change while those are in use."""
    if isinstance(values, Weights):
        return values
    widened: dict[str, DType] = {}
    if isinstance(values, Part):
        widened = values.widened
        values = {name: (values.own if name in widened else values)[name] for name in values}
    layout, arrays = described(values)
    tensors = (replace(t, dtype=widened.get(t.owner, t.dtype)) for t in layout.values())
    return weights_over(Borrowed(layout.with_tensors(tensors), arrays))
