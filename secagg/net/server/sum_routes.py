"""The routes by which sites ask for a sum, send to it and fetch it, and anyone reads its record."""

import time
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from secagg._util import jsontext
from secagg.audit.chain import sections_for
from secagg.errors import MessageError, RoundError
from secagg.federation.watched import Watched
from secagg.net.http import frames
from secagg.net.http.changes import HOLD_SECONDS, Changes
from secagg.net.http.service import get, post
from secagg.net.http.status import SumStatus
from secagg.net.server.sum_calls import Call
from secagg.net.server.sums import OpenSum, Sums
from secagg.segments import DEFAULT_SIZE
from secagg.sums.description import Description

READABLE = "/v1/sums/records/", "/v1/sums/head"  # by an auditor too
_RECORDS_A_PAGE = 10
_DESCRIPTION_BYTES = 2**21  # enough for the most arrays, with the longest keys


class SumRoutes:
    def __init__(self, sums: Sums, file: Watched, changes: Changes) -> None:
        self._sums, self._file, self._changes = sums, file, changes
        in_sum = "/v1/sums/{sum:int}"
        self.routes: list[Route] = [
            get("/v1/sums/records/{first:int}", self._records),
            get("/v1/sums/head", lambda _: sums.history.signed_checkpoint()),
            post("/v1/sums/calls/{id}", self._call, _DESCRIPTION_BYTES),
            post("/v1/sums/calls/{id}/withdrawal", self._withdrawal),
            get(in_sum + "/announcement", self._announcement),
            post(in_sum + "/uploads", self._upload, self._segment_limit),
            get(in_sum + "/result", self._result),
        ]

    def _require_site(self, caller: bytes) -> None:
        if caller not in self._file.latest.roster:
            raise MessageError("policy", "only a site of the federation takes part in its sums")

    def _records(self, caller: bytes, first: int) -> list[Any]:
        sections = sections_for(self._file.latest, caller)
        return self._sums.history.records(first, _RECORDS_A_PAGE, sections)

    async def _call(self, caller: bytes, id: str, body: bytes) -> SumStatus:
        """Answer once there is something new for the caller to do, or after HOLD_SECONDS."""
        self._require_site(caller)
        try:
            description = Description.from_json(jsontext.parse(body))
        except ValueError:
            raise MessageError("malformed", "the description of a sum is not JSON") from None
        call = self._sums.calls.note(caller, id, description)
        until = time.monotonic() + HOLD_SECONDS
        self._sums.wake.set()
        while True:
            serial, status = self._changes.serial, self._status(caller, call)
            is_news = status["state"] != "waiting" and (status["state"], status["sum"]) != call.told
            if is_news or time.monotonic() >= until or self._changes.is_closed:
                call.told = status["state"], status["sum"]
                return status
            await self._changes.after(serial)

    def _withdrawal(self, caller: bytes, id: str) -> None:
        self._sums.calls.withdraw(caller, id)
        self._sums.wake.set()

    def _status(self, caller: bytes, call: Call) -> SumStatus:
        sums, federation, this = self._sums, self._file.latest, self._sums.current
        calls = sums.calls.waiting(federation.roster, sums.history.done)
        status: SumStatus = {
            "state": "waiting",
            "sum": None,
            "attempt": 0,
            "awaited": [site.name for site in federation.sites if site.identity not in calls],
            "problem": call.conflict or call.failure or sums.problem,
        }
        if number := sums.history.done.get(call.description.name):
            return status | {"state": "done", "sum": number}
        if call.conflict or call.failure:
            return status | {"state": "conflict" if call.conflict else "failed"}
        asked = call.description, federation
        if this and this.since and (this.description, this.federation) == asked:
            status["awaited"], index = this.awaited, this.role.proposed.indices.get(caller, -1)
            if index in this.role.awaited:
                begun = this.role.uploads.get(index)
                attempt = begun.attempt + 1 if begun else 0
                return status | {"state": "open", "sum": this.number, "attempt": attempt}
        return status

    def _open(self, number: int) -> OpenSum:
        if (this := self._sums.current) and this.since and this.number == number:
            return this
        raise RoundError(f"sum {number} is not open")

    def _announcement(self, caller: bytes, number: int) -> bytes:
        if (this := self._open(number)).federation != self._file.latest:
            raise RoundError(f"sum {number} gives way to one under the new federation file")
        return this.role.announcement

    def _segment_limit(self) -> int:
        this = self._sums.current
        sizes = this.role.scheme.segment_bytes(this.federation.committee) if this else ()
        return max([DEFAULT_SIZE, *sizes])

    def _upload(self, caller: bytes, number: int, segment: bytes) -> None:
        if self._open(number).role.receive(segment, sender=caller):
            self._sums.wake.set()

    def _result(self, caller: bytes, number: int) -> Response:
        self._require_site(caller)
        return StreamingResponse(frames.framed(self._sums.history.result(number)))
