"""Asks a panel's key holders in turn, and does without those that fail."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import TypeVar

from secagg._util.binary import Bytes
from secagg.errors import MessageError, RoundError, SecAggError

T = TypeVar("T")
Ask = Callable[[Iterator[bytes]], Iterable[Bytes]]  # it stands for one `KeyHolder.answer`


def poll(
    panel: Iterable[bytes],
    request: Callable[[bytes], Iterator[bytes]],
    asks: Mapping[bytes, Ask],
    accept: Callable[[Mapping[bytes, list[Bytes]]], None],
) -> None:
    """Run one exchange. If the round cannot go on, the error has each key holder's reason."""
    answers: dict[bytes, list[Bytes]] = {}
    faults: dict[bytes, Exception] = {}
    for holder in filter(asks.__contains__, panel):
        messages = request(holder)  # a fault in this call is the aggregator's own
        try:
            answers[holder] = list(asks[holder](messages))
        except (SecAggError, OSError, EOFError) as error:
            faults[holder] = error
    hand_in(answers, faults, accept)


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
