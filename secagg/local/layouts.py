"""The layout of a round whose updates may differ in wrappers, labels and dtypes."""

from collections.abc import Iterable
from typing import Any

from secagg.errors import MismatchError
from secagg.weights.dtypes import is_float
from secagg.weights.flat import shared_ties
from secagg.weights.layout import Layout
from secagg.weights.weights import Weights, as_weights


def layout_of(
    first: Weights, peers: Iterable[Any], reference: Weights | None, distrusted: bool
) -> Layout:
    """Return the first update's layout, unless the reference shows it to be the odd one out.

    The names, row labels, nesting and any given kinds are the reference's. In a robust round the
    updates are `distrusted`, so no single one decides the dtypes.
    """
    if reference is None:
        return first.layout
    model = reference.layout
    if not _matches(first.layout, model):
        return model
    layout = first.layout.named_like(model).like(model)
    marked = {name: kind for name, kind in model.marked.items() if is_float(layout[name].dtype)}
    if not distrusted:
        return layout.with_kinds(marked)
    # A reference may have other dtypes than the updates, but only most updates together decide so.
    if not _matches(layout, model, "dtype"):
        votes = [_matches(as_weights(peer).layout, layout, "dtype") for peer in peers]
        if 2 * sum(votes) <= len(votes):
            return model
    return shared_ties(layout, model).with_kinds(marked)


def _matches(update: Layout, model: Layout, *aspects: str) -> bool:
    try:
        model.require(update.named_like(model), "the update", *aspects)
    except MismatchError:
        return False
    return True
