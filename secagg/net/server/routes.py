"""The aggregator's service: the routes that sites, key holders and auditors call.

A route's handler gets the caller's identity, then the parameters in the path, then any body.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from starlette.responses import Response, StreamingResponse

from secagg._util.logs import log
from secagg.audit.chain import sections_for
from secagg.audit.records import Record, receipt_of
from secagg.errors import MessageError, RoundError, StorageError, UsageError
from secagg.federation.file import Federation
from secagg.net.http import auth, frames
from secagg.net.http.health import Health
from secagg.net.http.service import Service, get, post
from secagg.net.http.status import (
    KeyHolderStatus,
    RoundStatus,
    StatementStatus,
    Status,
    UploadStatus,
)
from secagg.net.server.access import Access
from secagg.net.server.approval import ApprovedFile
from secagg.net.server.file_routes import FileRoutes
from secagg.net.server.gauges import Gauges
from secagg.net.server.model_routes import ModelRoutes
from secagg.net.server.request_queue import RequestQueue
from secagg.net.server.round import Round
from secagg.net.server.rounds import Rounds
from secagg.net.server.sum_routes import SumRoutes
from secagg.net.server.sums import Sums
from secagg.roles import Phase
from secagg.segments import DEFAULT_SIZE
from secagg.storage.store import Store
from secagg.wire.identity import Identity

_RECORDS_A_PAGE = 10
_FINGERPRINTS_BYTES = 2**19  # enough for the most that a site may send
_METRICS_BYTES = 2**16  # enough for the most metrics and the most key holders


class AggregatorService:
    """Serve `app` over HTTP while `running()` drives the rounds."""

    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        folder: Path,
        threads: int | None = None,
        drop: int | None = None,
    ) -> None:
        federation.require_aggregator(identity)
        self.store = Store(folder, identity)
        try:
            self._file = ApprovedFile(federation, self.store)
            self._file.checks.append(lambda new: new.require_aggregator(identity))
            self.rounds = self._rounds(identity, threads, drop)
            self._file.begin()
            self.sums = Sums(self._file, identity, self.store, self.rounds.changes, threads)
        except BaseException:
            self.store.close()
            raise
        rounds, self.changes = self.rounds, self.rounds.changes
        self._file.checks.append(rounds.history.require_suitable)
        self._file.on_change = self._rouse
        self._access = Access(self._file, rounds)
        self._file_routes = FileRoutes(self._file, identity, rounds)
        self.health = Health(folder, self._problems, lambda caller: bool(self._sections(caller)))
        self._gauges = Gauges(self.health, rounds.history)
        models = ModelRoutes(identity.public, self.store, rounds, self._access, self._note_joining)
        in_round, task = "/v1/rounds/{round:int}", "/v1/tasks/{task}"
        routes = [
            get("/v1/status", self._status),
            get("/v1/status/{seen:int}", self._status),
            get("/v1/records/{first:int}", self._records),
            get("/v1/head", lambda _: rounds.history.signed_checkpoint()),
            post("/v1/orders/pause/{paused:int}", lambda _, on: rounds.orders.pause(bool(on))),
            post("/v1/orders/rollback/{to:int}/{id}", self._rollback),
            post("/v1/evaluation", self._evaluation),
            get(in_round + "/announcement", self._announcement),
            get(in_round + "/ranges", self._ranges),
            post(in_round + "/reservation", self._reservation),
            post(in_round + "/uploads", self._upload, lambda: rounds.segment_limit),
            post(in_round + "/fingerprints", self._fingerprints, _FINGERPRINTS_BYTES),
            post(in_round + "/slip", self._metrics, _METRICS_BYTES),
            post(in_round + "/abstention", self._abstention),
            post(in_round + "/refusal/{cause}", self._refusal),
            get("/v1/duty/{seen:int}", self._key_holder_status),
            get(task, self._request),
            post(task + "/word", self._attestation, 2**13),
            post(task + "/answer/{part:int}/{count:int}", self._answer, DEFAULT_SIZE),
            post(task + "/refusal/{final:int}", self._holders_refusal, 2**12),
            *self._file_routes.routes,
            *models.routes,
            *SumRoutes(self.sums, self._file, self.changes).routes,
        ]
        gate = auth.Gate(identity.public, self._access.may_call)
        self.app = Service(gate, self._access.require_allowed, routes, self.health, self.changes)

    def _rounds(self, identity: Identity, threads: int | None, drop: int | None) -> Rounds:
        """If the version in effect cannot run, nobody can accept the edit that mends it."""
        try:
            return Rounds(self._file, identity, self.store, self._observe, threads, drop)
        except UsageError as error:
            if not (pending := self._file.standing.pending):
                raise
            log.warning("no round can run under the version that was in effect: %s", error)
            self._file.force(pending.federation.fingerprint)
        return self._rounds(identity, threads, drop)

    def _rouse(self) -> None:
        self.rounds.rouse()
        self.sums.wake.set()

    @contextmanager
    def running(self) -> Iterator[None]:
        series: dict[str, Rounds | Sums] = {"rounds": self.rounds, "sums": self.sums}
        threads = [threading.Thread(target=x.run, name=n, daemon=True) for n, x in series.items()]
        for thread in threads:
            thread.start()
        with closing(self.store):
            try:
                yield
            finally:
                for each in series.values():
                    each.stop()
                for thread in threads:
                    thread.join(5)  # a round that is cut off here is replayed at the next start
                with suppress(StorageError):
                    self.rounds.stored.sweep()

    def _sections(self, caller: bytes) -> tuple[str, ...]:
        return sections_for(self._file.latest, caller)

    def _problems(self) -> list[str | None]:
        rounds = self.rounds
        absences = rounds.requests.absences() if rounds.proposed else ()
        others = rounds.history.checkpoint.problem, self._file.fault, self.sums.problem
        return [rounds.problem, *absences, *others]

    def _observe(self, record: Record) -> None:
        self.health.storage = None
        self._gauges.observe(record)

    def _open(self, number: int) -> Round:
        """Return the open round. If it is about to open, tell the caller to try again."""
        rounds = self.rounds
        if (current := rounds.current) and current.number == number:
            return current
        if number == rounds.history.checkpoint.ended + 1 and (rounds.proposed or not rounds.rest):
            raise MessageError("busy", rounds.problem or f"round {number} is about to open")
        raise RoundError(f"round {number} is not open")

    async def _status(self, caller: bytes, seen: int | None = None) -> Status:
        """This takes no lock, so that it answers while a round computes."""
        if seen is not None:
            self.rounds.attendance.note_call(caller)
        serial, rounds = await self.changes.after(seen), self.rounds
        file, (request, holders) = self._file_routes.status(caller), rounds.requests.awaited
        rest, current, checkpoint = rounds.rest, rounds.current, rounds.history.checkpoint
        first = self._access.first_model(caller, checkpoint.model)
        status: Status = {
            "round": None,
            "phase": rest or "waiting",
            "ended": checkpoint.ended,
            "released": checkpoint.released,
            "model": checkpoint.model,
            "kept": [] if first is None else sorted(n for n in checkpoint.kept if n >= first),
            "paused": rounds.orders.is_paused,
            "trains": checkpoint.trains,
            "sums": len(self.sums.history.done),
            "sum": self.sums.summary,
            "rollback": checkpoint.rollback,
            "evaluation": None,
            "evaluated": checkpoint.evaluated,
            "request": request,
            "awaited_holders": holders,
            "problem": rounds.problem,
            "health": self.health.problems(),
            "file": file,
            "serial": serial,
        }
        if current is None or current.number <= checkpoint.ended or rounds.is_outdated(current):
            return status
        own = _round_status(current, caller)
        if own["phase"] == Phase.FAILED:  # its record follows in a moment, and says why
            return status
        return {**status, "evaluation": own} if current.is_evaluation else {**status, **own}

    def _records(self, caller: bytes, first: int) -> list[Any]:
        return self.rounds.history.records(first, _RECORDS_A_PAGE, self._sections(caller))

    def _announcement(self, caller: bytes, number: int) -> bytes:
        announcement = self._open(number).aggregator.announcement
        self._note_joining(caller)
        return announcement

    def _note_joining(self, caller: bytes) -> None:
        if self._access.is_site(caller):
            self.rounds.attendance.note_joining(caller)

    def _rollback(self, caller: bytes, to: int, order: str) -> None:
        self.rounds.history.order_rollback(to, order)
        self.rounds.rouse()

    def _evaluation(self, caller: bytes) -> None:
        if not self._access.is_site(caller):
            raise MessageError("policy", "only a site can ask for an evaluation")
        self.rounds.orders.request_evaluation()

    def _ranges(self, caller: bytes, number: int) -> bytes:
        if caller not in (this := self._open(number)).federation.roster:
            raise MessageError("policy", "only a site gets a round's ranges")
        if not (ranges := this.aggregator.ranges):
            raise RoundError(f"round {number} has no ranges")
        return ranges

    def _reservation(self, caller: bytes, number: int) -> None:
        self._open(number).reserve(caller)
        self.changes.note()  # the status hides a round that is about to give way

    def _upload(self, caller: bytes, number: int, segment: bytes) -> dict[str, bool]:
        if (this := self._open(number)).is_evaluation:
            raise RoundError(f"round {number} evaluates the last model, and takes no update")
        if not this.is_joined:  # the site has joined before a restart
            self._note_joining(caller)
        try:
            complete = this.aggregator.receive(segment, sender=caller)
        except RoundError:
            self._open(number)  # if the round is being replayed, the site should try again
            raise
        self._gauges.bytes.inc(len(segment))
        self.health.storage = None
        if complete:
            self.rounds.wake.set()
        return {"complete": complete}

    def _fingerprints(self, caller: bytes, number: int, body: bytes) -> None:
        self._open(number).fingerprints.receive(body, caller)

    def _metrics(self, caller: bytes, number: int, message: bytes) -> None:
        self._open(number).metrics.receive(message, caller)
        self.rounds.wake.set()

    def _abstention(self, caller: bytes, number: int) -> None:
        self._open(number).excuse(caller)
        self.rounds.wake.set()

    def _refusal(self, caller: bytes, number: int, cause: str) -> None:
        self._open(number).note_refusal(caller, cause)
        self.rounds.wake.set()

    async def _key_holder_status(self, caller: bytes, seen: int) -> KeyHolderStatus:
        rounds, sums = self.rounds.requests, self.sums.requests
        rounds.saw(caller)
        sums.saw(caller)
        serial = await self.changes.after(seen)
        file = self._file_routes.status(caller)
        return {"serial": serial, **rounds.duty(caller), "sums": sums.duty(caller), "file": file}

    def _queue_of(self, task: str) -> RequestQueue:
        return self.sums.requests if self.sums.requests.has(task) else self.rounds.requests

    def _request(self, caller: bytes, task: str) -> Response:
        return StreamingResponse(frames.framed(self._queue_of(task).request(caller, task)))

    def _answer(self, caller: bytes, task: str, part: int, count: int, message: bytes) -> None:
        self._queue_of(task).answer(caller, task, part, count, message)

    def _holders_refusal(self, caller: bytes, task: str, is_final: int, reason: bytes) -> None:
        self._queue_of(task).refuse(caller, task, is_final, reason)

    def _attestation(self, caller: bytes, task: str, attestation: bytes) -> None:
        with (queue := self._queue_of(task)).while_due(caller, task):
            if queue is self.sums.requests and (open_sum := self.sums.current):
                open_sum.attestations[caller] = attestation
            elif queue is self.rounds.requests and (this := self.rounds.current):
                this.store_attestation(caller, attestation)


def _round_status(current: Round, caller: bytes) -> RoundStatus:
    role, federation, phase = current.aggregator, current.federation, current.phase
    uploads, sites, index = role.uploads, federation.sites, role.proposed.indices.get(caller, -1)
    statements, rejection = role.statements, role.rejected.get(index)
    own, statement = uploads.get(index), statements.get(index)
    awaited, names = current.awaited, {site.identity: site.name for site in sites}
    timed = awaited if awaited and caller not in current.due else [caller]
    upload = own and UploadStatus(attempt=own.attempt, received=own.received, segments=own.segments)
    stated = statement and StatementStatus(attempt=statement.attempt, receipt=receipt_of(statement))
    is_counted = receipt_of(statement) and not rejection
    is_left_behind = statements and phase is not Phase.STATING and not is_counted
    return {
        "round": current.number,
        "phase": phase,
        "seconds_left": math.ceil(max(map(current.seconds_left, timed))),
        "joined": current.is_joined,
        "sent": [sites[i].name for i in current.senders],
        "awaited": [names[site] for site in awaited],
        "refused": {sites[i].name: why for i, why in current.refusals.items()},
        "seated": index >= 0 and caller not in current.excused and not is_left_behind,
        "rejection": rejection and federation.named(rejection),
        "statement": stated or None,
        "upload": upload or None,
        "receipt": receipt_of(own),
    }
