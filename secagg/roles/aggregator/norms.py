"""What the aggregator makes of a robust round's norms: its limit, and whether noise buries it."""

from collections.abc import Mapping, Sequence

import numpy as np

from secagg.encoding.base import PARAMETERS
from secagg.errors import RoundError
from secagg.protocol.choice import Findings
from secagg.protocol.configuration import Configuration
from secagg.protocol.ranges import OUTLIER, Ranges, robust_ranges
from secagg.protocol.schemes import Scheme, root_level
from secagg.protocol.schemes.robust import FULL_SCALE, NOISE, RobustScheme
from secagg.ring.params import Floats

_TOO_LONG = f"its norm is over {2**OUTLIER} times the median"
# The updates' values must differ by this many deviations of the noise: under a limit that the round
# has set, and under the user's.
_CLEAR, _CLEAR_ENOUGH = 200, 20
_TINY = 256  # values, up to which the noise under the round's own limit is float32's rounding
_SMALL = 2**14  # values, up to which updates that cannot be told apart are as good as equal


def ranges_for(
    configuration: Configuration, scheme: Scheme, levels: Mapping[int, int], findings: Findings
) -> Ranges:
    """Set the limit from the levels of the clients' norms, and reject those that are far above."""
    least, may_scale = root_level(configuration, scheme), not configuration.hides
    ranges = robust_ranges(scheme.parameters, levels, least, may_scale=may_scale)
    findings.rejected |= dict.fromkeys(sorted(levels.keys() - ranges.clients), _TOO_LONG)
    scheme.parameters.require_quorum(len(ranges.clients), findings.rejected)
    return ranges


def too_near(
    scheme: RobustScheme, gram: Floats, sums: Sequence[tuple[Floats, float]]
) -> RoundError | None:
    """Check [G11]: in a round with no reference, the updates differ by far more than the noise.

    Whole models fail that, since the noise grows with their norm and not with their changes. `gram`
    covers the valid updates. `sums` has each mean's coefficients for those, and its squared norm.
    """
    noise, size = scheme.noise_share(PARAMETERS), scheme.parameters.layout.parameters.size
    squares = np.diag(gram)
    spreads = [
        float(shares @ squares - square - noise * (1 - shares @ shares))
        for shares, square in sums
        if np.count_nonzero(shares) > 1
    ]
    if scheme.parameters.all_pairs and len(gram) > 1:  # a bad minority cannot lower this median
        distances = (squares + squares[:, None])[~np.eye(len(gram), dtype=bool)] / 2
        distances -= gram[~np.eye(len(gram), dtype=bool)]
        spreads.append(float(np.median(np.median(distances.reshape(len(gram), -1), 1))) - noise)
    # This share of the limit would do for the usual update. An outlier may have raised the limit.
    needed = min(1, 3 * np.sqrt(max(np.median(squares) - noise, 0)) / FULL_SCALE)
    is_strict = scheme.parameters.limit is None and size > _TINY
    least = NOISE * max(_CLEAR_ENOUGH, _CLEAR * needed * is_strict)
    floor = scheme.uncertainty(PARAMETERS)[0] / scheme.units[PARAMETERS] ** 2
    spread, is_snug = max(spreads, default=np.inf), scheme.parameters.limit or needed > 1 / 4
    may_be_equal = (size <= _SMALL and is_snug) or np.median(squares) - noise <= floor
    if spread >= size * least**2 or (spread <= floor and may_be_equal):
        return None
    remedies = ["if they are whole models, pass the model that they came from as {reference}"]
    return RoundError(
        "the updates are so near each other that noise would swamp their differences",
        option="reference",
        remedies=remedies + ["leave out {max_norm}"] * bool(scheme.parameters.limit),
    )
