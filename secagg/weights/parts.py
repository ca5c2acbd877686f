"""Pick a federation's model out of a site's own, which may have more tensors."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from secagg.errors import RangeError
from secagg.weights import dtypes, spare, tree
from secagg.weights.dtypes import DType
from secagg.weights.flat import Flat
from secagg.weights.labels import labels_of
from secagg.weights.layout import Layout, Tensor
from secagg.weights.names import counterparts, require_no_odd_names
from secagg.weights.weights import Weights, flat_of, weights_over

_DEEPEST = 16
SAME_AS_FIRST = "train the model that the federation started from, or start it from this site's"


class Slot(NamedTuple):
    """A tensor's place in a nested model: `container[key]` is `value`."""

    container: Any
    key: Any
    value: Any


class Part(Mapping[str, Any]):
    """A site's tensors under a federation's names. Each is cast only when it is read.

    `own` has the site's tensors themselves, uncast and uncopied, and `trained_as` their dtypes.
    """

    def __init__(self, own: dict[str, Any], layout: Layout, spoils: bool) -> None:
        self.own, self._layout, self._spoils = own, layout, spoils
        self.trained_as = {name: dtypes.dtype_of(name, value) for name, value in own.items()}

    def __getitem__(self, name: str) -> Any:
        value, own, dtype = self.own[name], self.trained_as[name], self._layout[name].dtype
        is_cast = own != dtype and all(map(dtypes.is_float, (own, dtype)))
        if not is_cast or labels_of(value):
            return value
        array = dtypes.as_array(name, value)
        try:
            return dtypes.cast(name, array, dtype)
        except RangeError:
            if not self._spoils:
                raise
            return np.full(array.shape, np.nan, dtype)

    @property
    def widened(self) -> dict[str, DType]:
        """The dtype of each tensor whose cast only widens its floats, and so cannot fail."""
        return {
            name: dtype
            for name, own in self.trained_as.items()
            if dtypes.is_wider(dtype := self._layout[name].dtype, own)
            and not labels_of(self.own[name])
        }

    def __contains__(self, name: object) -> bool:
        return name in self.own

    def __iter__(self) -> Iterator[str]:
        return iter(self.own)

    def __len__(self) -> int:
        return len(self.own)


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


def part_of(
    model: Any,
    layout: Layout,
    *,
    reference: Mapping[str, Any] | None = None,
    spoils: bool = False,
    whole: bool = False,
) -> Any:
    """Return the tensors of `model` that `layout` names, with floats cast to its dtypes.

    A tied tensor that `model` lacks is its twin, and an untrained one is that of `reference`, the
    round's model. With `whole`, `model` may have no other tensors than such ones.

    `spoils` is for a private round, where no value may cause an error. A tensor that does not fit
    its dtype is then filled with NaN, which the round replaces.
    """
    if not isinstance(model, Mapping) and not tree.children(model):
        return model
    if isinstance(model, Weights):  # its labels are in its layout, and not on its arrays
        flat = flat_of(model, "the update")
        has_labels = any(t.labels for t in (*flat.layout.values(), *layout.values()))
        model = weights_over(flat.aligned(layout, "the update") if has_labels else flat)
    found = {name: slot.value for name, slot in slots(model, layout).items()}
    pairs = counterparts(layout, found)
    own = {name: found[theirs] for name, theirs in pairs.items()}
    lacking, rest = layout.keys() - own.keys(), found.keys() - pairs.values()
    if is_named := isinstance(model, Mapping):
        own |= {name: own[to] for name, to in spare.twins(lacking, own, layout, reference).items()}
        if reference is not None:
            own |= {n: reference[n] for n in spare.untrained(lacking - own.keys(), reference)}
        if whole and rest:
            rest -= {*spare.repeats(model, pairs.values()), *filter(spare.is_untrained, rest)}
    missing = layout.keys() - own.keys()
    extra = rest if missing or whole or not is_named else set()
    require_no_odd_names(missing, extra, "the update", SAME_AS_FIRST)
    return Part({name: own[name] for name in layout}, layout, spoils)


def assembled(layout: Layout, arrays: Mapping[str, dtypes.Array]) -> Weights:
    """Return copies of the arrays as `Weights` with this layout, and so with its ties and kinds."""
    flat = Flat(layout)
    for tensor in layout.stored:
        dtypes.cast_into(tensor.name, arrays[tensor.name], flat.shaped(tensor.name))
    return weights_over(flat)


def renamed(model: Weights, sources: Mapping[str, str]) -> Weights:
    """Return the model's tensor `sources[name]` under each name. Those of one tensor are tied."""
    old, owners = model.layout, dict[str, str]()
    if len(sources) == len(old) and all(name == own for name, own in sources.items()):
        return model
    for name in sorted(sources):
        owners.setdefault(old[sources[name]].owner, name)
    tensors = (replace(old[o], name=n, owner=owners[old[o].owner]) for n, o in sources.items())
    return assembled(Layout(tensors), {name: model[own] for name, own in sources.items()})


def with_dtypes(model: Weights, layout: Layout) -> Weights:
    """Return the model in `layout`, which differs from its own only in dtypes."""
    return model if layout == model.layout else assembled(layout, model)


def with_floats(
    model: Weights, like: Mapping[str, Tensor], takes: Callable[[DType], bool] = dtypes.is_float
) -> Weights:
    """Return the model with its floats in the dtypes of `like`, wherever it `takes` those."""
    layout, new = model.layout, dict[str, DType]()
    for name, theirs in counterparts(layout, like).items():
        own, dtype = layout[name].dtype, like[theirs].dtype
        if own != dtype and dtypes.is_float(own) and takes(dtype):
            new[layout[name].owner] = dtype
    tensors = (replace(t, dtype=new.get(t.owner, t.dtype)) for t in layout.values())
    return assembled(layout.with_tensors(tensors), model) if new else model


def narrowed(model: Weights, like: Mapping[str, Tensor]) -> Weights:
    """Return the model with 16-bit floats wherever `like` has those."""
    return with_floats(model, like, dtypes.is_half)
