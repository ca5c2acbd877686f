"""Read a site's columns, whatever their dtypes, and agree with the other sites on their kinds."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.stats.pool import Array

LARGEST = 1e100  # so that squares and their sums stay finite
KINDS = ("numbers", "booleans", "text", "dates")
_INFERRED = {
    **dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal"], "numbers"),
    **dict.fromkeys(["datetime64", "datetime", "date", "time", "period"], "dates"),
    **dict.fromkeys(["timedelta64", "timedelta"], "dates"),
    **dict.fromkeys(["string", "interval"], "text"),
    "boolean": "booleans",
}


def select(frame: Any, name: Hashable) -> pd.Series:
    """Return a column, indexed by position."""
    names = names_of(frame)
    if not isinstance(name, Hashable) or name not in names:
        raise UsageError(f"the frame has no column {shown(name)}; its columns are {shown(names)}")
    if names.count(name) > 1:
        raise UsageError(f"the frame has several columns named {name!r}; rename or drop one")
    return frame.iloc[:, names.index(name)].reset_index(drop=True)


def names_of(frame: Any) -> list[Hashable]:
    if not isinstance(frame, pd.DataFrame):
        raise UsageError(f"a site's data must be a pandas DataFrame, not a {type(frame).__name__}")
    return list(frame.columns)


class Column:
    """One site's values of a variable. Its `kind` is None if all of them are missing."""

    def __init__(self, name: Hashable, series: pd.Series) -> None:
        self.name, self.series = name, series
        self.present: Array = series.notna().to_numpy()
        self.is_categorical = isinstance(series.dtype, pd.CategoricalDtype)
        values = series.cat.categories if self.is_categorical else series[self.present]
        inferred = pd.api.types.infer_dtype(values)
        self.kind = _INFERRED.get(inferred) if self.present.any() else None
        if self.kind is None and self.present.any():
            raise UsageError(
                f"{name!r} must hold only numbers, only booleans or only text, but pandas finds "
                f"{inferred} values; drop it, or convert it with to_numeric or astype('string')"
            )
        self.has_floats = len(series) > 0 and inferred in ("floating", "mixed-integer-float")
        self.numbers = np.full(len(series), np.nan)
        if self.kind in ("numbers", "booleans"):
            self.numbers[self.present] = series[self.present].to_numpy(float)
            if (np.abs(self.numbers) > LARGEST).any():
                raise UsageError(
                    f"{name!r} has a value that is infinite or beyond {LARGEST:g}; correct it, "
                    "or replace it with NaN to count it as missing"
                )

    def quantity(self) -> Array:
        """Return the values as floats, and refuse a column that has none."""
        if self.kind in ("text", "dates"):
            raise UsageError(f"{self.name!r} must hold numbers, not {self.kind}; convert it")
        return self.numbers

    def flags(self) -> Array:
        """Return the values as floats, and refuse any but 0 and 1."""
        if not np.isin(self.numbers[self.present], (0, 1)).all():
            raise UsageError(
                f"{self.name!r} must hold only 0 and 1, or False and True; compare it with the "
                "value that means yes"
            )
        return self.numbers

    def _label(self, value: Any) -> str:
        """Return text that is the same for 1, 1.0 and True."""
        if self.kind not in ("numbers", "booleans"):
            return str(value)
        return str(int(value)) if int(value) == value else repr(float(value))

    @cached_property
    def coded(self) -> tuple[Array, list[str]]:
        """Each row's index among the labels, or -1 if it is missing, and those labels."""
        codes, values = pd.factorize(self.series)
        return codes, [self._label(value) for value in values]

    @cached_property
    def declared(self) -> list[str]:
        """The labels of a pandas categorical, in its order."""
        is_listed = self.is_categorical and self.kind is not None
        return [self._label(value) for value in self.series.cat.categories] if is_listed else []

    def census(self) -> list[int]:
        """Return this site's part of the sum from which `agree` learns the column's kind."""
        is_unsorted = bool(self.declared) and (
            list(self.series.cat.categories) != sorted(self.series.cat.categories)
            or isinstance(self.series.cat.categories, pd.IntervalIndex)
        )
        traits = [self.has_floats, bool(self.declared), is_unsorted]
        return [int(each) for each in [*(self.kind == kind for kind in KINDS), *traits]]


@dataclass(frozen=True)
class Kind:
    """What a variable holds at all sites together."""

    holds: str
    has_floats: bool
    is_categorical: bool
    has_own_order: bool

    def value(self, label: str) -> Any:
        """Return the value that pandas would have for this label in the pooled table."""
        if self.holds == "text":
            return label
        if self.holds == "booleans":
            return label == "1"
        return float(label) if self.has_floats or not label.lstrip("-").isdigit() else int(label)


def agree(parts: Sequence[Sequence[Column]], census: Array) -> list[Kind]:
    """Return each column's kind, from the pooled `Column.census`."""
    kinds = []
    for columns, counts in zip(zip(*parts, strict=True), census, strict=True):
        found = {kind for kind, count in zip(KINDS, counts, strict=False) if count}
        # A site that joined later has no part in a stored census, but must fit it too.
        if len(every := found | {each.kind for each in columns if each.kind}) > 1 and every != {
            "numbers",
            "booleans",
        }:
            raise UsageError(
                f"{columns[0].name!r} holds {' at some sites and '.join(sorted(every))} at "
                "others; convert it to one type everywhere"
            )
        holds = next((kind for kind in KINDS if kind in found), "numbers")
        has_floats, is_declared, has_own_order = map(bool, counts[len(KINDS) :])
        is_categorical = holds != "dates" and (is_declared or holds != "numbers")
        kinds.append(Kind(holds, has_floats, is_categorical, has_own_order))
    return kinds
