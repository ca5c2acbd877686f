"""Which updates a robust rule counts, and for how much."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from secagg.encoding.base import PARAMETERS
from secagg.errors import PrecisionWarning, RoundError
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
    too_near: RoundError | None = None  # if noise swamps the differences between the updates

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
    shares = degrees / degrees.sum()
    return Gram(matrix[:n, :n], shares, not parameters.all_pairs, root, floor, blur, seed)


def spread_of(gram: Gram, coefficients: Floats) -> tuple[Floats, float]:
    """Return each update's distance from a rule's result, or else its norm, and the usual limit.

    An update beyond that limit is an outlier. Only the updates that the rule has chosen set it.
    """
    sizes = gram.norms if gram.norms_only else gram.distances_to(coefficients)
    return sizes, weighing.usual_norm(sizes[coefficients > 0])


def _evened(gram: Gram, coefficients: Floats, min_clients: int) -> Floats:
    sizes, limit = spread_of(gram, coefficients)
    if (even := weighing.evened(coefficients, gram.norms, sizes > limit, min_clients)) is None:
        raise too_few_chosen(int(np.count_nonzero(coefficients[sizes <= limit])), min_clients)
    return even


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
    if parameters.reducer.name == "single":
        wanted = _evened(gram, own[0], min_clients)[None]
    else:  # an outlier can shrink its own bucket, which the rule then tolerates as a bad one
        wanted = np.array([weighing.capped(row, min_clients) for row in own])
    applied = np.array([weighing.applied(row, norms, min_clients) for row in wanted])
    # Outliers count at the usual norm: rounding away what the rule has all but dropped is no loss.
    sizes = np.minimum(norms, weighing.usual_norm(norms))
    selection = amend(replace(selection, sums=applied))
    is_coarse = selection.sums is applied and weighing.is_far(applied, wanted, sizes)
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
