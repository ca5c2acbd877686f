"""Build the same design matrix at every site, once its cells have passed the cell rule."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from secagg.errors import UsageError
from secagg.stats import cells, levels, model_cells
from secagg.stats.columns import Column, Kind, agree, select
from secagg.stats.formula import Model, Variable
from secagg.stats.pool import Array, Pool


@dataclass(frozen=True)
class Rows:
    """One site's complete rows: a column for each variable, and then any further columns."""

    columns: list[Column]
    sources: list[Column]  # the frame's columns from which the variables were computed
    dropped: int


@dataclass(frozen=True)
class Design:
    matrices: list[Array]  # one for each part
    names: list[str]
    constant: list[int]  # the columns that add up to 1 in every row, such as the intercept
    nobs: int
    dropped: int


def complete_rows(model: Model, frame: pd.DataFrame, *further: Hashable) -> Rows:
    series = [(each.name, each.evaluate(frame)) for each in model.variables]
    series += [(str(name), select(frame, name)) for name in further]
    kept = np.logical_and.reduce([values.notna().to_numpy() for _, values in series])
    columns = [Column(name, values[kept]) for name, values in series]
    for column in columns[1 : len(model.variables)]:
        if column.kind == "dates":
            raise UsageError(f"{column.name!r} holds dates; convert it to days or the like")
    used = dict.fromkeys(name for each in model.variables for name in each.columns)
    sources = [Column(name, select(frame, name)[kept]) for name in used]
    return Rows(columns, sources, int((~kept).sum()))


def build(
    pool: Pool, model: Model, parts: Sequence[Rows], events: list[Array] | None = None
) -> Design:
    """Count, check the cells and return the matrices. `events` is given for a Cox model."""
    columns = [part.columns[: len(model.variables)] for part in parts]
    census = pool.sum(
        "census",
        (
            {
                "rows": [len(part[0].series), rows.dropped],
                "kinds": [column.census() for column in part],
                "sources": [column.census() for column in rows.sources],
                "variety": [cells.variety(pd.factorize(column.series)[0]) for column in part],
            }
            for part, rows in zip(columns, parts, strict=True)
        ),
    )
    nobs, dropped = census["rows"].tolist()
    if nobs < pool.min_cell:
        raise cells.refusal(
            "without its incomplete rows, the table",
            pool.min_cell,
            "check the columns for missing values",
        )
    # I(stage == 3) is false in every row of a site that has read its stages as text.
    agree([part.sources for part in parts], census["sources"])
    found = _levels(pool, model, columns, agree(columns, census["kinds"]))
    outcome = parts[0].columns[-1 if events else 0].name
    marked = model_cells.mark(pool, model, columns, found, census["variety"], events)
    model_cells.check(pool, model, marked, repr(outcome))
    built = [
        model.matrix([_values(column, found.get(v)) for v, column in enumerate(part)])
        for part in columns
    ]
    _, names, spans = built[0]
    if nobs < max(pool.min_cell * len(names), len(names) + 1):
        raise UsageError(
            f"the model has {len(names)} parameters for {nobs} rows, so its sums would say too "
            f"much about single records; it needs {max(pool.min_cell, 2)} rows for each",
            option="min_cell",
            remedies=["leave out some terms"],
        )
    full = (
        span
        for term, span in zip(model.terms, spans, strict=True)
        if all(v in found for v in term)
        and len(span) == math.prod(len(found[v].labels) for v in term)
    )
    return Design([each[0] for each in built], names, next(full, []), nobs, dropped)


def _levels(
    pool: Pool, model: Model, parts: list[list[Column]], kinds: list[Kind]
) -> dict[int, levels.Levels]:
    """Return the levels of each categorical covariate, with its reference first."""
    listed = [
        v
        for v, each in enumerate(model.variables)
        if v and (each.is_categorical or kinds[v].is_categorical)
    ]
    found = levels.find(
        pool, [[part[v] for v in listed] for part in parts], [kinds[v] for v in listed]
    )
    return {
        v: _with_reference(each, model.variables[v], pool.min_cell)
        for v, each in zip(listed, found, strict=True)
    }


def _with_reference(found: levels.Levels, variable: Variable, min_cell: int) -> levels.Levels:
    found.require_all(variable.name, min_cell)
    if len(found.labels) < 2:
        raise UsageError(f"{variable.name!r} has only one category; leave it out")
    if variable.reference is None:
        return found
    if variable.reference not in found.values:
        raise UsageError(
            f"the reference of {variable.name} is not among its categories; choose one of them",
            option="formula",
        )
    first = found.values.index(variable.reference)
    order = sorted(range(len(found.labels)), key=lambda index: index != first)
    return levels.Levels(
        [found.labels[i] for i in order], [found.values[i] for i in order], False, False
    )


def _values(column: Column, found: levels.Levels | None) -> Any:
    if found is None:
        return column.numbers
    # Only a site that joined later can have other categories, and it gets stored sums.
    codes = found.codes(column) % len(found.labels)
    return pd.Categorical.from_codes(codes, [str(value) for value in found.values])
