"""Parse JSON that comes from elsewhere, within limits on the time and the memory that it takes."""

import json
from typing import Any

from secagg._util.checks import DIGITS

MOST_VALUES = 1_000_000  # each takes up to 200 bytes once it is parsed, for 2 or 3 bytes of text


class TooMuch(ValueError):
    """The text may be JSON, but it is past a limit."""


def values_in(data: bytes) -> int:
    """Return an upper bound on the number of values in a document, apart from the outermost."""
    return sum(map(data.count, b",[{"))


def _whole(text: str) -> int:
    if len(text.lstrip("-")) > DIGITS:
        raise TooMuch(f"it has a number of more than {DIGITS} digits")
    return int(text)


def parse(data: bytes) -> Any:
    """Return the document. Raise `ValueError` if it is no JSON, or is past a limit."""
    if values_in(data) > MOST_VALUES:
        raise TooMuch(f"it has more than {MOST_VALUES:,} values")
    try:
        return json.loads(data, parse_int=_whole)
    except RecursionError:
        raise TooMuch("it is nested too deeply") from None
