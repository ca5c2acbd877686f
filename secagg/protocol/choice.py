"""Which updates count, and for how much: by their sample counts, or by a robust rule."""

import warnings
from dataclasses import dataclass, field, replace

import numpy as np

from secagg.encoding.base import PARAMETERS
from secagg.errors import PrecisionWarning
from secagg.protocol import weighing
from secagg.protocol.parameters import Parameters
from secagg.ring.params import Floats
from secagg.rules.base import SIGNIFICANT, Rule, Selection, hidden, require_cohort, require_safe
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

    def warn_if_coarse(self) -> None:
        if any(choice.is_coarse for choice in self.choices):
            warnings.warn(
                "the rule's coefficients are too uneven for whole weights up to 255, so the result "
                f"may be over {weighing.FAR:.0%} from the rule's own; see Result.coefficients, and "
                "if the degrees differ a hundredfold, cap the largest",
                PrecisionWarning,
                stacklevel=3,
            )


def towering(degrees: Floats, min_clients: int, quorum: int) -> list[int]:
    """Return the clients whose sample counts dwarf the others', as far as the quorum allows."""
    left, dropped = degrees.copy(), []
    while np.count_nonzero(left) > quorum:
        if np.sort(left)[-min_clients] >= SIGNIFICANT * left.max():
            break
        dropped.append(client := int(left.argmax()))
        left[client] = 0
    return dropped


def drop_towering(parameters: Parameters, degrees: Floats) -> dict[int, str]:
    """Raise unless a linear round's sample counts make a cohort (spec §5, "The close").

    One client's claim must not fail the round. So if clients state their own counts, those that
    dwarf all others are first set to zero in `degrees`, and are returned with the reason.
    """
    min_clients, quorum = parameters.min_clients, parameters.quorum
    dropped = towering(degrees, min_clients, quorum) if parameters.declared else []
    degrees[dropped] = 0
    require_cohort(degrees, min_clients)
    return dict.fromkeys(dropped, "its degree is over 1,000 times the others'")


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


def choose(rule: Rule, group: int, parameters: Parameters, valid: list[int], gram: Gram) -> Choice:
    """Run the rule, and turn its coefficients into sums that the key holders will serve."""
    min_clients, norms = parameters.min_clients, gram.norms
    selection = (rule if group == PARAMETERS else rule.for_statistics())._decide(gram, min_clients)
    wanted = selection.sums
    if rule._built_in and parameters.reducer.name == "single":
        wanted = hidden(wanted[0], min_clients)[None]
    wanted = np.rint(wanted * COEFFICIENT_SCALE) / COEFFICIENT_SCALE
    require_safe(replace(selection, sums=wanted), min_clients)
    applied = np.array([weighing.applied(row, norms, min_clients) for row in wanted])
    selection = replace(selection, sums=applied)
    # Outliers count at the usual norm: rounding away what the rule has all but dropped is no loss.
    is_coarse = weighing.is_far(applied, wanted, np.minimum(norms, weighing.usual_norm(norms)))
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

    for_roster = Selection(spread(applied, 0.0), mix=selection.mix)
    return Choice(for_roster, spread(norms, np.nan), spread(scores, np.nan), is_coarse)
