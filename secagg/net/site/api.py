"""The site API, which `secagg.connect` returns: fetch the verified model, train, and submit."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from secagg._util.checks import flag, whole
from secagg._util.files import PathLike
from secagg._util.logs import log
from secagg._util.pool import thread_count
from secagg._util.remedies import keywords
from secagg._util.wording import wording
from secagg.audit.records import Record
from secagg.errors import UsageError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.net.http.status import Status
from secagg.net.site import site_metrics
from secagg.net.site.agreement import FileVersions
from secagg.net.site.joining import Participation, join_next
from secagg.net.site.key_holder_worker import KeyHolderWorker
from secagg.net.site.loading import Loader, update_of
from secagg.net.site.models import VerifiedModels
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.net.site.sending import Submission, submit
from secagg.weights import Weights
from secagg.wire.identity import Identity, state_folder

_SPELLING = FILE_KEYS | keywords("clip", "degree", "state")


class Round:
    """An open round. `number` is its number, and `weights` is its verified model."""

    def __init__(self, joined: Participation) -> None:
        self._joined, self._is_attempted = joined, False
        self.number = joined.number
        self.weights = Weights(joined.model)

    def submit(
        self,
        model: Any,
        *,
        degree: int | None = None,
        clip: bool = False,
        progress: Callable[[int, int], object] | None = None,
        metrics: Mapping[str, Any] | None = None,
    ) -> bool:
        """Encrypt the trained model and send it. Return False if the round goes on without it.

        Unless the federation file sets a limit or privacy, this first states the update's size, and
        waits until the other sites have stated theirs. It logs which sites it waits for.

        Args:
            model: A module or dict may hold more tensors than the federation's model, and its
                floats may have another width.
            degree: The sample count. With 0, the site sits the round out. It is ignored if the
                federation file fixes the counts, and a robust round uses it only for `metrics`.
            clip: Cut an update down to the file's `bound` or `max_norm` instead of refusing it.
            progress: Called with the number of acknowledged segments, and their total.
            metrics: Numbers by name, whose weighted means go into the round's record. One that
                cannot be used is left out, with a warning in the log.

        A private round first charges the site's ledger. It refuses `metrics`, and `degree` never
        leaves the site: with 0, the site sends zero plus noise.
        """
        self._is_attempted = True
        with wording(_SPELLING):
            own, layout = self._joined.client.configuration, self._joined.client.parameters.layout
            update = update_of(model, layout, is_summed=own.summed, is_private=bool(own.privacy))
            what = Submission(update, degree, flag("clip", clip), metrics)
            try:
                return submit(self._joined, what, progress, _SPELLING)
            finally:
                self.number = self._joined.number  # another round may have taken this one's place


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
        if identity.public in (*federation.roster, *federation.committee.members):
            state_folder(identity, state)  # raises now, and not after the site has trained
        self._file, self._threads = Watched(federation), thread_count(threads)
        self._worker: KeyHolderWorker | None = None
        self._has_joined = False
        files = FileVersions(self._file, self._hold_keys)
        self._aggregator = RemoteAggregator(files, identity, patience, state)
        self._models = VerifiedModels(self._aggregator)
        self._hold_keys()

    def _hold_keys(self) -> None:
        """Start serving as a key holder, if the federation file makes this party one."""
        own = self._aggregator.identity
        if self._worker is None and own.public in self._file.latest.committee.members:
            folder = self._aggregator.folder()
            self._worker = KeyHolderWorker(self._file, own, folder, self._threads).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection and stop serving as a key holder, as leaving a `with` block does."""
        if self._worker is not None and self._worker.close() and self._has_joined:
            log.warning(
                "this site is a key holder, and the round may need it; connect again, or run "
                "`secagg serve key-holder`"
            )
        self._aggregator.close()

    def status(self) -> Status:
        """Return what the aggregator says about the current round. It is not signed."""
        return self._aggregator.status()

    def records(self, first: int = 1) -> list[Record]:
        """Return the record of every round that has ended, from round `first` on.

        Raise `MessageError` unless they verify, and continue those that this site has seen before.
        """
        return self._aggregator.records(first)

    def evaluate(
        self, metrics: Mapping[str, Any], *, degree: int | None = None
    ) -> dict[str, float]:
        """Send this site's metrics of the last model, wait for the others', and return the means.

        Call it once the federation has finished. `metrics` and `degree` are as in `Round.submit`.
        """
        with wording(_SPELLING):
            measured = self._models.newest_number
            return dict(site_metrics.evaluate(self._models, metrics, degree, measured)["metrics"])

    def fetch(self, round: int | None = None) -> Weights:
        """Return the latest model, verified.

        With `round`, return the model that this round made, if the aggregator still keeps it. The
        first model is 0. If that round is open and has this site's update, the call waits for it
        to end. In a federation of sums, it waits for such a round even without `round`.
        """
        if round is not None:
            return self._models.past(whole("round", round, 0))
        is_summed = self._file.latest.configuration.summed
        _, model = self._models.latest_sum() if is_summed else self._models.latest()
        return model

    def _join_next(self, last: int) -> Participation | None:
        with wording(_SPELLING):
            return join_next(self._models, last, self._threads, is_running=last > 0)

    def rounds(self, model: Any = None) -> Iterator[Round]:
        """Yield each round as it opens, after loading that round's weights into `model`.

        `model` is a torch module, `Weights`, or dicts and lists of tensors or arrays. It is written
        in place, may hold more than the federation's model, and has the last result when the loop
        ends. A federation of sums takes no `model`. After a restart, the loop skips a round that
        has this site's update already. It raises `BudgetError` at a round that the site's privacy
        budget does not allow. If the aggregator has announced ranges that were too small for this
        site's statement, the site logs an error, and the loop raises `RoundError` at its end.
        """
        if model is not None and self._file.latest.configuration.summed:
            raise UsageError(
                "the last sum would overwrite this site's statistics; call rounds() with no model, "
                "pass them to submit, and get the sum with fetch()"
            )
        last, loader = 0, Loader(model)
        while joined := self._join_next(last):
            current = Round(joined)
            self._has_joined = True
            loader.load(current.weights)
            yield current
            last = joined.number
            if not current._is_attempted:  # noqa: SLF001
                log.warning(
                    "this site has submitted nothing to round %d, which waits for it until the "
                    "deadline; call submit(model) in the loop, or pass degree=0 to sit it out",
                    joined.number,
                )
        loader.load(self.fetch())
        if spoiled := self._aggregator.spoiled:  # to stop earlier would tell the aggregator
            raise spoiled
