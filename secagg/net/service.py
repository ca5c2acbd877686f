"""What both services share: authentication, limits, errors as JSON, metrics, and the server."""

import asyncio
import logging
import socket
import ssl
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import prometheus_client as prometheus
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from secagg._util.wording import worded
from secagg.errors import MessageError, RoundError, SecAggError, StorageError, UsageError
from secagg.federation.file import FILE_KEYS
from secagg.net import auth, frames

log = logging.getLogger("secagg")
HEADER_SECONDS = 10.0  # for a connection to present a request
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
Handler = Callable[[Request], Awaitable[Response]]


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


class Service:
    """An ASGI application that lets only signed requests from `callers` reach its routes."""

    def __init__(self, identity: bytes, callers: set[bytes], routes: list[Route]) -> None:
        self._gate, self._in_flight = auth.Gate(identity, callers), Counter[bytes]()
        self.registry = prometheus.CollectorRegistry()
        self._refusals = prometheus.Counter(
            "secagg_refusals", "Requests refused", ["code"], registry=self.registry
        )
        watching = [Route("/health", self._health), Route("/metrics", self._metrics)]
        self._router = Router([*routes, *watching], redirect_slashes=False)
        self.monitor = Starlette(routes=watching)  # for a port of its own, with no authentication

    def problem(self) -> str | None:
        """What keeps the service from its work, if anything does."""
        return None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Whatever runs beside the HTTP server."""
        yield

    async def _health(self, request: Request) -> Response:
        problem = self.problem()
        return JSONResponse({"healthy": not problem, "problem": problem}, 503 if problem else 200)

    async def _metrics(self, request: Request) -> Response:
        text = prometheus.generate_latest(self.registry)
        return Response(text, media_type=prometheus.CONTENT_TYPE_LATEST)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def timed_receive() -> Message:
            return await asyncio.wait_for(receive(), None if started else IDLE_SECONDS)

        async def timed_send(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started, epoch = True, (auth.EPOCH_HEADER.encode(), self._gate.epoch.encode())
                message["headers"] = [*message["headers"], epoch]
            await asyncio.wait_for(send(message), IDLE_SECONDS)

        try:
            if scope["path"] == "/v1/epoch":
                return await Response(status_code=204)(scope, timed_receive, timed_send)
            header = Request(scope).headers.get("authorization", "")
            scope["caller"] = caller = self._gate.admit(header, scope["method"], scope["path"])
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
            log.log(logging.ERROR if code == "storage" else logging.DEBUG, "refused: %s", message)
            if not started:  # the connection closes, so that the rest of the body is never read
                fields, close = {"code": code, "message": message}, {"connection": "close"}
                response = JSONResponse(fields, _STATUS.get(code, 400), close)
                await response(scope, receive, timed_send)


class _Protocol(H11Protocol):
    """Uvicorn would wait for a request's headers for ever."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch()

    def _watch(self, earlier: object = ()) -> None:
        idle = self.cycle is None or self.cycle.response_complete
        if idle and earlier is self.cycle:
            self.transport.abort()
        elif not self.transport.is_closing():
            self.loop.call_later(HEADER_SECONDS / 2, self._watch, self.cycle if idle else ())


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"cannot listen on {host}:{port}: {error}; pass another --listen"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(app: Any, context: ssl.SSLContext | None = None) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=_Protocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=5,
    )
    config.load()
    config.ssl = context
    return uvicorn.Server(config)


def serve(
    service: Service,
    listener: socket.socket,
    context: ssl.SSLContext | None,
    monitor: socket.socket | None = None,
) -> None:
    """Run until a signal says stop."""
    if monitor is not None:
        server = make_server(service.monitor)
        threading.Thread(target=server.run, args=([monitor],), daemon=True).start()
    with service.running():
        make_server(service, context).run([listener])
