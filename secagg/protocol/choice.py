"""Which updates count, and for how much: by their degrees, or by a rule."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from secagg.ring.params import Floats
from secagg.encoding.base import PARAMETERS
from secagg.errors import PrecisionWarning
from secagg.protocol.parameters import Terms
from secagg.rules.base import SIGNIFICANT, Rule, Selection, hidden, require_cohort, require_safe
from secagg.rules.gram import Gram

COEFFICIENT_SCALE = 2.0**40  # a rule's coefficients are rounded to multiples of its inverse
_FAR = 0.02
# What a protocol makes of one sum's coefficients, given the updates' norms and `min_clients`.
Applied = Callable[[Floats, Floats, int], Floats]


@dataclass(frozen=True)
class Choice:
    """A rule's answer for one group, stated for the whole roster."""

    selection: Selection
    norms: Floats
    scores: Floats
    is_coarse: bool  # whether the protocol's weights may have moved a sum far from the rule's


@dataclass
class Tally:
    """What the aggregator has found out about the updates so far."""

    coefficients: Floats
    rejected: dict[int, str] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)  # for each group that was measured

    def warn_if_coarse(self) -> None:
        if any(choice.is_coarse for choice in self.choices):
            warnings.warn(
                "the rule's coefficients are too uneven for whole weights up to 255, so the result "
                f"may be over {_FAR:.0%} from the rule's own; see Result.coefficients, and if the "
                "degrees differ a hundredfold, cap the largest",
                PrecisionWarning,
                stacklevel=3,
            )


def usual_norm(norms: Floats) -> float:
    """A longer update counts as an outlier."""
    return 2 * float(np.median(norms))


def is_far(applied: Floats, wanted: Floats, norms: Floats) -> bool:
    """Whether other coefficients may move a sum by much, against its terms' norms."""
    return bool(np.any(np.abs(applied - wanted) @ norms > _FAR * (wanted @ norms)))


def towering(degrees: Floats, min_clients: int, quorum: int) -> list[int]:
    """Those whose degrees dwarf all others, as far as the quorum can spare them."""
    left, dropped = degrees.copy(), []
    while np.count_nonzero(left) > quorum:
        if np.sort(left)[-min_clients] >= SIGNIFICANT * left.max():
            break
        dropped.append(member := int(left.argmax()))
        left[member] = 0
    return dropped


def drop_towering(terms: Terms, degrees: Floats) -> dict[int, str]:
    """Make a plain round's degrees a cohort, or raise.

    If clients state their own, those that dwarf all others are set to zero, and returned with the
    reason: no one claim may fail the round.
    """
    dropped = towering(degrees, terms.min_clients, terms.quorum) if terms.declared else []
    degrees[dropped] = 0
    require_cohort(degrees, terms.min_clients)
    return dict.fromkeys(dropped, "its degree is over 1,000 times the others'")


def gram_of(
    terms: Terms, valid: list[int], matrix: Floats, *, floor: float, blur: float, seed: bytes
) -> Gram:
    """`matrix` covers the valid members, then the root update if the round has one."""
    n, degrees = len(valid), np.array(terms.degrees, float)[valid]
    root = matrix[n] if terms.rooted else None
    shares = degrees / degrees.sum()
    return Gram(matrix[:n, :n], shares, not terms.all_pairs, root, floor, blur, seed)


def choose(
    rule: Rule,
    group: int,
    terms: Terms,
    valid: list[int],
    gram: Gram,
    applied: Applied | None = None,
) -> Choice:
    group_rule = rule if group == PARAMETERS else rule.for_statistics()
    selection = group_rule._decide(gram, terms.min_clients)
    sums = selection.sums
    if rule._built_in and terms.reducer.name == "single":
        sums = hidden(sums[0], terms.min_clients)[None]
    selection = replace(selection, sums=np.rint(sums * COEFFICIENT_SCALE) / COEFFICIENT_SCALE)
    require_safe(selection, terms.min_clients)
    is_coarse = False
    if applied is not None:
        rows = np.array([applied(row, gram.norms, terms.min_clients) for row in selection.sums])
        # To drop an outlier that the rule has all but dropped is no loss.
        is_coarse = is_far(rows, selection.sums, np.minimum(gram.norms, usual_norm(gram.norms)))
        selection = replace(selection, sums=rows)
    if selection.scores is not None:
        scores = selection.scores
    elif terms.all_pairs and len(selection.inputs) == 1:
        scores = gram.distances_to(selection.coefficients)
    else:
        scores = np.full(len(valid), np.nan)

    def spread(values: Floats, absent: float) -> Floats:
        out = np.full((*values.shape[:-1], terms.clients), absent)
        out[..., valid] = values
        return out

    for_roster = Selection(spread(selection.sums, 0.0), mix=selection.mix)
    return Choice(for_roster, spread(gram.norms, np.nan), spread(scores, np.nan), is_coarse)
