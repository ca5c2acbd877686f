"""Parse and print a named choice with options, such as `multi-krum(f=2)` or `adam(lr=0.01)`."""

import dataclasses
import difflib
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from secagg.errors import UsageError

Kinds = Mapping[str, Callable[..., Any]]  # dataclasses by name; a field `then` is not an option
LONGEST = 200  # characters of a choice


def unknown(what: str, word: str, known: Iterable[str]) -> UsageError:
    known, word = list(known), word[:LONGEST]
    close = [name for name in known if word.lower() in name.split("-")]  # "median" is not "mean"
    close = close or difflib.get_close_matches(word.lower(), known, 1)
    choices = ", ".join(known) or "none"
    hint = (
        f"did you mean {' or '.join(map(repr, close))}?" if close else f"the choices are: {choices}"
    )
    return UsageError(f"unknown {what} {word!r}; {hint}")


def require_short(what: str, text: str) -> None:
    if len(text) > LONGEST:
        raise UsageError(f"the {what} is longer than {LONGEST} characters")


def parse(what: str, text: str, kinds: Kinds, example: str) -> tuple[str, dict[str, Any]]:
    """Return the name and the options in `text`. Raise if `kinds` does not know them."""
    require_short(what, text)
    if not (match := re.fullmatch(r"\s*([\w -]*?)\s*(?:\((.*)\))?\s*", text)):
        raise UsageError(f"cannot read the {what} {text.strip()!r}; write it like {example}")
    name = re.sub("[_ ]", "-", match[1].lower())
    if name not in kinds:
        raise unknown(what, match[1], kinds)
    accepted = [key for key in inspect.signature(kinds[name]).parameters if key != "then"]
    options = {}
    for option in filter(str.strip, (match[2] or "").split(",")):
        key, _, value = (part.strip() for part in option.partition("="))
        if key not in accepted:
            raise unknown(f"option of {name}", key, accepted)
        try:
            options[key] = float(value)
        except ValueError:
            raise UsageError(f"{name}'s {key} must be a number, not {value!r}") from None
    return name, options


def canonical(choice: Any, kinds: Kinds) -> str:
    """Return the one canonical spelling of a choice. Messages carry it, so it must not change."""
    [name] = (name for name, kind in kinds.items() if type(choice) is kind)
    options = [
        f"{option.name}={float(value)!r}".removesuffix(".0")
        for option in dataclasses.fields(choice)
        if option.name != "then" and (value := getattr(choice, option.name)) != option.default
    ]
    return f"{name}({', '.join(sorted(options))})" if options else name
