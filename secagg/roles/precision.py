"""Warnings that a round's error swamps the changes that it carries, with what would cure that."""

import numpy as np

from secagg._util.remedies import KEYWORDS, Spelling, advice
from secagg.encoding.base import PARAMETERS
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters
from secagg.protocol.schemes import Scheme
from secagg.roles.limits import MOST_NAMES
from secagg.roles.result import Result
from secagg.weights.dtypes import Array
from secagg.weights.flat import Flat
from secagg.weights.masks import finite_peak
from secagg.weights.names import some
from secagg.weights.weights import flat_of

_COARSE = 0.01  # an error above this share of the largest change gets a warning
_SAMPLE = 2**14  # the most values of a tensor that `small_size` looks at
_WASTEFUL = 2  # times the noise that an ε needs


def is_coarse(error: float, change: float) -> bool:
    return error > _COARSE * change > 0


def small_size(values: Array, floor: float = 0) -> float:
    """Return the lower quartile of the magnitudes above `floor`, or 0 if there are none.

    A sum holds statistics, each of which matters by itself, so it is judged by its small values.
    """
    sizes = np.abs(values[:: -(-len(values) // _SAMPLE) | 1].astype(np.float64))
    sizes = sizes[sizes > floor]
    return float(np.quantile(sizes, 0.25, method="lower")) if len(sizes) else 0.0


def swamped(scheme: Scheme, result: Flat) -> list[str]:
    """Return the tensors whose error is over 1% of their size in the result."""

    def is_swamped(values: Array, error: float) -> bool:
        if scheme.parameters.summed:
            return error > _COARSE * small_size(values, error)
        return all(error > _COARSE * finite_peak(part) for part in (values[:64], values))

    return [name for name, error in result.noise.items() if is_swamped(result[name], error)]


def excess_noise(parameters: Parameters, senders: int) -> float:
    """Return a private result's noise, divided by what a trusted server would add for that ε."""
    noise = parameters.noise
    return float((senders / noise.honest(parameters.min_clients)) ** 0.5) if noise else 1.0


def of_noise(parameters: Parameters, senders: int, spelling: Spelling) -> str | None:
    if (excess := excess_noise(parameters, senders)) < _WASTEFUL:
        return None
    cause = (
        f"a result of {senders} updates has {excess:.1f} times the noise that its epsilon needs, "
        f"since min_clients is {parameters.min_clients}"
    )
    return cause + advice(["raise {min_clients} to the sites that will surely send"], spelling)


def _of_masks(scheme: Scheme) -> str | None:
    """Warn of masks, since a private round cannot tell one from a tensor that barely moved."""
    if not (names := some(scheme.encoding.masks, MOST_NAMES)):
        return None
    return f"a private round adds noise even to what looks like a mask: {names}; leave masks out"


def of_tensors(scheme: Scheme, names: list[str], spelling: Spelling) -> str | None:
    if not names:
        return None
    remedies = [f"lower {{{scheme.parameters.mode.limit_option}}}"]
    if scheme.parameters.mode is Mode.LINEAR:
        own = "keep values of unlike sizes in separate tensors and map each name to its own {bound}"
        remedies.insert(0, own)
    which = f"tensor{'s' * (len(names) > 1)} {some(names, MOST_NAMES)}"
    cause = f"noise swamps {which}: the error is over 1% of the values' size there"
    return cause + advice(remedies, spelling)


def _remedy(parameters: Parameters, spelling: Spelling) -> str:
    option = parameters.mode.limit_option
    return advice([f"lower {{{option}}} from {parameters.limit:g} towards the changes"], spelling)


def of_update(
    scheme: Scheme, error: float, change: float, spelling: Spelling, degree: int
) -> str | None:
    """Return a warning for a client whose update changes no parameter by more than `change`."""
    if scheme.parameters.noise:
        return _of_masks(scheme)
    error *= min(scheme.encoding.fineness.values(), default=1)
    if not is_coarse(error, change):
        return None
    alike = f" if all state a degree of {degree:,}" if scheme.parameters.declared else ""
    cause = f"the error bound, {error:.1e}{alike}, is over 1% of this update's largest change"
    return cause + _remedy(scheme.parameters, spelling)


def of_aggregator(scheme: Scheme, result: Result) -> str | None:
    """Return a warning for whoever drives an `Aggregator` by hand."""
    if scheme.parameters.noise:
        return of_result(scheme, result, KEYWORDS)
    if not (scheme.parameters.summed or scheme.parameters.bounds):
        return None
    flat = flat_of(result.weights, "the result")
    return of_tensors(scheme, swamped(scheme, flat), KEYWORDS)


def of_result(scheme: Scheme, result: Result, spelling: Spelling) -> str | None:
    """Return a warning for the aggregator, which sees only how far the result has moved."""
    if scheme.parameters.noise:
        found = _of_masks(scheme), of_noise(scheme.parameters, len(result.selected), spelling)
        return ". Also, ".join(filter(None, found)) or None
    encoding, flat = scheme.encoding, flat_of(result.weights, "the result")
    error = min(flat.noise.values(), default=0)
    changes = (np.abs(encoding.difference(flat, b)).max() for b in encoding.blocks_of(PARAMETERS))
    if error <= 0 or any(_COARSE * change >= error for change in changes):
        # A tensor that is no larger than its noise may well be zeros that nobody trains.
        trained = (n for n in swamped(scheme, flat) if finite_peak(flat[n]) > 2 * flat.noise[n])
        return of_tensors(scheme, list(trained), spelling)
    cause = f"the error bound, {error:.1e}, is over 1% of the most that any parameter moved"
    return cause + _remedy(scheme.parameters, spelling)
