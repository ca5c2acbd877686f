"""Section 4, for a private round. The noise is by Canonne, Kamath and Steinke (2020)."""

from itertools import count

import numpy as np

from .encoding import changes
from .primitives import below


def coin(above, under, random):
    """Return True with probability exp(−above/under)."""
    if above > under:
        return coin(1, 1, random) and coin(above - under, under, random)
    return next(k for k in count(1) if below(under * k, random) >= above) % 2 == 1


def noise(sigma, random):
    """Return a discrete Gaussian, by rejection sampling from the discrete Laplace distribution."""
    while True:
        size, is_negative = below(sigma, random), below(2, random)
        if not coin(size, sigma, random):
            continue
        size += sigma * next(k for k in count() if not coin(1, 1, random))
        if (size or not is_negative) and coin((size - sigma) ** 2, 2 * sigma**2, random):
            return -size if is_negative else size


def encode(params, model, reference, random):
    """Return the y of group 0."""
    u = np.concatenate([changes(tensor, model, reference) for tensor in params.groups[0]])
    if not np.isfinite(norm := np.linalg.norm(u)):
        u, norm = np.zeros(len(u)), 0
    whole = np.trunc(u * (params.limit / max(norm, params.limit) / params.Delta))
    return (whole + [noise(2**params.beta, random) for _ in u]) * 2.0 ** (6 - params.beta)
