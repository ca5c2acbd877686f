"""What to tell a user whose limit has cut an update, or cannot, and how near a result came."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from secagg._util.remedies import Spelling, advice
from secagg.encoding.base import PARAMETERS
from secagg.protocol.job import Job
from secagg.protocol.modes import PLAIN
from secagg.protocol.configuration import Settings
from secagg.protocol.parameters import Terms
from secagg.roles.result import Result
from secagg.weights.names import some
from secagg.weights.ranges import peak_of
from secagg.weights.weights import flat_of

_HEAVY = 10
MOST_NAMES = 64


def unused(settings: Settings, clip: bool, spelling: Spelling) -> str | None:
    """A limit that this rule ignores. Who sets both, and clips by neither, knows of both."""
    used = settings.mode.limit_option
    other = "max_norm" if used == "bound" else "bound"
    is_set = {name: getattr(settings, name) != getattr(Settings, name) for name in (used, other)}
    if settings.privacy:
        ignored = next(filter(is_set.get, is_set), None)
        return ignored and f"{ignored} has no effect in a private round, whose limit is clip_norm"
    if not is_set[other] or (is_set[used] and not clip):
        return None
    if settings.mode is PLAIN:
        cause = f"max_norm has no effect under {settings.rule!r}, which limits each value by bound"
        return cause + advice(["set {bound}", "to cut norms, choose a robust {rule}"], spelling)
    cause = f"bound has no effect under {settings.rule!r}, which limits the norm by max_norm"
    return cause + advice(["set {max_norm}"], spelling)


def of_cut(terms: Terms, tensors: Iterable[str], what: str, spelling: Spelling) -> str | None:
    """`tensors` are those that `clip` cut in the updates that are called `what`."""
    if not (names := some(dict.fromkeys(tensors), MOST_NAMES)):
        return None
    if terms.noise:
        return (
            f"there is NaN, a huge value or a broken tie in {names} of {what}, so zero plus noise "
            "is sent in its place; check the training"
        )
    cause = f"clip has scaled {what} down to the limit on the norm, passed most of all by {names}"
    if terms.mode is PLAIN:
        cause = f"clip has cut values of {names} in {what} down to the bound"
    remedies = [f"raise {{{terms.mode.limit_option}}}"]
    if not terms.summed:
        remedies.append("pass a {reference} that has any mask")
    return cause + advice(remedies, spelling).replace("; ", "; if that is not meant, ", 1)


def of_norm(
    terms: Terms, norm: float, what: str, has_reference: bool, spelling: Spelling
) -> str | None:
    """Clipping is a private round's purpose, but so much of it is more likely a mistake."""
    if norm <= _HEAVY * terms.limit:
        return None
    cause = (
        f"{what} is over {_HEAVY} times as long as clip_norm, and is scaled down to it as one "
        "vector, with any running statistics"
    )
    remedies = [] if has_reference or terms.summed else ["if it is a whole model, pass {reference}"]
    return cause + advice(remedies, spelling)


def change_of(job: Job, result: Result) -> dict[str, Any] | None:
    """How far a result has moved the parameters: its `norm`, and its `size` as the `limit` has it.

    With a bound for each tensor, those are of the tensor that came nearest to its own.
    """
    encoding, terms, flat = job.encoding, job.terms, flat_of(result.weights, "the result")
    if encoding.reference is None or not (span := encoding.spans[PARAMETERS]).size:
        return None
    square, peaks = 0.0, []
    for block in encoding.blocks_of(PARAMETERS):
        values = encoding.difference(flat, block)
        square += float(np.einsum("i,i", values, values))
        for tensor, _, place in span.pieces(block.start, block.stop):
            peaks.append((peak_of(values[place]), terms.bounds.get(tensor.name, terms.limit)))
    size, limit = max(peaks, key=lambda pair: pair[0] / pair[1])
    option = "clip_norm" if terms.noise else terms.mode.limit_option
    size = size if option == "bound" else square**0.5
    return {"norm": square**0.5, "size": size, "limit": limit, "option": option}
