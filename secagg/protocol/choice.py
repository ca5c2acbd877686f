"""Which updates a robust rule counts, and for how much."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from secagg.encoding.base import PARAMETERS
from secagg.errors import PrecisionWarning
from secagg.protocol import weighing
from secagg.protocol.parameters import Parameters
from secagg.ring.params import Floats
from secagg.rules.base import Rule, Selection, require_safe, too_few_chosen
from secagg.rules.gram import Gram

COEFFICIENT_SCALE = 2.0**40  # a rule's coefficients are rounded to multiples of its inverse


@dataclass(frozen=True)
class Choice:
    """A rule's choice for one group of values, with an entry for every client on the roster."""

    selection: Selection
    norms: Floats
    scores: Floats
    is_coarse: bool  # whether whole weights may have moved a sum far from the rule's


@dataclass
class Findings:
    """What the aggregator has found out about the updates so far."""

    coefficients: Floats
    rejected: dict[int, str] = field(default_factory=dict)
    choices: list[Choice] = field(default_factory=list)  # for each group that was measured
    excluded: dict[bytes, str] = field(default_factory=dict)  # the key holders left out, and why

    def warn_if_coarse(self) -> None:
        if any(choice.is_coarse for choice in self.choices):
            warnings.warn(
                "the rule's coefficients are too uneven for the key holders' weights, so the "
                f"result may be over {weighing.FAR:.0%} from the rule's own; see "
                "Result.coefficients",
                PrecisionWarning,
                stacklevel=3,
            )


def gram_of(
    parameters: Parameters,
    valid: list[int],
    matrix: Floats,
    *,
    floor: float,
    blur: float,
    seed: bytes,
) -> Gram:
    """Wrap inner products for a rule. `matrix` covers the valid clients, then any root update."""
    n, degrees = len(valid), np.array(parameters.degrees, float)[valid]
    root = matrix[n] if parameters.rooted else None
    shares = weighing.evened(degrees / degrees.sum(), parameters.min_clients)
    return Gram(matrix[:n, :n], shares, not parameters.all_pairs, root, floor, blur, seed)


def is_near(gram: Gram, coefficients: Floats, wanted: Floats) -> bool:
    """Return whether other coefficients give a result as near the `wanted` one as usual updates."""
    change = coefficients - wanted
    if gram.norms_only:
        return bool(np.abs(change) @ gram.norms <= weighing.usual_norm(gram.norms))
    return bool(
        change @ gram.matrix @ change <= weighing.usual_norm(gram.distances_to(wanted)) ** 2
    )


def choose(
    rule: Rule,
    group: int,
    parameters: Parameters,
    valid: list[int],
    gram: Gram,
    amend: Callable[[Selection], Selection] = lambda selection: selection,
) -> Choice:
    """Run the rule, and turn its coefficients into sums that the key holders will serve.

    `amend` may put other sums in their place, in a round that repeats an earlier one.
    """
    min_clients, norms = parameters.min_clients, gram.norms
    selection = (rule if group == PARAMETERS else rule.for_statistics())._decide(gram, min_clients)
    own = np.rint(selection.sums * COEFFICIENT_SCALE) / COEFFICIENT_SCALE
    require_safe(replace(selection, sums=own), min_clients)
    wanted = np.array([weighing.evened(row, min_clients) for row in own])
    is_single = parameters.reducer.name == "single"
    if is_single and not is_near(gram, wanted[0], own[0]):  # the cap would let an outlier back in
        raise too_few_chosen(int(np.count_nonzero(wanted > wanted.max() / 1.001)), min_clients)
    applied = np.array([weighing.applied(row, norms, min_clients) for row in wanted])
    # Outliers count at the usual norm: rounding away what the rule has all but dropped is no loss.
    sizes = np.minimum(norms, weighing.usual_norm(norms))
    is_shrunk = is_single and 2 * wanted.sum() < own.sum()
    selection = amend(replace(selection, sums=applied))
    is_coarse = selection.sums is applied and (weighing.is_far(applied, wanted, sizes) or is_shrunk)
    if selection.scores is not None:
        scores = selection.scores
    elif parameters.all_pairs and len(selection.inputs) == 1:
        scores = gram.distances_to(selection.coefficients)
    else:
        scores = np.full(len(valid), np.nan)

    def spread(values: Floats, absent: float) -> Floats:
        out = np.full((*values.shape[:-1], parameters.clients), absent)
        out[..., valid] = values
        return out

    for_roster = Selection(spread(selection.sums, 0.0), mix=selection.mix)
    return Choice(for_roster, spread(norms, np.nan), spread(scores, np.nan), is_coarse)
