"""Maximise a pooled likelihood by Newton's method, on columns that are made orthonormal first."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from secagg.errors import UsageError
from secagg.stats.pool import Array, Pool

MOST_STEPS = 60
_COLLINEAR = 1e-12  # a combination of columns this small, beside their values, is rounding error
# One site's log-likelihood, its gradient and its information matrix.
Derivatives = tuple[float, Array, Array]


@dataclass(frozen=True)
class Basis:
    """Each part's `matrix @ transform`. Over all sites, its columns are orthonormal."""

    matrices: list[Array]
    transform: Array
    lengths: Array  # of the original columns
    names: list[str]


def _pack(matrix: Array) -> Array:
    return np.asarray(matrix[np.triu_indices(len(matrix))])


def _unpack(values: Array, size: int) -> Array:
    matrix = np.zeros((size, size))
    matrix[np.triu_indices(size)] = values
    return matrix + np.triu(matrix, 1).T


def _leading(names: list[str], weights: Array, share: float) -> str:
    weights = np.abs(weights)
    return ", ".join(
        name for name, w in zip(names, weights, strict=True) if w >= share * weights.max()
    )


def orthonormal(
    pool: Pool, centred: list[Array], raw: list[Array], names: list[str], where: str = ""
) -> Basis:
    """Whiten the columns, and refuse collinear ones.

    X'X loses half of the digits, so a nearly singular one is summed again after a first
    whitening. `raw` has the columns before centring, whose size says what rounding error is.
    """
    transform, lengths = np.eye(len(names)), None
    for _ in range(4):
        total = pool.sum(
            "products",
            (
                {"products": _pack(z.T @ z), "squares": (x**2).sum(axis=0)}
                for z, x in zip((each @ transform for each in centred), raw, strict=True)
            ),
        )
        gram, sizes = _unpack(total["products"], len(names)), np.sqrt(total["squares"])
        lengths = np.sqrt(np.diag(gram)) if lengths is None else lengths
        if (is_constant := lengths <= _COLLINEAR * sizes).any():
            raise UsageError(
                f"{_leading(names, is_constant * 1.0, 1)} does not vary{where}, so it is collinear "
                "with the baseline; leave it out, or merge categories if it is an empty cell"
            )
        _require_independent(transform * sizes[:, None], np.sqrt(np.diag(gram)), names, where)
        transform, is_done = _whiten(transform, gram)
        if is_done:
            _require_independent(transform * sizes[:, None], np.ones(len(names)), names, where)
            return Basis([each @ transform for each in centred], transform, lengths, names)
    raise UsageError(f"the covariates are nearly collinear{where}; leave some of them out")


def _require_independent(weights: Array, lengths: Array, names: list[str], where: str) -> None:
    for combination, length in zip(weights.T, lengths, strict=True):
        if length < _COLLINEAR * np.abs(combination).max():
            culprits = _leading(names, combination, 1e-4)
            raise UsageError(f"{culprits} are collinear{where}; leave one of them out")


def _whiten(transform: Array, gram: Array) -> tuple[Array, bool]:
    """Divide by the Cholesky factor of `gram`, and say whether that was accurate.

    Every site needs the very same basis. LAPACK's rounding varies with the processor, and a
    nearly singular matrix magnifies it, so this uses only elementwise arithmetic.
    """
    transform, rest = transform.copy(), gram.copy()
    for j in range(len(gram)):
        pivot = np.sqrt(max(rest[j, j], 1e-14 * gram[j, j]))
        row = rest[j, j + 1 :] / pivot
        transform[:, j] /= pivot
        transform[:, j + 1 :] -= np.outer(transform[:, j], row)
        rest[j + 1 :, j + 1 :] -= np.outer(row, row)
    return transform, bool((np.diag(rest) > 1e-6 * np.diag(gram)).all())


def evaluate(pool: Pool, parts: Iterable[Derivatives]) -> Derivatives:
    total = pool.sum(
        "step",
        (
            {"likelihood": value, "gradient": slope, "information": _pack(curve)}
            for value, slope, curve in parts
        ),
    )
    gradient = total["gradient"]
    return float(total["likelihood"]), gradient, _unpack(total["information"], len(gradient))


def maximise(
    pool: Pool,
    basis: Basis,
    derivatives: Callable[[Array], Iterable[Derivatives]],
    *,
    ceiling: float = np.inf,
    cautious: bool = False,
) -> tuple[Array, Array]:
    """Return the estimate in the basis, and its covariance.

    A log-likelihood above `ceiling` proves that the covariates separate the outcomes. With
    `cautious`, a long step is first tried on the likelihood alone: if it overshoots, one row can
    outweigh all the others, and the gradient would be that row's covariates.
    """
    point = step = np.zeros(len(basis.names))
    best, flat = -np.inf, 0
    for _ in range(MOST_STEPS):
        parts, floor = list(derivatives(point + step)), best - 1e-9 * (1 + abs(best))
        is_long = cautious and np.linalg.norm(step) > 3  # the norm bounds each row's change
        if is_long and pool.add("trial", (part[0] for part in parts)) < floor:
            step = step / 2
            continue
        value, gradient, information = evaluate(pool, parts)
        if value < floor:
            step = step / 2
            continue
        point, best = point + step, value
        values, vectors = np.linalg.eigh(information)
        if values[0] <= 1e-15 * values[-1] or values[-1] <= 0:
            raise _separation(basis, vectors[:, 0])
        covariance = vectors / values @ vectors.T
        step = covariance @ gradient
        gain = gradient @ step  # the square of the step's length in standard errors
        # Under separation the likelihood levels off, while the predictions keep moving.
        flat = flat + 1 if gain < 1e-8 and np.linalg.norm(step) > 0.1 else 0
        if flat == 2 or value > ceiling:
            raise _separation(basis, step)
        if not flat and (gain < 1e-15 or np.linalg.norm(step) < 1e-9):
            return point + step, covariance
    raise UsageError(
        f"the model did not converge in {MOST_STEPS} steps; look for extreme values, or leave "
        "out some terms"
    )


def _separation(basis: Basis, direction: Array) -> UsageError:
    weights = basis.transform @ direction * basis.lengths
    if len(weights) > 1:
        weights[[name == "Intercept" for name in basis.names]] = 0
    return UsageError(
        f"the model has no finite estimate for {_leading(basis.names, weights, 0.2)}, because of "
        "perfect separation: some rows' outcomes are predicted exactly, as in a category without "
        "events; merge categories, or leave out the term"
    )
