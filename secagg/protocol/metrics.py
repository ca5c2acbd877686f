"""What a round's metrics may be, and the aggregator's way to their means in any protocol."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from secagg._util.binary import Bytes
from secagg._util.checks import shown
from secagg.errors import UsageError

MOST_METRICS = 32  # of one client
LARGEST = 1e18
_LONGEST = 64  # characters of a name


def only_in_protocol_2(what: str) -> UsageError:
    return UsageError(f"{what} needs protocol 2", remedies=["choose that with {key_holders}"])


def is_name(name: str) -> bool:
    """On the wire, where Python's `isprintable` would vary with its release."""
    return 0 < len(name) <= _LONGEST and not re.search("[\0-\x1f\x7f-\x9f\u2028\u2029]", name)


def _number(value: Any) -> float | None:
    """NumPy's and torch's single numbers count, and text does not."""
    try:
        number = value.item() if hasattr(value, "item") else value
        return float(number) if abs(number) <= LARGEST else None
    except (TypeError, ValueError, RuntimeError, ArithmeticError):
        return None


def usable(metrics: object) -> tuple[dict[str, float], list[str]]:
    """The metrics that can be sent, and why the others are left out. No reason shows a value."""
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
    clients: dict[str, int] = field(default_factory=dict)  # how many are behind each
    degrees: dict[int, int] = field(default_factory=dict)  # by seat, of the slips in any mean
    too_few: list[str] = field(default_factory=list)  # the names that have no cohort
    garbled: list[str] = field(default_factory=list)  # those whose sum is out of range


class Poll(ABC):
    """One request for the means. Another panel may be asked, but only for the same slips."""

    panel: tuple[bytes, ...]

    @abstractmethod
    def request(self, holder: bytes) -> Iterator[bytes]:
        """For `KeyHolder.answer_metrics`."""

    @abstractmethod
    def means(self, answers: Mapping[bytes, Sequence[Bytes]]) -> Means:
        """This raises as `Aggregator.accept` does."""


class Evaluation(ABC):
    """It holds the round's sealing key, so let go of it when the round ends."""

    @abstractmethod
    def seat_of(self, slip: Bytes, sender: bytes) -> int:
        """Check what `Client.slip` gave."""

    @abstractmethod
    def poll(self, slips: Collection[Bytes], holders: Sequence[bytes]) -> Poll:
        """Its panel is the first of these `holders`. Raises a `RoundError` if they are too few."""
