"""The coordinator's order to pause, and the sites' request for an evaluation.

An order to roll back is in the signed checkpoint instead, so that only the key's owner can add one.
"""

import time
from collections.abc import Callable

from secagg.storage.store import Store

_LAPSE = 10.0  # seconds until a request for an evaluation lapses. A site repeats it while it waits


class Orders:
    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self._store, self._on_change = store, on_change
        self.is_paused = bool(store.get_json("orders/paused"))
        self._asked_until = 0.0

    def pause(self, is_paused: bool) -> None:
        with self._store.lock:
            self._store.put_json("orders/paused", is_paused)
            self.is_paused = is_paused
        self._on_change()

    def request_evaluation(self) -> None:
        is_new, self._asked_until = not self.wants_evaluation, time.monotonic() + _LAPSE
        if is_new:
            self._on_change()

    def end_evaluation(self) -> None:
        self._asked_until = 0.0

    @property
    def wants_evaluation(self) -> bool:
        return time.monotonic() < self._asked_until
