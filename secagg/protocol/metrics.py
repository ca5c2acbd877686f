"""Which metrics a client may send, and the means that come out of them (spec §10)."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from secagg._util.checks import shown

MOST_METRICS = 32  # of one client
LARGEST = 1e18
_LONGEST = 64  # characters of a name


def is_name(name: str) -> bool:
    """Return whether a name is valid on the wire. `isprintable` varies with Python's release."""
    return 0 < len(name) <= _LONGEST and not re.search("[\0-\x1f\x7f-\x9f\u2028\u2029]", name)


def _number(value: Any) -> float | None:
    """Return the value as a float if it is one number in range, also of NumPy or torch."""
    try:
        number = value.item() if hasattr(value, "item") else value
        return float(number) if abs(number) <= LARGEST else None
    except (TypeError, ValueError, RuntimeError, ArithmeticError):
        return None


def usable(metrics: object) -> tuple[dict[str, float], list[str]]:
    """Return the metrics that can be sent, and why others cannot. No reason shows a value."""
    if not isinstance(metrics, Mapping):
        return {}, [f"the metrics are a {type(metrics).__name__}; pass a dict of names to numbers"]
    values, faults = dict[str, float](), []
    for key, value in metrics.items():
        name = unicodedata.normalize("NFC", key.strip()) if isinstance(key, str) else ""
        if not (is_name(name) and name.isprintable()) or name in values:
            fault = f"it needs a name of its own, of 1 to {_LONGEST} printable characters"
        elif (number := _number(value)) is None:
            fault = f"it is not one finite number within ±{LARGEST:g}"
        elif len(values) == MOST_METRICS:
            fault = f"there can be {MOST_METRICS} at most"
        else:
            values[name] = number
            continue
        faults.append(f"the metric {shown(key)} is left out: {fault}")
    return values, faults


@dataclass(frozen=True)
class Means:
    values: dict[str, float] = field(default_factory=dict)
    clients: dict[str, int] = field(default_factory=dict)  # how many clients are in each mean
    degrees: dict[int, int] = field(default_factory=dict)  # by index, of the clients in any mean
    too_few: list[str] = field(default_factory=list)  # of too few clients, or one dominant one
    garbled: list[str] = field(default_factory=list)  # the names whose sum is out of range
