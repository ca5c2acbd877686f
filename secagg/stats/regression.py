"""Linear, logistic and Poisson regression."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.stats import design, newton
from secagg.stats.fit import Fit
from secagg.stats.formula import parse
from secagg.stats.pool import Array, Pool, Summing


# A family takes outcomes and linear predictors. It returns the log-likelihoods up to a constant,
# the residuals and the weights.
def _gaussian(y: Array, eta: Array) -> tuple[Array, Array, Array]:
    return -((y - eta) ** 2) / 2, y - eta, np.ones_like(eta)


def _binomial(y: Array, eta: Array) -> tuple[Array, Array, Array]:
    sign = 2 * y - 1
    miss = special.expit(-sign * eta)
    return special.log_expit(sign * eta), sign * miss, miss * special.expit(sign * eta)


def _poisson(y: Array, eta: Array) -> tuple[Array, Array, Array]:
    eta = np.minimum(eta, 300)  # a step that goes so far is taken back
    mean = np.exp(eta)
    return y * eta - mean, y - mean, mean


_FAMILIES = {"gaussian": _gaussian, "binomial": _binomial, "poisson": _poisson}


def glm(
    site: Summing | None,
    frame: Any,
    formula: str,
    *,
    family: str = "gaussian",
    min_cell: int = 5,
    name: str | None = None,
) -> Fit:
    """Fit a generalised linear model to the pooled rows that have no missing value.

    Args:
        formula: The outcome and its covariates, such as "died ~ age + C(sex)".
        family: "gaussian" for linear regression, "binomial" for logistic regression of an outcome
            that is 0 or 1, or "poisson" for counts.
    """
    if not isinstance(family, str) or family not in _FAMILIES:
        raise UsageError(
            f"family must be 'gaussian', 'binomial' or 'poisson', not {shown(family)}",
            option="family",
        )
    model = parse(formula)
    if model.variables[0].is_categorical:
        raise UsageError(
            "the outcome cannot be C(...); write it like I(outcome == 'dead')", option="formula"
        )

    def read(frame: pd.DataFrame) -> design.Rows:
        rows = design.complete_rows(model, frame)
        outcome = rows.columns[0]
        values = outcome.flags() if family == "binomial" else outcome.quantity()
        if family == "poisson" and (values < 0).any():
            raise UsageError(f"{outcome.name!r} must hold counts, but has a negative value")
        return rows

    title = f"glm {family} {model.text}"
    with Pool(site, title, None, min_cell, name) as pool:
        parts = pool.read(read, pool.parts(frame))
        built = design.build(pool, model, parts)
        params, bse = _fit(pool, built, [part.columns[0].numbers for part in parts], family)
    return Fit(
        title,
        pd.Series(params, built.names),
        pd.Series(bse, built.names),
        built.nobs,
        built.dropped,
    )


def _fit(
    pool: Pool, built: design.Design, outcomes: list[Array], family: str
) -> tuple[Array, Array]:
    totals = (
        np.append(x.sum(axis=0), y.sum()) for x, y in zip(built.matrices, outcomes, strict=True)
    )
    *_, mean = means = pool.add("totals", totals) / built.nobs
    if family == "binomial" and mean == 1:
        raise UsageError("the outcome is 1 in every row; check its coding")
    # If the model has a constant, centre the other columns and start from the outcome's mean.
    constant = np.isin(range(len(built.names)), built.constant)
    centre = np.where(constant | ~constant.any(), 0, means[:-1])
    link: Any = {"gaussian": float, "binomial": special.logit, "poisson": np.log}[family]
    start = link(mean) if constant.any() else 0.0
    basis = newton.orthonormal(
        pool, [x - centre for x in built.matrices], built.matrices, built.names
    )

    def derivatives(point: Array) -> Iterator[newton.Derivatives]:
        for z, y in zip(basis.matrices, outcomes, strict=True):
            y, eta = (y - start, z @ point) if family == "gaussian" else (y, start + z @ point)
            values, residuals, weights = _FAMILIES[family](y, eta)
            yield values.sum(), z.T @ residuals, z.T * weights @ z

    if family == "gaussian":  # the first step is exact, and the second gives the residuals
        point = np.zeros(len(built.names))
        for _ in range(2):
            value, gradient, information = newton.evaluate(pool, derivatives(point))
            point = point + np.linalg.solve(information, gradient)
        covariance = np.linalg.inv(information) * -2 * value / (built.nobs - len(point))
    else:
        # Above log(1/2), every single row is on the right side.
        ceiling = np.log(0.5) if family == "binomial" else np.inf
        point, covariance = newton.maximise(
            pool, basis, derivatives, ceiling=ceiling, cautious=family == "poisson"
        )
    back = basis.transform - np.outer(constant, centre @ basis.transform)
    return back @ point + start * constant, np.sqrt((back @ covariance * back).sum(axis=1))
