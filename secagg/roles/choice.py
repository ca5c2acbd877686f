"""Running a rule on the valid updates, and stating its answer for the whole roster."""

from dataclasses import replace
from typing import Any

import numpy as np

from secagg.ckks.params import Floats
from secagg.errors import RoundError
from secagg.roles.result import Group
from secagg.roles.robust import COEFFICIENT_SCALE
from secagg.rules.base import SIGNIFICANT, Rule, Selection, hidden, require_cohort, require_safe
from secagg.rules.gram import Gram
from secagg.wire.terms import Terms


def require_quorum(terms: Terms, valid: int, rejected: dict[int, str] | None = None) -> None:
    if valid < terms.quorum:
        reasons = "".join(
            f". Client {i}: {reason}" for i, reason in list((rejected or {}).items())[:3]
        )
        raise RoundError(
            f"the round needs {terms.quorum} valid updates and has {valid}, so it releases "
            f"nothing; bring more clients, or lower f or min_clients{reasons}"
        )


def drop_towering(terms: Terms, degrees: Floats) -> dict[int, str]:
    """Make a plain round's degrees a cohort, or raise. If clients state their own, those that dwarf
    all others are set to zero, and returned with the reason: no one claim may fail the round."""
    dropped = {}
    while terms.declared and np.count_nonzero(degrees) > terms.quorum:
        if np.sort(degrees)[-terms.min_clients] >= SIGNIFICANT * degrees.max():
            break
        dropped[member := int(degrees.argmax())] = "its degree is over 1,000 times the others'"
        degrees[member] = 0
    require_cohort(degrees, terms.min_clients)
    return dropped


def choose(
    rule: Rule, group: int, terms: Terms, valid: list[int], matrix: Floats, **details: Any
) -> tuple[Selection, Group]:
    """`matrix` covers the valid members, then the root update if the round has one."""
    n, degrees = len(valid), np.array(terms.degrees, float)[valid]
    root = matrix[n] if terms.rooted else None
    gram = Gram(matrix[:n, :n], degrees / degrees.sum(), not terms.all_pairs, root, **details)
    selection = (rule.for_statistics() if group else rule)._select(gram, terms.min_clients)
    sums = selection.sums
    if rule._built_in and terms.reducer.name == "single":
        sums = hidden(sums[0], terms.min_clients)[None]
    rounded = np.rint(sums * COEFFICIENT_SCALE) / COEFFICIENT_SCALE
    selection = replace(selection, sums=rounded)
    require_safe(selection, terms.min_clients)
    scores = selection.scores
    if scores is None:
        measurable = terms.all_pairs and len(selection.inputs) == 1
        scores = gram.distances_to(selection.coefficients) if measurable else np.full(n, np.nan)

    def spread(values: Floats, absent: float) -> Floats:
        out = np.full((*values.shape[:-1], len(terms.degrees)), absent)
        out[..., valid] = values
        return out

    selection = Selection(spread(selection.sums, 0.0), mix=selection.mix)
    return selection, Group(
        spread(gram.norms, np.nan), selection.coefficients, spread(scores, np.nan)
    )
