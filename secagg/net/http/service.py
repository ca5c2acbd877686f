"""What both services share: authentication, limits, and errors as JSON."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

import prometheus_client as prometheus
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from secagg._util.logs import log
from secagg._util.wording import worded
from secagg.errors import MessageError, RoundError, SecAggError, StorageError
from secagg.federation.keys import FILE_KEYS
from secagg.net.http import auth, frames
from secagg.net.http.changes import Changes
from secagg.net.http.health import Health

IDLE_SECONDS = 60.0  # for each piece of a body, in either direction
BODY_SECONDS = 300.0  # for a body of one message
IN_FLIGHT = 8  # requests of one caller, so that none can fill the memory or the threads
_STATUS = {
    "unauthenticated": 401,
    "stale": 401,
    "replay": 401,
    "stranger": 403,
    "policy": 403,
    "not-found": 404,
    "timeout": 408,
    "duplicate": 409,
    "attempt": 409,
    "round": 409,
    "reference": 409,
    "too-large": 413,
    "busy": 429,
    "storage": 507,
}
_PIECE = 2**17  # bytes of a response


async def read_body(request: Request, limit: int = frames.MAX_MESSAGE) -> bytes:
    too_large = MessageError("too-large", f"the body is over the limit of {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks, size = [], 0
    async with asyncio.timeout(BODY_SECONDS):
        async for chunk in request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                raise too_large
    return b"".join(chunks)


def _code(error: Exception) -> str:
    if isinstance(error, MessageError):
        return error.code
    codes = {RoundError: "round", StorageError: "storage", TimeoutError: "timeout"}
    return next((code for kind, code in codes.items() if isinstance(error, kind)), "usage")


def _pieces(message: Message) -> Iterable[Message]:
    """Each piece waits for those before it to leave, so a slow caller is seen to make progress."""
    if len(body := message.get("body", b"")) > _PIECE:
        for start in range(0, len(body), _PIECE):
            yield {**message, "body": body[start : start + _PIECE], "more_body": True}
        message = {**message, "body": b""}
    yield message


def _route(path: str) -> str:
    """The path without what a proxy or the url has put in front. Callers sign this."""
    return path[path.rfind("/v1/" if not path.endswith(("/health", "/metrics")) else "/") :]


class Service(ABC):
    """An ASGI application that lets only signed requests from its callers reach its routes."""

    def __init__(self, identity: bytes, folder: Path, routes: list[Route]) -> None:
        self._gate, self._in_flight = auth.Gate(identity, self.may_call), Counter[bytes]()
        self.changes = Changes()
        self.health = Health(folder, self.problems)
        self._refusals = prometheus.Counter(
            "secagg_refusals", "Requests refused", ["code"], registry=self.health.registry
        )
        self._router = Router([*routes, *self.health.routes], redirect_slashes=False)

    @abstractmethod
    def may_call(self, caller: bytes) -> bool: ...

    def require_allowed(self, caller: bytes, path: str) -> None:  # noqa: B027
        """Refuse a route that is not for this caller."""

    @abstractmethod
    def problems(self) -> Iterable[str | None]:
        """What keeps the service from its work, or soon will."""

    @abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """Whatever runs beside the HTTP server."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def timed_receive() -> Message:
            async with asyncio.timeout(None if started else IDLE_SECONDS):
                return await receive()

        async def timed_send(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, epoch = True, (auth.EPOCH_HEADER.encode(), self._gate.epoch.encode())
                message["headers"] = [*message["headers"], epoch, (b"cache-control", b"no-store")]
            for piece in _pieces(message):
                async with asyncio.timeout(IDLE_SECONDS):
                    await send(piece)

        try:
            scope["path"] = _route(scope["path"])
            if scope["path"] == "/v1/epoch":
                return await Response(status_code=204)(scope, timed_receive, timed_send)
            header = Request(scope).headers.get("authorization", "")
            scope["caller"] = caller = self._gate.admit(header, scope["method"], scope["path"])
            self.require_allowed(caller, scope["path"])
            if self._in_flight[caller] >= IN_FLIGHT:
                raise MessageError("busy", "this caller has too many requests in flight")
            self._in_flight[caller] += 1
            try:
                await self._router(scope, timed_receive, timed_send)
            finally:
                self._in_flight[caller] -= 1
        except ClientDisconnect:
            pass
        except (SecAggError, TimeoutError) as error:
            code = _code(error)
            if isinstance(error, SecAggError):
                message = worded(error, FILE_KEYS)
            else:
                message = "the request took too long"
            self._refusals.labels(code).inc()
            if code == "storage":
                self.health.storage = message
            log.log(logging.ERROR if code == "storage" else logging.DEBUG, "refused: %s", message)
            if not started:  # the connection closes, so that the rest of the body is never read
                fields, close = {"code": code, "message": message}, {"connection": "close"}
                response = JSONResponse(fields, _STATUS.get(code, 400), close)
                await response(scope, receive, timed_send)
