"""The table that describes a cohort."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd

from secagg.errors import UsageError
from secagg.stats import cells, levels
from secagg.stats.columns import Column, agree, names_of, select
from secagg.stats.pool import Array, Pool, Summing
from secagg.stats.quantiles import QUARTILES, quartiles

OTHER = "(other)"
_FIELDS = ["count", "missing", "mean", "std", *QUARTILES]


def describe(
    site: Summing | None,
    frame: Any,
    *,
    by: Hashable | None = None,
    min_cell: int = 5,
    name: str | None = None,
) -> pd.DataFrame:
    """Return each column's count, missing values, mean, deviation and approximate quartiles.

    The table has a row for each column, and one such as "sex[F]" for each category. Rare
    categories and groups are gathered under "(other)". NaN marks what the cell rule hides.

    Args:
        by: The column whose categories are the groups. They become the index's first level.
            `table.attrs["dropped"]` counts the rows in which this column is missing.
    """
    title = "describe" if by is None else f"describe by {by}"
    local = Pool(site, title, None, min_cell, name)
    frames = local.parts(frame)
    listed = dict.fromkeys(each for part in local.read(names_of, frames) for each in part)
    names = sorted((each for each in listed if each != by), key=repr)  # whatever a site's order
    if not names:
        raise UsageError("the frame has no column to describe")

    def read(frame: pd.DataFrame) -> list[Column]:
        """Return the columns, and the groups last."""
        groups = pd.Series(0, range(len(frame))) if by is None else select(frame, by)
        kept = groups.notna()
        return [*(Column(n, select(frame, n)[kept]) for n in names), Column(by, groups[kept])]

    with Pool(site, f"{title}: {', '.join(map(str, names))}", (names, by), min_cell, name) as pool:
        parts = pool.read(read, frames)
        census = pool.sum(
            "census",
            (
                {
                    "kinds": [column.census() for column in part],
                    "present": [column.present.sum() for column in part],
                    "rows": len(whole),
                }
                for part, whole in zip(parts, frames, strict=True)
            ),
        )
        groups, rows = _tabulate(pool, parts, census["kinds"], is_grouped=by is not None)
    lines = [
        (group, label, values[index])
        for index, group in enumerate(groups)
        for column in listed
        if column != by
        for label, values in rows[column]
    ]
    index = pd.MultiIndex.from_tuples([line[:2] for line in lines], names=[by, None])
    table = pd.DataFrame([line[2] for line in lines], index, _FIELDS)
    table = table.droplevel(0) if by is None else table
    table.attrs["dropped"] = int(census["rows"] - census["present"][-1])
    return table


def _tabulate(
    pool: Pool, parts: list[list[Column]], census: Array, *, is_grouped: bool
) -> tuple[list[Any], dict[Hashable, list[tuple[Hashable, Array]]]]:
    """Return the groups, and for each column its rows: a label, and the fields in each group."""
    *kinds, by = every = agree(parts, census)
    if by.holds == "dates":
        raise UsageError("by= names a column of dates; group by its year or the like", option="by")
    listed = [c for c, kind in enumerate(kinds) if kind.is_categorical] + [-1] * is_grouped
    chosen = [[part[c] for c in listed] for part in parts]
    found = dict(zip(listed, levels.find(pool, chosen, [every[c] for c in listed]), strict=True))
    grouping = found.pop(-1, levels.Levels(["0"], [None], has_others=False, are_too_many=False))
    if grouping.are_too_many:
        grouping.require_all(parts[0][-1].name, pool.min_cell)
    groups = grouping.values + [OTHER] * (grouping.has_others or not grouping.values)
    members = [[grouping.codes(part[-1]) == g for g in range(len(groups))] for part in parts]
    numeric = [c for c, kind in enumerate(kinds) if kind.holds == "numbers" and c not in found]
    samples = [
        [part[c].numbers[part[c].present & member] for c in numeric for member in masks]
        for part, masks in zip(parts, members, strict=True)
    ]

    def count(part: list[Column], masks: list[Array], samples: list[Array]) -> dict[str, Any]:
        counts: dict[str, Any] = {
            "rows": [member.sum() for member in masks],
            "present": [[column.present[member].sum() for member in masks] for column in part[:-1]],
        }
        for c, each in found.items():
            codes, size = each.codes(part[c]) + 1, len(each.labels) + 2
            counts[f"levels {c}"] = [np.bincount(codes[m], minlength=size)[1:] for m in masks]
        return counts | ({"variety": [cells.variety(each) for each in samples]} if samples else {})

    counts = pool.sum("counts", map(count, parts, members, samples))
    present = counts["present"]
    fields = np.full((len(kinds), len(groups), len(_FIELDS)), np.nan)
    fields[..., 0], fields[..., 1] = present, counts["rows"] - present
    if numeric:
        moments = _moments(pool, samples, present[numeric].ravel(), counts["variety"])
        fields[numeric, :, 2:] = moments.reshape(len(numeric), len(groups), -1)
    # The missing values go too, because another column shows the size of the group.
    hidden = cells.small(present, pool.min_cell) | cells.small(counts["rows"], pool.min_cell)
    fields[hidden] = np.nan
    rows = {column.name: [(column.name, fields[c])] for c, column in enumerate(parts[0][:-1])}
    for c, each in found.items():
        shown = np.array([cells.suppress(row, pool.min_cell) for row in counts[f"levels {c}"]])
        shown[hidden[c]] = np.nan
        name = parts[0][c].name
        for level, value in enumerate(
            each.values + [OTHER] * (each.has_others and bool(each.values))
        ):
            line = np.full_like(fields[c], np.nan)
            line[:, 0] = shown[:, level]
            rows[name].append((f"{name}[{value}]", line))
    return groups, rows


def _moments(pool: Pool, samples: list[list[Array]], sizes: Array, varieties: Array) -> Array:
    """Return the mean, deviation and quartiles of each sample that passes the cell rule."""
    result = np.full((len(sizes), 2 + len(QUARTILES)), np.nan)
    passed = np.flatnonzero(sizes >= pool.min_cell)
    marks, _ = cells.indicators(
        pool, [[part[i] for i in passed] for part in samples], varieties[passed]
    )
    passed = passed[~marks]
    if not len(passed):
        return result
    samples, sizes = [[part[i] for i in passed] for part in samples], sizes[passed]
    means = pool.add("totals", ([each.sum() for each in part] for part in samples)) / sizes
    # A second pass around the mean loses nothing to an offset, and corrects the mean's rounding.
    first, second = pool.add(
        "squares",
        (
            [
                [((each - mean) ** power).sum() for each, mean in zip(part, means, strict=True)]
                for power in (1, 2)
            ]
            for part in samples
        ),
    )
    means = means + first / sizes
    squares = np.maximum(second - first**2 / sizes, 0)
    deviations = np.sqrt(squares / np.where(sizes > 1, sizes - 1, np.nan))
    result[passed] = np.column_stack(
        [means, deviations, quartiles(pool, samples, sizes, means, deviations)]
    )
    return result
