"""`Aggregator`: the party that opens a round, collects ciphertexts and adds them up."""

import threading
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Executor
from functools import cached_property
from typing import Any, Self

import numpy as np

from secagg._util.binary import Bytes
from secagg._util.files import PathLike
from secagg._util.remedies import KEYWORDS
from secagg.errors import (
    LimitWarning,
    MessageError,
    PrecisionWarning,
    RoundError,
    StorageError,
    UsageError,
)
from secagg.protocol.charter import Charter, plan_digest, reference_digest
from secagg.protocol.choice import Tally
from secagg.protocol.committee import Committee
from secagg.roles.aggregator.intake import Arrival, Intake
from secagg.protocol.interface import Exchange, Opener, Released
from secagg.protocol.job import Job
from secagg.protocol.journal import UploadJournal, Vault
from secagg.protocol.metrics import Evaluation
from secagg.protocol.phases import Phase, Step, after, out_of_phase
from secagg.protocol.privacy import Privacy
from secagg.protocol.configuration import Bound, Compute, Settings, as_degrees
from secagg.roles.aggregator.spool import DiskSpool, MemorySpool
from secagg.protocol.versions import protocol_for
from secagg.roles import limits, precision
from secagg.roles.jobs import make_job
from secagg.roles.aggregator.polling import Ask, member_of, poll, require_asks
from secagg.roles.result import Outcome, Progress, Result, outcome_of, result_of
from secagg.rules.base import RuleLike, as_rule
from secagg.weights.layout import Layout
from secagg.weights.weights import as_weights
from secagg.wire.envelope import Subject, messages_of
from secagg.wire.identity import Identity, own_identity, public_identities, public_identity


class Aggregator:
    """Propose a round, receive its uploads, and have the key holders release the result.

    `key_holders` are the committee's identities, for protocol 2; `key_holder` is protocol 1's one.
    `model` is a `Layout` or anything that has the updates' layout; by default, the reference.
    Clients are known by their place in `roster`. Give their `degrees`, or a `max_degree` up to
    which they state their own. Uploads wait in memory, or under the folder `spool`; sums and inner
    products run on `threads`, or on `executor`. `plan` pins a training plan's digest, and `label`
    binds any bytes to the round. The other options are those of `aggregate`, but where a key
    holder is on the roster, `min_clients` defaults to `colluding` + 2.
    """

    def __init__(
        self,
        identity: Identity,
        model: Any = None,
        *,
        key_holder: bytes | None = None,
        roster: Iterable[bytes],
        degrees: Iterable[int] | None = None,
        max_degree: int | None = None,
        reference: Any = None,
        rule: RuleLike | None = None,
        bound: Bound = Settings.bound,
        max_norm: float = Settings.max_norm,
        min_clients: int | None = None,
        plan: bytes | None = None,
        label: bytes = b"",
        engine: str = Settings.engine,
        threads: int | None = None,
        spool: PathLike | None = None,
        executor: Executor | None = None,
        key_holders: Iterable[bytes] | None = None,
        colluding: int | None = None,
        kinds: Mapping[Any, str] | None = None,
        privacy: Privacy | None = None,
    ) -> None:
        committee = Committee.of(key_holder, key_holders, colluding)
        members = public_identities(roster)
        settings = Settings(
            rule=as_rule(rule),
            degrees=as_degrees(degrees),
            max_degree=max_degree,
            bound=bound,
            max_norm=max_norm,
            min_clients=committee.min_clients(min_clients, members, Settings.min_clients),
            engine=engine,
            key_holders=committee.size,
            colluding=committee.colluding,
            kinds=kinds,
            privacy=privacy,
        )
        if model is None and reference is None:
            raise UsageError("pass a model or a reference, so that the round has a layout")
        reference = None if reference is None else as_weights(reference)
        model = reference if model is None else model
        layout = model if isinstance(model, Layout) else as_weights(model).layout
        layout = layout.unlabelled()  # the clients know only the reference's labels
        layout = layout if reference is None else layout.like(reference.layout)
        job = make_job(settings, layout, len(members), reference)
        compute = Compute(engine, threads, executor)
        self._propose(identity, job, committee, members, plan, label, compute, spool, None)
        self._warns = True
        if warning := limits.unused(settings, False, KEYWORDS):
            warnings.warn(warning, LimitWarning, stacklevel=2)

    @classmethod
    def for_job(
        cls,
        identity: Identity,
        job: Job,
        *,
        key_holder: bytes | None = None,
        roster: Iterable[bytes],
        label: bytes = b"",
        threads: int | None = None,
        spool: PathLike | None = None,
        executor: Executor | None = None,
        journal: UploadJournal | None = None,
        key_holders: Iterable[bytes] | None = None,
    ) -> Self:
        """For drivers, which have their settings and reference checked already.

        A `journal` that holds a round's seeds repeats that round, so empty it before the next.
        """
        committee = Committee.of(key_holder, key_holders, job.settings.colluding)
        if committee.size != job.settings.key_holders:
            raise UsageError("the job is for another number of key holders", option="key_holders")
        aggregator, compute = cls.__new__(cls), Compute(job.settings.engine, threads, executor)
        cls._propose(
            aggregator, identity, job, committee, roster, None, label, compute, spool, journal
        )
        return aggregator

    def _propose(
        self,
        identity: Identity,
        job: Job,
        committee: Committee,
        roster: Iterable[bytes],
        plan: bytes | None,
        label: bytes,
        compute: Compute,
        spool: PathLike | None,
        journal: UploadJournal | None,
    ) -> None:
        if not isinstance(label, bytes):
            raise UsageError("label must be bytes", option="label")
        protocol = protocol_for(job.settings)
        self._envelope = protocol.envelope
        self._job, self._left_out = job, job.settings.left_out
        self._warns = False  # a driver words its own warnings
        self._holders = committee.members
        self._charter = Charter(
            aggregator=own_identity(identity).public,
            roster=public_identities(roster),
            terms=job.terms,
            reference=reference_digest(
                job.encoding.reference, job.terms.layout, self._envelope.hash
            ),
            plan=plan_digest(plan),
            label=label,
            hash=self._envelope.hash,
        )
        self._side = protocol.propose(
            Opener(identity, job, self._charter, committee, compute, Vault(identity, journal))
        )
        self._intake = Intake(MemorySpool() if spool is None else DiskSpool(spool), journal)
        self._tally = Tally(np.zeros(job.terms.clients), dict(self._left_out))
        self._lock = threading.RLock()
        self._phase = Phase.PROPOSED
        self._announcement = self._round_id = b""  # until `open`
        self._exchange: Exchange[Any] | None = None
        self._release: list[bytes] = []
        self._result: Result | None = None

    @cached_property
    def proposal(self) -> bytes:
        """The message that each key holder begins with."""
        return self._side.proposal

    @property
    def announcement(self) -> bytes:
        """The message that the clients begin with. It is empty until `open`."""
        return self._announcement

    @property
    def phase(self) -> Phase:
        """One of "proposed", "open", "closed", "selected", "released" and "failed"."""
        return self._phase

    @property
    def senders(self) -> list[int]:
        """The clients whose uploads are complete."""
        with self._lock:
            return self._intake.complete()

    @property
    def uploads(self) -> dict[int, Progress]:
        """By client, each upload's `attempt`, and how many of its `segments` are `received`.

        This takes no lock, so it answers while the round computes.
        """
        return {
            client: Progress(u.attempt, len(u.received), self._intake.segments, u.series)
            for client, u in sorted(self._intake.uploads.copy().items())
        }

    @property
    def rejected(self) -> dict[int, str]:
        """The invalid updates found so far, with the reasons. A round that fails keeps these."""
        return dict(self._tally.rejected)

    @property
    def outcomes(self) -> list[Outcome]:
        """As `Result.outcomes`. Without a result, a complete upload's outcome is "sent"."""
        with self._lock:
            senders, result = set(self.senders), self._result
            return [
                outcome_of(
                    rejected=client in self._tally.rejected,
                    sent=client in senders,
                    coefficient=None if result is None else result.coefficients[client],
                )
                for client in range(self._charter.terms.clients)
            ]

    @property
    def result(self) -> Result | None:
        """None until the round has released."""
        return self._result

    @property
    def panel(self) -> list[bytes]:
        """The key holders that the pending request is for."""
        with self._lock:
            return list(self._pending("name a panel").panel)

    def open(self, announcement: Bytes | Iterable[Bytes]) -> None:
        """Take a list of the key holders' offers, or in protocol 1, the key holder's announcement.

        A key holder whose offer is not among them is left out of the round.
        """
        if isinstance(announcement, Mapping):
            announcement = announcement.values()
        several = isinstance(announcement, Iterable) and not isinstance(announcement, Bytes | str)
        offers: list[Any] = list(announcement) if several else [announcement]
        with self._lock:
            opened = after(self._phase, Step.OPEN)
            self._announcement, self._round_id = self._side.open(offers)
            self._intake.expect(self._side.sizes)
            self._phase = opened

    def receive(self, segment: Bytes, *, sender: bytes | None = None) -> bool:
        """Take one message of a client's upload, in any order and from any thread.

        Returns whether that upload is now complete. A refused message changes nothing. If your
        transport knows who is calling, pass that identity as `sender`, to refuse anyone else's.
        """
        after(self._phase, Step.UPLOAD)
        arrival = self._verify(segment, sender)
        with self._lock:
            after(self._phase, Step.UPLOAD)
            is_counted = arrival.upload.member not in self._left_out
            return is_counted and self._intake.add(arrival, segment)

    def close(self) -> None:
        """Go on with the complete uploads. If they are too few, this raises and stays open."""
        with self._lock:
            terms = self._charter.terms
            closed = after(self._phase, terms.mode.closing)
            terms.require_quorum(len(self.senders))
            self._exchange = self._side.close(self._intake, self._tally)
            self._phase = closed
            while self._exchange is not None and (answers := self._exchange.recorded()) is not None:
                self.accept(answers)

    def request(self, key_holder: bytes | None = None) -> Iterator[bytes]:
        """The messages for `KeyHolder.answer()` at this member of the `panel`.

        They are the same again until answers are accepted. A panel of one needs no name.
        """
        with self._lock:
            exchange = self._pending("make a request")
            return exchange.request(member_of(exchange, key_holder))

    def accept(self, answer: Mapping[bytes, Iterable[Bytes]] | Iterable[Bytes]) -> None:
        """Take the panel's answers, by key holder. Then there is a `result`, or another request.

        Leave out those that gave none. If the round cannot do without them, or an answer is
        refused, this raises and changes nothing. A panel of one may pass its bare answer.
        """
        with self._lock:
            exchange = self._pending("take an answer")
            answered = after(self._phase, exchange.step)
            given = answer.items() if isinstance(answer, Mapping) else [(None, answer)]
            sound = exchange.read(
                {
                    member_of(exchange, h): list(messages_of(each))
                    for h, each in given
                    if each is not None
                }
            )
            try:
                following = exchange.follow(sound)
            except StorageError:
                raise
            except Exception:
                self.abort()
                raise
            if isinstance(following, Released):
                result = self._conclude(following)
                self._phase = answered
                self._tally.warn_if_coarse()
                if self._warns and (warning := precision.of_aggregator(self._job, result)):
                    warnings.warn(warning, PrecisionWarning, stacklevel=2)
            else:
                self._exchange = following
                if following.step is not exchange.step:
                    self._phase = answered

    def finish(self, ask: Ask | Mapping[bytes, Ask]) -> Result:
        """Close, and run each exchange. `ask` has each `KeyHolder.answer`, by identity.

        If it can, the round does without a key holder that is missing there, or that raises a
        secagg error, an `OSError` or an `EOFError`. One key holder's `answer` may be passed bare.
        """
        require_asks(ask, self._holders)
        if self._phase is Phase.OPEN:
            self.close()
        while self._result is None:
            if isinstance(ask, Mapping):
                poll(self.panel, self.request, ask, self.accept)
            else:
                self.accept(ask(self.request()))
        return self._result

    def release(self) -> list[bytes]:
        """The signed result, for `Client.result()`."""
        if self._result is None:
            raise RoundError(f"there is no release in the phase '{self._phase}'")
        return list(self._release)

    def evaluation(self) -> Evaluation:
        """For drivers: the way to this round's metrics. Ask for it while the round is open."""
        after(self._phase, Step.UPLOAD)
        return self._side.evaluation()

    def abort(self) -> None:
        """Delete the uploads. Unless the round has released, it never will."""
        with self._lock:
            self._phase = after(self._phase, Step.FAIL)
            self._forget()

    def _verify(self, segment: Bytes, sender: bytes | None) -> Arrival:
        """This changes nothing, so threads may do it side by side."""
        if not isinstance(segment, Bytes):
            found = type(segment).__name__
            raise UsageError(f"an aggregator takes the bytes from Client.upload(), never {found}")
        message = self._envelope.parse(segment, Subject.UPLOAD)
        if sender is not None and public_identity("sender", sender) != message.sender:
            raise MessageError("stranger", "a client may send only its own upload", party=sender)
        if (member := self._charter.members.get(message.sender)) is None:
            cause = f"{message.sender.hex()[:8]} is not on the roster"
            raise MessageError("stranger", cause, party=message.sender)
        return self._side.unseal(message.verify(message.sender, self._round_id), member)

    def _pending(self, action: str) -> Exchange[Any]:
        if self._exchange is None:
            raise out_of_phase(action, self._phase)
        return self._exchange

    def _conclude(self, released: Released) -> Result:
        size = self._intake.uploads[self.senders[0]].size
        self._release = released.messages
        self._job.encoding.note_noise(released.values, released.error_bound)
        figures = released.error_bound, self._tally, size, self._job.epsilon
        self._result = result_of(released.values, *figures)
        self._forget()
        return self._result

    def _forget(self) -> None:
        self._intake.clear()
        self._side.forget()
        self._exchange = None
