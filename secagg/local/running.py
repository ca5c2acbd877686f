"""`run_round`: feeds a list or an iterator of updates through a round in this process."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from secagg._util.files import PathLike
from secagg._util.pool import mapped, thread_count
from secagg._util.remedies import KEYWORDS, Spelling
from secagg._util.wording import located, worded
from secagg.errors import LimitWarning, MismatchError, PrecisionWarning, RangeError, UsageError
from secagg.local.encrypted import EncryptedRound
from secagg.local.forms import Form
from secagg.local.held import HeldUpdates
from secagg.local.layouts import layout_of, outlines
from secagg.local.notes import Notes
from secagg.roles import (
    Configuration,
    Mode,
    Result,
    Scheme,
    has_statements,
    limits,
    precision,
    scheme_for,
)
from secagg.roles.fingerprints import Fingerprints, outvoted, reason_for
from secagg.roles.plaintext import PlaintextRound
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.weights.parts import with_floats
from secagg.weights.weights import (
    Weights,
    as_weights,
    conformed,
    fingerprints_of,
    flat_of,
    weights_over,
)

_OVERLAP = 2**17  # values, below which two clients would only wait for the GIL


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
    reference = None if reference is None else as_weights(reference)
    with ExitStack() as stack:
        if isinstance(updates, Sequence):
            bases = list(map(fingerprints_of, updates))
        else:
            stack.callback((held := HeldUpdates(spool)).clear)
            bases = _hold(_shown(iter(updates), "reading", 0, progress), configuration, held)
            updates = held
        rejected = configuration.left_out | _on_other_bases(bases, configuration)
        form, layout = _form_and_layout(updates, configuration, reference)
        scheme = scheme_for(configuration, layout, count := len(updates), form.reference)
        if warning := limits.unused(configuration, clip, spelling):
            warnings.warn(warning, LimitWarning, stacklevel=3)  # the caller of `aggregate`
        # Encryption is so fast that a client's serial steps matter, so two clients overlap.
        overlap = isinstance(updates, list | tuple) and not plaintext and layout.size > _OVERLAP
        abreast = min(threads, 2) if overlap else 1
        this_round: PlaintextRound | EncryptedRound
        if plaintext:
            this_round = PlaintextRound(configuration, scheme, clip)
        else:
            this_round = EncryptedRound(
                configuration, scheme, clip, threads, abreast, spool, executor
            )
        stack.callback(this_round.abort)
        notes = Notes(scheme, layout)
        feed = partial(
            _feed, form=form, scheme=scheme, rejected=rejected, abreast=abreast, spelling=spelling
        )
        if isinstance(stating := this_round, EncryptedRound) and has_statements(scheme.parameters):
            feed(lambda index, _, flat: stating.state(index, flat), updates)
            scheme.parameters.require_quorum(count - len(rejected), rejected)
            rejected |= stating.settle()
        feed(
            lambda index, own, flat: notes.add(index, own, flat, this_round.add(index, flat)),
            _shown(iter(updates), "aggregating", count, progress),
        )
        scheme.parameters.require_quorum(count - len(rejected), rejected)
        if not plaintext:
            notes.require_clear()
        result = this_round.finish()
    result = replace(result, rejected=dict(sorted((rejected | result.rejected).items())))
    if warning := notes.of_cut(spelling):
        warnings.warn(warning, LimitWarning, stacklevel=3)
    if warning := precision.of_noise(scheme.parameters, len(result.selected), spelling):
        warnings.warn(warning, PrecisionWarning, stacklevel=3)
    if reference is not None:
        return replace(result, weights=form.completed(result.weights))
    flat = flat_of(result.weights, "the result")
    return replace(result, weights=weights_over(flat.under(flat.layout.named_like(notes.plainest))))


def _too_many(most: int) -> UsageError:
    return UsageError(
        f"there are more updates than the {most} expected",
        option="degrees",
        remedies=["pass {degrees} with one for each", "sample fewer for each round"],
    )


def _on_other_bases(bases: Sequence[Fingerprints], configuration: Configuration) -> dict[int, str]:
    """Return the updates that a robust round rejects for their frozen tensors. Any other raises."""
    left_out = configuration.left_out
    lost = outvoted({index: own for index, own in enumerate(bases) if index not in left_out})
    is_few = 2 * len(lost) < len(bases) - len(left_out)
    if lost and not (configuration.mode is Mode.ROBUST and is_few):
        index, (phrase, *_) = min(lost.items())
        raise MismatchError(
            f"update {index} differs from others in {phrase}, so its weights do not fit theirs",
            party=index,
            remedies=[
                "build every module from the same base",
                "if each site has its own such layer, name it in get_weights(local=...)",
            ],
        )
    return {index: reason_for(phrases) for index, phrases in lost.items()}


def _hold(
    updates: Iterable[Any], configuration: Configuration, held: HeldUpdates
) -> list[Fingerprints]:
    """Read an iterator, but no further than shows that it is too long."""
    most = len(configuration.degrees or ()) or configuration.mode.most_clients
    left_out, bases = configuration.left_out, list[Fingerprints]()
    for update in updates:
        if len(held) == most:
            raise _too_many(most)
        if len(held) in left_out:
            held.skip()
        else:
            held.add(update)
        bases.append(fingerprints_of(update))
        del update  # before the iterator makes the next
    return bases


def _form_and_layout(
    updates: Sequence[Any], configuration: Configuration, reference: Weights | None
) -> tuple[Form, Layout]:
    """Compare the updates that count, and return what the round makes of them."""
    if not (layouts := outlines(updates, configuration.left_out)):
        counted = " with a degree above 0" if configuration.left_out else ""
        raise UsageError(f"there are no updates{counted}; pass at least min_clients of them")
    form, first = Form(updates, layouts, reference), as_weights(updates[min(layouts)])
    with suppress(UsageError):  # the round says so when it comes to this update
        first = form.fitted(first)
    is_robust = configuration.mode is Mode.ROBUST
    return form, layout_of(first, layouts.values(), form.reference, is_robust)


def _shown(updates: Iterator[Any], action: str, total: int, progress: bool) -> Iterable[Any]:
    if not progress:
        return updates
    from tqdm.auto import tqdm

    return tqdm(updates, desc=action, total=total or None, unit="update")


def _feed(
    take: Callable[[int, Layout, Flat], None],
    updates: Iterable[Any],
    *,
    form: Form,
    scheme: Scheme,
    rejected: dict[int, str],
    abreast: int,
    spelling: Spelling,
) -> None:
    """Give `take` each update that is not `rejected`, with its own layout.

    A robust round adds those that are at fault to `rejected`.
    """
    numbers, layout = itertools.count(), scheme.parameters.layout

    def send(item: tuple[int, Any]) -> None:
        index, update = item
        if index in rejected:
            return
        try:
            own = weights_over(flat_of(update, f"update {index}"))
            fitted = with_floats(form.fitted(own), layout)
            take(index, own.layout, conformed(fitted, layout, "the update", "dtype"))
        except (RangeError, MismatchError) as error:
            # Without a reference, nothing says which of two layouts is the wrong one.
            at_fault = isinstance(error, RangeError) or scheme.encoding.reference is not None
            if not (scheme.parameters.mode is Mode.ROBUST and at_fault):
                raise located(error, f"in update {index}, ", party=index) from None
            rejected[index] = worded(error, spelling)

    # Unlike `enumerate`, this lets go of an update before the iterator makes the next.
    numbered = map(lambda update: (next(numbers), update), updates)  # noqa: C417
    list(mapped(send, numbered, abreast))
