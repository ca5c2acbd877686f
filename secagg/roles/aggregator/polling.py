"""Asking a panel's key holders in turn, and doing without those that fail."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, TypeVar

from secagg._util.binary import Bytes
from secagg.errors import MessageError, RoundError, SecAggError, UsageError
from secagg.protocol.interface import Exchange
from secagg.wire.identity import public_identity

T = TypeVar("T")
Ask = Callable[[Iterator[bytes]], Iterable[Bytes]]  # it stands for `KeyHolder.answer`


def require_asks(asks: object, holders: tuple[bytes, ...]) -> None:
    named = asks if isinstance(asks, Mapping) else {holders[0]: asks}
    if not all(holder in holders and callable(ask) for holder, ask in named.items()):
        raise UsageError("pass each key holder's `answer` method, in a dict by its Identity.public")


def poll(
    panel: list[bytes],
    request: Callable[[bytes], Iterator[bytes]],
    asks: Mapping[bytes, Ask],
    accept: Callable[[Mapping[bytes, list[Bytes]]], None],
) -> None:
    """Run one exchange. If the round cannot go on, the error has each key holder's reason."""
    answers: dict[bytes, list[Bytes]] = {}
    faults: dict[bytes, Exception] = {}
    for holder in filter(asks.__contains__, panel):
        messages = request(holder)  # a fault in this is the aggregator's own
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
    """Give `Aggregator.open` or `accept` the answers. Those that it refuses move to `faults`."""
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


def member_of(exchange: Exchange[Any], key_holder: object) -> bytes:
    if key_holder is None and len(exchange.panel) == 1:
        return exchange.panel[0]
    if key_holder is None:
        raise UsageError(
            "this round has a committee; make a request for each key holder in `panel`, and pass "
            "the answers as a dict by identity"
        )
    if (holder := public_identity("key_holder", key_holder)) not in exchange.panel:
        raise UsageError(f"{holder.hex()[:8]} is not in the `panel` of this request", party=holder)
    return holder
