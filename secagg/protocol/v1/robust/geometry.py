"""What is measured, and in what units. protocols/numerics.md derives the constants, together."""

import numpy as np

from secagg.ckks.gram_kernels import Pairs
from secagg.ckks.params import NOISE, Floats, N, ciphertexts_for
from secagg.encoding.base import Encoding
from secagg.protocol.choice import COEFFICIENT_SCALE
from secagg.protocol.terms import Terms

# All in steps of the encoding, in which the norm's limit is FULL_SCALE.
FULL_SCALE = 2.0**38
SQUARE_RANGE = (-(2.0**12), 1.001 * FULL_SCALE**2)
PROBE_NOISE = 2.0**37
PROBE_LIMIT = 2.0**41
GRAM_NOISE = 2.0**30


def sum_noise(coefficients: Floats) -> Floats:
    """The deviation of a sum's noise: four times its largest multiplier, and at least 2⁴²."""
    return np.asarray(4 * COEFFICIENT_SCALE * np.maximum(coefficients.max(axis=-1), 1))


class Geometry:
    def __init__(self, terms: Terms, encoding: Encoding) -> None:
        self.terms = terms
        self.encoding = encoding
        self.groups = encoding.groups
        self.units = [limit / FULL_SCALE for limit in encoding.limits]  # the value of one step

    def length(self, group: int) -> int:
        """The group's coefficients, padding included."""
        return N * ciphertexts_for(self.encoding.spans[group].size)

    def pairs(self, clients: int) -> Pairs:
        """The entries of the Gram matrix that are measured. The root update, if any, comes last."""
        rows, columns = np.tril_indices(clients + 1 if self.terms.rooted else clients)
        wanted = (rows == columns) | (rows == clients) | self.terms.all_pairs
        return np.stack([rows[wanted], columns[wanted]], axis=1).astype(np.int64)

    def uncertainty(self, group: int) -> tuple[float, float]:
        """`Gram.floor` and `Gram.blur`: eight deviations of the noise in a squared distance."""
        floor = 8 * 6**0.5 * GRAM_NOISE + 2.5 * self.length(group) * NOISE**2
        return floor * self.units[group] ** 2, 8 * 8**0.5 * NOISE * self.units[group]
