"""The aggregator's series of sums, which runs beside the rounds of training.

A sum is a linear round that opens when every site has asked for it. Its uploads are not stored:
after a crash it is recorded as failed, and the sites send the same values to the next try.
"""

import threading
import time
from dataclasses import dataclass, field
from itertools import chain

from secagg._util.logs import log
from secagg._util.wording import worded
from secagg.audit import records
from secagg.audit.models import new_salt, recorded_digest
from secagg.audit.records import FAILED, RELEASED, Draft, RoundOutcome
from secagg.errors import MessageError, RoundError, SecAggError, UsageError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.federation.watched import Watched
from secagg.net.http.changes import Changes
from secagg.net.server.request_queue import RequestQueue
from secagg.net.server.sum_calls import SumCalls, end_conflict
from secagg.net.server.sum_history import SumHistory
from secagg.roles import AggregatorRole, Mode, exposed_sites, require_hidden_sites
from secagg.storage.store import Store
from secagg.sums.description import Description, label_of
from secagg.weights.names import some
from secagg.wire.identity import Identity

_TICK = 1.0  # seconds
_KEYS = FILE_KEYS | {"may_reveal": FILE_KEYS["may_reveal_sums"]}


class _Interruption(Exception):
    """The try ends, but not the sites' calls, which may lead to another."""


@dataclass
class OpenSum:
    number: int
    description: Description
    federation: Federation
    role: AggregatorRole
    attestations: dict[bytes, bytes] = field(default_factory=dict)  # by key holder
    since: float | None = None  # when it was announced, by time.monotonic()

    @property
    def awaited(self) -> list[str]:
        return [self.federation.sites[index].name for index in self.role.awaited]


class Sums:
    """`run` drives the sums on a thread of its own, while HTTP requests use `current`."""

    def __init__(
        self, file: Watched, identity: Identity, store: Store, changes: Changes, threads: int | None
    ) -> None:
        self._file, self._identity, self._changes, self._threads = file, identity, changes, threads
        self._stop = threading.Event()
        self.history, self.calls = SumHistory(store, identity), SumCalls()
        self.requests = RequestQueue(changes, self._tick)
        self.wake = self.requests.wake
        self.current: OpenSum | None = None
        self._fault: str | None = None

    @property
    def problem(self) -> str | None:
        """What holds the sum up."""
        return self._fault or self.requests.problem

    @property
    def summary(self) -> str | None:
        """Which sum the sites ask for, and for whom it waits."""
        federation, this = self._file.latest, self.current
        if not (calls := self.calls.waiting(federation.roster, self.history.done)):
            return None
        absent = [site.name for site in federation.sites if site.identity not in calls]
        awaited = this.awaited if this and this.since else absent
        name = next(iter(calls.values())).description.name
        return f"The sum {name!r} waits for {some(awaited) if awaited else 'the key holders'}."

    def stop(self) -> None:
        self._stop.set()
        self.wake.set()

    def run(self) -> None:
        while not self._stop.is_set():
            try:
                self._record_unfinished()
                self._fault = None
                self._add_up(*self._next())
            except _Interruption:
                pass
            except Exception as error:
                if not self._stop.is_set():
                    self._fault = f"the sums cannot go on: {error}"
                    log.error("%s", self._fault, exc_info=not isinstance(error, SecAggError))
                self._stop.wait(2)

    def _record_unfinished(self) -> None:
        if description := self.history.unfinished():
            why = "the aggregator was interrupted"
            draft = self._draft(self._file.latest, description, FAILED, why)
            self.history.end(draft, {}, ())

    def _agreed(self, federation: Federation) -> Description | None:
        """Return the sum that every site asks for, if there is one."""
        calls = self.calls.waiting(federation.roster, self.history.done)
        if end_conflict(calls, federation):
            self._changes.note()
        asked = {call.description for call in calls.values()}
        return asked.pop() if len(asked) == 1 and len(calls) == len(federation.roster) else None

    def _next(self) -> tuple[Federation, Description]:
        while not self._stop.is_set():
            self.wake.clear()
            if self._agreed(self._file.latest):
                federation = self._file.read()
                if description := self._agreed(federation):
                    return federation, description
            self.wake.wait(_TICK)
        raise _Interruption

    def _tick(self) -> None:
        """Raise if something outside ends the try. Every wait calls this."""
        this = self.current
        assert this is not None
        if self._stop.is_set():
            raise _Interruption("the aggregator was stopped")
        if this.since is None:
            if self._agreed(self._file.latest) != this.description:
                raise _Interruption
        elif awaited := [this.federation.sites[index] for index in this.role.awaited]:
            if gone := [site.name for site in awaited if not self.calls.has_called(site.identity)]:
                raise _Interruption(f"{some(gone)} withdrew")
            calls = self.calls.waiting(this.federation.roster, self.history.done)
            if any(call.description != this.description for call in calls.values()):
                raise _Interruption("a site has asked for another sum meanwhile")
        else:  # with all uploads in, the sum goes on under the file that it has
            return
        if this.federation != self._file.latest:
            raise _Interruption("the federation file has changed")

    def _add_up(self, federation: Federation, description: Description) -> None:
        number = self.history.checkpoint.ended + 1
        try:
            role = AggregatorRole(
                self._identity,
                description.configuration(federation),
                description.scheme(federation),
                federation.committee,
                federation.roster,
                plan=description.digest,
                label=label_of(number),
                threads=self._threads,
            )
            # A newcomer knows no earlier sum, so only this keeps it from sending in vain.
            if role.proposed.topic:
                require_hidden_sites(role.proposed, self.history.rosters())
        except UsageError as error:  # the sites have asked under another version of the file
            self.calls.fail(description, error.cause)
            return self._changes.note()
        except RoundError as error:
            self.calls.fail(description, federation.named(str(error)))
            return self._changes.note()
        self.current = this = OpenSum(number, description, federation, role)
        try:
            self._play(this)
            self._record(this, None)
        except _Interruption as interruption:
            if this.since is not None:
                self._record(this, str(interruption))
        except (MessageError, RoundError) as error:
            self._record(this, reason := federation.named(worded(error, _KEYS)))
            self.calls.fail(description, reason)
        except Exception:  # the sites would otherwise send to one try after another
            if not self._stop.is_set():
                self.calls.fail(description, "the aggregator has a fault; tell the coordinator")
            raise
        finally:
            self.current = None
            role.abort()
            self.requests.serve(None)

    def _play(self, this: OpenSum) -> None:
        role, federation = this.role, this.federation
        self.requests.serve(federation, role.proposal)
        needed = federation.committee.needed(Mode.LINEAR)
        if role.proposed.topic and exposed_sites(role.proposed, self.history.rosters()):
            needed = len(federation.holders)  # a waiver needs the consent of each
        self.requests.open(role, needed)
        self.history.begin(this.description, role.proposed)
        this.since = time.monotonic()
        self._changes.note()
        while awaited := this.awaited:
            if (left := this.since + federation.deadline - time.monotonic()) <= 0:
                raise _Interruption(f"{some(awaited)} sent nothing before the deadline")
            self.wake.wait(min(left, _TICK))
            self.wake.clear()
            self._tick()
        role.close()
        self.requests.conclude(role, federation.deadline)

    def _draft(
        self, file: Federation, description: Description, outcome: RoundOutcome, reason: str | None
    ) -> Draft:
        draft = records.draft_of(file, self.history.checkpoint.ended + 1, outcome, reason)
        return draft | {"rule": "sum", "sum": description.to_json()}

    def _record(self, this: OpenSum, failure: str | None) -> None:
        role, federation, salt = this.role, this.federation, [new_salt()]
        outcome: RoundOutcome = FAILED if failure else RELEASED
        draft = self._draft(federation, this.description, outcome, failure)
        draft["terms"] = records.parameters_in(role.proposed)
        draft["seconds"] = this.since and round(time.monotonic() - this.since, 3)
        if failure:
            role.abort()  # so that no upload arrives after the record has been drawn up
        draft["sites"] = records.sites_of(federation, role, (), {}, outcome)
        if excluded := records.excluded_of(federation, role):
            draft["excluded"] = excluded
        if role.result is None:
            self.history.end(draft, {}, ())
            return log.warning("the sum %r failed: %s", this.description.name, failure)
        draft["model"] = recorded_digest(role.result.weights, salt)
        attestations = records.attestations_of(role, this.attestations)
        self.history.end(draft, attestations, chain(salt, [role.announcement], role.release()))
        log.info("the sum %r is done", this.description.name)
