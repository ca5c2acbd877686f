"""The aggregator as a service: the routes that sites and a committee's key holders call."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import prometheus_client as prometheus
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from secagg.errors import MessageError, RoundError, StorageError
from secagg.federation.file import Federation
from secagg.federation.records import Record, for_sites, receipt_of
from secagg.federation.store import Store
from secagg.federation.watched import Watched
from secagg.net import frames
from secagg.net.link import log
from secagg.net.rounds import Round, Rounds
from secagg.net.service import Service, read_body
from secagg.roles import Aggregator
from secagg.segments import DEFAULT_SIZE
from secagg.wire.identity import Identity

RECORDS_A_PAGE = 10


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
            Route("/v1/models/{round:int}/{part:int}", self._model),
            Route("/v1/rounds/{round:int}/announcement", self._announcement),
            Route("/v1/rounds/{round:int}/uploads", self._upload, methods=post),
            Route("/v1/rounds/{round:int}/abstention", self._abstention, methods=post),
            Route("/v1/duty/{seen:int}", self._duty),
            Route(task, self._task),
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
        where: Any = {"registry": self.health.registry}
        self._ended = prometheus.Counter("secagg_rounds", "Rounds ended", ["outcome"], **where)
        self._outcomes = prometheus.Counter(
            "secagg_updates", "What became of each site's update", ["site", "outcome"], **where
        )
        self._bytes = prometheus.Counter("secagg_upload_bytes", "Bytes accepted", **where)
        number = prometheus.Gauge("secagg_round", "The last round that ended", **where)
        number.set_function(lambda: self.rounds.history.standing.ended)

    def _files(self) -> list[Federation]:
        """The latest version of the file, and the one that the round goes by."""
        proposed = self.rounds.proposed
        return [self._file.latest, *([proposed.federation] if proposed else [])]

    def may_call(self, caller: bytes) -> bool:
        return (
            any(caller in f.parties for f in self._files()) or caller in self._file.read().parties
        )

    def _is_server(self, caller: bytes) -> bool:
        """A committee's key holders are not: they learn neither the model nor any norm."""
        latest = self._file.latest
        return any(s and s.identity == caller for s in (latest.aggregator, latest.key_holder))

    def problems(self) -> list[str | None]:
        rounds = self.rounds
        of_keys = holding.problems() if (holding := rounds.holding) else ()
        return [rounds.problem, *of_keys, rounds.history.standing.problem, self._file.fault]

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
        self._ended.labels(record["outcome"]).inc()
        self.health.storage = None
        why = f": {record['reason']}" if record["reason"] else ""
        log.info("round %d %s%s", record["round"], record["outcome"], why)
        if record["warning"]:
            log.warning("in round %d, %s", record["round"], record["warning"])
        for site in record["sites"]:
            self._outcomes.labels(site["name"], site["outcome"]).inc()
            if site["outcome"] in ("rejected", "outvoted", "absent"):
                log.info("  site %r: %s, as %s", site["name"], site["outcome"], site["reason"])

    def _open_round(self, request: Request) -> Aggregator:
        number, rounds = request.path_params["round"], self.rounds
        if (current := rounds.current) and current.number == number:
            return current.aggregator
        if number == rounds.history.standing.ended + 1 and not rounds.finished:
            raise MessageError("busy", rounds.problem or f"round {number} is about to open")
        raise RoundError(f"round {number} is not open")

    async def _status(self, request: Request) -> Response:
        """This takes no lock, so it answers while a round computes."""
        serial, rounds = await self.changes.after(request.path_params.get("seen")), self.rounds
        finished, current, standing = rounds.finished, rounds.current, rounds.history.standing
        status: dict[str, Any] = {
            "round": None,
            "phase": "finished" if finished else "waiting",
            "ended": standing.ended,
            "released": standing.released,
            "model": standing.model,
            "problem": rounds.problem,
            "health": self.health.problems(),
            "serial": serial,
        }
        if current and current.number > standing.ended:
            status |= _progress(current, request.scope["caller"])
        return JSONResponse(status)

    def _records(self, request: Request) -> Response:
        records = self.rounds.history.records(request.path_params["first"], RECORDS_A_PAGE)
        is_server = self._is_server(request.scope["caller"])
        return JSONResponse(records if is_server else list(map(for_sites, records)))

    def _model(self, request: Request) -> Response:
        caller, asked = request.scope["caller"], request.path_params
        if not (self._is_server(caller) or any(caller in f.roster for f in self._files())):
            raise MessageError("policy", "a key holder that is no site does not get the model")
        return Response(self.rounds.history.part(asked["round"], asked["part"]))

    def _announcement(self, request: Request) -> Response:
        return Response(self._open_round(request).announcement)

    async def _upload(self, request: Request) -> Response:
        segment = await read_body(request, max(DEFAULT_SIZE, self.rounds.segment_limit))
        aggregator, caller = self._open_round(request), request.scope["caller"]
        try:
            complete = await run_in_threadpool(aggregator.receive, segment, sender=caller)
        except RoundError:
            self._open_round(request)  # if the round is being replayed, the site should try again
            raise
        self._bytes.inc(len(segment))
        self.health.storage = None
        if complete:
            self.rounds.wake.set()
        return JSONResponse({"complete": complete})

    def _abstention(self, request: Request) -> Response:
        self._open_round(request)
        self.rounds.excuse(request.path_params["round"], request.scope["caller"])
        return Response(status_code=204)

    async def _duty(self, request: Request) -> Response:
        caller, board = request.scope["caller"], self.rounds.board
        board.saw(caller)
        serial = await self.changes.after(request.path_params["seen"])
        return JSONResponse(
            {"serial": serial, "proposal": board.proposal, "task": board.due(caller)}
        )

    def _task(self, request: Request) -> Response:
        messages = self.rounds.board.request(request.scope["caller"], request.path_params["task"])
        return StreamingResponse(frames.framed(messages))

    async def _answer(self, request: Request) -> Response:
        message, asked = await read_body(request, DEFAULT_SIZE), request.path_params
        place = request.scope["caller"], asked["task"], asked["part"], asked["count"]
        await run_in_threadpool(self.rounds.board.answer, *place, message)
        return Response(status_code=204)

    async def _refusal(self, request: Request) -> Response:
        reason, asked = await read_body(request, 2**12), request.path_params
        refusal = asked["task"], reason.decode(errors="replace"), bool(asked["final"])
        await run_in_threadpool(self.rounds.board.refuse, request.scope["caller"], *refusal)
        return Response(status_code=204)


def _progress(current: Round, caller: bytes) -> dict[str, Any]:
    uploads, sites = current.aggregator.uploads, current.federation.sites
    own = next((u for index, u in uploads.items() if sites[index].identity == caller), None)
    return {
        "round": current.number,
        "phase": current.aggregator.phase,
        "seconds_left": math.ceil(max(0, current.deadline - time.monotonic())),
        "sent": [sites[index].name for index, upload in uploads.items() if upload.complete],
        "seated": caller in current.federation.roster and caller not in current.excused,
        "upload": own and {k: getattr(own, k) for k in ("attempt", "received", "segments")},
        "receipt": receipt_of(own),
    }
