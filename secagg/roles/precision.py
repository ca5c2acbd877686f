"""Whether a round's error swamps the changes that it is to carry, and what would cure that."""

from collections.abc import Iterable

import numpy as np

from secagg._util.remedies import KEYWORDS, Spelling, advice
from secagg.encoding.base import PARAMETERS
from secagg.weights.masks import finite_peak
from secagg.protocol.job import Job
from secagg.protocol.modes import PLAIN
from secagg.protocol.parameters import Policy
from secagg.roles.limits import MOST_NAMES
from secagg.roles.result import Result
from secagg.weights.dtypes import Array
from secagg.weights.flat import Flat
from secagg.weights.names import some
from secagg.weights.weights import flat_of

_COARSE = 0.01  # of the largest change
_FULL = 2.0**-25  # of the limit: twice a mean's error, where stated degrees cost no precision
_SAMPLE = 2**14  # values of a tensor
_WASTEFUL = 2  # times the noise that an ε needs


def is_coarse(error: float, change: float) -> bool:
    return error > _COARSE * change > 0


def small_size(values: Array, floor: float = 0) -> float:
    """The lower quartile of the magnitudes above `floor`, or 0.

    A sum is of statistics, of which each matters by itself, and so is judged by its small ones.
    """
    sizes = np.abs(values[:: -(-len(values) // _SAMPLE) | 1].astype(np.float64))
    sizes = sizes[sizes > floor]
    return float(np.quantile(sizes, 0.25, method="lower")) if len(sizes) else 0.0


def swamped(job: Job, result: Flat, names: Iterable[str]) -> list[str]:
    """Those of these tensors whose error is over 1% of their size in the result."""

    def is_swamped(values: Array, error: float) -> bool:
        if job.terms.summed:
            return error > _COARSE * small_size(values, error)
        return all(error > _COARSE * finite_peak(part) for part in (values[:64], values))

    return [name for name in names if is_swamped(result[name], result.noise[name])]


def excess_noise(terms: Policy, senders: int) -> float:
    """A private result's noise, over what a trusted server would add for the same ε."""
    return float((senders / terms.noise.honest(terms.min_clients)) ** 0.5) if terms.noise else 1.0


def of_noise(terms: Policy, senders: int, spelling: Spelling) -> str | None:
    if (excess := excess_noise(terms, senders)) < _WASTEFUL:
        return None
    cause = (
        f"a result of {senders} updates has {excess:.1f} times the noise that its epsilon needs, "
        f"since min_clients is {terms.min_clients}"
    )
    return cause + advice(["raise {min_clients} to the sites that will surely send"], spelling)


def _of_masks(job: Job) -> str | None:
    """A private round cannot tell a mask from a tensor that has moved by less than the noise."""
    if not (names := some(job.encoding.masks, MOST_NAMES)):
        return None
    return f"a private round adds noise even to what looks like a mask: {names}; leave masks out"


def of_tensors(job: Job, names: list[str], spelling: Spelling) -> str | None:
    if not names:
        return None
    remedies = [f"lower {{{job.terms.mode.limit_option}}}"]
    if job.terms.mode is PLAIN:
        protocol = "" if job.settings.key_holders else ", which takes {key_holders}"
        remedies = [
            "keep values of unlike sizes in separate tensors and map each name to its own "
            "{bound}" + protocol,
            *remedies,
        ]
    cause = (
        f"noise swamps {some(names, MOST_NAMES)}: the error is over 1% of the values' size there"
    )
    return cause + advice(remedies, spelling)


def degrees_cost_precision(job: Job, error: float) -> bool:
    return job.terms.declared and error > _FULL * job.terms.limit


def remedy(job: Job, error: float, spelling: Spelling) -> str:
    """The end of a message about this error, for a driver of a series of rounds."""
    terms = job.terms
    remedies = [f"lower {{{terms.mode.limit_option}}} from {terms.limit:g} towards the changes"]
    if degrees_cost_precision(job, error):
        cap = (
            f"lower {{max_degree}} from {max(terms.degrees):,} towards the degrees that are stated"
        )
        remedies = ["state true sample counts", cap, *remedies]
    return advice(remedies, spelling)


def of_update(job: Job, error: float, change: float, spelling: Spelling, degree: int) -> str | None:
    """A warning for a client whose update changes no parameter by more than `change`."""
    if job.terms.noise:
        return _of_masks(job)
    error *= min(job.encoding.fineness.values(), default=1)
    if not is_coarse(error, change):
        return None
    alike = f" if all state a degree of {degree:,}" if job.terms.declared else ""
    cause = f"the error bound, {error:.1e}{alike}, is over 1% of this update's largest change"
    return cause + remedy(job, error, spelling)


def of_aggregator(job: Job, result: Result) -> str | None:
    """A warning for whoever drives an `Aggregator` by hand."""
    if job.terms.noise:
        return of_result(job, result, KEYWORDS)
    if not (job.terms.summed or job.terms.bounds):
        return None
    flat = flat_of(result.weights, "the result")
    return of_tensors(job, swamped(job, flat, flat.noise), KEYWORDS)


def of_result(job: Job, result: Result, spelling: Spelling) -> str | None:
    """A warning for the aggregator, which sees only how far the result has moved."""
    if job.terms.noise:
        found = _of_masks(job), of_noise(job.terms, len(result.selected), spelling)
        return ". Also, ".join(filter(None, found)) or None
    encoding, flat = job.encoding, flat_of(result.weights, "the result")
    error = min(flat.noise.values(), default=0)
    changes = (np.abs(encoding.difference(flat, b)).max() for b in encoding.blocks_of(PARAMETERS))
    if error <= 0 or any(_COARSE * change >= error for change in changes):
        # One that is no more than noise may well be zeros that nobody trains.
        names = swamped(job, flat, flat.noise)
        return of_tensors(
            job, [n for n in names if finite_peak(flat[n]) > 2 * flat.noise[n]], spelling
        )
    cause = f"the error bound, {error:.1e}, is over 1% of the most that any parameter moved"
    return cause + remedy(job, error, spelling)
