"""The aggregator as a service: the routes that sites call."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import prometheus_client as prometheus
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from secagg.errors import MessageError, RoundError
from secagg.federation.file import Federation
from secagg.federation.records import Record, for_sites
from secagg.net.link import log
from secagg.net.remote_key_holder import RemoteKeyHolder
from secagg.net.rounds import OpenRound, Rounds
from secagg.net.service import Service, read_body
from secagg.net.store import Store
from secagg.roles import Aggregator
from secagg.segments import DEFAULT_SIZE
from secagg.wire.identity import Identity

RECORDS_A_PAGE = 10
PATIENCE = 10  # seconds of the key holder's silence before the health check reports it


class AggregatorService(Service):
    def __init__(
        self, federation: Federation, identity: Identity, folder: Path, threads: int | None = None
    ) -> None:
        federation.require_role(identity, federation.aggregator)
        routes = [
            Route("/v1/status", self._status),
            Route("/v1/records/{first:int}", self._records),
            Route("/v1/models/{round:int}/{part:int}", self._model),
            Route("/v1/rounds/{round:int}/announcement", self._announcement),
            Route("/v1/rounds/{round:int}/uploads", self._upload, methods=["POST"]),
        ]
        callers = {identity.public, federation.key_holder.identity, *federation.roster}
        super().__init__(identity.public, callers, routes)
        self._federation, self._stop = federation, threading.Event()
        self.store = Store(folder, identity)
        self._holder = holder = RemoteKeyHolder(federation, identity, PATIENCE, self._stop)
        try:
            self.rounds = Rounds(
                federation, identity, self.store, holder, self._stop, self._observe, threads
            )
        except BaseException:
            self.store.close()
            raise
        where: Any = {"registry": self.registry}
        self._ended = prometheus.Counter("secagg_rounds", "Rounds ended", ["outcome"], **where)
        self._outcomes = prometheus.Counter(
            "secagg_updates", "What became of each site's update", ["site", "outcome"], **where
        )
        self._bytes = prometheus.Counter("secagg_upload_bytes", "Bytes accepted", **where)
        number = prometheus.Gauge("secagg_round", "The last round that ended", **where)
        number.set_function(lambda: self.rounds.ended)

    def problem(self) -> str | None:
        return self.rounds.problem

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self.rounds.run, name="rounds", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            self.rounds.wake.set()
            thread.join(5)  # a round that is cut off here is replayed at the next start
            self._holder.close()
            self.store.close()

    def _observe(self, record: Record) -> None:
        self._ended.labels(record["outcome"]).inc()
        why = f": {record['reason']}" if record["reason"] else ""
        log.info("round %d %s%s", record["round"], record["outcome"], why)
        for site in record["sites"]:
            self._outcomes.labels(site["name"], site["outcome"]).inc()
            if site["outcome"] in ("rejected", "outvoted", "absent"):
                log.info("  site %r: %s, as %s", site["name"], site["outcome"], site["reason"])

    def _open_round(self, request: Request) -> Aggregator:
        number, current = request.path_params["round"], self.rounds.current
        if current and current.number == number:
            return current.aggregator
        if number == self.rounds.ended + 1 and not self.rounds.finished:
            raise MessageError("busy", self.rounds.problem or f"round {number} is about to open")
        raise RoundError(f"round {number} is not open")

    async def _status(self, request: Request) -> Response:
        """This takes no lock, so it answers while a round computes."""
        rounds = self.rounds
        current = rounds.current
        status: dict[str, Any] = {
            "round": None,
            "phase": "finished" if rounds.finished else "waiting",
            "ended": rounds.ended,
            "released": rounds.released,
            "model": rounds.model_round,
            "problem": rounds.problem,
        }
        if current and current.number > rounds.ended:
            status |= self._progress(current, request.scope["caller"])
        return JSONResponse(status)

    def _progress(self, current: OpenRound, caller: bytes) -> dict[str, Any]:
        uploads, sites = current.aggregator.uploads, self._federation.sites
        own = next((u for index, u in uploads.items() if sites[index].identity == caller), None)
        return {
            "round": current.number,
            "phase": current.aggregator.phase,
            "seconds_left": math.ceil(max(0, current.deadline - time.monotonic())),
            "sent": [sites[index].name for index, upload in uploads.items() if upload.complete],
            "upload": own and asdict(own),
        }

    def _records(self, request: Request) -> Response:
        first = min(request.path_params["first"], 2**62)
        records = self.store.get_json("records", first, RECORDS_A_PAGE)
        is_site = request.scope["caller"] in self._federation.roster
        return JSONResponse(list(map(for_sites, records)) if is_site else records)

    def _model(self, request: Request) -> Response:
        """One message of the current model; nothing after the last."""
        with self.store.transaction():
            parts = self.store.get("model", min(request.path_params["part"], 2**62), 1)
            if self.store.get_json("model/round") != [request.path_params["round"]]:
                raise RoundError("that model is not the current one; ask for the status again")
        return Response(b"".join(parts))

    def _announcement(self, request: Request) -> Response:
        return Response(self._open_round(request).announcement)

    async def _upload(self, request: Request) -> Response:
        segment = await read_body(request, DEFAULT_SIZE)
        aggregator, caller = self._open_round(request), request.scope["caller"]
        try:
            complete = await run_in_threadpool(aggregator.receive, segment, sender=caller)
        except RoundError:
            self._open_round(request)  # if the round is being replayed, the site should try again
            raise
        self._bytes.inc(len(segment))
        if complete:
            self.rounds.wake.set()
        return JSONResponse({"complete": complete})
