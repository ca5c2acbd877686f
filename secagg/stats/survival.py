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
from secagg.stats.grid import checked, thinned
from secagg.stats.pool import Array, Pool, Summing


@dataclass(frozen=True, eq=False, repr=False)
class Survival:
    """Survival curves, for times that were rounded up to a grid.

    Attributes:
        table: A row for each group and merged interval, indexed by the time at which it ends.
            It has the number `at_risk` at the interval's start, the `events` within it, and at
            its end the `survival`, Greenwood's standard error `se` and the 95% log-log interval
            `lower` to `upper`. `at_risk` is NaN where it would show that only a few were censored.
        grid: The times that were used, which are some or all of those that you gave.
        statistic, pvalue: The log-rank test of equal curves. They are NaN for a single curve.
        nobs: The number of rows used.
        dropped: The number of rows that were left out for a missing value.
    """

    table: pd.DataFrame
    grid: Array
    statistic: float
    pvalue: float
    nobs: int
    dropped: int

    def __repr__(self) -> str:
        test = f"\nlog-rank statistic {self.statistic:.4g}, p = {self.pvalue:.4g}"
        return (
            f"Kaplan-Meier, rounded up to {len(self.grid)} times of the grid\n"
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

    The grid is thinned until no record leaves follow-up in an interval, or at least `min_cell`
    do. Each time is rounded up to that grid, and a time beyond it is censored at its end. A
    curve is shown only after enough further events.

    Args:
        time: The column of times to the event or to censoring.
        status: The column that is 1 for an event, and 0 for a censored time.
        grid: Up to 1,000 increasing times, the same at every site. The sites and the
            aggregator learn each group's counts on the thinned grid, small ones too.
        by: The column whose categories are the groups.
    """
    grid = checked(grid)
    names = [time, status] + [by] * (by is not None)

    def read(frame: pd.DataFrame) -> tuple[list[Column], Array, Array]:
        """Return the groups' column if there is one, and each row's time and event."""
        series = [select(frame, each) for each in names]
        kept = np.logical_and.reduce([values.notna().to_numpy() for values in series])
        times, flags, *group = (Column(n, s[kept]) for n, s in zip(names, series, strict=True))
        if group and group[0].kind == "dates":
            raise UsageError(
                "by= names a column of dates; group by its year or the like", option="by"
            )
        return group, durations(times), (flags.flags() == 1) & (times.numbers <= grid[-1])

    title = f"kaplan_meier {time}, status {status}" + f", by {by}" * (by is not None)
    with Pool(site, title, grid.tolist(), min_cell, name) as pool:
        frames = pool.parts(frame)
        columns, times, events = zip(*pool.read(read, frames), strict=True)
        census = pool.sum(
            "census",
            (
                {"rows": [len(at), len(whole) - len(at)], "events": event.sum()}
                | ({"kinds": [group[0].census()]} if group else {})
                for group, at, event, whole in zip(columns, times, events, frames, strict=True)
            ),
        )
        if census["events"] < pool.min_cell:
            remedy = "check that {grid} has the unit of the times and reaches far enough"
            raise cells.refusal("the cell of all events", pool.min_cell, remedy)
        groups, codes = [None], [np.zeros(len(each), int) for each in times]
        if by is not None:
            [found] = levels.find(pool, columns, agree(columns, census["kinds"]))
            found.require_all(by, pool.min_cell)
            # Only a site that joined later can have other groups, and it gets stored sums.
            groups, codes = (
                found.values,
                [found.codes(each[0]) % len(found.values) for each in columns],
            )
        used = thinned(pool, grid, times, events, int(census["rows"][0]), int(census["events"]))

        def count(group: Array, time: Array, event: Array) -> Array:
            counts = np.zeros((len(groups), len(used), 2), np.int64)
            interval = np.searchsorted(used[:-1], time)
            np.add.at(counts, (group, interval, (event & (time <= used[-1])).astype(int)), 1)
            return counts

        counts = pool.add("counts", map(count, codes, times, events))
        for index, is_event in np.argwhere(cells.small(counts.sum(axis=1), pool.min_cell)):
            cell = "the cell of the " + ("events" if is_event else "censored times")
            cell += f" where {by!r} is {groups[index]!r}" * (by is not None)
            remedies = ["end {grid} " + ("later" if is_event else "earlier")]
            remedies += ["merge groups"] * (by is not None)
            raise cells.refusal(cell, pool.min_cell, *remedies)
    at_risk = np.cumsum(counts.sum(axis=2)[:, ::-1], axis=1)[:, ::-1]
    curves = [_curve(used, *each, pool.min_cell) for each in zip(at_risk, counts, strict=True)]
    table = curves[0] if by is None else pd.concat(curves, keys=groups)
    table.index.names = [by] * (by is not None) + [time]
    return Survival(table, used, *_log_rank(at_risk, counts[..., 1]), *census["rows"].tolist())


def _curve(grid: Array, at_risk: Array, counts: Array, min_cell: int) -> pd.DataFrame:
    """Estimate one curve on the whole grid, and return it at the ends of merged intervals."""
    died, exposed = counts[:, 1], np.maximum(at_risk, 1)
    starts = cells.merge(died[:, None], min_cell)
    ends = np.append(starts[1:], len(grid)) - 1
    censored, events = np.add.reduceat(counts, starts).T
    # Two numbers at risk differ by the events and the censored times between them.
    is_shown = np.isin(range(len(starts)), cells.merge(censored[:, None], min_cell, least=0))
    survival = np.cumprod(1 - died / exposed)[ends]
    survival[(at_risk[starts] == 0) & (survival > 0)] = np.nan  # follow-up has ended
    with np.errstate(divide="ignore", invalid="ignore"):
        spread = np.sqrt(np.cumsum(died / exposed / (exposed - died)))[ends]
        power = np.exp(special.ndtri(0.975) * spread / -np.log(survival))
        fields = {
            "at_risk": np.where(is_shown, at_risk[starts], np.nan),
            "events": events,
            "survival": survival,
            "se": survival * spread,
            "lower": survival**power,
            "upper": survival ** (1 / power),
        }
    return pd.DataFrame(fields, grid[ends])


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
