"""Hands a panel's answers to the aggregator, and does without the key holders that fail."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import TypeVar

from secagg._util.binary import Bytes
from secagg.errors import MessageError, RoundError

T = TypeVar("T")
Ask = Callable[[Iterator[bytes]], Iterable[Bytes]]  # it stands for one `KeyHolder.answer`


def hand_in(
    answers: dict[bytes, T],
    faults: MutableMapping[bytes, Exception],
    accept: Callable[[Mapping[bytes, T]], None],
) -> None:
    """Give the answers to `accept`. Move each one that it refuses to `faults`, and try again."""
    while True:
        try:
            return accept(answers)
        except MessageError as error:
            if not isinstance(error.party, bytes) or answers.pop(error.party, None) is None:
                raise
            faults[error.party] = error
        except RoundError as error:
            reasons = "".join(f". Key holder {h.hex()[:8]}: {fault}" for h, fault in faults.items())
            raise RoundError(
                error.cause,
                option=error.option,
                party=error.party,
                remedies=error.remedies,
                details=error.details + reasons,
            ) from None
