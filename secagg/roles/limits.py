"""What to tell a user whose limit has cut an update, or cannot."""

from collections.abc import Iterable

from secagg._util.remedies import Spelling, advice
from secagg.protocol.modes import PLAIN
from secagg.protocol.settings import Settings
from secagg.protocol.terms import Terms
from secagg.weights.names import some

MOST_NAMES = 64


def unused(settings: Settings, clip: bool, spelling: Spelling) -> str | None:
    """A limit that this rule ignores. Who sets both, and clips by neither, knows of both."""
    used = settings.mode.limit_option
    other = "max_norm" if used == "bound" else "bound"
    is_set = {name: getattr(settings, name) != getattr(Settings, name) for name in (used, other)}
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
    cause = f"clip has scaled {what} down to the limit on the norm, passed most of all by {names}"
    if terms.mode is PLAIN:
        cause = f"clip has cut values of {names} in {what} down to the bound"
    remedies = [f"raise {{{terms.mode.limit_option}}}"]
    if not terms.summed:
        remedies.append("pass a {reference} that has any mask")
    return cause + advice(remedies, spelling).replace("; ", "; if that is not meant, ", 1)
