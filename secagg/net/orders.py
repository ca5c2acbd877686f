"""What the rounds have been asked to do besides going on: to pause, to go back, or to evaluate."""

import time
from collections.abc import Callable

from secagg.errors import RoundError
from secagg.federation.store import Store

_WISH = 10.0  # seconds for which a site's wish for an evaluation holds. It asks again as it waits


class Orders:
    """The coordinator's are on disk before they are acknowledged."""

    def __init__(self, store: Store, on_change: Callable[[], None]) -> None:
        self._store, self._on_change = store, on_change
        self.is_paused = bool(store.get_json("orders/paused"))
        self.rollback: int | None = store.get_json("orders/rollback")  # until it is carried out
        self._wished_until = 0.0

    def pause(self, is_paused: bool) -> None:
        with self._store.lock:
            self._store.put_json("orders/paused", is_paused)
            self.is_paused = is_paused
        self._on_change()

    def roll_back(self, to: int, order: str, check: Callable[[int], None]) -> None:
        """A request that comes again, with the same `order`, does nothing more."""
        with self._store.lock:
            if self._store.get_json("orders/last") == order:
                return
            if self.rollback is not None:
                raise RoundError(f"the rollback to round {self.rollback} is under way; wait for it")
            check(to)
            with self._store.transaction():
                self._store.put_json("orders/last", order)
                self.note_rollback(to)
            self.rollback = to
        self._on_change()

    def note_rollback(self, to: int | None) -> None:
        """Within a transaction, after which the caller sets `rollback`."""
        self._store.put_json("orders/rollback", to)

    def wish_evaluation(self) -> None:
        is_new, self._wished_until = not self.wants_evaluation, time.monotonic() + _WISH
        if is_new:
            self._on_change()

    def end_evaluation(self) -> None:
        self._wished_until = 0.0

    @property
    def wants_evaluation(self) -> bool:
        return time.monotonic() < self._wished_until
