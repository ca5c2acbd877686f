"""Runs an ASGI application on Uvicorn, with limits on idle connections and on refused bodies."""

import asyncio
import socket
import ssl
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from secagg.errors import UsageError
from secagg.net.http import service
from secagg.net.http.connections import Connections, file_limit
from secagg.segments import DEFAULT_SIZE

HEADER_SECONDS = 10.0  # for a connection to present a request
DISCARDED = DEFAULT_SIZE  # the most bytes of a refused body that are read


class _Protocol(H11Protocol):
    """Closes a connection that sends no request. Uvicorn alone would wait for ever."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.lost = asyncio.Event()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # A connection counts as idle once its response is buffered, and closing it leaves only half
        # a minute to send the buffer. So the buffer must be small, or a slow link would be cut off.
        transport.set_write_buffer_limits(1)
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set()
        self._timer.cancel()
        super().connection_lost(exc)

    @property
    def _is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def shutdown(self) -> None:
        if self._is_idle:  # a normal close would wait for the caller to end its TLS session
            self.transport.abort()
        else:
            super().shutdown()

    def _watch(self, earlier: object = ()) -> None:
        """Close the connection if it has been idle since the last look."""
        idle = self._is_idle
        if self.transport.is_closing():
            return
        if idle and earlier is self.cycle:
            self.transport.close()
        else:
            seen = self.cycle if idle else ()
            self._timer = self.loop.call_later(HEADER_SECONDS / 2, self._watch, seen)


class _Exchange:
    """One request. If it is answered before its body has been read, the connection is closed.

    A caller reads the answer only once it has sent the body, and a connection that is closed before
    then is reset, which can lose the answer. So the answer goes out at once, and the close waits
    for as much of the body as an honest caller has.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send, *, is_last: bool) -> None:
        self._receive, self._send, self._is_last = receive, send, is_last
        headers = Headers(scope=scope)
        self._has_more = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"
        self._end: Message | None = None  # of the response, while it is held back

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_more = self._has_more and message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if self._has_more or self._is_last:
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
        elif self._has_more and not message.get("more_body"):
            self._end, message = {**message, "body": b""}, {**message, "more_body": True}
        await self._send(message)

    async def finish(self) -> None:
        if self._end is None:
            return
        room = DISCARDED
        with suppress(TimeoutError):
            async with asyncio.timeout(service.BODY_SECONDS):
                while self._has_more and room >= 0:
                    async with asyncio.timeout(service.IDLE_SECONDS):
                        room -= len((await self.receive()).get("body", b""))
        await self._send(self._end)


class _Server(uvicorn.Server):
    """Uvicorn would accept connections until no file could be opened, so this accepts for it."""

    def __init__(self, app: ASGIApp, context: ssl.SSLContext | None, most: int) -> None:
        config = uvicorn.Config(
            self._exchange,
            loop="asyncio",  # uvloop reads on for as long as a caller of a closed connection sends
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
        super().__init__(config)
        self._app, self._context, self._connections = app, context, Connections(most)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        [listener] = sockets or []
        self._accepting = asyncio.create_task(self._connections.accept(listener, self._connect))

    async def _connect(self, accepted: socket.socket) -> None:
        connection = asyncio.current_task()
        assert connection is not None
        state = {service.IN_USE: partial(self._connections.in_use, connection)}
        protocol = _Protocol(self.config, self.server_state, state)
        transport, _ = await protocol.loop.connect_accepted_socket(
            lambda: protocol, accepted, ssl=self._context
        )
        try:
            await protocol.lost.wait()
        finally:
            if not protocol.lost.is_set():
                transport.abort()

    async def _exchange(self, scope: Any, receive: Any, send: Any) -> None:
        exchange = _Exchange(scope, receive, send, is_last=self._connections.is_crowded)
        await self._app(scope, exchange.receive, exchange.send)
        await exchange.finish()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if isinstance(self._app, service.Service):
            self._app.changes.close()
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._connections.drop_idle()
        await super().shutdown(sockets)


def listen(host: str, port: int, option: str = "--listen") -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise UsageError(
            f"cannot listen on {host}:{port}: {error}; pass another {option}"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def make_server(app: ASGIApp, context: ssl.SSLContext | None = None) -> uvicorn.Server:
    """Return a server that leaves a quarter of the open files to the rest of the process."""
    return _Server(app, context, file_limit() * 3 // 4)


def in_background(app: ASGIApp, listener: socket.socket) -> None:
    """Serve a port for monitoring, which has few callers."""
    server = _Server(app, None, min(file_limit() // 16, 256))
    threading.Thread(target=server.run, args=([listener],), daemon=True).start()
