"""Rebuild an error's message from its fields, for the user of a particular front end."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from secagg._util.remedies import KEYWORDS, Spelling, advice
from secagg.errors import SecAggError, UsageError

E = TypeVar("E", bound=SecAggError)


def worded(error: SecAggError, spelling: Spelling) -> str:
    """Return the error's message, with its options spelt as `spelling` has them."""
    remedy, option = advice(error.remedies, spelling), error.option or ""
    is_renamed = option in spelling and spelling[option] != KEYWORDS[option]
    if not remedy and is_renamed and isinstance(error, UsageError):
        remedy = f"; check {spelling[option]}"  # the cause knows only the library's keyword
    return error.place + (error.cause or str(error)) + remedy + error.details


def _with_message(error: E, message: str) -> E:
    changed = copy.copy(error)
    changed.args = (*error.args[:-1], message)
    return changed.with_traceback(error.__traceback__)


def located(error: E, place: str, party: int | None = None) -> E:
    """Return a copy of the error whose message starts with `place`, such as "in update 3, "."""
    changed = _with_message(error, place + str(error).removeprefix(error.place))
    changed.place = place
    if party is not None:
        changed.party = party
    return changed


@contextmanager
def wording(spelling: Spelling) -> Iterator[None]:
    """Reword every `SecAggError` that leaves this block with `worded`."""
    try:
        yield
    except SecAggError as error:
        if (message := worded(error, spelling)) == str(error):
            raise
        raise _with_message(error, message) from None
