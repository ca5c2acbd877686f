"""A site's side of a federation: fetch the verified model, train, submit."""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, Self

from secagg._util.remedies import keywords
from secagg._util.wording import wording
from secagg.errors import UsageError
from secagg.federation.file import FILE_KEYS, Federation
from secagg.net.remote_aggregator import RemoteAggregator, Seat
from secagg.weights import Weights
from secagg.wire.identity import Identity

_SPELLING = FILE_KEYS | keywords("clip", "degree")


def _is_module(model: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(model, torch.nn.Module)


def _load(model: Any, weights: Weights) -> None:
    if _is_module(model):
        from secagg.torch.adapters import load_part

        load_part(model, weights)
    elif isinstance(model, Weights):
        model.binary_op(weights, lambda _, new: new, inplace=True)
    elif isinstance(model, MutableMapping):
        model.update(weights.unboxed())
    elif model is not None:
        raise UsageError("the model must be a torch module, Weights, or a dict of arrays")


class Round:
    """An open round, with its `number`. `weights` is its verified model."""

    def __init__(self, aggregator: RemoteAggregator, seat: Seat) -> None:
        self._aggregator = aggregator
        self._seat = seat
        self.number = seat.number
        self.weights = Weights(seat.model)

    def submit(
        self,
        model: Any,
        *,
        degree: int | None = None,
        clip: bool = False,
        progress: Callable[[int, int], object] | None = None,
    ) -> bool:
        """Encrypt and send. Returns False if the round closed first; the next one will do.

        `degree` is the sample count. It is not used if the federation file gives the degrees, nor
        in a robust round. `progress` hears how many segments are acknowledged, and of how many.
        """
        if _is_module(model):
            from secagg.torch.adapters import select

            model = select(model, self._seat.client.layout)
        with wording(_SPELLING):
            return self._aggregator.submit(self._seat, model, degree, clip, progress)


class Site:
    """A connection to a federation's aggregator; see `secagg.connect`."""

    def __init__(
        self, federation: Federation, identity: Identity, patience: float, threads: int | None
    ) -> None:
        self._aggregator = RemoteAggregator(federation, identity, patience, threads)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection, as leaving a `with` block does."""
        self._aggregator.close()

    def status(self) -> dict[str, Any]:
        """The aggregator's word on the current round."""
        return self._aggregator.status()

    def records(self, first: int = 1) -> list[dict[str, Any]]:
        """The record of every round that has ended, from `first` on."""
        return self._aggregator.records(first)

    def fetch(self) -> Weights:
        """The latest model, which the key holder has signed or, before any result, announced."""
        _, model = self._aggregator.latest()
        return model

    def rounds(self, model: Any = None) -> Iterator[Round]:
        """Each round as it opens, with `model` set to its weights, and finally to the last result.

        `model` is a torch module, `Weights` or a dict. A module or dict may hold more than the
        federation's model. A site that restarts skips a round to which it has sent already.
        """
        last = 0
        while seat := self._aggregator.next_seat(last):
            current, last = Round(self._aggregator, seat), seat.number
            _load(model, current.weights)
            yield current
        _load(model, self.fetch())
