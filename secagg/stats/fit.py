"""The result of a regression."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from secagg._util.checks import positive


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """A fitted model. Intervals and p-values use the normal distribution, as statsmodels' GLM does.

    Attributes:
        model: The kind of model and its formula.
        params: The coefficients, as a Series.
        bse: Their standard errors.
        nobs: The number of rows that the model used.
        dropped: The number of rows that were left out for a missing value.
    """

    model: str
    params: pd.Series
    bse: pd.Series
    nobs: int
    dropped: int

    @property
    def pvalues(self) -> pd.Series:
        """The two-sided p-value of each coefficient's Wald test."""
        return 2 * special.ndtr(-np.abs(self.params / self.bse))

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the confidence intervals, with the lower limits in column 0 and the upper in 1."""
        margin = -special.ndtri(positive("alpha", alpha, high=1) / 2) * self.bse
        return pd.DataFrame({0: self.params - margin, 1: self.params + margin})

    def summary(self) -> pd.DataFrame:
        """Return a table of the coefficients, standard errors, p-values and 95% intervals."""
        table = pd.DataFrame({"coef": self.params, "std err": self.bse, "P>|z|": self.pvalues})
        return table.join(self.conf_int().set_axis(["[0.025", "0.975]"], axis=1))

    def __repr__(self) -> str:
        return (
            f"{self.model}\n{self.nobs} rows, and {self.dropped} dropped for missing values\n"
            + str(self.summary().to_string(float_format="{:.4g}".format))
        )
