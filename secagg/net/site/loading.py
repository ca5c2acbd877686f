"""Load a round's model into whatever a site trains, and take the update out of it again."""

from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any

import numpy as np

from secagg._util.extras import is_instance
from secagg.errors import UsageError
from secagg.weights import Layout, Weights, dtypes, parts, tree
from secagg.weights.names import counterparts, matched


def _is_module(model: object) -> bool:
    return is_instance(model, "torch.nn", "Module")


def update_of(
    model: Any, layout: Layout, *, is_summed: bool = False, is_private: bool = False
) -> Any:
    """Return the part of the site's model that the federation's layout names."""
    if _is_module(model):
        from secagg.torch.state import require_shaped, select

        model = require_shaped(select(model, layout))
    return parts.part_of(model, layout, widens=is_summed, spoils=is_private)


def _as_narrow(name: str, new: dtypes.Array, old: Any) -> dtypes.Array:
    """Return a copy of `new`, in the dtype of the entry that it replaces if that has 16 bits."""
    own = getattr(old, "dtype", None)
    is_half = isinstance(own, np.dtype) and own.name in dtypes.NAMES[:2]
    return np.array(dtypes.cast(name, new, old.dtype) if is_half and new.dtype.kind == "f" else new)


def _rows(name: str, values: Any, slot: parts.Slot | None) -> Iterator[tuple[str, dtypes.Array]]:
    """Split a tensor into its rows, if the site keeps it as a list of arrays of one shape."""
    entries = tree.children(slot.value) if slot and isinstance(slot.value, list | tuple) else None
    if not slot or not entries or values.shape[:1] != (len(entries),):
        yield name, values
        return
    for index, item in entries:
        yield from _rows(f"{name}.{index}", values[index, ...], parts.Slot(slot.value, index, item))


class Loader:
    """Loads weights into a site's tensors in place, because a learner may hold on to those."""

    def __init__(self, model: Any) -> None:
        if not (model is None or _is_module(model) or isinstance(model, Mapping | list | tuple)):
            raise UsageError(
                "the model must be a torch module, Weights, or a dict or a list of arrays"
            )
        self._model = model
        # Only these arrays are written to. One that the site adds later may have other uses.
        held = () if isinstance(model, Weights) else parts.slots(model, ()).values()
        self._arrays = {id(s.value): s.value for s in held if isinstance(s.value, np.ndarray)}

    def load(self, weights: Weights) -> None:
        if _is_module(model := self._model):
            from secagg.torch.adapters import load_part
            from secagg.torch.state import select

            load_part(select(model, weights), weights)
        elif isinstance(model, Weights):
            narrow = parts.narrowed(weights, model.layout)
            model.binary_op(narrow, lambda _, new: new, inplace=True)
        elif model is not None:
            self._fill(weights)

    def _fill(self, model: Weights) -> None:
        found = parts.slots(self._model, model)
        weights = dict(x for n, values in model.items() for x in _rows(n, values, found.get(n)))
        found = parts.slots(self._model, weights)
        pairs = counterparts(weights, found)
        has_tensors = any(dtypes.is_tensor(slot.value) for slot in found.values())
        # A dict of arrays gains the entries that it lacks. Any other model must have them all.
        if not isinstance(self._model, MutableMapping) or has_tensors:
            pairs = matched(weights, found, "the model", whole=False)
        slots = {name: found[own] for name, own in pairs.items()}
        tensors = {name: s.value for name, s in slots.items() if dtypes.is_tensor(s.value)}
        arrays = self._writable(slots, weights)
        values = {name: dtypes.cast(name, weights[name], a.dtype) for name, a in arrays.items()}
        rest = {name: s for name, s in slots.items() if name not in tensors and name not in arrays}
        for name, slot in rest.items():
            if not isinstance(slot.container, MutableMapping | MutableSequence):
                kind = type(slot.container).__name__
                raise UsageError(
                    f"{name!r} is in a {kind}, which cannot change; use a dict or list"
                )
        if tensors:
            from secagg.torch.adapters import load_part

            load_part(tensors, weights)
        for name, array in arrays.items():
            array[...] = values[name]
        for name, (container, key, old) in rest.items():
            is_number = type(old) in (int, float) and not weights[name].ndim
            container[key] = (
                weights[name].item() if is_number else _as_narrow(name, weights[name], old)
            )
        for name in weights:
            if name not in slots:
                self._model[name] = np.array(weights[name])

    def _writable(
        self, slots: dict[str, parts.Slot], weights: Mapping[str, dtypes.Array]
    ) -> dict[str, dtypes.Array]:
        """Return the site's arrays that can hold the new values and overlap with no other."""

        def suits(array: dtypes.Array, new: dtypes.Array) -> bool:
            floats = array.dtype.name in dtypes.NAMES[:4] and dtypes.is_float(new.dtype)
            is_like = array.shape == new.shape and (floats or array.dtype == new.dtype)
            return is_like and array.flags.writeable

        arrays = {name: s.value for name, s in slots.items() if id(s.value) in self._arrays}
        spans = sorted((*np.lib.array_utils.byte_bounds(a), n) for n, a in arrays.items() if a.size)
        shared, end, last = set[str](), 0, ""
        for start, stop, name in spans:
            if start < end and np.shares_memory(arrays[last], arrays[name]):
                shared |= {last, name}
            end, last = max((end, last), (stop, name))
        return {n: a for n, a in arrays.items() if n not in shared and suits(a, weights[n])}
