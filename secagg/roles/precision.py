"""What to tell a user about noise: that a limit of theirs buries the changes, or wastes ε."""

import math

import numpy as np

from secagg._util.remedies import Spelling, advice
from secagg.encoding.base import Checked
from secagg.errors import RangeError
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters
from secagg.protocol.ranges import SWAMPED
from secagg.protocol.schemes import Scheme
from secagg.weights.dtypes import Array
from secagg.weights.flat import Flat

_SAMPLE = 2**14  # the most values of a tensor that `_small_size` looks at
_WASTEFUL = 2  # times the noise that an ε needs


def _small_size(values: Array) -> float:
    """Return the lower quartile of the magnitudes that are not 0."""
    sizes = np.abs(values[:: -(-len(values) // _SAMPLE) | 1].astype(np.float64))
    return float(np.quantile(sizes[sizes > 0], 0.25, method="lower")) if sizes.any() else math.inf


def _with_room(size: float) -> str:
    return f"{10.0 ** math.ceil(math.log10(2 * size)):g}"


def swamping(scheme: Scheme, update: Flat, checked: Checked, degree: int) -> RangeError | None:
    """Return an error if the noise that comes with the user's limit would bury this update.

    A model is buried if most of its changed values are in tensors whose largest change is. A sum
    holds statistics, each of which matters by itself, so the small values of any tensor count.
    """
    parameters, layout, changes = scheme.parameters, scheme.parameters.layout, checked.changes
    noises = {name: noise for name, noise in scheme.noise_bounds(degree).items() if changes[name]}
    by_peak = parameters.bits or not parameters.summed
    ratio = 1 if parameters.bits else SWAMPED  # `bits` asks for noise
    swamped = [
        name
        for name, noise in noises.items()
        if (changes[name] if by_peak else _small_size(update[name])) < ratio * noise
    ]
    buried, changed = (sum(layout[name].size for name in names) for names in (swamped, noises))
    if not swamped or (2 * buried <= changed and not parameters.summed):
        return None
    worst, option = max(swamped, key=lambda name: layout[name].size), parameters.mode.limit_option
    limit = parameters.bounds.get(worst, parameters.limit)
    assert limit is not None
    size = checked.norm if parameters.mode is Mode.ROBUST else changes[worst]
    remedies = [f"leave out {{{option}}}, so that the round sets its own ranges"]
    if float(value := _with_room(size)) < limit:
        whose = "that tensor's " if parameters.mode is Mode.LINEAR and len(noises) > 1 else ""
        remedies.append(f"set {whose}{{{option}}} to {value}")
    return RangeError(
        f"under a limit of {limit:g}, noise would swamp what the update has in tensor {worst!r}",
        option=option,
        tensor=worst,
        remedies=remedies,
    )


def excess_noise(parameters: Parameters, senders: int) -> float:
    """Return a private result's noise, divided by what a trusted server would add for that ε."""
    noise = parameters.noise
    return float((senders / noise.honest(parameters.min_clients)) ** 0.5) if noise else 1.0


def of_noise(parameters: Parameters, senders: int, spelling: Spelling) -> str | None:
    """Return a warning if a private result of this many updates has far more noise than needed."""
    if (excess := excess_noise(parameters, senders)) < _WASTEFUL:
        return None
    cause = (
        f"a result of {senders} updates has {excess:.1f} times the noise that its epsilon needs, "
        f"since min_clients is {parameters.min_clients}"
    )
    return cause + advice(["raise {min_clients} to the sites that will surely send"], spelling)
