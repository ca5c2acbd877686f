"""The kernel of an infinitely wide network, and Gaussian-process regression with it.

The recursion is that of Lee et al. 2018, "Deep Neural Networks as Gaussian Processes".
"""

from dataclasses import dataclass

import numpy as np

from secagg.errors import RangeError, UsageError


def relu(x):
    return np.maximum(x, 0)


class Table:
    """A table of E[φ(u)φ(v)] for Gaussians u and v, by their common variance and correlation.

    The correlations are cosines of evenly spaced angles. So they crowd near 1, where deep layers
    put every pair of inputs and where the expectation bends most.
    """

    def __init__(self, phi, *, low=1e-3, high=100.0, variances=257, correlations=1025, log=True):
        if not (low > 0 if log else low >= 0) or not low < high or min(variances, correlations) < 2:
            raise UsageError("a table needs 0 < low < high, and two points or more on each axis")
        self.variances = (np.geomspace if log else np.linspace)(low, high, variances)
        self.correlations = np.cos(np.linspace(np.pi, 0, correlations))
        # In polar coordinates u = σ·r·cos(a) and v = σ·r·cos(a − θ), with correlation cos(θ). The
        # mean over a is a circular autocorrelation, so one FFT gives it for every θ at once.
        count = 2 * (correlations - 1)
        circle = np.cos((np.arange(count) + 0.5) * 2 * np.pi / count)
        nodes, weights = np.polynomial.legendre.leggauss(48)
        radii = 4 * (nodes + 1)  # the density r·exp(−r²/2) has 1e-14 of its mass beyond 8
        weights = 4 * weights * radii * np.exp(-(radii**2) / 2)
        self.values = np.empty((variances, correlations))
        for row, variance in zip(self.values, self.variances, strict=True):
            spectra = np.fft.rfft(phi(np.sqrt(variance) * np.outer(radii, circle)))
            row[::-1] = np.fft.irfft(weights @ np.abs(spectra) ** 2, count)[:correlations] / count

    def __call__(self, variance, correlation, batch=2**18):
        """Interpolate bilinearly, at one variance and any array of correlations."""
        if not self.variances[0] <= variance <= self.variances[-1]:
            raise RangeError(
                f"a variance of {variance:g} is outside the table's {self.variances[0]:g} to "
                f"{self.variances[-1]:g}; widen it with low= and high="
            )
        upper = max(np.searchsorted(self.variances, variance), 1)
        below, above = self.variances[upper - 1 : upper + 1]
        share = (variance - below) / (above - below)
        row = (1 - share) * self.values[upper - 1] + share * self.values[upper]
        flat = np.ravel(correlation)
        out = np.empty(flat.size)
        for start in range(0, flat.size, batch):
            # Rounding can put a correlation just beyond ±1; interp takes the end value there.
            piece = slice(start, start + batch)
            out[piece] = np.interp(flat[piece], self.correlations, row)
        return out.reshape(np.shape(correlation))


@dataclass(frozen=True)
class Kernel:
    """A network with `depth` hidden layers, on inputs that are scaled so that x·x/d = 1."""

    table: Table
    depth: int
    weight_variance: float
    bias_variance: float

    def __call__(self, cosines):
        """Return the kernel of pairs of inputs, from the cosines between them."""
        covariance = self.bias_variance + self.weight_variance * np.asarray(cosines, float)
        variance = self.bias_variance + self.weight_variance
        for _ in range(self.depth):
            covariance = self._layer(variance, covariance / variance)
            variance = self._layer(variance, 1.0)
        return covariance

    def _layer(self, variance, correlation):
        return self.bias_variance + self.weight_variance * self.table(variance, correlation)

    def diagonal(self, count):
        """Return K(x, x) for `count` inputs. After normalising, it is the same for all."""
        return np.full(count, self(1.0))

    def block(self, products, row_squares, column_squares):
        """Return the kernel between two sets of inputs, from inner products and squared norms."""
        if min(np.min(row_squares), np.min(column_squares)) <= 0:
            raise UsageError("a record is all zeros, so it has no direction; leave it out")
        return self(products / np.sqrt(np.outer(row_squares, column_squares)))


def classify(train_train, train_test, labels, ridge=1e-10):
    """Regress on centred one-hot labels, and pick the class with the largest posterior mean."""
    classes, places = np.unique(labels, return_inverse=True)
    targets = np.eye(len(classes))[places] - 1 / len(classes)
    solved = np.linalg.solve(train_train + ridge * np.eye(len(labels)), targets)
    return classes[np.argmax(train_test.T @ solved, axis=1)]
