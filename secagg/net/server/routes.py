"""The aggregator as a service: the routes that sites and a committee's key holders call."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from pathlib import Path

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from secagg.audit.chain import sections_for
from secagg.audit.records import Record, receipt_of
from secagg.errors import MessageError, RoundError, StorageError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.http import frames
from secagg.net.http.service import Service, read_body
from secagg.net.http.status import KeyHolderStatus, RoundStatus, Status
from secagg.net.server.gauges import Gauges
from secagg.net.server.round import Round
from secagg.net.server.rounds import Rounds
from secagg.segments import DEFAULT_SIZE
from secagg.storage.store import Store
from secagg.wire.identity import Identity

RECORDS_A_PAGE = 10
_LARGEST_SLIP = 2**16  # bytes; the most metrics, for the most key holders
_LARGEST_WORD = 2**13


class AggregatorService(Service):
    def __init__(
        self,
        federation: Federation,
        identity: Identity,
        folder: Path,
        threads: int | None = None,
        drop: int | None = None,
    ) -> None:
        self._file = Watched(federation, lambda new: new.require_role(identity, new.aggregator))
        post, task = ["POST"], "/v1/tasks/{task}"
        routes = [
            Route("/v1/status", self._status),
            Route("/v1/status/{seen:int}", self._status),
            Route("/v1/records/{first:int}", self._records),
            Route("/v1/head", self._head),
            Route("/v1/orders/pause/{paused:int}", self._pause, methods=post),
            Route("/v1/orders/rollback/{to:int}/{id}", self._rollback, methods=post),
            Route("/v1/evaluation", self._evaluation, methods=post),
            Route("/v1/rounds/{round:int}/slip", self._slip, methods=post),
            Route("/v1/models/{round:int}/{part:int}", self._model),
            Route("/v1/rounds/{round:int}/announcement", self._announcement),
            Route("/v1/rounds/{round:int}/uploads", self._upload, methods=post),
            Route("/v1/rounds/{round:int}/abstention", self._abstention, methods=post),
            Route("/v1/duty/{seen:int}", self._duty),
            Route(task, self._task),
            Route(task + "/word", self._word, methods=post),
            Route(task + "/answer/{part:int}/{count:int}", self._answer, methods=post),
            Route(task + "/refusal/{final:int}", self._refusal, methods=post),
        ]
        super().__init__(identity.public, folder, routes)
        self.store = Store(folder, identity)
        try:
            self.rounds = Rounds(
                self._file, identity, self.store, self.changes, self._observe, threads, drop
            )
        except BaseException:
            self.store.close()
            raise
        self._gauges = Gauges(self.health, self.rounds.history)
        self.health.may_see_figures = lambda caller: bool(self._sections(caller))
        self._file.add_check(self.rounds.history.require_suitable)

    def _files(self) -> list[Federation]:
        """The latest version of the file, and the one that the round goes by."""
        proposed = self.rounds.proposed
        return [self._file.latest, *([proposed.federation] if proposed else [])]

    def _is_party(self, caller: bytes) -> bool:
        return any(caller in file.parties for file in self._files())

    def may_call(self, caller: bytes) -> bool:
        if self._is_party(caller):
            return True
        return caller in (latest := self._file.read()).parties or latest.is_auditor(caller)

    def require_allowed(self, caller: bytes, path: str) -> None:
        if not (self._is_party(caller) or path.startswith(("/v1/records/", "/v1/head"))):
            raise MessageError("policy", "an auditor may read the records, and nothing else")
        is_order = path.startswith("/v1/orders/")
        if is_order and caller != self._file.latest.aggregator.identity:
            raise MessageError("policy", "only the aggregator's identity may order that")

    def _sections(self, caller: bytes) -> tuple[str, ...]:
        return sections_for(self._file.latest, caller)

    def problems(self) -> list[str | None]:
        rounds = self.rounds
        of_keys = rounds.requests.absences() if rounds.proposed else ()
        return [rounds.problem, *of_keys, rounds.history.checkpoint.problem, self._file.fault]

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self.rounds.run, name="rounds", daemon=True)
        thread.start()
        with closing(self.store):
            try:
                yield
            finally:
                self.rounds.stop()
                thread.join(5)  # a round that is cut off here is replayed at the next start
                with suppress(StorageError):
                    self.rounds.sweep()

    def _observe(self, record: Record) -> None:
        self.health.storage = None
        self._gauges.observe(record)

    def _open_round(self, request: Request) -> Round:
        number, rounds = request.path_params["round"], self.rounds
        if (current := rounds.current) and current.number == number:
            return current
        if number == rounds.history.checkpoint.ended + 1 and (rounds.proposed or not rounds.rest):
            raise MessageError("busy", rounds.problem or f"round {number} is about to open")
        raise RoundError(f"round {number} is not open")

    async def _status(self, request: Request) -> Response:
        """This takes no lock, so it answers while a round computes."""
        serial, rounds = await self.changes.after(request.path_params.get("seen")), self.rounds
        rest, current, standing = rounds.rest, rounds.current, rounds.history.checkpoint
        status: Status = {
            "round": None,
            "phase": rest or "waiting",
            "ended": standing.ended,
            "released": standing.released,
            "model": standing.model,
            "kept": sorted(standing.kept),
            "paused": rounds.orders.is_paused,
            "rollback": standing.rollback,
            "evaluation": None,
            "evaluated": standing.evaluated,
            "problem": rounds.problem,
            "health": self.health.problems(),
            "serial": serial,
        }
        if current and current.number > standing.ended:
            progress = _progress(current, request.scope["caller"])
            if not current.is_evaluation:
                return JSONResponse({**status, **progress})
            status["evaluation"] = progress
        return JSONResponse(status)

    def _records(self, request: Request) -> Response:
        first, sections = request.path_params["first"], self._sections(request.scope["caller"])
        return JSONResponse(self.rounds.history.records(first, RECORDS_A_PAGE, sections))

    def _head(self, request: Request) -> Response:
        return JSONResponse(self.rounds.history.signed_checkpoint())

    def _model(self, request: Request) -> Response:
        caller, asked = request.scope["caller"], request.path_params
        if not (self._file.latest.is_server(caller) or self._is_site(caller)):
            raise MessageError("policy", "a key holder that is no site does not get the model")
        return Response(self.rounds.history.part(asked["round"], asked["part"]))

    def _is_site(self, caller: bytes) -> bool:
        return any(caller in file.roster for file in self._files())

    def _pause(self, request: Request) -> Response:
        self.rounds.orders.pause(bool(request.path_params["paused"]))
        return Response(status_code=204)

    def _rollback(self, request: Request) -> Response:
        self.rounds.history.order_rollback(request.path_params["to"], request.path_params["id"])
        self.rounds.rouse()
        return Response(status_code=204)

    def _evaluation(self, request: Request) -> Response:
        if not self._is_site(request.scope["caller"]):
            raise MessageError("policy", "only a site can ask for an evaluation")
        self.rounds.orders.wish_evaluation()
        return Response(status_code=204)

    async def _slip(self, request: Request) -> Response:
        slip, this = await read_body(request, _LARGEST_SLIP), self._open_round(request)
        assert this.metrics is not None
        await run_in_threadpool(this.metrics.receive, slip, request.scope["caller"])
        self.rounds.wake.set()
        return Response(status_code=204)

    def _announcement(self, request: Request) -> Response:
        return Response(self._open_round(request).aggregator.announcement)

    async def _upload(self, request: Request) -> Response:
        segment = await read_body(request, max(DEFAULT_SIZE, self.rounds.segment_limit))
        if (this := self._open_round(request)).is_evaluation:
            raise RoundError(f"round {this.number} evaluates the last model, and takes no update")
        aggregator, caller = this.aggregator, request.scope["caller"]
        try:
            complete = await run_in_threadpool(aggregator.receive, segment, sender=caller)
        except RoundError:
            self._open_round(request)  # if the round is being replayed, the site should try again
            raise
        self._gauges.bytes.inc(len(segment))
        self.health.storage = None
        if complete:
            self.rounds.wake.set()
        return JSONResponse({"complete": complete})

    def _abstention(self, request: Request) -> Response:
        self._open_round(request)
        self.rounds.excuse(request.path_params["round"], request.scope["caller"])
        return Response(status_code=204)

    async def _duty(self, request: Request) -> Response:
        caller, board = request.scope["caller"], self.rounds.requests
        board.saw(caller)
        serial = await self.changes.after(request.path_params["seen"])
        return JSONResponse(
            KeyHolderStatus(serial=serial, proposal=board.proposal, task=board.due(caller))
        )

    def _task(self, request: Request) -> Response:
        messages = self.rounds.requests.request(
            request.scope["caller"], request.path_params["task"]
        )
        return StreamingResponse(frames.framed(messages))

    async def _word(self, request: Request) -> Response:
        word, caller = await read_body(request, _LARGEST_WORD), request.scope["caller"]
        keep = partial(self.rounds.keep_word, caller, word)
        await run_in_threadpool(
            self.rounds.requests.while_due, caller, request.path_params["task"], keep
        )
        return Response(status_code=204)

    async def _answer(self, request: Request) -> Response:
        message, asked = await read_body(request, DEFAULT_SIZE), request.path_params
        place = request.scope["caller"], asked["task"], asked["part"], asked["count"]
        await run_in_threadpool(self.rounds.requests.answer, *place, message)
        return Response(status_code=204)

    async def _refusal(self, request: Request) -> Response:
        reason, asked = await read_body(request, 2**12), request.path_params
        refusal = asked["task"], reason.decode(errors="replace"), bool(asked["final"])
        await run_in_threadpool(self.rounds.requests.refuse, request.scope["caller"], *refusal)
        return Response(status_code=204)


def _progress(current: Round, caller: bytes) -> RoundStatus:
    uploads, sites = current.aggregator.uploads, current.federation.sites
    own = next((u for index, u in uploads.items() if sites[index].identity == caller), None)
    sent = [index for index, upload in uploads.items() if upload.complete]
    return {
        "round": current.number,
        "phase": current.aggregator.phase,
        "seconds_left": math.ceil(max(0, current.deadline - time.monotonic())),
        "sent": [sites[i].name for i in (current.senders if current.is_evaluation else sent)],
        "seated": caller in current.federation.roster and caller not in current.excused,
        "upload": {"attempt": own.attempt, "received": own.received, "segments": own.segments}
        if own
        else None,
        "receipt": receipt_of(own),
    }
