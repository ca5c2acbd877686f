"""Whether a round's error swamps the changes that it is to carry, and what would cure that."""

import numpy as np

from secagg._util.remedies import Spelling, advice
from secagg.encoding.base import PARAMETERS
from secagg.protocol.job import Job
from secagg.roles.result import Result
from secagg.weights.weights import flat_of

_COARSE = 0.01  # of the largest change
_FULL = 2.0**-25  # of the limit: twice a mean's error, where stated degrees cost no precision


def is_coarse(error: float, change: float) -> bool:
    return error > _COARSE * change > 0


def without_casts(job: Job, result: Result) -> float:
    """The cast to the model's dtypes is part of the bound, but no option would cure that part."""
    return result.error_bound - job.encoding.with_casts(flat_of(result.weights, "the result"), 0)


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
    if not is_coarse(error, change):
        return None
    alike = f" if all state a degree of {degree:,}" if job.terms.declared else ""
    cause = f"the error bound, {error:.1e}{alike}, is over 1% of this update's largest change"
    return cause + remedy(job, error, spelling)


def of_result(job: Job, result: Result, spelling: Spelling) -> str | None:
    """A warning for the aggregator, which sees only how far the result has moved."""
    encoding, flat = job.encoding, flat_of(result.weights, "the result")
    error = without_casts(job, result)
    changes = (np.abs(encoding.difference(flat, b)).max() for b in encoding.blocks_of(PARAMETERS))
    if error <= 0 or any(_COARSE * change >= error for change in changes):
        return None
    cause = f"the error bound, {error:.1e}, is over 1% of the most that any parameter moved"
    return cause + remedy(job, error, spelling)
