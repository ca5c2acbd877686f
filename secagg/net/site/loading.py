"""Load a round's model into whatever a site trains, and take the update out of it again."""

from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping, MutableSequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from secagg._util.extras import is_instance
from secagg.errors import UsageError
from secagg.weights import Layout, Weights, dtypes, parts, spare, tree
from secagg.weights.names import counterparts, require_no_odd_names

if TYPE_CHECKING:
    from secagg.torch.frozen import FrozenBase


def _is_module(model: object) -> bool:
    return is_instance(model, "torch.nn", "Module")


def _require_one_process(model: Any) -> None:
    is_dict = not _is_module(model) and not isinstance(model, Weights)
    values = [slot.value for slot in parts.slots(model, ()).values()] if is_dict else []
    if _is_module(model) or any(map(dtypes.is_sharded, values)):
        from secagg.torch.sharding import require_one_process

        require_one_process(values or model)


def update_of(
    model: Any,
    layout: Layout,
    *,
    reference: Mapping[str, Any] | None = None,
    is_private: bool = False,
) -> Any:
    """Return the part of the site's model that the federation's layout names, as a `Part`.

    `reference` is the round's model. It supplies the untrained tensors that the site's lacks.
    """
    _require_one_process(model)
    if _is_module(model):
        from secagg.torch.matching import select
        from secagg.torch.saved import ignored

        module, model = model, select(model, layout)
        if reference is not None:
            unused = ignored(module, layout.keys() - model.keys(), "unexpected")
            model |= {name: reference[name] for name in unused}
    elif isinstance(model, dict) and any(map(dtypes.is_sharded, model.values())):
        from secagg.torch.sharding import gathered

        model = gathered(model)
    return parts.part_of(model, layout, reference=reference, spoils=is_private)


def _narrow(new: dtypes.Array, old: Any) -> dtypes.DType:
    """Return the dtype of `new`, or that of the entry that it replaces if that has 16 bits."""
    own = getattr(old, "dtype", None)
    is_half = isinstance(own, np.dtype) and own.name in dtypes.NAMES[:2]
    return np.dtype(own if is_half and new.dtype.kind == "f" else new.dtype)


def _suits(array: dtypes.Array, new: dtypes.Array) -> bool:
    """Return whether the site's array can take the new values in place."""
    floats = array.dtype.name in dtypes.NAMES[:4] and dtypes.is_float(new.dtype)
    is_like = array.shape == new.shape and (floats or array.dtype == new.dtype)
    return is_like and array.flags.writeable


def _pairs(weights: Mapping[str, Any], found: Collection[str], model: Weights) -> dict[str, str]:
    """Map the federation's names to the site's, which may lack only ties and untrained tensors."""
    pairs = counterparts(weights, found)
    missing = weights.keys() - pairs.keys()
    if pairs and missing and weights.keys() == model.keys():
        missing = spare.essential(model, pairs)
    extra = set(found) - set(pairs.values()) if missing else set()
    require_no_odd_names(missing, extra, "the model", parts.SAME_AS_FIRST)
    return pairs


def _overwrite(own: Weights, new: Weights) -> None:
    """Load into the site's `Weights`. If they have a tie that `new` has twice, use the first."""
    pairs = _pairs(new, own, new)
    names = {own.layout[theirs].owner: name for name, theirs in reversed(pairs.items())}
    has_labels = any(tensor.labels for tensor in own.layout.values())
    if has_labels or not all(_suits(own[owner], new[name]) for owner, name in names.items()):
        own.binary_op(parts.narrowed(new, own.layout), lambda _, values: values, inplace=True)
        return
    for owner, name in names.items():
        dtypes.require_fit(name, new[name], own.layout[owner].dtype)
    for owner, name in names.items():
        dtypes.cast_into(name, new[name], own[owner])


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

    def __init__(self, model: Any, local: Iterable[str] = ()) -> None:
        """`local` names the frozen layers that this site need not share with the others."""
        if not (model is None or _is_module(model) or isinstance(model, Mapping | list | tuple)):
            raise UsageError(
                "the model must be a torch module, Weights, or a dict or a list of arrays"
            )
        _require_one_process(model)
        self._model, self._local = model, local
        # Only these arrays are written to. One that the site adds later may have other uses.
        held = () if isinstance(model, Weights) else parts.slots(model, ()).values()
        self._arrays = {id(s.value): s.value for s in held if isinstance(s.value, np.ndarray)}

    @cached_property
    def _base(self) -> "FrozenBase":
        from secagg.torch.frozen import FrozenBase

        return FrozenBase(self._local)

    def load(self, weights: Weights) -> None:
        if _is_module(model := self._model):
            from secagg.torch.adapters import load_part

            load_part(model, weights)
            self._base.marked(model)  # a mistake in `local` shows before the site has trained
        elif isinstance(model, Weights):
            _overwrite(model, weights)
        elif model is not None:
            self._fill(weights)

    def fingerprints(self, submitted: Any, update: Any) -> dict[str, str]:
        """Return those of the frozen tensors outside the update, if the site has a module."""
        if not _is_module(module := submitted if _is_module(submitted) else self._model):
            return {}
        sent = update.own.values() if isinstance(update, parts.Part) else ()
        return self._base.fingerprints(module, sent)

    def _fill(self, model: Weights) -> None:
        found = parts.slots(self._model, model)
        weights = dict(x for n, values in model.items() for x in _rows(n, values, found.get(n)))
        found = parts.slots(self._model, weights)
        pairs = counterparts(weights, found)
        has_tensors = any(dtypes.is_tensor(slot.value) for slot in found.values())
        # A dict of arrays gains the entries that it lacks. Any other model must have them all.
        if not (gains := isinstance(self._model, MutableMapping) and not has_tensors):
            pairs = _pairs(weights, found, model)
        slots = {name: found[own] for name, own in pairs.items()}
        tensors = {name: s.value for name, s in slots.items() if dtypes.is_tensor(s.value)}
        arrays = self._writable(slots, weights)
        for name, array in arrays.items():
            dtypes.require_fit(name, weights[name], array.dtype)
        rest = {name: s for name, s in slots.items() if name not in tensors and name not in arrays}
        for name, slot in rest.items():
            dtypes.require_fit(name, weights[name], _narrow(weights[name], slot.value))
            if not isinstance(slot.container, MutableMapping | MutableSequence):
                kind = type(slot.container).__name__
                raise UsageError(
                    f"{name!r} is in a {kind}, which cannot change; use a dict or list"
                )
        if tensors:
            from secagg.torch.writing import write

            write(tensors, lambda: ((name, weights[name]) for name in tensors), has_noisy_ties=True)
        for name, array in arrays.items():
            dtypes.cast_into(name, weights[name], array)
        new = [name for name in weights if name not in slots] if gains else []
        del found, slots  # so that each entry is freed as it is replaced
        for name in list(rest):
            (container, key, old), values = rest.pop(name), weights[name]
            if type(old) in (int, float) and not values.ndim:
                container[key] = values.item()
            else:
                dtypes.cast_into(
                    name, values, array := np.empty(values.shape, _narrow(values, old))
                )
                container[key] = array
        for name in new:
            self._model[name] = np.array(weights[name])

    def _writable(
        self, slots: dict[str, parts.Slot], weights: Mapping[str, dtypes.Array]
    ) -> dict[str, dtypes.Array]:
        """Return the site's arrays that can hold the new values and overlap with no other."""
        arrays = {name: s.value for name, s in slots.items() if id(s.value) in self._arrays}
        spans = sorted((*np.lib.array_utils.byte_bounds(a), n) for n, a in arrays.items() if a.size)
        shared, end, last = set[str](), 0, ""
        for start, stop, name in spans:
            if start < end and np.shares_memory(arrays[last], arrays[name]):
                shared |= {last, name}
            end, last = max((end, last), (stop, name))
        return {n: a for n, a in arrays.items() if n not in shared and _suits(a, weights[n])}
