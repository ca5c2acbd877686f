"""The analytic Gaussian mechanism (Balle and Wang 2018), without the package's accountant."""

import numpy as np
from scipy import optimize, stats


def analytic(multiplier, rounds=1, delta=1e-5):
    """Return the least ε with Φ(μ/2 − ε/μ) − e^ε·Φ(−μ/2 − ε/μ) ≤ δ, for μ = √rounds/multiplier."""
    mu, log = rounds**0.5 / multiplier, stats.norm.logcdf

    def excess(e):
        return np.exp(log(mu / 2 - e / mu)) - np.exp(e + log(-mu / 2 - e / mu)) - delta

    return optimize.brentq(excess, 0, mu * (mu + 40), xtol=1e-13) if excess(0) > 0 else 0.0
