"""An error's message, put together again from its fields for another reader."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from secagg._util.remedies import Spelling, advice
from secagg.errors import SecAggError

E = TypeVar("E", bound=SecAggError)


def worded(error: SecAggError, spelling: Spelling) -> str:
    """The message for a user who spells the options in this way."""
    remedy = advice(error.remedies, spelling)
    option = error.option
    if not remedy and option and option in spelling and error.cause.startswith(option):
        remedy = f"; check {spelling[option]}"  # the cause has only the library's word for it
    return error.place + (error.cause or str(error)) + remedy + error.details


def _with_message(error: E, message: str) -> E:
    changed = copy.copy(error)
    changed.args = (*error.args[:-1], message)
    return changed.with_traceback(error.__traceback__)


def located(error: E, place: str, party: int | None = None) -> E:
    """The same error, with a `place` such as "in update 3, " in front, in place of any other."""
    changed = _with_message(error, place + str(error).removeprefix(error.place))
    changed.place = place
    if party is not None:
        changed.party = party
    return changed


@contextmanager
def wording(spelling: Spelling) -> Iterator[None]:
    """Have the errors that leave this block speak to a user who spells the options in this way."""
    try:
        yield
    except SecAggError as error:
        if (message := worded(error, spelling)) == str(error):
            raise
        raise _with_message(error, message) from None
