"""Remedies that name options, which each front end spells in its own way.

A remedy is fixed text with the options' keywords in braces, such as "raise {bound}". Users' text
belongs in an error's cause, never here.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress

# From an option's keyword to what a front end's user types. An option that is missing is one that
# this user cannot set.
Spelling = Mapping[str, str]


class _Keywords(dict[str, str]):
    def __missing__(self, option: str) -> str:
        return f"{option}="


KEYWORDS: Spelling = _Keywords(clip="clip=True")  # for a caller of the library


def keywords(*options: str) -> dict[str, str]:
    """The spelling for a Python front end that takes only these of the library's keywords."""
    return {option: KEYWORDS[option] for option in options}


def advice(remedies: Iterable[str], spelling: Spelling) -> str:
    """The end of a message, such as "; a, b, or c", with the remedies that this user can apply."""
    usable = []
    for remedy in remedies:
        with suppress(KeyError):
            usable.append(remedy.format_map(spelling))
    if len(usable) > 1:
        usable[-1] = f"or {usable[-1]}"
    return f"; {', '.join(usable)}" if usable else ""
