"""`aggregate`: one round with every role in this process, through the real wire bytes."""

import statistics
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from secagg._util.files import PathLike
from secagg._util.pool import thread_count
from secagg.ckks.engines import engine_class
from secagg.errors import MismatchError, PrecisionWarning, RangeError, UsageError
from secagg.roles import Aggregator, Client, KeyHolder, Result, job
from secagg.roles.choice import require_quorum
from secagg.roles.plaintext import PlaintextRound
from secagg.roles.result import Group
from secagg.rules.base import Rule, RuleLike, as_rule
from secagg.weights.flat import Flat, shared_ties
from secagg.weights.layout import Layout
from secagg.weights.weights import Weights, as_weights, boxed, plain
from secagg.wire.identity import Identity
from secagg.wire.terms import MAX_ROBUST_CLIENTS

_SEATS = 1024  # for a plain round over an iterator of unknown length; the empty ones drop out
_IN_MEMORY = 2**29  # bytes of uploads; more go to disk
_COARSE = 0.01  # of the typical update's largest change


class _EncryptedRound:
    def __init__(
        self, scheme: job.Scheme, rule: Rule, clip: bool, spool: PathLike | None, **options: Any
    ) -> None:
        terms, executor = scheme.terms, options.pop("executor")
        self._scheme, self._clip = scheme, clip
        self._clients = [Identity.generate() for _ in terms.degrees]
        aggregator, self._holder = Identity.generate(), Identity.generate()
        large = 8 * scheme.upload_words * len(terms.degrees) > _IN_MEMORY
        self._options: dict[str, Any] = options | {
            "reference": scheme.reference and boxed(scheme.reference),
            "min_clients": terms.min_clients,
        }
        roster = [client.public for client in self._clients]
        self._aggregator = Aggregator(
            aggregator,
            terms.layout,
            key_holder=self._holder.public,
            roster=roster,
            degrees=terms.degrees,
            rule=rule,
            bound=terms.limit,
            max_norm=terms.limit,
            spool=tempfile.gettempdir() if spool is None and large else spool,
            executor=executor,
            **self._options,
        )
        shared = {name: value for name, value in self._options.items() if name != "engine"}
        self._key_holder = KeyHolder(
            self._holder,
            self._aggregator.proposal,
            aggregator=aggregator.public,
            roster=roster,
            **shared,
        )
        self._aggregator.open(self._key_holder.announcement)
        self._changes: list[float] = []

    def add(self, index: int, update: Flat) -> None:
        announcement, holder = self._key_holder.announcement, self._holder.public
        client = Client(self._clients[index], announcement, key_holder=holder, **self._options)
        for segment in client.upload(boxed(update), clip=self._clip):
            self._aggregator.receive(segment)
        self._changes.append(client._largest_change)

    def finish(self) -> Result:
        result = self._aggregator.finish(self._key_holder.answer)
        # The cast to the model's dtype is part of the bound, but no option would cure that part.
        error = result.error_bound - self._scheme.with_casts(plain(result.weights, "the result"), 0)
        change = statistics.median(self._changes) * result.coefficients.sum()
        if error > _COARSE * change > 0:
            option = "max_norm" if self._scheme.terms.robust else "bound"
            warnings.warn(
                f"the error bound, {result.error_bound:.1e}, "
                "is large against updates that change no "
                f"parameter by more than about {change:.1e}; lower {option}= from "
                f"{self._scheme.terms.limit:g} towards their size",
                PrecisionWarning,
                stacklevel=3,
            )
        return result

    def abort(self) -> None:
        self._aggregator.abort()
        self._key_holder.abort()


def aggregate(
    updates: Iterable[Any],
    *,
    degrees: Iterable[int] | None = None,
    reference: Any = None,
    rule: RuleLike | None = None,
    bound: float = 64.0,
    max_norm: float = 256.0,
    clip: bool = False,
    engine: str = "seal",
    min_clients: int = 2,
    threads: int | None = None,
    progress: bool = False,
    plaintext: bool = False,
    spool: PathLike | None = None,
    executor: Executor | None = None,
) -> Result:
    """Aggregate `updates` under a fresh key.

    Args:
        updates: `Weights`, or whatever makes them. An iterator is read one update at a time.
        degrees: Each update's sample count. By default they weigh the same.
        reference: A public model. Only differences from it are encrypted.
        rule: One of `secagg.rules`, or a function of a `rules.Gram`. By default, the weighted mean.
        bound: A plain round's limit on each parameter's distance from the reference.
        max_norm: A robust round's limit on the norm of that distance. Precision follows the limit.
        clip: Cut an update down to the limit, in place of refusing it.
        engine: "seal", Microsoft SEAL's encryption, or "native", the same function and far faster.
        min_clients: The fewest updates that a result may rest on.
        threads: The most threads to use. By default, one for each core.
        progress: Show a progress bar.
        plaintext: Run the same checks and rule with no encryption, for tuning and comparison.
        spool: A folder for the uploads. By default, memory, or a temporary one if large.
        executor: Where to run sums and inner products. By default, in this process.
    """
    rule = as_rule(rule)
    engine_class(engine)
    thread_count(threads)
    if isinstance(updates, Mapping | str | bytes) or not isinstance(updates, Iterable):
        raise UsageError("pass a list or an iterator of updates, one for each client")
    if degrees is not None and not isinstance(degrees, Iterable):
        raise UsageError("degrees must be a list of sample counts, one for each update")
    robust = job.mode_of(rule) == "robust"
    counts = None if degrees is None else [d.item() if hasattr(d, "item") else d for d in degrees]
    known = len(updates) if isinstance(updates, Sized) else len(counts or ())
    reference = None if reference is None else as_weights(reference)
    stream = iter(updates)
    first = [as_weights(update) for _, update in zip(range(1), stream, strict=False)]
    if not first:
        raise UsageError("there are no updates; pass at least min_clients of them")
    terms = job.make_terms(
        _layout(first[0], updates, reference, robust),
        known or (MAX_ROBUST_CLIENTS if robust else _SEATS),
        rule,
        degrees=counts,
        bound=bound,
        max_norm=max_norm,
        min_clients=min_clients,
    )
    scheme = job.make_scheme(terms, job.sound_reference(reference, terms))
    options = {"engine": engine, "threads": threads, "executor": executor}
    this_round = (
        PlaintextRound(scheme, rule, clip)
        if plaintext
        else _EncryptedRound(scheme, rule, clip, spool, **options)
    )
    try:
        count, rejected = _feed(
            this_round, scheme, _shown(_chained(first, stream), known, progress)
        )
        if known and count != known:
            raise UsageError(f"there are {known} degrees for {count} updates; pass one for each")
        require_quorum(terms, count - len(rejected), rejected)
        return _trimmed(this_round.finish(), count, rejected)
    finally:
        this_round.abort()


def _layout(
    first: Weights, updates: Iterable[Any], reference: Weights | None, robust: bool
) -> Layout:
    """The first update's, unless the reference shows that update to be the odd one out."""
    if reference is None:
        return first.layout
    if not _matches(first, reference):
        return reference.layout
    if not robust:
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
    this_round: _EncryptedRound | PlaintextRound, scheme: job.Scheme, updates: Iterable[Any]
) -> tuple[int, dict[int, str]]:
    """Send each update. Return how many there were, and the invalid ones of a robust round."""
    count, rejected, seats = 0, {}, len(scheme.terms.degrees)
    for update in updates:
        if count == seats:
            raise UsageError(
                f"there are more updates than the {seats} expected; pass degrees= with one for each"
            )
        try:
            this_round.add(count, plain(update, f"update {count}"))
        except (RangeError, MismatchError) as error:
            # Without a reference, nothing says which of two layouts is the wrong one.
            at_fault = isinstance(error, RangeError) or scheme.reference is not None
            if not (scheme.terms.robust and at_fault):
                raise type(error)(f"in update {count}, {error}") from None
            rejected[count] = str(error)
        count += 1
        del update  # before the iterator makes the next
    return count, rejected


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
