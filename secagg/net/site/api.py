"""The site API, which `secagg.connect` returns: fetch the verified model, train, and submit."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Self
from weakref import WeakSet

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
from secagg.net.site import fingerprints, site_metrics
from secagg.net.site.agreement import FileVersions
from secagg.net.site.consent import consent_of
from secagg.net.site.joining import Participation, join_next
from secagg.net.site.key_holder_worker import KeyHolderWorker
from secagg.net.site.loading import Loader, update_of
from secagg.net.site.models import VerifiedModels
from secagg.net.site.remote_aggregator import RemoteAggregator
from secagg.net.site.sending import Submission, submit
from secagg.net.site.summing import SiteSums
from secagg.sums.summand import Summand
from secagg.weights import Weights
from secagg.wire.identity import Identity, state_folder

_SPELLING = FILE_KEYS | keywords("clip", "degree", "state")


_SAME_BASE = [
    "load the same base as the other sites",
    "if this layer is the site's own, name it in site.rounds(local=...)",
]


class Round:
    """An open round. `number` is its number."""

    def __init__(self, joined: Participation, loader: Loader) -> None:
        self._joined: Participation | None = joined  # until the site fetches a later model
        self._loader, self._models, self._start = loader, joined.models, joined.models.newest_number
        self._is_attempted = self._awaits_comparison = False
        self.number = joined.number

    @cached_property
    def weights(self) -> Weights:
        """A copy of the round's verified model, which is made when it is first read.

        If that is only after the loop has gone on, the model is fetched again.
        """
        if joined := self._joined:
            return Weights(joined.model)
        if self._start is None or self._models.aggregator.link.is_closed:
            raise UsageError(
                f"round {self.number}'s model is no longer held; read round.weights in the loop"
            )
        return self._models.past(self._start)

    @property
    def seconds_left(self) -> float:
        """How long this site has until it must have submitted."""
        return joined.seconds_left if (joined := self._joined) else 0.0

    def _let_go(self) -> None:
        self._joined = None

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
        waits until the other sites have stated theirs. It logs which sites it waits for. The model
        is read where it is, so it must not change until this returns.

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
        if (joined := self._joined) is None:
            log.warning("round %d has ended, so this update is not sent", self.number)
            return False
        with wording(_SPELLING):
            own, layout = joined.client.configuration, joined.client.parameters.layout
            update = update_of(model, layout, reference=joined.model, is_private=bool(own.privacy))
            base = self._loader.fingerprints(model, update)
            what = Submission(update, degree, flag("clip", clip), metrics, base, _SAME_BASE)
            try:
                is_taken = submit(joined, what, progress, _SPELLING)
            finally:
                self.number = joined.number  # another round may have taken this one's place
        self._awaits_comparison = is_taken and bool(base)
        return is_taken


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
        self._has_joined, self._rounds = False, WeakSet[Round]()
        files = FileVersions(self._file, consent_of(self._file, identity, state), self._hold_keys)
        self._aggregator = RemoteAggregator(files, identity, patience, state)
        self._models = VerifiedModels(self._aggregator, self._threads)
        self._sums = SiteSums(self._aggregator, self._threads)
        self._hold_keys()

    def _hold_keys(self) -> None:
        """Start serving as a key holder, if the federation file makes this party one."""
        own = self._aggregator.identity
        if self._worker is None and self._aggregator.files.holds_keys(own.public):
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
        """Return what the aggregator says about the current round. It is not signed.

        A new site waits here, as in `rounds` and `sum`, until the change that adds it is in effect.
        """
        return self._aggregator.status()

    def records(self, first: int = 1) -> list[Record]:
        """Return the record of every round that has ended, from round `first` on.

        Raise `MessageError` unless they verify, and continue those that this site has seen before.
        """
        return self._aggregator.records(first)

    def sum(
        self,
        values: Any,
        *,
        name: str,
        same_sites_as: str | None = None,
        clip_norm: float | None = None,
    ) -> Any:
        """Return the sum of every site's `values`, which are encrypted. Keys and shapes are not.

        Every site makes the same calls in the same order, and each call waits for all of them. It
        raises `MismatchError`, which says who asked for what, if their names or shapes differ.

        Args:
            values: A number, an array, a tensor, a pandas Series or DataFrame, or dicts and lists
                of those. The sum has the same form and labels, with int64 or float64 values, and
                NumPy arrays in place of tensors. Keys and labels may be in any order.
            name: It stands for this sum for good, so a script that is started again gets the sums
                that are done. Other values under a used name raise `UsageError`.
            same_sites_as: The name of an earlier sum that this one must fit, as a total must fit
                its count. If a site has joined or left since, the call raises `RoundError`.
            clip_norm: A private federation needs this, and no other takes it. A site scales its
                values down to this norm, as one vector, and adds its share of the noise.
        """
        with wording(_SPELLING):
            return self._sums.add_up(Summand(values, name, clip_norm), same_sites_as)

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
        to end.
        """
        if round is not None:
            return self._models.past(whole("round", round, 0))
        with self._models.lock:
            return Weights(self._models.latest()[1])

    def _let_go(self) -> None:
        for each in self._rounds:
            each._let_go()  # noqa: SLF001

    def _after(self, last: Round | None, loader: Loader) -> Round | None:
        """Join the round after the `last`, and load its model, or else the final one."""
        models, number = self._models, last.number if last else 0
        with wording(_SPELLING), models.making_room(self._let_go):
            joined = join_next(models, number, self._threads, is_running=number > 0)
            if last and last._awaits_comparison:  # noqa: SLF001
                fingerprints.require_alike(self._aggregator, last.number, _SAME_BASE)
            loader.load(joined.model if joined else models.latest()[1])
        if joined is None:
            return None
        self._has_joined = True
        self._rounds.add(current := Round(joined, loader))
        return current

    def rounds(self, model: Any = None, *, local: Iterable[str] = ()) -> Iterator[Round]:
        """Yield each round as it opens, after loading that round's weights into `model`.

        `model` is a torch module, `Weights`, or dicts and lists of tensors or arrays. It is written
        in place, may hold more than the federation's model, and has the last result when the loop
        ends. After a restart, the loop skips a round that has this site's update already. It raises
        `BudgetError` at a round that the site's privacy budget does not allow. If the aggregator
        has announced ranges that were too small for this site's statement, the site logs an error,
        and the loop raises `RoundError` at its end.

        The frozen parameters of a module must be those of the other sites, or the site raises
        `MismatchError`. `local` names the parameters or submodules that may differ.
        """
        loader, current = Loader(model, local), None
        while current := self._after(current, loader):
            yield current
            if not current._is_attempted:  # noqa: SLF001
                log.warning(
                    "this site has submitted nothing to round %d, which waits for it until the "
                    "deadline; call submit(model) in the loop, or pass degree=0 to sit it out",
                    current.number,
                )
        if spoiled := self._aggregator.spoiled:  # to stop earlier would tell the aggregator
            raise spoiled
