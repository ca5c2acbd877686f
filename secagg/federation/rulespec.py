"""Rules as people type them: `multi-krum(f=2)`, or `mixing(f=2) + geometric-median`."""

import dataclasses
import difflib
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any

from secagg import rules
from secagg.errors import UsageError

RULES: dict[str, Callable[..., rules.Rule]] = {
    "mean": rules.Mean,
    "sum": rules.Sum,
    "geometric-median": rules.GeometricMedian,
    "multi-krum": rules.MultiKrum,
    "krum": rules.Krum,
    "bulyan": rules.Bulyan,
    "coordinate-median": rules.CoordinateMedian,
    "trimmed-mean": rules.TrimmedMean,
    "centred-clipping": rules.CentredClipping,
    "norm-bound": rules.NormBound,
    "norm-clip": rules.NormClip,
    "mixing": rules.NearestNeighbourMixing,
}


def unknown(what: str, word: str, known: Iterable[str]) -> UsageError:
    known = list(known)
    close = [name for name in known if word.lower() in name.split("-")]  # a median is no mean
    close = close or difflib.get_close_matches(word.lower(), known, 1)
    choices = ", ".join(known) or "none"
    hint = (
        f"did you mean {' or '.join(map(repr, close))}?" if close else f"the choices are: {choices}"
    )
    return UsageError(f"unknown {what} {word!r}; {hint}")


def _step(text: str, then: rules.Rule | None) -> rules.Rule:
    if not (match := re.fullmatch(r"\s*([\w -]*?)\s*(?:\((.*)\))?\s*", text)):
        raise UsageError(f"cannot read the rule {text.strip()!r}; write it like multi-krum(f=2)")
    name = re.sub("[_ ]", "-", match[1].lower())
    if name not in RULES:
        raise unknown("rule", match[1], RULES)
    accepted = inspect.signature(RULES[name]).parameters
    options: dict[str, object] = {}
    for option in filter(str.strip, (match[2] or "").split(",")):
        key, _, value = (part.strip() for part in option.partition("="))
        if key not in accepted or key == "then":
            raise unknown(f"option of {name}", key, (k for k in accepted if k != "then"))
        try:
            options[key] = float(value)
        except ValueError:
            raise UsageError(f"{name}'s {key} must be a number, not {value!r}") from None
    if "f" in accepted and accepted["f"].default is inspect.Parameter.empty and "f" not in options:
        raise UsageError(f"{name} needs the number of bad clients to expect: write {name}(f=1)")
    if then is not None and "then" not in accepted:
        raise UsageError(
            f"only norm-clip and mixing go in front of another rule, and {name} does not"
        )
    return RULES[name](**options, **({} if then is None else {"then": then}))


def parse(text: str) -> rules.Rule:
    if len(text) > 200:
        raise UsageError("the rule is longer than 200 characters")
    *steps, last = re.split(r"\+(?!\d)", text)
    rule = _step(last, None)
    for step in reversed(steps):
        rule = _step(step, rule)
    return rule


def canonical(rule: Any) -> str:
    """One text for all spellings of what `parse` gave. It is on the wire, and must not change."""
    [name] = (name for name, kind in RULES.items() if type(rule) is kind)
    options = [
        f"{option.name}={float(value)!r}".removesuffix(".0")
        for option in dataclasses.fields(rule)
        if option.name != "then" and (value := getattr(rule, option.name)) != option.default
    ]
    text = f"{name}({', '.join(sorted(options))})" if options else name
    then = getattr(rule, "then", None)
    return text if then in (None, rules.Mean()) else f"{text} + {canonical(then)}"
