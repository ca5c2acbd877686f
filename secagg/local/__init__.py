"""`aggregate`: one round with every role in this process, through the real wire bytes."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np

from secagg._util.checks import flag
from secagg._util.files import PathLike
from secagg._util.pool import mapped, thread_count
from secagg._util.remedies import KEYWORDS, Spelling
from secagg._util.wording import located, worded
from secagg.errors import LimitWarning, MismatchError, PrecisionWarning, RangeError, UsageError
from secagg.local.encrypted import EncryptedRound
from secagg.local.layouts import layout_of
from secagg.local.notes import Notes
from secagg.roles import Bound, Configuration, Mode, Privacy, Result, as_degrees, limits, scheme_for
from secagg.roles.plaintext import PlaintextRound
from secagg.roles.result import Group
from secagg.rules.base import RuleLike, as_rule
from secagg.weights.weights import as_weights, conformed, flat_of, weights_over

# The roster's size for an iterator of unknown length. Clients that send nothing drop out.
_ROSTER = {Mode.LINEAR: 1024, Mode.ROBUST: 256}


def aggregate(
    updates: Iterable[Any],
    *,
    degrees: Iterable[int] | None = None,
    reference: Any = None,
    rule: RuleLike | None = None,
    bound: Bound = Configuration.bound,
    max_norm: float = Configuration.max_norm,
    clip: bool = False,
    engine: str = Configuration.engine,
    min_clients: int = Configuration.min_clients,
    threads: int | None = None,
    progress: bool = False,
    plaintext: bool = False,
    spool: PathLike | None = None,
    executor: Executor | None = None,
    key_holders: int | None = None,
    colluding: int | None = None,
    kinds: Mapping[Any, str] | None = None,
    privacy: Privacy | None = None,
) -> Result:
    """Run one encrypted round over `updates`, with every role in this process.

    Args:
        updates: `Weights`, or anything that makes them. An iterator is read one update at a time.
        degrees: Each update's sample count. By default all weigh the same. A count of 0 leaves its
            update out.
        reference: A public model, usually the last round's. Only differences from it are encrypted.
        rule: One of `secagg.rules`, or a function of a `rules.Gram`. By default, the weighted mean.
        bound: For the mean or the sum, the limit on each parameter's distance from the reference.
            The error grows with it. A mapping gives each tensor a bound of its own.
        max_norm: For a robust rule, the limit on that distance's norm. The error grows with it.
        clip: Cut an update down to the limit and warn, in place of refusing it.
        engine: "native", or "seal" to have Microsoft SEAL multiply by the keys, which is slower.
        min_clients: The fewest updates that a result may rest on.
        threads: The most threads to use. By default, one for each core.
        progress: Show a progress bar.
        plaintext: Run the same checks and rule with no encryption, for tuning and comparison.
        spool: A folder for the uploads. By default they stay in memory, or go to a temporary folder
            if they are large.
        executor: Where to run sums and inner products. By default, in this process.
        key_holders: How many parties share each client's key, from 1 to 32. By default, 3.
        colluding: How many key holders may collude with the aggregator. By default, under a third
            of them, but at least one of two or more. A robust rule needs more than twice as many
            key holders.
        kinds: The `Kind` of each tensor whose name does not show it, by name or by index in a list.
        privacy: Clip each update, and have each add a share of the noise. This needs the mean or
            the sum, and equal sample counts. The nearer `min_clients` is to the number of updates,
            the less noise there is.
    """
    configuration = Configuration(
        rule=as_rule(rule),
        degrees=as_degrees(degrees),
        bound=bound,
        max_norm=max_norm,
        min_clients=min_clients,
        engine=engine,
        key_holders=Configuration.key_holders if key_holders is None else key_holders,
        colluding=colluding,
        kinds=kinds,
        privacy=privacy,
    )
    return run_round(
        updates,
        configuration,
        reference,
        clip=flag("clip", clip),
        threads=threads,
        progress=flag("progress", progress),
        plaintext=flag("plaintext", plaintext),
        spool=spool,
        executor=executor,
    )


def run_round(
    updates: Iterable[Any],
    configuration: Configuration,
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
    """Run `aggregate` for any front end, whose `spelling` names the options in messages."""
    threads, configuration = thread_count(threads), configuration.in_one_process()
    if isinstance(updates, Mapping | str | bytes) or not isinstance(updates, Iterable):
        raise UsageError("pass a list or an iterator of updates, one for each client")
    known = len(updates) if isinstance(updates, Sized) else len(configuration.degrees or ())
    reference = None if reference is None else as_weights(reference)
    stream, left_out = iter(updates), configuration.left_out
    skipped = next(index for index in itertools.count() if index not in left_out)
    first = [as_weights(update) for update in itertools.islice(stream, skipped, skipped + 1)]
    if not first:
        counted = " with a degree above 0" if left_out else ""
        raise UsageError(f"there are no updates{counted}; pass at least min_clients of them")
    peers = updates
    if left_out and isinstance(updates, Sequence):
        peers = [update for index, update in enumerate(updates) if index not in left_out]
    layout = layout_of(first[0], peers, reference, configuration.mode is Mode.ROBUST)
    clients = known or _ROSTER[configuration.mode]
    scheme = scheme_for(configuration, layout, clients, reference)
    if warning := limits.unused(configuration, clip, spelling):
        warnings.warn(warning, LimitWarning, stacklevel=3)  # the caller of `aggregate`
    # Encryption is so fast that a client's serial steps matter, so two clients overlap.
    overlap = isinstance(updates, Sequence) and not plaintext
    abreast = min(threads, 2) if overlap else 1
    this_round: PlaintextRound | EncryptedRound
    if plaintext:
        this_round = PlaintextRound(configuration, scheme, clip)
    else:
        this_round = EncryptedRound(configuration, scheme, clip, threads, abreast, spool, executor)
    try:
        everyone = _shown(_chained(skipped, first, stream), known, progress)
        notes = Notes(scheme, layout)
        count, rejected = _feed(this_round, configuration, notes, everyone, abreast, spelling)
        if known and count != known:
            raise UsageError(
                f"there are {known} degrees for {count} updates; pass one for each",
                option="degrees",
            )
        scheme.parameters.require_quorum(count - len(rejected), rejected)
        result = _trimmed(this_round.finish(), count, rejected)
    finally:
        this_round.abort()
    if not configuration.privacy:  # there, which tensors have changed is a secret too
        notes.restore_unchanged(result)
    if warning := notes.of_cut(spelling):
        warnings.warn(warning, LimitWarning, stacklevel=3)
    has_noise = configuration.privacy or not plaintext
    if has_noise and (warning := notes.of_precision(result, spelling)):
        warnings.warn(warning, PrecisionWarning, stacklevel=3)
    if reference is not None:
        return result
    flat = flat_of(result.weights, "the result")
    return replace(result, weights=weights_over(flat.under(flat.layout.named_like(notes.plainest))))


def _chained(skipped: int, first: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    yield from [None] * skipped
    yield first.pop()  # unlike itertools.chain, this lets go of it
    yield from rest


def _shown(updates: Iterator[Any], total: int, progress: bool) -> Iterable[Any]:
    if not progress:
        return updates
    from tqdm.auto import tqdm

    return tqdm(updates, desc="aggregating", total=total or None, unit="update")


def _feed(
    this_round: EncryptedRound | PlaintextRound,
    configuration: Configuration,
    notes: Notes,
    updates: Iterable[Any],
    abreast: int,
    spelling: Spelling,
) -> tuple[int, dict[int, str]]:
    """Send each update. Return how many there were, and why some were left out."""
    scheme, numbers = notes.scheme, itertools.count()
    clients, left_out = scheme.parameters.clients, configuration.left_out

    def send(item: tuple[int, Any]) -> str | None:
        index, update = item
        if index >= clients:
            raise UsageError(
                f"there are more updates than the {clients} expected",
                option="degrees",
                remedies=["pass {degrees} with one for each"],
            )
        if index in left_out:
            return left_out[index]
        try:
            own = weights_over(flat_of(update, f"update {index}"))
            flat = conformed(own, scheme.parameters.layout, "the update", "dtype")
            notes.add(index, own.layout, flat, this_round.add(index, flat))
        except (RangeError, MismatchError) as error:
            # Without a reference, nothing says which of two layouts is the wrong one.
            at_fault = isinstance(error, RangeError) or scheme.encoding.reference is not None
            if not (scheme.parameters.mode is Mode.ROBUST and at_fault):
                raise located(error, f"in update {index}, ", party=index) from None
            return worded(error, spelling)
        return None

    # Unlike `enumerate`, this lets go of an update before the iterator makes the next.
    numbered = map(lambda update: (next(numbers), update), updates)  # noqa: C417
    reasons = list(mapped(send, numbered, abreast))
    return len(reasons), {index: reason for index, reason in enumerate(reasons) if reason}


def _trimmed(result: Result, count: int, rejected: dict[int, str]) -> Result:
    """Return the result without the roster's unused end, and with the clients' own refusals."""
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
