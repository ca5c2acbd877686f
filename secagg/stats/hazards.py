"""Cox regression, stratified by site so that no risk set leaves its site."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.stats import design, newton
from secagg.stats.fit import Fit
from secagg.stats.formula import parse
from secagg.stats.pool import Array, Pool, Summing
from secagg.stats.survival import durations


def cox(
    site: Summing | None,
    frame: Any,
    formula: str,
    *,
    status: Hashable,
    ties: str = "breslow",
    min_cell: int = 5,
    name: str | None = None,
) -> Fit:
    """Fit a proportional hazards model in which each site has its own baseline hazard.

    The coefficients are logarithms of hazard ratios. Rows with a missing value are left out.

    Args:
        formula: The time and its covariates, such as "days ~ age + C(arm)".
        status: The column that is 1 for an event, and 0 for a censored time.
        ties: "breslow" as in statsmodels, or "efron" as in R and lifelines.
    """
    if not isinstance(ties, str) or ties not in ("breslow", "efron"):
        raise UsageError(f"ties must be 'breslow' or 'efron', not {shown(ties)}", option="ties")
    model = parse(formula)
    if not any(model.terms):
        raise UsageError("a Cox model needs a covariate; add one to the formula", option="formula")
    # Categories are coded as if there were an intercept, which the baseline hazard then absorbs.
    model = replace(model, terms=[(), *(term for term in model.terms if term)])

    def read(frame: pd.DataFrame) -> design.Rows:
        rows = design.complete_rows(model, frame, status)
        durations(rows.columns[0])
        rows.columns[-1].flags()
        return rows

    title = f"cox {model.text}, status {status}, {ties}"
    with Pool(site, title, None, min_cell, name) as pool:
        parts = pool.read(read, pool.parts(frame))
        times = [part.columns[0].numbers for part in parts]
        events = [part.columns[-1].numbers == 1 for part in parts]
        built = design.build(pool, model, parts, events)
        names, raw = built.names[1:], [x[:, 1:] for x in built.matrices]
        centred = [x - x.sum(axis=0) / max(len(x), 1) for x in raw]
        basis = newton.orthonormal(pool, centred, raw, names, " within the sites")
        strata = list(zip(basis.matrices, times, events, strict=True))
        point, covariance = newton.maximise(
            pool, basis, lambda point: (_stratum(*each, point, ties) for each in strata)
        )
    back = basis.transform
    bse = np.sqrt((back @ covariance * back).sum(axis=1))
    return Fit(
        title, pd.Series(back @ point, names), pd.Series(bse, names), built.nobs, built.dropped
    )


def _stratum(z: Array, times: Array, events: Array, point: Array, ties: str) -> newton.Derivatives:
    """Return one site's partial log-likelihood and its derivatives."""
    if not events.any():
        return 0.0, np.zeros_like(point), np.zeros((len(point), len(point)))
    order = np.argsort(times, kind="stable")
    z, times, events = z[order], times[order], events[order]
    _, first, tie = np.unique(times, return_index=True, return_inverse=True)
    own, eta, lowest = tie[events], z @ point, z.min(axis=0)
    # Each time's sums of exp(eta) and z·exp(eta) over its risk set. They are kept as logarithms,
    # because one extreme row can put the others' risks below the range of a float.
    with np.errstate(divide="ignore"):
        logs = eta[:, None] + np.log(np.column_stack([np.ones(len(z)), z - lowest]))
    sums = np.logaddexp.accumulate(logs[::-1])[::-1][first]
    total, means = sums[:, 0], np.exp(sums[:, 1:] - sums[:, :1]) + lowest
    # For each further event at one time, Efron takes a larger share of them out of the risk set.
    share = (np.arange(len(own)) - np.searchsorted(own, own)) / np.bincount(own)[own]
    share *= ties == "efron"
    dying = events * np.exp(eta - total[tie])
    left = 1 - share * np.add.reduceat(dying, first)[own]
    means = means[own] - share[:, None] * np.add.reduceat(dying[:, None] * z, first)[own]
    means /= left[:, None]
    # Each row's expected number of events: its risk times the cumulative hazard at its time.
    with np.errstate(divide="ignore"):
        hazard = np.logaddexp.accumulate(np.log(np.bincount(own, 1 / left, len(first))) - total)
    expected = np.exp(eta + hazard[tie]) - dying * np.bincount(own, share / left, len(first))[tie]
    value = (eta[events] - total[own] - np.log(left)).sum()
    return value, (z[events] - means).sum(axis=0), z.T * expected @ z - means.T @ means
