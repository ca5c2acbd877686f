"""Warnings about a round's limit on an update, and how near a result came to that limit."""

import math
from collections.abc import Collection, Iterable
from typing import NotRequired, TypedDict

from secagg._util.remedies import Spelling, advice
from secagg.encoding.assembly import Move
from secagg.encoding.base import Checked
from secagg.protocol.configuration import Configuration
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import Parameters
from secagg.protocol.schemes import Scheme
from secagg.roles.client import ClientRole
from secagg.weights.names import some

_HEAVY = 10  # times the clipping norm, beyond which an update is more likely a mistake
_MOST_NAMES = 64  # of tensors in one warning


def unused(configuration: Configuration, clip: bool, spelling: Spelling) -> str | None:
    """Return a warning if the user has set a limit that this rule ignores.

    A user who sets both limits, and does not clip, is taken to know which one applies.
    """
    used, rule = configuration.mode.limit_option, configuration.rule
    other = "max_norm" if used == "bound" else "bound"
    is_set = {name: getattr(configuration, name) is not None for name in (used, other)}
    if configuration.privacy:
        ignored = next(filter(is_set.get, is_set), None)
        return ignored and f"{ignored} has no effect in a private round, whose limit is clip_norm"
    if is_set[other] and (clip or not is_set[used]):
        if configuration.mode is Mode.LINEAR:
            cause = f"max_norm has no effect under {rule!r}, which limits each value by bound"
            return cause + advice(["set {bound}", "to cut norms, choose a robust {rule}"], spelling)
        cause = f"bound has no effect under {rule!r}, which limits the norm by max_norm"
        return cause + advice(["set {max_norm}"], spelling)
    if clip and not is_set[used] and configuration.mode is Mode.LINEAR:
        cause = "clip has no effect, since the round sets its own ranges"
        return cause + advice(["set the {bound} to cut to"], spelling)
    return None


def of_cut(
    parameters: Parameters, tensors: Iterable[str], what: str, spelling: Spelling
) -> str | None:
    """Return a warning if `clip` has cut any `tensors` of the updates that are called `what`."""
    if not (names := some(dict.fromkeys(tensors), _MOST_NAMES)):
        return None
    if parameters.noise:
        return (
            f"there is NaN, a huge value or a broken tie in {names} of {what}, so zero plus noise "
            "is sent in its place; check the training"
        )
    cause = f"clip has scaled {what} down to the limit on the norm, passed most of all by {names}"
    if parameters.mode is Mode.LINEAR:
        cause = f"clip has cut values of {names} in {what} down to the bound"
    remedies = [f"raise {{{parameters.mode.limit_option}}}"]
    if not parameters.summed:
        remedies.append("pass a {reference} that has any mask")
    remedy = advice(remedies, spelling).removeprefix("; ")
    return f"{cause}; if that is not meant, {remedy}" if remedy else cause


def of_norm(scheme: Scheme, norm: float, what: str, spelling: Spelling) -> str | None:
    """Return a warning if a private round has clipped an update far more than is usual."""
    if not (noise := scheme.parameters.noise) or norm <= _HEAVY * noise.clip_norm:
        return None
    cause = (
        f"{what} is over {_HEAVY} times as long as clip_norm, and is scaled down to it as one "
        "vector, with any running statistics"
    )
    if scheme.encoding.reference is not None or scheme.parameters.summed:
        return cause
    return cause + advice(["if it is a whole model, pass {reference}"], spelling)


def of_upload(client: ClientRole, update: Checked, clip: bool, spelling: Spelling) -> list[str]:
    """Return the warnings about the limit for an update that a client is about to send."""
    found = (
        unused(client.configuration, clip, spelling) if clip else None,
        of_cut(client.parameters, update.cut, "the update", spelling),
        of_norm(client.scheme, update.norm, "the update", spelling),
    )
    return [warning for warning in found if warning]


class Change(TypedDict):
    """How far a result has moved the parameters from the reference."""

    norm: float
    # The rest is there if the user has set a limit.
    size: NotRequired[float]  # the change as the limit measures it: its largest value, or its norm
    limit: NotRequired[float]  # with a bound for each tensor, of the one that is nearest to its own
    option: NotRequired[str]  # the option that sets the limit


def change_of(parameters: Parameters, moves: Collection[Move]) -> Change | None:
    if not parameters.layout.parameters.size:
        return None
    norm = size = math.sqrt(math.fsum(move.square for move in moves))
    if (limit := parameters.limit) is None:
        return {"norm": norm}
    option = "clip_norm" if parameters.noise else parameters.mode.limit_option
    if option == "bound":
        pairs = ((move.peak, parameters.bounds.get(move.tensor, limit)) for move in sorted(moves))
        size, limit = max(pairs, key=lambda pair: pair[0] / pair[1])
    return {"norm": norm, "size": size, "limit": limit, "option": option}
