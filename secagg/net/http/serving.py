"""Runs an ASGI application on Uvicorn, with limits on idle connections."""

import socket
import ssl
import threading
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from secagg.errors import UsageError
from secagg.net.http.service import Service

HEADER_SECONDS = 10.0  # for a connection to present a request


class _Protocol(H11Protocol):
    """Closes a connection that sends no request. Uvicorn alone would wait for ever."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # A connection counts as idle once its response is buffered, and closing it leaves only half
        # a minute to send the buffer. So the buffer must be small, or a slow link would be cut off.
        transport.set_write_buffer_limits(1)
        self._watch()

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
            self.loop.call_later(HEADER_SECONDS / 2, self._watch, self.cycle if idle else ())


class _Server(uvicorn.Server):
    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if isinstance(service := self.config.app, Service):
            service.changes.close()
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
    return _Server(config)


def in_background(app: Any, listener: socket.socket) -> None:
    threading.Thread(target=make_server(app).run, args=([listener],), daemon=True).start()
