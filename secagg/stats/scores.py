"""The ROC curve, its area and the calibration of a model's scores."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from secagg._util.extras import is_instance
from secagg.errors import UsageError
from secagg.stats import bins, cells
from secagg.stats.columns import LARGEST, Column
from secagg.stats.pool import Array, Pool, Summing

_SIZES = np.array([1e-300, 1e-16, 1e-4, 1, 16, 1e4, 1e16, 10 * LARGEST])
_NEAR_ONE = 1 - np.array([0.9, 0.5, 0.1, 1e-3, 1e-6, 1e-9, 1e-12])
_EDGES = np.unique([*-_SIZES, 0, *_SIZES, *_NEAR_ONE, np.nextafter(1, 2)])
_AREA_ERROR = 0.0005  # the standard deviation that binning may add to the area
_CURVE_BINS, _CALIBRATION_BINS = 100, 10


@dataclass(frozen=True, eq=False, repr=False)
class Roc:
    """How well scores predict labels.

    Attributes:
        auc: The area under the ROC curve. It comes from finer bins than `curve` does.
        curve: The rates `fpr` and `tpr` of calling each score from `threshold` up positive.
        calibration: Up to ten bins of scores, with their `count`, their mean score `predicted`
            and their share of positives `observed`. It is None unless all scores are from 0 to 1.
        nobs: The number of rows used.
        dropped: The number of rows that were left out for a missing value.
    """

    auc: float
    curve: pd.DataFrame
    calibration: pd.DataFrame | None
    nobs: int
    dropped: int

    def __repr__(self) -> str:
        table = "" if self.calibration is None else f"\n{self.calibration.round(4)}"
        rows = f"{self.nobs} rows, and {self.dropped} dropped for missing values"
        return f"AUROC {self.auc:.3f}\n{rows}{table}"


def roc(
    site: Summing | None, labels: Any, scores: Any, *, min_cell: int = 5, name: str | None = None
) -> Roc:
    """Return the pooled ROC curve, the area under it and the calibration.

    Args:
        labels: Each row's outcome, 0 or 1, as a list, array, Series or tensor.
        scores: Each row's probability, logit or other score that is higher for label 1.
    """
    with Pool(site, "roc", None, min_cell, name) as pool:
        labels, scores = pool.parts(labels, "labels"), pool.parts(scores, "scores")
        if len(labels) != len(scores):
            raise UsageError(
                f"there are labels for {len(labels)} sites, but scores for {len(scores)}"
            )
        parts = pool.read(_read, zip(labels, scores, strict=True))
        values, positives = [part[0] for part in parts], [part[1] for part in parts]
        census = pool.sum(
            "census",
            (
                {"rows": [len(each), len(hits), lost], "histogram": bins.histogram(each, _EDGES)}
                for each, hits, lost in parts
            ),
        )
        nobs, hits, dropped = census["rows"].tolist()
        if hits in (0, nobs):
            raise UsageError("a ROC curve needs rows of both labels; check the labels' coding")
        if min(hits, nobs - hits) < pool.min_cell:
            raise cells.refusal("one of the two labels", pool.min_cell, "evaluate on more rows")
        coarse = bins.occupied(_EDGES, census["histogram"])
        auc, edges, counts = _area(pool, values, positives, coarse, hits)
        edges, counts = _merged(edges, counts, pool.min_cell)
        are_probabilities = coarse[0].low >= 0 and coarse[-1].low <= 1
        calibration = _calibration(pool, values, edges, counts) if are_probabilities else None
    fpr, tpr = (np.cumsum(np.vstack([[0, 0], counts[::-1]]), axis=0) / counts.sum(axis=0)).T
    curve = pd.DataFrame({"threshold": edges[::-1], "fpr": fpr, "tpr": tpr})
    return Roc(auc, curve, calibration, nobs, dropped)


def _area(
    pool: Pool, values: list[Array], positives: list[Array], coarse: list[bins.Bin], hits: int
) -> tuple[float, Array, Array]:
    """Return the area, and the edges of larger bins with their negatives and positives.

    The fine bins count scores without labels. The labels meet them in a single number, which is
    Mann and Whitney's sum of the ranks of all positives.
    """
    nobs = sum(each.size for each in coarse)
    pairs = hits * (nobs - hits)
    most = _largest_bin(nobs, hits, pool.min_cell)
    [fine] = bins.refine(
        pool,
        [[each] for each in values],
        [coarse],
        lambda _, __, size: max(2, size // most) if size > most else 1,
    )
    lows, highs, sizes = np.array([(each.low, each.high, each.size) for each in fine]).T
    starts = cells.merge(sizes[:, None], pool.min_cell, max(2 * pool.min_cell, nobs / _CURVE_BINS))
    edges, rows = np.r_[-np.inf, lows[starts[1:]], np.inf], np.add.reduceat(sizes, starts)
    counts = pool.add("positives", (bins.histogram(each, edges) for each in positives))
    shares = np.repeat(counts / rows, np.diff([*starts, len(fine)]))
    middles = np.cumsum(sizes) - (sizes - 1) / 2
    spans = np.where([each.is_tied for each in fine], 0, sizes - 1)

    def place(scores: Array) -> tuple[Array, Array]:
        """Return each score's bin, and its interpolated rank less the bin's middle rank."""
        at = np.searchsorted(lows[1:], scores, side="right")
        inside = np.clip(scores, lows[at], highs[at])  # a newcomer's score may be in no bin
        return at, ((inside - lows[at]) / (highs - lows)[at] - 0.5) * spans[at]

    def ranks(scores: Array, hit: Array) -> list[float]:
        # The true offsets in a bin add up to 0. What the interpolated ones add up to is their
        # common error, so the positives' share of that is taken off.
        (at, offsets), (hit_at, hit_offsets) = place(scores), place(hit)
        return [(middles[hit_at] + hit_offsets).sum() - shares[at] @ offsets]

    [total] = pool.add("ranks", map(ranks, values, positives))
    area = float(np.clip((total - hits * (hits + 1) / 2) / pairs, 0, 1))
    return area, edges, np.column_stack([rows.astype(int) - counts, counts])


def _largest_bin(nobs: int, hits: int, min_cell: int) -> int:
    """Return the size of the largest bin that stays whole. Small tables need smaller bins."""
    # An error of e in each rank is one of e / √(pairs · nobs) in the area.
    blur = _AREA_ERROR * math.sqrt(hits * (nobs - hits) * nobs)
    # A bin of m records blurs a rank by m / √12 even if the interpolation does not help. The
    # second limit bounds the bias of a bin that has all the positives at one end.
    plain = min(blur * math.sqrt(12), 5 + nobs / 400)
    # Interpolation leaves about √m / 4, unless the rarer label is crowded into a few bins.
    interpolated = min((4 * blur) ** 2, min(hits, nobs - hits) / 4, 2 * min_cell - 1)
    return int(max(1, plain, interpolated))


def _read(part: tuple[Any, Any]) -> tuple[Array, Array, int]:
    """Return the sorted scores of all rows and of the positive ones, and how many were dropped."""
    labels, scores = _column("labels", part[0]).flags(), _column("scores", part[1]).quantity()
    if len(labels) != len(scores):
        raise UsageError(f"there are {len(labels)} labels, but {len(scores)} scores")
    kept = ~np.isnan(labels + scores)
    return np.sort(scores[kept]), np.sort(scores[kept & (labels == 1)]), int((~kept).sum())


def _column(name: str, values: Any) -> Column:
    if is_instance(values, "torch", "Tensor"):
        values = values.detach().cpu().double().numpy()
    elif isinstance(values, list | tuple):
        values = np.array(
            [each.tolist() if hasattr(each, "tolist") else each for each in values], object
        )
    elif isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    shape = np.shape(values)
    if not shape or shape[1:] not in ((), (1,)):
        raise UsageError(
            f"{name} must have one value for each row, not the shape {shape}; for two "
            "classes, pass the column of the positive one"
        )
    return Column(name, pd.Series(np.asarray(values).reshape(-1)))


def _merged(edges: Array, counts: Array, min_cell: int, least: float = 1) -> tuple[Array, Array]:
    starts = cells.merge(counts, min_cell, least)
    return np.append(edges[starts], np.inf), np.add.reduceat(counts, starts)


def _calibration(pool: Pool, values: list[Array], edges: Array, counts: Array) -> pd.DataFrame:
    """Merge the curve's bins further, so that the two tables never differ by a small cell."""
    edges, counts = _merged(
        edges, counts, pool.min_cell, counts.sum() // (_CALIBRATION_BINS + 1) + 1
    )
    totals = pool.add(
        "calibration",
        (
            [piece.sum() for piece in np.split(each, np.searchsorted(each, edges[1:-1]))]
            for each in values
        ),
    )
    sizes, edges = counts.sum(axis=1), np.clip(edges, 0, 1)
    return pd.DataFrame(
        {
            "low": edges[:-1],
            "high": edges[1:],
            "count": sizes,
            "predicted": totals / sizes,
            "observed": counts[:, 1] / sizes,
        }
    )
