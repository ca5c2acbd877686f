"""Accepts a port's connections, and keeps their number within the limit on open files.

Anyone can open a connection and then send nothing, or half of a TLS handshake or of a request. So a
connection is safe only while it serves a signed request. To make room for a new one, the server
drops the one that has gone longest without.
"""

import asyncio
import socket
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import NoReturn

if sys.platform != "win32":
    import resource

MOST_IDLE = 512  # each takes 256 KiB under TLS
_TURNOVER = 512  # idle connections that may be dropped in a second, so a handshake has time to end
_FILES = 2**16  # enough for the most sites, each with its most requests in flight

Connection = asyncio.Task[None]


def raise_file_limit() -> None:
    """Take the open files that the system allows. The usual 1,024 are too few for 1,000 sites."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):  # macOS may allow fewer than it says
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _FILES)), hard))


def file_limit() -> int:
    if sys.platform == "win32":
        return _FILES
    return min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], _FILES)


class Connections:
    """At most `most` connections. Each is a task, which closes its socket if it is cancelled."""

    def __init__(self, most: int) -> None:
        self._most, self._most_idle = most, min(MOST_IDLE, most * 2 // 3)
        self._open: set[Connection] = set()
        self._idle = OrderedDict[Connection, float]()  # since when, oldest first

    @property
    def is_crowded(self) -> bool:
        """Whether callers should close a connection after each request, so that all get a turn."""
        return len(self._open) > 0.9 * self._most

    async def accept(
        self, listener: socket.socket, serve: Callable[[socket.socket], Awaitable[None]]
    ) -> NoReturn:
        """Serve each connection to `listener`. While there is no room, they wait in its backlog."""

        async def served(accepted: socket.socket) -> None:
            with suppress(OSError):  # the handshake has failed
                await serve(accepted)

        listener.setblocking(False)
        while True:
            await self._make_room()
            try:
                accepted, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # the caller has gone, or something else has taken the files
                await asyncio.sleep(0 if isinstance(error, ConnectionError) else 0.1)
                continue
            self._open.add(connection := asyncio.create_task(served(accepted)))
            self._idle[connection] = monotonic()
            connection.add_done_callback(self._forget)
            await asyncio.sleep(0)  # `sock_accept` lets nothing else run while callers are waiting

    def _forget(self, connection: Connection) -> None:
        self._open.remove(connection)
        self._idle.pop(connection, None)

    async def _make_room(self) -> None:
        while len(self._open) >= self._most or len(self._idle) >= self._most_idle:
            oldest, since = next(iter(self._idle.items()), (None, 0))
            if oldest and monotonic() - since >= self._most_idle / _TURNOVER:
                oldest.cancel()
                await asyncio.wait([oldest])
            else:
                await asyncio.sleep(0.01)

    @contextmanager
    def in_use(self, connection: Connection) -> Iterator[None]:
        self._idle.pop(connection, None)
        try:
            yield
        finally:
            if connection in self._open:
                self._idle[connection] = monotonic()

    def drop_idle(self) -> None:
        for connection in self._idle:
            connection.cancel()
