"""What a site passes to a sum, as one vector, and the total in that same form."""

import json
from collections.abc import Iterator, Mapping
from hashlib import sha256
from numbers import Integral, Real
from typing import Any

import numpy as np

from secagg._util.checks import positive, shown
from secagg._util.extras import is_instance
from secagg.errors import RangeError, UsageError
from secagg.sums import limbs
from secagg.sums.description import Description, Entry, checked_name, require_size
from secagg.weights import dtypes, tree
from secagg.weights.dtypes import Array
from secagg.weights.labels import labels_of

_DEEPEST = 32
# A program that computes a float again may add its terms in another order, and so change its last
# digits. This share of them must agree: nine digits of a float64, and four of a float32.
_ROUNDING = 0.6


def _spelt(label: Any) -> Any:
    """Spell a label as every site does. A missing value at one makes its whole numbers floats."""
    if isinstance(label, tuple):
        return [_spelt(each) for each in label]
    if isinstance(label, Integral | np.bool_):
        return int(label)
    if isinstance(label, Real) and float(label).is_integer():
        return int(float(label))
    return str(label)


def _numbers(key: str, table: Any) -> Array:
    """Return a pandas object's values, also if its columns have nullable or different dtypes."""
    kinds = {dtype.kind for dtype in (table.dtypes if table.ndim == 2 else [table.dtype])}
    if table.size and not kinds <= set("biuf"):
        raise UsageError(f"{_named(key)} holds other things than numbers; convert or drop those")
    if kinds <= set("biu") and not table.isna().to_numpy().any():
        return np.asarray(table.to_numpy("u8" if kinds == {"u"} else "i8"))
    return np.asarray(table.to_numpy("f8", na_value=np.nan))


def _named(key: str) -> str:
    return f"the sum's {key!r}" if key else "the sum"


class _Leaf:
    """A number, an array, a tensor or a pandas object. `values` has any labels in sorted order."""

    def __init__(self, key: str, given: Any) -> None:
        self._given, axes = given, labels_of(given)
        values = _numbers(key, given) if axes else dtypes.as_array(key or "values", given)
        require_size(max(values.size, 1), 1)  # before anything is copied
        spelt = [[json.dumps(_spelt(label)) for label in axis] for axis in axes]
        if any(len(set(axis)) < len(axis) for axis in spelt):
            raise UsageError(f"{_named(key)} has the same label twice; add up or rename those")
        self._order = np.ix_(*(np.argsort(axis, kind="stable") for axis in spelt)) if axes else ...
        digest = sha256(json.dumps(list(map(sorted, spelt))).encode()).hexdigest() if axes else ""
        self.values, self.entry = values[self._order], Entry(key, values.shape, digest)

    def require_summable(self, is_split: bool) -> None:
        key, magnitudes = self.entry.key, np.abs(self.values.astype("f8"))
        peak, tensor = magnitudes.max(initial=0), key or None
        if not np.isfinite(peak):
            cause = f"{_named(key)} has NaN or an infinity; replace those, as with fillna(0)"
        elif not dtypes.is_float(self.values.dtype) and peak >= dtypes.EXACT_INTEGERS:
            cause = f"{_named(key)} has integers of 2^53 or more; convert them to floats"
        elif not (is_split or peak == 0 or limbs.SMALLEST <= peak <= limbs.LARGEST):
            cause = (
                f"{_named(key)} is not within {limbs.SMALLEST:g} to {limbs.LARGEST:.1g}, as a sum "
                f"of over {limbs.MOST_SPLIT:,} values must be; use other units, or smaller sums"
            )
        else:
            return
        raise RangeError(cause, tensor=tensor)

    def is_near(self, other: Array) -> bool:
        is_float = dtypes.is_float(dtype := self.values.dtype)
        share = float(np.finfo(dtypes.working(dtype)).eps) ** _ROUNDING if is_float else 0
        return np.allclose(self.values.astype("f8").ravel(), other, share, 0, equal_nan=True)

    def holding(self, sums: Array, is_exact: bool) -> Any:
        """Return the sums in this leaf's form. Integers stay integers if the sums are."""
        if not np.isfinite(sums).all():
            cause = f"{_named(self.entry.key)} is beyond the range of float64; use larger units"
            raise RangeError(cause, tensor=self.entry.key or None)
        are_whole = (sums == np.rint(sums)) & (np.abs(sums) < dtypes.EXACT_INTEGERS)
        is_whole = is_exact and not dtypes.is_float(self.values.dtype) and are_whole.all()
        total, given = np.empty(self.entry.shape, "i8" if is_whole else "f8"), self._given
        total[self._order] = sums.reshape(total.shape)
        if is_instance(given, "pandas", "Series"):
            return type(given)(total, given.index, name=given.name)
        if is_instance(given, "pandas", "DataFrame"):
            series = type(given)(total, given.index, given.columns)
            counts = [dtype.kind in "biu" for dtype in given.dtypes]
            return _with_counts(series, counts) if is_exact and not is_whole else series
        return total if total.ndim else total.item()


def _with_counts(frame: Any, were_integers: list[bool]) -> Any:
    """Make integers of those columns that were, in a frame that has floats too."""
    for at in np.flatnonzero(were_integers):
        column = frame.iloc[:, at]
        if ((column == column.round()) & (column.abs() < dtypes.EXACT_INTEGERS)).all():
            frame.isetitem(at, column.astype("i8"))
    return frame


def _walk(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if len(path) > _DEEPEST:
        raise UsageError(f"the sum is nested more than {_DEEPEST} deep, or holds itself")
    if (children := tree.children(value)) is None:
        yield ".".join(path), value
    for key, child in children or ():
        yield from _walk(child, (*path, str(key)))


def _rebuilt(value: Any, totals: Iterator[Any]) -> Any:
    if (children := tree.children(value)) is None:
        return next(totals)
    filled = {key: _rebuilt(child, totals) for key, child in children}
    if isinstance(value, Mapping):
        return filled
    return None if value is None else (list if isinstance(value, list) else tuple)(filled.values())


class Summand:
    """The order of keys and of labels may differ between the sites, and so may the dtypes."""

    def __init__(self, values: Any, name: object, clip_norm: object) -> None:
        self._given, self._leaves = values, dict[str, _Leaf]()
        for key, leaf in _walk(values):
            if key in self._leaves:
                raise UsageError(f"the sum has the key {shown(key)} twice; rename one")
            self._leaves[key] = _Leaf(key, leaf)
            require_size(1, len(self._leaves))
        self._sorted = [self._leaves[key] for key in sorted(self._leaves)]
        norm = None if clip_norm is None else positive("clip_norm", clip_norm)
        entries = tuple(leaf.entry for leaf in self._sorted)
        self.description = Description(checked_name(name), entries, norm)
        if norm is None:  # in a private sum, a site that refused would tell of its data
            for leaf in self._sorted:
                leaf.require_summable(self.description.limbs > 1)
        self.vector: Array = np.concatenate([x.values.astype("f8").ravel() for x in self._sorted])

    def _pieces(self, vector: Array) -> Iterator[tuple[_Leaf, Array]]:
        ends = np.cumsum([leaf.values.size for leaf in self._sorted])
        return zip(self._sorted, np.split(vector, ends[:-1]), strict=True)

    def is_near(self, vector: Array) -> bool:
        """Return whether a vector differs from this one by no more than rounding."""
        return all(leaf.is_near(piece) for leaf, piece in self._pieces(vector))

    def total(self, result: Mapping[str, Array]) -> Any:
        """Return a round's result in the form of the site's own values."""
        is_exact, sums = (
            not self.description.clip_norm,
            limbs.joined(result, self.description.limbs),
        )
        totals = {x.entry.key: x.holding(s, is_exact) for x, s in self._pieces(sums)}
        return _rebuilt(self._given, (totals[key] for key in self._leaves))
