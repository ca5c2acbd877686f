"""Kaplan-Meier curves on a grid of times, and the log-rank test."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from secagg.errors import UsageError
from secagg.stats import cells, levels
from secagg.stats.columns import Column, agree, select
from secagg.stats.pool import Array, Pool, Summing

MOST_TIMES = 1000


@dataclass(frozen=True, eq=False, repr=False)
class Survival:
    """Survival curves, for times that were rounded up to `times`.

    Attributes:
        table: A row for each group and time, with `at_risk`, `events`, `censored`, `survival`,
            Greenwood's standard error `se`, and the 95% log-log interval `lower` to `upper`.
        times: The times of the grid that remain after small intervals were merged.
        statistic, pvalue: The log-rank test of equal curves. They are NaN for a single curve.
        nobs: The number of rows used.
        dropped: The number of rows that were left out for a missing value.
    """

    table: pd.DataFrame
    times: Array
    statistic: float
    pvalue: float
    nobs: int
    dropped: int

    def __repr__(self) -> str:
        test = f"\nlog-rank statistic {self.statistic:.4g}, p = {self.pvalue:.4g}"
        return (
            f"Kaplan-Meier, with all times rounded up to {len(self.times)} of the grid's times\n"
            f"{self.nobs} rows, and {self.dropped} dropped for missing values\n"
            f"{self.table.round(4)}{'' if np.isnan(self.statistic) else test}"
        )


def durations(column: Column) -> Array:
    if ((values := column.quantity()) < 0).any():
        raise UsageError(f"{column.name!r} has a negative time; correct or drop that row")
    return values


def kaplan_meier(
    site: Summing | None,
    frame: Any,
    time: Hashable,
    *,
    status: Hashable,
    grid: Any,
    by: Hashable | None = None,
    min_cell: int = 5,
    name: str | None = None,
) -> Survival:
    """Estimate survival curves on a grid of times, and test whether they differ.

    Each time is rounded up to the grid, and a time beyond the grid is censored at its end.
    Intervals are merged until no group has a small number of events or of censored times in one.

    Args:
        time: The column of times to the event or to censoring.
        status: The column that is 1 for an event, and 0 for a censored time.
        grid: Up to 1,000 increasing times, the same at every site.
        by: The column whose categories are the groups.
    """
    grid = _checked(grid)
    names = [time, status] + [by] * (by is not None)

    def read(frame: pd.DataFrame) -> tuple[list[Column], Array, Array]:
        """Return the groups' column if there is one, and each row's interval and event."""
        series = [select(frame, each) for each in names]
        kept = np.logical_and.reduce([values.notna().to_numpy() for values in series])
        times, flags, *group = (Column(n, s[kept]) for n, s in zip(names, series, strict=True))
        if group and group[0].kind == "dates":
            raise UsageError(
                "by= names a column of dates; group by its year or the like", option="by"
            )
        interval = np.searchsorted(grid, durations(times))
        return (
            group,
            np.minimum(interval, len(grid) - 1),
            (flags.flags() == 1) & (interval < len(grid)),
        )

    title = f"kaplan_meier {time}, status {status}" + f", by {by}" * (by is not None)
    with Pool(site, title, grid.tolist(), min_cell, name) as pool:
        frames = pool.parts(frame)
        columns, intervals, events = zip(*pool.read(read, frames), strict=True)
        # Only the events of all groups together are counted on the grid as it was given.
        census = pool.sum(
            "census",
            (
                {
                    "rows": [len(at), len(whole) - len(at)],
                    "events": np.bincount(at[event], minlength=len(grid)),
                }
                | ({"kinds": [group[0].census()]} if group else {})
                for group, at, event, whole in zip(columns, intervals, events, frames, strict=True)
            ),
        )
        if census["events"].sum() < pool.min_cell:
            raise cells.refusal("the cell of all events", pool.min_cell, "extend {grid}")
        groups, codes = [None], [np.zeros(len(each), int) for each in intervals]
        if by is not None:
            [found] = levels.find(pool, columns, agree(columns, census["kinds"]))
            found.require_all(by, pool.min_cell)
            # Only a site that joined later can have other groups, and it gets stored sums.
            groups, codes = (
                found.values,
                [found.codes(each[0]) % len(found.values) for each in columns],
            )
        starts = cells.merge(census["events"][:, None], pool.min_cell)
        shape = (len(starts), len(groups), 2)

        def count(interval: Array, group: Array, event: Array) -> Array:
            cell = (np.searchsorted(starts, interval, side="right") - 1, group, event.astype(int))
            return np.bincount(np.ravel_multi_index(cell, shape), minlength=np.prod(shape)).reshape(
                shape
            )

        counts = pool.add("counts", map(count, intervals, codes, events))
        if cells.small(counts.sum(axis=0), pool.min_cell).any():
            cell = "the cell of a group's events, or of its censored times,"
            raise cells.refusal(cell, pool.min_cell, "merge groups", "change where {grid} ends")
    merged = cells.merge(counts.reshape(len(starts), -1), pool.min_cell)
    times = grid[np.append(starts[merged][1:], len(grid)) - 1]
    censored, died = np.add.reduceat(counts, merged).T
    at_risk = np.cumsum((censored + died)[:, ::-1], axis=1)[:, ::-1]
    fields = {"at_risk": at_risk, "events": died, "censored": censored} | _curves(at_risk, died)
    index = pd.MultiIndex.from_product([groups, times], names=[by, time])
    table = pd.DataFrame({key: values.ravel() for key, values in fields.items()}, index)
    table = table.droplevel(0) if by is None else table
    return Survival(table, times, *_log_rank(at_risk, died), *census["rows"].tolist())


def _checked(grid: Any) -> Array:
    try:
        times = np.array(grid if len(grid) <= MOST_TIMES else [])
    except (TypeError, ValueError):
        times = np.empty(0)
    if times.ndim == 1 and len(times) and times.dtype.kind in "iuf":
        times = times.astype(float)
        if np.isfinite(times).all() and times[0] >= 0 and (np.diff(times) > 0).all():
            return times
    raise UsageError(
        f"grid must list 1 to {MOST_TIMES:,} increasing times, such as range(30, 361, 30)",
        option="grid",
    )


def _curves(at_risk: Array, died: Array) -> dict[str, Array]:
    """Return the estimates for each group and time. They are NaN once follow-up has ended."""
    with np.errstate(divide="ignore", invalid="ignore"):
        survival = np.cumprod(1 - died / np.maximum(at_risk, 1), axis=1)
        survival[(at_risk == 0) & (survival > 0)] = np.nan
        spread = np.sqrt(np.cumsum(died / at_risk / (at_risk - died), axis=1))
        power = np.exp(special.ndtri(0.975) * spread / -np.log(survival))
        return {
            "survival": survival,
            "se": survival * spread,
            "lower": survival**power,
            "upper": survival ** (1 / power),
        }


def _log_rank(at_risk: Array, died: Array) -> tuple[float, float]:
    everyone, deaths = at_risk.sum(axis=0), died.sum(axis=0)
    shares = at_risk / np.maximum(everyone, 1)
    excess = (died - shares * deaths).sum(axis=1)[1:]
    weighted = shares * deaths * (everyone - deaths) / np.maximum(everyone - 1, 1)
    variance = (np.diag(weighted.sum(axis=1)) - weighted @ shares.T)[1:, 1:]
    if not variance.any():
        return np.nan, np.nan
    solution, _, freedom, _ = np.linalg.lstsq(variance, excess, rcond=1e-12)
    return float(excess @ solution), float(special.chdtrc(freedom, excess @ solution))
