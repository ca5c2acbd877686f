"""One round's metrics at the aggregator: the sites' slips, and then their means."""

from collections.abc import Collection

from secagg.audit.records import RecordedMetrics
from secagg.errors import RoundError, SecAggError
from secagg.net.server.request_queue import RequestQueue
from secagg.roles import Means, MetricsCollector
from secagg.storage.store import Store
from secagg.weights.names import some

_SLIPS = "open/metrics"


class RoundMetrics:
    def __init__(self, evaluation: MetricsCollector, store: Store, *, is_open: bool) -> None:
        self._evaluation, self._store, self._is_open = evaluation, store, is_open
        self.degrees: dict[int, int] = {}  # by seat, of those in the means
        self._slips = store.by_part(_SLIPS)

    @property
    def seats(self) -> list[int]:
        return sorted(self._slips.copy())

    def receive(self, slip: bytes, sender: bytes) -> None:
        """A site's later slip replaces its earlier one."""
        seat = self._evaluation.check(slip, sender)
        with self._store.lock:
            if not self._is_open:
                raise RoundError("the round takes no more metrics")
            self._store.set_part(_SLIPS, seat, slip)
            self._slips[seat] = slip

    def close(self) -> None:
        """Key holders serve one set of slips, so that must be the same after a restart."""
        with self._store.lock:
            self._is_open = False

    def fields(
        self, board: RequestQueue, counted: Collection[int], min_clients: int
    ) -> RecordedMetrics:
        """For the record: the means over the sites that are `counted`, and why any is missing."""
        slips = [slip for seat, slip in self._slips.items() if seat in counted]
        means, notes = Means(), []
        if len(slips) >= min_clients:
            try:
                means = board.evaluate(lambda holders: self._evaluation.exchange(slips, holders))
            except SecAggError as error:
                notes.append(error.cause)
        elif slips:
            notes.append(f"only {len(slips)} of the sites sent any, and {min_clients} must")
        if means.too_few:
            notes.append(f"fewer than {min_clients} sites have a say in {some(means.too_few)}")
        if means.garbled:
            notes.append(f"a site or a key holder sent garbage for {some(means.garbled)}")
        self.degrees = means.degrees
        note = "; ".join(notes) or None
        return {"metrics": means.values, "metric_sites": means.clients, "metrics_note": note}
