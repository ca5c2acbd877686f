"""One number, array, tensor or pandas object in a sum."""

import json
import sys
import unicodedata
from hashlib import sha256
from numbers import Integral, Real
from typing import Any

import numpy as np

from secagg._util.extras import is_instance
from secagg.errors import RangeError, UsageError
from secagg.sums import limbs
from secagg.sums.description import Entry, require_size
from secagg.weights import dtypes
from secagg.weights.dtypes import Array
from secagg.weights.labels import labels_of

# A program that computes a float again may add its terms in another order, and so change its last
# digits. This share of them must agree: nine digits of a float64, and four of a float32.
_AGREEING = 0.6


def spelt(label: Any) -> Any:
    """Spell a label as every site does. A missing value at one makes its whole numbers floats."""
    if isinstance(label, tuple):
        return [spelt(each) for each in label]
    if is_instance(label, "pandas", "Interval"):
        return [spelt(label.left), spelt(label.right), label.closed]
    if label is None or ((pandas := sys.modules.get("pandas")) and pandas.isna(label) is True):
        return None
    if isinstance(label, Integral | np.bool_):
        return int(label)
    if isinstance(label, Real) and float(label).is_integer():
        return int(float(label))
    return unicodedata.normalize("NFC", str(label))


def named(key: str) -> str:
    return f"the sum's {key!r}" if key else "the sum"


def _are_whole(values: Array) -> Array:
    return np.asarray((values == np.rint(values)) & (np.abs(values) < dtypes.EXACT_INTEGERS))


class Leaf:
    """`values` has them as float64, with any labels in sorted order."""

    def __init__(self, key: str, given: Any) -> None:
        self._given, self._what, axes = given, named(key), labels_of(given)
        values, kinds = self._of_table(given) if axes else self._of_array(key, given)
        require_size(max(values.size, 1), 1)  # before anything is copied
        self._are_counts = np.array([not dtypes.is_float(kind) for kind in kinds], bool)
        narrowest = min((k.itemsize for k in kinds if dtypes.is_float(k)), default=8)
        self._tolerance = float(np.finfo("f8" if narrowest == 8 else "f4").eps) ** _AGREEING
        self._order: Any = ...
        digest = self._sort(axes) if axes else ""
        self._unsorted: Array = values.astype("f8")
        self.values, self.entry = self._unsorted[self._order], Entry(key, values.shape, digest)

    def _of_array(self, key: str, given: Any) -> tuple[Array, list[Any]]:
        # Anything else may have labels or an order that would be lost.
        if isinstance(given, int | float | list | np.generic | np.ndarray) or dtypes.is_tensor(
            given
        ):
            array = dtypes.as_array(key or "values", given)
            return array, [array.dtype]
        raise UsageError(
            f"{self._what} is a {type(given).__name__}; pass a number, an array, a tensor or a "
            "pandas object, or dicts and lists of those"
        )

    def _of_table(self, table: Any) -> tuple[Array, list[Any]]:
        """Return a pandas object's values, and each column's dtype."""
        table = table.infer_objects()
        kinds = list(table.dtypes) if table.ndim == 2 else [table.dtype]
        if table.size and not {kind.kind for kind in kinds} <= set("biuf"):
            raise UsageError(f"{self._what} holds other things than numbers; convert or drop those")
        values = np.asarray(table.to_numpy("f8", na_value=np.nan))
        return values, [np.dtype(getattr(kind, "numpy_dtype", kind)) for kind in kinds]

    def _sort(self, axes: tuple[Any, ...]) -> str:
        """Find the order of the labels, and return their digest."""
        texts = [[json.dumps(spelt(label)) for label in axis] for axis in axes]
        if any(len(set(axis)) < len(axis) for axis in texts):
            raise UsageError(f"{self._what} has the same label twice; add up or rename those")
        self._order = np.ix_(*(np.argsort(axis, kind="stable") for axis in texts))
        # Only their names tell two levels with the same labels apart, as in a table of 0 and 1.
        names = [spelt(name) for axis in axes for name in axis.names]
        agreed = [list(map(sorted, texts)), names if len(names) > 1 else []]
        return sha256(json.dumps(agreed).encode()).hexdigest()

    def require_summable(self, is_split: bool) -> None:
        magnitudes = np.abs(self._unsorted)
        if not np.isfinite(peak := magnitudes.max(initial=0)):
            cause = f"{self._what} has NaN or an infinity; replace those, as with fillna(0)"
        elif (self._are_counts & (magnitudes >= dtypes.EXACT_INTEGERS)).any():
            cause = f"{self._what} has integers of 2^53 or more; convert them to floats"
        elif not (is_split or peak == 0 or limbs.SMALLEST <= peak <= limbs.LARGEST):
            cause = (
                f"{self._what} is not within {limbs.SMALLEST:g} to 4e21, as a sum of over "
                f"{limbs.MOST_SPLIT:,} values must be; use other units, or smaller sums"
            )
        else:
            return
        raise RangeError(cause, tensor=self.entry.key or None)

    def is_near(self, other: Array) -> bool:
        """Return whether the values differ from these by rounding at most. Counts have none."""
        own = self.values.ravel()
        is_close = np.isclose(own, other, self._tolerance, 0, equal_nan=True)
        return bool(np.where(_are_whole(own) & _are_whole(other), own == other, is_close).all())

    def holding(self, sums: Array, is_exact: bool) -> Any:
        """Return the sums in this leaf's form. Integers stay integers if the sums are."""
        if not np.isfinite(sums).all():
            cause = f"{self._what} is beyond the range of float64; use larger units"
            raise RangeError(cause, tensor=self.entry.key or None)
        total, given = np.empty(self.entry.shape), self._given
        total[self._order] = sums.reshape(total.shape)
        if is_instance(given, "pandas", "DataFrame"):
            frame = type(given)(total, given.index, given.columns)
            for at in np.flatnonzero(is_exact & self._are_counts & _are_whole(total).all(axis=0)):
                frame.isetitem(at, total[:, at].astype("i8"))
            return frame
        if is_exact and self._are_counts.all() and _are_whole(total).all():
            total = total.astype("i8")
        if is_instance(given, "pandas", "Series"):
            return type(given)(total, given.index, name=given.name)
        return total if total.ndim else total.item()
