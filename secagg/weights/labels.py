"""Match the values of pandas Series and DataFrames by their labels.

Labels are the user's data, so they are never sent, stored in a payload or quoted in an error.
"""

import sys
from typing import Any

import numpy as np

from secagg._util.extras import is_instance
from secagg.errors import MismatchError
from secagg.weights.dtypes import Array

Labels = tuple[Any, ...]  # a pandas Index for each axis, or empty for a tensor without labels


def labels_of(value: object) -> Labels:
    is_labelled = is_instance(value, "pandas", "Series", "DataFrame")
    return tuple(value.axes) if is_labelled else ()  # type: ignore[attr-defined]


def _positions(labels: Labels) -> Labels:
    return tuple(sys.modules["pandas"].RangeIndex(len(axis)) for axis in labels)


def are_alike(found: Labels, wanted: Labels) -> bool:
    """Return whether values with the labels `found` are in the order of the labels `wanted`.

    An empty `wanted` means the positions 0, 1, 2, … Values without labels count as being in order,
    unless `wanted` is a permutation of the positions, which makes their order ambiguous.
    """
    if not found:
        pairs = zip(wanted, _positions(wanted), strict=True)
        return not any(not own.equals(plain) and plain.isin(own).all() for own, plain in pairs)
    wanted = wanted or _positions(found)
    return len(found) == len(wanted) and all(map(lambda a, b: a.equals(b), found, wanted))


def refusal(name: str, cause: str) -> MismatchError:
    return MismatchError(
        f"tensor {name!r} has pandas labels {cause}; reindex it to an order that all parties "
        "agree on, with fill_value=0 for counts, and pass .to_numpy()",
        tensor=name,
    )


def reordered(name: str, values: Array, found: Labels, wanted: Labels, what: str) -> Array:
    for number, (ours, theirs) in enumerate(zip(found, wanted or _positions(found), strict=True)):
        if not ours.equals(theirs):
            places = ours.get_indexer(theirs) if ours.is_unique else np.array([])
            if not np.array_equal(np.sort(places), np.arange(len(ours))):
                known = "are not the other side's" if wanted else "the other side does not know"
                raise refusal(name, f"in {what} that {known}")
            values = values.take(places, number)
    return values
