"""`bound` and `kinds` by tensor, as people type them in a file, a flag or a node's settings."""

from collections import Counter
from typing import Any

from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.roles import Bound
from secagg.weights import tree


def from_toml(option: str, value: Any) -> Any:
    """To TOML, a name with dots and without quotes is a nest of sections."""
    if not isinstance(value, dict):
        return value
    return _once(option, list(tree.leaves(value)))


def _typed(option: str, text: str, example: str) -> dict[str, str]:
    entries = [entry.rpartition("=") for entry in text.split(",") if entry.strip()]
    if not entries or not all(name.strip() and value.strip() for name, _, value in entries):
        raise UsageError(f"{option} must look like {example}, not {shown(text)}")
    return _once(option, [(name.strip(), value.strip()) for name, _, value in entries])


def _once(option: str, entries: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(n for n, _ in entries).items() if count > 1]:
        raise UsageError(f"{option} names {shown(repeated[0])} twice; keep one")
    return dict(entries)


def typed_kinds(option: str, text: str) -> dict[str, str]:
    return _typed(option, text, "2=running_mean,3=running_var")


def typed_bound(option: str, text: str) -> Bound:
    example = "64, or sums=1e6,squares=1e9"
    named = _typed(option, text, example) if "=" in text else None
    try:
        return float(text) if named is None else {name: float(n) for name, n in named.items()}
    except ValueError:
        raise UsageError(f"{option} must look like {example}, not {shown(text)}") from None
