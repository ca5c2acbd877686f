"""The ASGI application around the aggregator's routes: authentication, limits, errors as JSON."""

import asyncio
import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext

import prometheus_client as prometheus
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from secagg._util.checks import DIGITS
from secagg._util.logs import log
from secagg._util.wording import worded
from secagg.errors import MessageError, RoundError, SecAggError, StorageError
from secagg.federation.keys import FILE_KEYS
from secagg.net.http import auth
from secagg.net.http.changes import Changes
from secagg.net.http.health import Health

IDLE_SECONDS = 60.0  # for each piece of a body, in either direction
BODY_SECONDS = 300.0  # for a whole request body
IN_FLIGHT = 8  # requests at a time from one caller, so that none can use up the memory or threads
IN_USE = "in use"  # the server's context manager in a scope's state, which keeps a connection open
_STATUS = {
    "unauthenticated": 401,
    "stale": 401,
    "replay": 401,
    "stranger": 403,
    "pending": 403,
    "policy": 403,
    "timeout": 408,
    "duplicate": 409,
    "attempt": 409,
    "round": 409,
    "too-large": 413,
    "busy": 429,
    "storage": 507,
}
_PIECE = 2**17  # bytes of a response that are sent at a time
_LONGEST_PATH = 200  # characters. The router would fail to convert a number of 4,301 digits
_HUGE = f"a number in the request's path has more than {DIGITS} digits, which is the limit"


async def _body(request: Request, limit: int) -> bytes:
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


def get(path: str, handler: Callable[..., object]) -> Route:
    return _route("GET", path, handler, 0)


def post(path: str, handler: Callable[..., object], limit: int | Callable[[], int] = 0) -> Route:
    """With a `limit` on the body's bytes, the handler gets the body as its last argument."""
    return _route("POST", path, handler, limit)


def _route(
    method: str, path: str, handler: Callable[..., object], limit: int | Callable[[], int]
) -> Route:
    """A handler that is no coroutine runs on a thread. It returns bytes, JSON or a `Response`."""

    async def endpoint(request: Request) -> Response:
        arguments = [request.scope["caller"], *request.path_params.values()]
        if any(isinstance(each, int) and each >= 10**DIGITS for each in arguments):
            raise MessageError("malformed", _HUGE)
        if limit:
            arguments.append(await _body(request, limit() if callable(limit) else limit))
        if inspect.iscoroutinefunction(handler):
            result = await handler(*arguments)
        else:
            result = await run_in_threadpool(handler, *arguments)
        if result is None and method == "POST":
            return Response(status_code=204)
        if isinstance(result, Response):
            return result
        return Response(result) if isinstance(result, bytes) else JSONResponse(result)

    return Route(path, endpoint, methods=[method])


def _code(error: Exception) -> str:
    if isinstance(error, MessageError):
        return error.code
    codes = {RoundError: "round", StorageError: "storage", TimeoutError: "timeout"}
    return next((code for kind, code in codes.items() if isinstance(error, kind)), "usage")


def _pieces(message: Message) -> Iterable[Message]:
    """Split a long response, so that a slow caller's progress shows with each piece it takes."""
    if len(body := message.get("body", b"")) > _PIECE:
        for start in range(0, len(body), _PIECE):
            yield {**message, "body": body[start : start + _PIECE], "more_body": True}
        message = {**message, "body": b""}
    yield message


def _signed_path(path: str) -> str:
    """Return the part of a path that callers sign, without any prefix of a proxy or the url."""
    return path[path.rfind("/v1/" if not path.endswith(("/health", "/metrics")) else "/") :]


class Service:
    """Lets a request reach a route only if the `gate` admits it and `require_allowed` returns."""

    def __init__(
        self,
        gate: auth.Gate,
        require_allowed: Callable[[bytes, str], None],
        routes: list[Route],
        health: Health,
        changes: Changes,
    ) -> None:
        self._gate, self._require_allowed, self._health = gate, require_allowed, health
        self.changes, self._in_flight = changes, Counter[bytes]()
        self._refusals = prometheus.Counter(
            "secagg_refusals", "Requests refused", ["code"], registry=health.registry
        )
        self._router = Router([*routes, *health.routes], redirect_slashes=False)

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
            scope["path"] = _signed_path(scope["path"])
            if scope["path"] == "/v1/epoch":
                return await Response(status_code=204)(scope, timed_receive, timed_send)
            header = Request(scope).headers.get("authorization", "")
            scope["caller"] = caller = self._gate.admit(header, scope["method"], scope["path"])
            self._require_allowed(caller, scope["path"])
            if len(scope["path"]) > _LONGEST_PATH:
                raise MessageError("malformed", _HUGE)
            if self._in_flight[caller] >= IN_FLIGHT:
                raise MessageError("busy", "this caller has too many requests in flight")
            self._in_flight[caller] += 1
            try:
                with scope.get("state", {}).get(IN_USE, nullcontext)():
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
                self._health.storage = message
            log.log(logging.ERROR if code == "storage" else logging.DEBUG, "refused: %s", message)
            if not started:
                response = JSONResponse({"code": code, "message": message}, _STATUS.get(code, 400))
                await response(scope, receive, timed_send)
