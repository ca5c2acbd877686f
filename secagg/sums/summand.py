"""What a site passes to a sum, as one vector, and the total in that same form."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from secagg._util.checks import positive, shown
from secagg.errors import UsageError
from secagg.sums import limbs
from secagg.sums.description import Description, checked_name, require_size
from secagg.sums.leaves import Leaf, named, spelt
from secagg.weights import Weights, tree
from secagg.weights.dtypes import Array

_DEEPEST = 32


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    """Return a branch's keys and values, or None for a leaf, such as a list of numbers."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) or (isinstance(value, list) and not _is_array(value)):
        return list(enumerate(value))
    return None


def _is_array(items: list[Any]) -> bool:
    try:
        return not tree.children(items) and np.ndim(items) > 0
    except ValueError:  # its rows have different lengths
        return False


def _walk(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    key = ".".join(path)
    if len(path) > _DEEPEST:
        raise UsageError(f"the sum is nested more than {_DEEPEST} deep, or holds itself")
    if isinstance(value, Counter):
        raise UsageError(
            f"{named(key)} is a Counter, whose keys come from the data, and keys are not "
            "encrypted; pass a count for each key of a list that all sites have"
        )
    if isinstance(value, Weights) and any(tensor.labels for tensor in value.layout.values()):
        raise UsageError(f"{named(key)} is Weights with pandas labels; pass the pandas objects")
    if (children := _children(value)) is None:
        yield key, value
    for step, child in children or ():
        yield from _walk(child, (*path, str(spelt(step))))


def _rebuilt(value: Any, totals: Iterator[Any]) -> Any:
    if (children := _children(value)) is None:
        return next(totals)
    filled = {key: _rebuilt(child, totals) for key, child in children}
    if isinstance(value, Mapping):
        return filled
    sequence = getattr(value, "_make", list if isinstance(value, list) else tuple)
    return sequence(filled.values())


class Summand:
    """The order of keys and of labels may differ between the sites, and so may the dtypes."""

    def __init__(self, values: Any, name: object, clip_norm: object) -> None:
        self._given, self._leaves = values, dict[str, Leaf]()
        for key, leaf in _walk(values):
            if key in self._leaves:
                raise UsageError(f"the sum has the key {shown(key)} twice; rename one")
            self._leaves[key] = Leaf(key, leaf)
            require_size(1, len(self._leaves))
        self._sorted = [self._leaves[key] for key in sorted(self._leaves)]
        norm = None if clip_norm is None else positive("clip_norm", clip_norm)
        entries = tuple(leaf.entry for leaf in self._sorted)
        self.description = Description(checked_name(name), entries, norm)
        if norm is None:  # in a private sum, a site that refused would tell of its data
            for leaf in self._sorted:
                leaf.require_summable(self.description.limbs > 1)
        self.vector: Array = np.concatenate([leaf.values.ravel() for leaf in self._sorted])

    def _pieces(self, vector: Array) -> Iterator[tuple[Leaf, Array]]:
        ends = np.cumsum([leaf.values.size for leaf in self._sorted])
        return zip(self._sorted, np.split(vector, ends[:-1]), strict=True)

    def is_near(self, vector: Array) -> bool:
        """Return whether a vector differs from this one by no more than rounding."""
        return all(leaf.is_near(piece) for leaf, piece in self._pieces(vector))

    def total(self, result: Mapping[str, Array]) -> Any:
        """Return a round's result in the form of the site's own values."""
        sums, is_exact = (
            limbs.joined(result, self.description.limbs),
            not self.description.clip_norm,
        )
        totals = {x.entry.key: x.holding(piece, is_exact) for x, piece in self._pieces(sums)}
        return _rebuilt(self._given, (totals[key] for key in self._leaves))
