"""`Aggregator`: the party that opens a round, collects ciphertexts and adds them up."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from secagg._util.binary import Bytes
from secagg._util.files import PathLike
from secagg._util.pool import thread_count
from secagg.ckks.engines import engine_class
from secagg.ckks.gram import Products
from secagg.ckks.params import Floats
from secagg.errors import MessageError, RoundError, UsageError
from secagg.roles import job, measuring, summing
from secagg.roles.choice import choose, drop_towering, require_quorum
from secagg.roles.intake import Intake, Verified
from secagg.roles.measuring import Verdict
from secagg.roles.phases import Phase, Step, after
from secagg.roles.result import Group, Result
from secagg.roles.robust import GROUPS, RobustScheme
from secagg.roles.scheme import Segment
from secagg.roles.spool import DiskSpool, MemorySpool, Stored
from secagg.rules.base import RuleLike, as_rule
from secagg.weights.layout import Layout
from secagg.weights.weights import as_weights, boxed
from secagg.wire.envelope import Series, SeriesWriter, Subject
from secagg.wire.identity import Identity, own_identity, public_identity
from secagg.wire.release import Release
from secagg.wire.sealing import SealingKey
from secagg.wire.terms import Announcement, Proposal, plan_digest, reference_digest


class Aggregator:
    """Propose a round, receive its uploads, and have the key holder release the result.

    `model` is a `Layout` or anything that has the updates' layout; by default, the reference.
    Clients are known by their place in `roster`. Give their `degrees`, or a `max_degree` up to
    which they state their own. Uploads wait in memory, or under the folder `spool`; sums and inner
    products run on `threads`, or on `executor`. `plan` pins a training plan's digest, and `label`
    binds any bytes to the round. The other options are those of `aggregate`.
    """

    def __init__(
        self,
        identity: Identity,
        model: Any = None,
        *,
        key_holder: bytes,
        roster: Iterable[bytes],
        degrees: Iterable[int] | None = None,
        max_degree: int | None = None,
        reference: Any = None,
        rule: RuleLike | None = None,
        bound: float = 64.0,
        max_norm: float = 256.0,
        min_clients: int = 2,
        plan: bytes | None = None,
        label: bytes = b"",
        engine: str = "seal",
        threads: int | None = None,
        spool: PathLike | None = None,
        executor: Executor | None = None,
    ) -> None:
        self._identity, self._rule = own_identity(identity), as_rule(rule)
        self._engine, self._threads = engine_class(engine), thread_count(threads)
        self._executor = executor
        members = tuple(public_identity("a roster member", member) for member in roster)
        if model is None and reference is None:
            raise UsageError("pass a model or a reference, so that the round has a layout")
        if not isinstance(label, bytes):
            raise UsageError("label must be bytes")
        reference = None if reference is None else as_weights(reference)
        model = reference if model is None else model
        self._terms = terms = job.make_terms(
            model if isinstance(model, Layout) else as_weights(model).layout,
            len(members),
            self._rule,
            degrees=degrees,
            max_degree=max_degree,
            bound=bound,
            max_norm=max_norm,
            min_clients=min_clients,
        )
        flat = job.sound_reference(reference, terms)
        self._scheme = job.make_scheme(terms, flat)
        self._root = job.root_of(self._rule, self._scheme)
        sealing = SealingKey(self._entropy("sealing"))
        servers = identity.public, public_identity("key_holder", key_holder)
        digests = reference_digest(flat, terms.layout), plan_digest(plan)
        self._proposal = Proposal(*servers, sealing.public, *digests, label, members, terms)
        self.proposal = self._proposal.signed_by(identity)
        store = MemorySpool() if spool is None else DiskSpool(spool)
        self._intake = Intake(self._scheme.segments, sealing, store)
        self._phase, self._lock = Phase.PROPOSED, threading.RLock()
        self._round: Announcement  # from `open` on
        self._writer: SeriesWriter  # of the pending request, from `close` on
        self._query: list[Products] = []
        self._sums: summing.Sums | None = None
        self._coefficients = np.zeros(len(members))
        self._rejected: dict[int, str] = {}
        self._groups: dict[str, Group] = {}
        self._release: list[bytes] = []
        self._result: Result | None = None

    @property
    def phase(self) -> Phase:
        return self._phase

    @property
    def senders(self) -> list[int]:
        """The clients whose uploads are complete."""
        with self._lock:
            return self._intake.complete()

    @property
    def result(self) -> Result | None:
        return self._result

    def open(self, announcement: Bytes) -> None:
        """Take the key holder's announcement, which the clients need too."""
        with self._lock:
            opened = after(self._phase, Step.OPEN)
            announced = Announcement.open(
                announcement, self._proposal.key_holder, self._identity.public
            )
            if announced.proposal != self._proposal:
                raise MessageError("wrong-round", "the announcement answers another proposal")
            self._round, self._phase = announced, opened

    def receive(self, segment: Bytes) -> bool:
        """Take one message of a client's upload, in any order and from any thread.

        Returns whether that upload is now complete. A refused message changes nothing.
        """
        after(self._phase, Step.UPLOAD)
        verified = self._intake.verify(segment, self._round)
        with self._lock:
            after(self._phase, Step.UPLOAD)
            return self._intake.add(verified, self._journal(verified, segment))

    def close(self) -> None:
        """Go on with the complete uploads. If they are too few, this raises and stays open."""
        with self._lock:
            robust = self._terms.robust
            closed = after(self._phase, Step.CLOSE_ROBUST if robust else Step.CLOSE_PLAIN)
            require_quorum(self._terms, len(senders := self.senders))
            if robust:
                self._ask(Subject.QUERY, measuring.query_head(len(self._coefficients), senders))
            else:
                degrees = np.zeros(len(self._coefficients))
                degrees[senders] = [self._intake.uploads[member].degree for member in senders]
                self._rejected = drop_towering(self._terms, degrees)
                self._coefficients = degrees / self._terms.divisor(degrees)
                self._ask_for_sums(summing.plain_head(degrees), [degrees[None]] * 2)
            self._phase = closed

    def request(self) -> Iterator[bytes]:
        """The messages for `KeyHolder.answer()`. Until that is accepted, each call gives the
        same."""
        with self._lock:
            if self._sums is not None:
                return self._sums.messages(self._writer, self._threads, self._executor)
            after(self._phase, Step.MEASURE)
            if not self._query and isinstance(self._scheme, RobustScheme):
                self._query = self._measure(self._scheme)
            return measuring.query_messages(self._writer, self._query, self._threads)

    def accept(self, answer: Iterable[Bytes]) -> None:
        """Take the key holder's answer. Then there is a `result`, or another request."""
        with self._lock:
            measured = self._phase is Phase.CLOSED
            step, subject = (
                (Step.MEASURE, Subject.VERDICT) if measured else (Step.RELEASE, Subject.RELEASE)
            )
            phase, kept = after(self._phase, step), list(answer)
            series = Series(kept, self._proposal.key_holder, self._round.round_id, subject)
            if series.head.series != self._writer.digest:
                raise MessageError("wrong-round", "the answer is to another request")
            if measured and isinstance(self._scheme, RobustScheme):
                series.end()
                self._select(
                    self._scheme, Verdict.read(series.head.reader(), self._scheme, self.senders)
                )
            else:
                self._conclude(Release.read(series, self._scheme.result_layout))
                self._release = list(map(bytes, kept))
            self._phase = phase

    def finish(self, ask: Callable[[Iterator[bytes]], Iterable[Bytes]]) -> Result:
        """Close, and run each exchange through `ask`, which stands for `KeyHolder.answer`."""
        if self._phase is Phase.OPEN:
            self.close()
        while self._result is None:
            self.accept(ask(self.request()))
        return self._result

    def release(self) -> list[bytes]:
        """The key holder's signed result, for `Client.result()`."""
        if self._result is None:
            raise RoundError(f"there is no release in the phase '{self._phase}'")
        return list(self._release)

    def abort(self) -> None:
        """Delete the uploads. Unless the round has released, it never will."""
        with self._lock:
            self._phase = after(self._phase, Step.FAIL)
            self._forget()

    def _entropy(self, purpose: str) -> bytes:
        """Secret random bytes. A service keeps them, so that it can replay a round after a
        crash."""
        return os.urandom(32)

    def _journal(self, verified: Verified, segment: Bytes) -> AbstractContextManager[None]:
        """Entered once a segment is sure to be accepted. A service stores the segment here."""
        return nullcontext()

    def _forget(self) -> None:
        self._intake.clear()
        self._query, self._sums = [], None

    def _ask(self, subject: Subject, head: bytes) -> None:
        self._writer = SeriesWriter(self._identity, subject, self._round.round_id, head)

    def _ask_for_sums(self, head: bytes, weights: list[Floats]) -> None:
        seed = self._entropy("noise")
        self._ask(Subject.SUM, head)
        self._query, self._sums = [], summing.Sums(self._scheme, weights, self._intake.stored, seed)

    def _measure(self, scheme: RobustScheme) -> list[Products]:
        senders = self.senders
        engine = self._engine(self._round.key, self._threads, len(scheme.pairs(len(senders))))
        encrypt = None if self._root is None else scheme.prepare(self._root, 1, False, 1)[0]

        def stored(segment: Segment) -> list[Stored]:
            root = [self._intake.park(segment, encrypt(segment, engine))] if encrypt else []
            return self._intake.stored(senders, segment) + root

        return measuring.compute(
            scheme, len(senders), stored, engine, self._threads, self._executor
        )

    def _select(self, scheme: RobustScheme, verdict: Verdict) -> None:
        self._rejected, selections = verdict.rejected, []
        try:
            require_quorum(self._terms, len(verdict.valid), self._rejected)
            for group in scheme.groups:
                matrix = verdict.matrix(scheme, group) * scheme.units[group] ** 2
                floor, blur = measuring.uncertainty(scheme, group)
                details = {"floor": floor, "blur": blur, "_seed": self._entropy(f"buckets {group}")}
                selection, report = choose(
                    self._rule, group, self._terms, verdict.valid, matrix, **details
                )
                selections.append(selection)
                self._groups[GROUPS[group]] = report
        except Exception:
            self.abort()
            raise
        self._coefficients = selections[0].coefficients
        self._ask_for_sums(summing.robust_head(selections), [s.sums for s in selections])

    def _conclude(self, release: Release) -> None:
        self._result = Result(
            boxed(release.values),
            self._coefficients,
            self._rejected,
            release.error_bound,
            self._intake.uploads[self.senders[0]].size,
            self._groups,
        )
        self._forget()
