"""The layout of a round whose updates may differ in wrappers, labels and dtypes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from secagg.errors import MismatchError
from secagg.local.held import HeldUpdates
from secagg.weights import dtypes, tree
from secagg.weights.dtypes import DType, is_float
from secagg.weights.flat import shared_ties
from secagg.weights.layout import Layout
from secagg.weights.names import counterparts
from secagg.weights.weights import Weights, as_weights


def outlines(updates: Sequence[Any], left_out: Collection[int]) -> dict[int, Layout]:
    """Return each update's names, shapes and dtypes. Updates that agree in them share a layout."""
    known, layouts = dict[Hashable, Layout](), {}
    for index in range(len(updates)):
        if index in left_out:
            continue
        update = updates.layout(index) if isinstance(updates, HeldUpdates) else updates[index]
        if not isinstance(update, Layout) and (key := _signature(update)) in known:
            layouts[index] = known[key]  # without the copy that making `Weights` takes
            continue
        layout = update if isinstance(update, Layout) else as_weights(update).layout
        key = _signature(update) or _signature(layout)
        layouts[index] = known.setdefault(key, layout)
    return layouts


def _signature(update: Any) -> Hashable:
    """Return each leaf's name, shape and dtype, or None if a leaf does not state them."""
    if isinstance(update, Weights):
        update = update.layout
    leaves = [("", update)] if tree.children(update) is None else list(tree.leaves(update))
    if not all(hasattr(value, "dtype") and hasattr(value, "shape") for _, value in leaves):
        return None
    form: str = getattr(update, "container", type(update).__name__)
    return form, tuple((name, str(x.dtype), _shape(x)) for name, x in leaves)


def _shape(value: Any) -> Hashable:
    try:
        return tuple(value.shape)
    except RuntimeError:  # a lazy tensor, which `Weights` refuses by name
        return None


def layout_of(
    first: Weights, peers: Collection[Layout], reference: Weights | None, distrusted: bool
) -> Layout:
    """Return the first update's layout, unless the reference shows it to be the odd one out.

    The names, row labels, nesting and any given kinds are the reference's, and each float dtype
    holds those of all the `peers`. In a robust round the updates are `distrusted`, so no single one
    decides whether a tensor holds floats, or makes it float64.
    """
    layout = first.layout if reference is None else _like(first, peers, reference, distrusted)
    found = defaultdict[str, Counter[DType]](Counter)
    for peer, count in _counted(peers):
        for name, own in counterparts(layout, peer).items():
            if is_float(layout[name].dtype) and is_float(peer[own].dtype):
                found[layout[name].owner][peer[own].dtype] += count
    wide = {owner: _holding(counts, distrusted) for owner, counts in found.items()}
    if all(layout[owner].dtype == dtype for owner, dtype in wide.items()):
        return layout
    return layout.with_tensors(
        replace(t, dtype=wide.get(t.owner, t.dtype)) for t in layout.values()
    )


def _counted(layouts: Collection[Layout]) -> Iterable[tuple[Layout, int]]:
    counts = Counter(map(id, layouts))
    return {id(layout): (layout, counts[id(layout)]) for layout in layouts}.values()


def _holding(counts: Mapping[DType, int], distrusted: bool) -> DType:
    """Return the narrowest float dtype that holds all of these."""
    if len(counts) == 1:
        return next(iter(counts))
    doubles = counts.get(np.dtype("f8"), 0)
    is_double = 2 * doubles >= sum(counts.values()) if distrusted else doubles > 0
    return dtypes.named("float64" if is_double else "float32")


def _like(
    first: Weights, peers: Collection[Layout], reference: Weights, distrusted: bool
) -> Layout:
    model = reference.layout
    try:
        model.require(first.layout.named_like(model), "the update")
    except MismatchError:
        return model
    layout = first.layout.named_like(model).like(model)
    marked = {name: kind for name, kind in model.marked.items() if is_float(layout[name].dtype)}
    if not distrusted:
        return layout.with_kinds(marked)
    # A reference may have other dtypes than the updates, but only most updates together decide so.
    votes = sum(count for peer, count in _counted(peers) if _have_like_dtypes(layout, peer))
    if 2 * votes <= len(peers) and not _have_like_dtypes(layout, model):
        return model
    return shared_ties(layout, model).with_kinds(marked)


def _have_like_dtypes(first: Layout, second: Layout) -> bool:
    pairs = ((first[n].dtype, second[own].dtype) for n, own in counterparts(first, second).items())
    return all(a == b or (is_float(a) and is_float(b)) for a, b in pairs)
