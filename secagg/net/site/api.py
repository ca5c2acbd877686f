"""A site's side of a federation: fetch the verified model, train, submit."""

import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from secagg._util.checks import flag, whole
from secagg._util.files import PathLike
from secagg._util.logs import log
from secagg._util.remedies import keywords
from secagg._util.wording import wording
from secagg.errors import UsageError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.net.site import site_metrics
from secagg.net.site.key_holder_worker import Duty
from secagg.net.site.loading import Loader, update_of
from secagg.net.site.remote_aggregator import RemoteAggregator, Seat
from secagg.net.site.sending import Submission, submit
from secagg.storage.journals import folder_of
from secagg.weights import Weights
from secagg.wire.identity import Identity

_SPELLING = FILE_KEYS | keywords("clip", "degree", "state")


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
        metrics: Mapping[str, Any] | None = None,
    ) -> bool:
        """Encrypt and send. Returns False if the round closed first; the next one will do.

        A module or dict may hold more than the federation's model, and floats of another width.
        `degree` is the sample count; with 0 the site sits the round out. It is not used if the
        federation file gives the degrees, and a robust round uses it only for the `metrics`. Those
        are numbers by name, whose weighted means go into the round's record; one that is unusable
        is left out, with a warning in the log. `progress` hears how many segments are acknowledged,
        and of how many.

        A private round charges the site's ledger first. It refuses `metrics`, and no `degree`
        leaves the site: with 0, it sends zero plus noise.
        """
        with wording(_SPELLING):
            seat = self._seat
            configuration, layout = seat.federation.configuration, seat.client.parameters.layout
            update = update_of(
                model,
                layout,
                is_summed=configuration.summed,
                is_private=bool(configuration.privacy),
            )
            what = Submission(update, degree, flag("clip", clip), metrics)
            return submit(self._aggregator, seat, what, progress, _SPELLING)


class Site:
    """A connection to a federation's aggregator; see `secagg.connect`."""

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        patience: float,
        threads: int | None,
        state: PathLike | None = None,
    ) -> None:
        self._file, self._identity, self._state = Watched(federation), identity, state
        self._duty: Duty | None = None
        self._has_joined = False
        self._aggregator = RemoteAggregator(
            self._file, identity, patience, threads, state, self._hold_keys
        )
        self._hold_keys()

    def _hold_keys(self) -> None:
        federation, own = self._file.latest, self._identity
        if self._duty is None and own.public in federation.committee.members:
            folder = folder_of(own, federation.aggregator.identity, self._state)
            self._duty = Duty(self._file, own, folder)
            threading.Thread(target=self._duty.run, name="secagg key holder", daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection and stop serving as a key holder, as leaving a `with` block does."""
        if self._duty is not None and self._duty.close() and self._has_joined:
            log.warning(
                "this site is a key holder, and the round may need it; connect again, or run "
                "`secagg serve key-holder`"
            )
        self._aggregator.close()

    def status(self) -> dict[str, Any]:
        """The aggregator's word on the current round."""
        return self._aggregator.status()

    def records(self, first: int = 1) -> list[dict[str, Any]]:
        """The record of every round that has ended, from `first` on.

        Their signatures are checked, and that they go on from those that this site has seen.
        """
        return self._aggregator.records(first)

    def evaluate(
        self, metrics: Mapping[str, Any], *, degree: int | None = None
    ) -> dict[str, float]:
        """Send this site's metrics of the last model, wait for the others', and return the means.

        Call it once the federation has finished. `metrics` and `degree` are as in `Round.submit`.
        """
        with wording(_SPELLING):
            aggregator = self._aggregator
            return dict(
                site_metrics.evaluate(aggregator, metrics, degree, aggregator.fetched)["metrics"]
            )

    def fetch(self, round: int | None = None) -> Weights:
        """The latest model, which is signed as a result or, before any, announced.

        With `round`, the model that this round left, if it is still kept. The first model is 0. For
        that round, and for a sum, this waits if the round is open and has this site's update.
        """
        if round is not None:
            return self._aggregator.past(whole("round", round, 0))
        is_summed, aggregator = self._file.latest.configuration.summed, self._aggregator
        _, model = aggregator.last_sum() if is_summed else aggregator.latest()
        return model

    def _next_seat(self, last: int) -> Seat | None:
        with wording(_SPELLING):
            return self._aggregator.next_seat(last)

    def rounds(self, model: Any = None) -> Iterator[Round]:
        """Each round as it opens, with `model` set to its weights, and finally to the last result.

        `model` is a torch module, `Weights`, or dicts and lists of tensors or arrays, which are
        written in place. A module or dict may hold more than the federation's model. A site that
        restarts skips a round to which it has sent already. A federation of sums takes no `model`.
        A round that is beyond the site's privacy budget raises `BudgetError`.
        """
        if model is not None and self._file.latest.configuration.summed:
            raise UsageError(
                "the last sum would overwrite this site's statistics; call rounds() with no model, "
                "pass them to submit, and get the sum with fetch()"
            )
        last, loader = 0, Loader(model)
        while seat := self._next_seat(last):
            current, last = Round(self._aggregator, seat), seat.number
            self._has_joined = True
            loader.load(current.weights)
            yield current
        loader.load(self.fetch())
