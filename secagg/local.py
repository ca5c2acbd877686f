"""`aggregate`: one round with every role in this process, through the real wire bytes."""

import itertools
import statistics
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from secagg._util.files import PathLike
from secagg._util.pool import mapped, thread_count
from secagg._util.remedies import KEYWORDS, Spelling
from secagg._util.wording import located, worded
from secagg.errors import MismatchError, PrecisionWarning, RangeError, UsageError
from secagg.roles import (
    Aggregator,
    Client,
    Job,
    KeyHolder,
    Result,
    Settings,
    as_degrees,
    jobs,
    precision,
)
from secagg.roles.plaintext import PlaintextRound
from secagg.roles.result import Group
from secagg.rules.base import RuleLike, as_rule
from secagg.weights.flat import Flat, shared_ties
from secagg.weights.layout import Layout
from secagg.weights.weights import Weights, as_weights, flat_of, weights_over
from secagg.wire.identity import Identity

_SEATS = {"plain": 1024, "robust": 256}  # for an iterator of unknown length; empty ones drop out
_IN_MEMORY = 2**29  # bytes of uploads; more go to disk


def aggregate(
    updates: Iterable[Any],
    *,
    degrees: Iterable[int] | None = None,
    reference: Any = None,
    rule: RuleLike | None = None,
    bound: float = Settings.bound,
    max_norm: float = Settings.max_norm,
    clip: bool = False,
    engine: str = Settings.engine,
    min_clients: int = Settings.min_clients,
    threads: int | None = None,
    progress: bool = False,
    plaintext: bool = False,
    spool: PathLike | None = None,
    executor: Executor | None = None,
    key_holders: int | None = None,
    colluding: int | None = None,
) -> Result:
    """Aggregate `updates` under fresh keys.

    Args:
        updates: `Weights`, or whatever makes them. An iterator is read one update at a time.
        degrees: Each update's sample count. By default they weigh the same.
        reference: A public model. Only differences from it are encrypted.
        rule: One of `secagg.rules`, or a function of a `rules.Gram`. By default, the weighted mean.
        bound: A plain round's limit on each parameter's distance from the reference.
        max_norm: A robust round's limit on the norm of that distance. Precision follows the limit.
        clip: Cut an update down to the limit, in place of refusing it.
        engine: "native", or "seal" to have Microsoft SEAL compute the same function, far slower.
        min_clients: The fewest updates that a result may rest on.
        threads: The most threads to use. By default, one for each core.
        progress: Show a progress bar.
        plaintext: Run the same checks and rule with no encryption, for tuning and comparison.
        spool: A folder for the uploads. By default, memory, or a temporary one if large.
        executor: Where to run sums and inner products. By default, in this process.
        key_holders: How many parties share each client's key, up to 32. This chooses protocol 2.
            Without it the round runs protocol 1, with one key at one key holder.
        colluding: How many of them may collude with the aggregator. By default, under a third, but
            at least one of two or more. A robust round needs more than twice as many key holders.
    """
    settings = Settings(
        rule=as_rule(rule),
        degrees=as_degrees(degrees),
        bound=bound,
        max_norm=max_norm,
        min_clients=min_clients,
        engine=engine,
        key_holders=key_holders,
        colluding=colluding,
    )
    return run_round(
        updates,
        settings,
        reference,
        clip=clip,
        threads=threads,
        progress=progress,
        plaintext=plaintext,
        spool=spool,
        executor=executor,
    )


def run_round(
    updates: Iterable[Any],
    settings: Settings,
    reference: Any,
    *,
    clip: bool,
    threads: int | None,
    progress: bool = False,
    plaintext: bool = False,
    spool: PathLike | None = None,
    executor: Executor | None = None,
    spelling: Spelling = KEYWORDS,
) -> Result:
    """`aggregate` for any front end. Warnings and rejections name options by its `spelling`."""
    threads = thread_count(threads)
    if isinstance(updates, Mapping | str | bytes) or not isinstance(updates, Iterable):
        raise UsageError("pass a list or an iterator of updates, one for each client")
    known = len(updates) if isinstance(updates, Sized) else len(settings.degrees or ())
    reference = None if reference is None else as_weights(reference)
    stream = iter(updates)
    first = [as_weights(update) for _, update in zip(range(1), stream, strict=False)]
    if not first:
        raise UsageError("there are no updates; pass at least min_clients of them")
    layout = _layout(first[0], updates, reference, settings.mode.rejects_invalid)
    seats = known or _SEATS[settings.mode.name]
    job = jobs.make_job(settings, layout, seats, reference)
    # Protocol 2 encrypts so fast that a client's serial steps matter, so two clients overlap.
    overlap = settings.key_holders and isinstance(updates, Sequence) and not plaintext
    abreast = min(threads, 2) if overlap else 1
    this_round: PlaintextRound | _EncryptedRound
    if plaintext:
        this_round = PlaintextRound(job, clip)
    else:
        this_round = _EncryptedRound(job, clip, threads, abreast, spool, executor, spelling)
    try:
        everyone = _shown(_chained(first, stream), known, progress)
        count, rejected = _feed(this_round, job, everyone, abreast, spelling)
        if known and count != known:
            raise UsageError(
                f"there are {known} degrees for {count} updates; pass one for each",
                option="degrees",
            )
        job.terms.require_quorum(count - len(rejected), rejected)
        return _trimmed(this_round.finish(), count, rejected)
    finally:
        this_round.abort()


class _EncryptedRound:
    def __init__(
        self,
        job: Job,
        clip: bool,
        threads: int,
        abreast: int,
        spool: PathLike | None,
        executor: Executor | None,
        spelling: Spelling,
    ) -> None:
        self._job = job
        self._clip = clip
        self._threads = -(-threads // abreast)  # for each client
        self._spelling = spelling
        reference = job.encoding.reference
        self._reference = None if reference is None else weights_over(reference)
        self._clients = [Identity.generate() for _ in range(job.terms.clients)]
        self._changes: list[float] = []
        roster = [client.public for client in self._clients]
        settings, server = job.settings, Identity.generate()
        holders = [Identity.generate() for _ in range(settings.key_holders or 1)]
        publics = [holder.public for holder in holders]
        # What each role is told, in the keywords of the round's protocol.
        seats: dict[str, Any] = {"key_holder": publics[0]}
        holding: dict[str, Any] = {"reference": self._reference}
        self._agreed = seats
        if settings.key_holders is not None:
            seats = {"key_holders": publics}
            holding = seats | {"colluding": settings.colluding}
            terms = ("rule", "degrees", "bound", "max_norm")
            self._agreed = holding | {name: getattr(settings, name) for name in terms}
        if spool is None and jobs.upload_bytes(job) * len(roster) > _IN_MEMORY:
            spool = tempfile.gettempdir()
        self._aggregator = Aggregator.for_job(
            server,
            job,
            **seats,
            roster=roster,
            threads=threads,
            spool=spool,
            executor=executor,
        )
        self._holders = {
            holder.public: KeyHolder(
                holder,
                self._aggregator.proposal,
                aggregator=server.public,
                roster=roster,
                min_clients=settings.min_clients,
                threads=threads,
                **holding,
            )
            for holder in holders
        }
        self._aggregator.open([holder.offer for holder in self._holders.values()])

    def add(self, index: int, update: Flat) -> None:
        client = Client(
            self._clients[index],
            self._aggregator.announcement,
            **self._agreed,
            reference=self._reference,
            min_clients=self._job.settings.min_clients,
            engine=self._job.settings.engine,
            threads=self._threads,
        )
        for segment in client.upload(weights_over(update), clip=self._clip):
            self._aggregator.receive(segment)
        self._changes.append(client.largest_change)

    def finish(self) -> Result:
        asks = {public: holder.answer for public, holder in self._holders.items()}
        # Nothing can stand in for a lone key holder, so its errors are the round's.
        result = self._aggregator.finish(asks if len(asks) > 1 else asks.popitem()[1])
        terms = self._job.terms
        change = statistics.median(self._changes) * result.coefficients.sum()
        if precision.is_coarse(precision.without_casts(self._job, result), change):
            option = self._spelling[terms.mode.limit_option]
            warnings.warn(
                f"the error bound, {result.error_bound:.1e}, is large against updates that change "
                f"no parameter by more than about {change:.1e}; lower {option} from "
                f"{terms.limit:g} towards their size",
                PrecisionWarning,
                stacklevel=4,  # the caller of `aggregate`
            )
        return result

    def abort(self) -> None:
        self._aggregator.abort()
        for holder in self._holders.values():
            holder.abort()


def _layout(
    first: Weights, updates: Iterable[Any], reference: Weights | None, distrusted: bool
) -> Layout:
    """The first update's, unless the reference shows that update to be the odd one out."""
    if reference is None:
        return first.layout
    if not _matches(first, reference):
        return reference.layout
    if not distrusted:
        return first.layout
    # A reference may have other dtypes than the updates, but only most updates together decide so.
    if not _matches(first, reference, "dtype"):
        peers = updates if isinstance(updates, Sequence) else ()
        if 2 * sum(_matches(as_weights(peer), first, "dtype") for peer in peers) <= len(peers):
            return reference.layout
    return shared_ties(first.layout, reference.layout)


def _matches(update: Weights, model: Weights, *aspects: str) -> bool:
    try:
        model.layout.require(update.layout, "the update", *aspects)
    except MismatchError:
        return False
    return True


def _chained(first: list[Weights], rest: Iterator[Any]) -> Iterator[Any]:
    yield first.pop()  # unlike itertools.chain, this lets go of it
    yield from rest


def _shown(updates: Iterator[Any], total: int, progress: bool) -> Iterable[Any]:
    if not progress:
        return updates
    from tqdm.auto import tqdm

    return tqdm(updates, desc="aggregating", total=total or None, unit="update")


def _feed(
    this_round: _EncryptedRound | PlaintextRound,
    job: Job,
    updates: Iterable[Any],
    abreast: int,
    spelling: Spelling,
) -> tuple[int, dict[int, str]]:
    """Send each update. Return how many there were, and the invalid ones of a robust round."""
    seats, numbers = job.terms.clients, itertools.count()

    def send(item: tuple[int, Any]) -> str | None:
        index, update = item
        if index >= seats:
            raise UsageError(
                f"there are more updates than the {seats} expected",
                option="degrees",
                remedies=["pass {degrees} with one for each"],
            )
        try:
            this_round.add(index, flat_of(update, f"update {index}"))
        except (RangeError, MismatchError) as error:
            # Without a reference, nothing says which of two layouts is the wrong one.
            at_fault = isinstance(error, RangeError) or job.encoding.reference is not None
            if not (job.terms.mode.rejects_invalid and at_fault):
                raise located(error, f"in update {index}, ", party=index) from None
            return worded(error, spelling)
        return None

    # Unlike `enumerate`, this lets go of an update before the iterator makes the next.
    numbered = map(lambda update: (next(numbers), update), updates)  # noqa: C417
    reasons = list(mapped(send, numbered, abreast))
    return len(reasons), {index: reason for index, reason in enumerate(reasons) if reason}


def _trimmed(result: Result, count: int, rejected: dict[int, str]) -> Result:
    """The result without the empty seats, and with what the clients refused to send."""
    groups = {
        name: Group(group.norms[:count], group.coefficients[:count], group.scores[:count])
        for name, group in result.groups.items()
    }
    return replace(
        result,
        coefficients=np.array(result.coefficients[:count]),
        rejected=dict(sorted((rejected | result.rejected).items())),
        groups=groups,
    )
