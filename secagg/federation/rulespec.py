"""Rules as people type them: `multi-krum(f=2)`, or `mixing(f=2) + geometric-median`."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from secagg import rules
from secagg._util import calls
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


def _step(text: str, then: rules.Rule | None) -> rules.Rule:
    name, options = calls.parse("rule", text, RULES, "multi-krum(f=2)")
    accepted = inspect.signature(RULES[name]).parameters
    if "f" in accepted and accepted["f"].default is inspect.Parameter.empty and "f" not in options:
        raise UsageError(f"{name} needs the number of bad clients to expect: write {name}(f=1)")
    if then is not None and "then" not in accepted:
        raise UsageError(
            f"only norm-clip and mixing go in front of another rule, and {name} does not"
        )
    return RULES[name](**options, **({} if then is None else {"then": then}))


def parse(text: str) -> rules.Rule:
    calls.require_short("rule", text)
    *steps, last = re.split(r"\+(?!\d)", text)
    rule = _step(last, None)
    for step in reversed(steps):
        rule = _step(step, rule)
    return rule


def canonical(rule: Any) -> str:
    """Return the one spelling of a parsed rule. Labels carry it, so it must never change."""
    text = calls.canonical(rule, RULES)
    then = getattr(rule, "then", None)
    return text if then in (None, rules.Mean()) else f"{text} + {canonical(then)}"
