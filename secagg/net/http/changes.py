"""Lets a request wait for the service's next change, so that callers hear of it at once."""

import asyncio
import secrets
from contextlib import suppress
from itertools import count

HOLD_SECONDS = 2.0  # far below any proxy's time limit. Each new request shows its caller is alive


class Changes:
    def __init__(self) -> None:
        self._serials = count(secrets.randbits(48))  # so that a restart is a change too
        self.serial = next(self._serials)
        self._waiting: set[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = set()
        self.is_closed = False

    def note(self) -> None:
        """Wake the waiting requests. Call this from any thread, after making the change."""
        self.serial = next(self._serials)
        for loop, event in self._waiting.copy():
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(event.set)

    def close(self) -> None:
        self.is_closed = True
        self.note()

    async def after(self, seen: int | None) -> int:
        """Return the serial number once it differs from `seen`, or after HOLD_SECONDS."""
        self._waiting.add(waiter := (asyncio.get_running_loop(), asyncio.Event()))
        try:
            if seen == self.serial and not self.is_closed:
                with suppress(TimeoutError):
                    await asyncio.wait_for(waiter[1].wait(), HOLD_SECONDS)
        finally:
            self._waiting.remove(waiter)
        return self.serial
