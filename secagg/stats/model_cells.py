"""Apply the cell rule to the cells that a model's terms single out."""

import math
from functools import reduce

import numpy as np

from secagg.errors import UsageError
from secagg.stats import cells
from secagg.stats.columns import Column
from secagg.stats.formula import Model
from secagg.stats.levels import Levels
from secagg.stats.pool import Array, Pool

MOST_CELLS = 300  # the sums have a value for each pair of cells


def mark(
    pool: Pool,
    model: Model,
    columns: list[list[Column]],
    found: dict[int, Levels],
    varieties: Array,
    events: list[Array] | None,
) -> list[dict[int, Array]]:
    """Return each part's cells of each variable, as a matrix of rows by cells.

    A category is a cell, and so is each value of a number that has only two. Any other number
    marks the rows where it is not zero. A Cox model's outcome marks the events.
    """
    numeric = [v for v in range(len(model.variables)) if v not in found and (v or events is None)]
    samples = [[part[v].numbers for v in numeric] for part in columns]
    marks, pairs = cells.indicators(pool, samples, varieties[numeric])
    odd = [v for v, mark in zip(numeric, marks, strict=True) if mark]
    if events is not None:  # only differences within a site enter the model
        odd += [
            v for v in range(1, len(model.variables)) if cells.small(varieties[v, 0], pool.min_cell)
        ]
    if odd:
        cell = f"the cell of the rows where {model.variables[odd[0]].name!r} has an unusual value"
        raise cells.refusal(cell, pool.min_cell, "leave the variable out")

    def masks(part: list[Column]) -> dict[int, Array]:
        marked = {
            v: np.equal.outer(each.codes(part[v]), range(len(each.labels)))
            for v, each in found.items()
        }
        for v, pair in zip(numeric, pairs, strict=True):
            values = part[v].numbers
            marked[v] = (
                (values != 0)[:, None]
                if pair is None
                else np.equal.outer(cells.residues(values), pair)
            )
        return marked

    marked = [masks(part) for part in columns]
    for each, rows in zip(marked, events or [], strict=False):
        each[0] = rows[:, None]
    return marked


def check(pool: Pool, model: Model, parts: list[dict[int, Array]], outcome: str) -> None:
    """Refuse the model if a term, or a pair of terms, marks a small cell.

    Each entry of X'WX and X'y is a moment over the rows where a cell of one term meets a cell of
    another. Reference categories count too, because their moments follow by subtraction.
    """

    def cross(left: Array, right: Array) -> Array:
        return (left[:, :, None] & right[:, None]).reshape(
            len(left), left.shape[1] * right.shape[1]
        )

    def count(part: dict[int, Array]) -> Array:
        masks = np.hstack([reduce(cross, (part[v] for v in term)) for term in terms]).astype(float)
        return np.asarray((masks.T @ masks)[upper], np.int64)

    terms = [(0,), *(term for term in model.terms if term)]
    widths = [math.prod(parts[0][v].shape[1] for v in term) for term in terms]
    if sum(widths) > MOST_CELLS:
        raise UsageError(f"the model's terms have more than {MOST_CELLS} cells; leave some out")
    upper = np.triu_indices(sum(widths))
    counts = pool.add("cells", map(count, parts))
    if not counts[0]:
        raise UsageError(f"{outcome} is 0 in every row; check its coding")
    is_small = cells.small(counts, pool.min_cell)
    names = [outcome, *(repr(":".join(model.variables[v].name for v in t)) for t in terms[1:])]
    owners = np.repeat(names, widths)
    faults = [list(dict.fromkeys(owners[pair])) for pair in np.transpose(upper)[is_small]]
    if faults:
        simplest = min(faults, key=len)
        cell = "a cell of " + " by ".join(simplest)
        raise cells.refusal(cell, pool.min_cell, "merge categories", "leave out a term")
