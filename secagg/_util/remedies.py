"""An error's remedies, with each option spelt as the user of a given front end types it.

A remedy is a format string with options' keywords in braces, such as "raise {bound}". So text that
comes from a user belongs in the error's cause, and never in a remedy.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

# Maps an option's keyword to what the user of a front end types, such as "--bound". An option is
# absent if that user cannot set it.
Spelling = Mapping[str, str]


class _Keywords(dict[str, str]):
    def __missing__(self, option: str) -> str:
        return f"{option}="


# The spelling for a caller of the library.
KEYWORDS: Spelling = _Keywords(clip="clip=True", allow_dominance="allow_dominance=True")


def keywords(*options: str) -> dict[str, str]:
    """Return the spelling for a Python front end that takes only these library keywords."""
    return {option: KEYWORDS[option] for option in options}


def advice(remedies: Iterable[str], spelling: Spelling) -> str:
    """Return a message's ending, such as "; a, b, or c", of the remedies this user can apply."""
    usable = []
    for remedy in remedies:
        with suppress(KeyError):
            usable.append(remedy.format_map(spelling))
    if len(usable) > 1:
        usable[-1] = f"or {usable[-1]}"
    return f"; {', '.join(usable)}" if usable else ""
