"""What the rounds have been asked to do besides going on: to pause, or to evaluate.

A rollback is ordered in the signed head, where nobody without the key can put one.
"""

import time
from collections.abc import Callable

from secagg.storage.store import Store

_WISH = 10.0  # seconds for which a site's wish for an evaluation holds. It asks again as it waits


class Orders:
    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self._store, self._on_change = store, on_change
        self.is_paused = bool(store.get_json("orders/paused"))
        self._wished_until = 0.0

    def pause(self, is_paused: bool) -> None:
        with self._store.lock:
            self._store.put_json("orders/paused", is_paused)
            self.is_paused = is_paused
        self._on_change()

    def wish_evaluation(self) -> None:
        is_new, self._wished_until = not self.wants_evaluation, time.monotonic() + _WISH
        if is_new:
            self._on_change()

    def end_evaluation(self) -> None:
        self._wished_until = 0.0

    @property
    def wants_evaluation(self) -> bool:
        return time.monotonic() < self._wished_until
