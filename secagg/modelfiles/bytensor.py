"""Parse `bound` and `kinds` by tensor, as a command-line flag or a Flower node gives them."""

from secagg._util.checks import shown
from secagg.errors import UsageError
from secagg.roles import Bound
from secagg.weights import tree


def _typed(option: str, text: str, example: str) -> dict[str, str]:
    entries = [entry.rpartition("=") for entry in text.split(",") if entry.strip()]
    if not entries or not all(name.strip() and value.strip() for name, _, value in entries):
        raise UsageError(f"{option} must look like {example}, not {shown(text)}")
    return tree.by_name(option, [(name.strip(), value.strip()) for name, _, value in entries])


def typed_kinds(option: str, text: str) -> dict[str, str]:
    return _typed(option, text, "2=running_mean,3=running_var")


def typed_bound(option: str, text: str) -> Bound:
    example = "64, or sums=1e6,squares=1e9"
    named = _typed(option, text, example) if "=" in text else None
    try:
        return float(text) if named is None else {name: float(n) for name, n in named.items()}
    except ValueError:
        raise UsageError(f"{option} must look like {example}, not {shown(text)}") from None
