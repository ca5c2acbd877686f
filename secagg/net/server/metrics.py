"""One round's metrics at the aggregator: first the sites' encrypted messages, then their means."""

from collections.abc import Collection

from secagg.audit.records import RecordedMetrics
from secagg.errors import RoundError, SecAggError
from secagg.net.server.open_round import METRICS, OpenRound
from secagg.net.server.request_queue import RequestQueue
from secagg.roles import Means, MetricsCollector
from secagg.weights.names import some


class RoundMetrics:
    def __init__(self, stored: OpenRound) -> None:
        self._stored, self._messages, self.is_open = stored, stored.read_parts(METRICS), False
        self.degrees: dict[int, int] = {}  # the sample counts behind the means, by client index
        self.recorded: RecordedMetrics = {}

    @property
    def senders(self) -> list[int]:
        return sorted(self._messages.copy())

    def open(self, collector: MetricsCollector) -> None:
        self._collector, self.is_open = collector, True

    def receive(self, message: bytes, sender: bytes) -> None:
        """Check and store a site's metrics message, which replaces any earlier one of that site."""
        index = self._collector.check(message, sender)
        with self._stored.store.lock:
            if not self.is_open:
                raise RoundError("the round takes no more metrics")
            self._stored.write_part(METRICS, index, message)
            self._messages[index] = message

    def close(self) -> None:
        """Fix the set of messages. Key holders answer for only one set, also after a restart."""
        with self._stored.store.lock:
            self.is_open = False

    def average(self, requests: RequestQueue, counted: Collection[int], min_clients: int) -> None:
        """Set `recorded` to the means over the `counted` sites, and to why any mean is missing."""
        messages = [message for index, message in self._messages.items() if index in counted]
        means, notes = Means(), []
        if len(messages) >= min_clients:
            try:
                means = requests.evaluate(lambda panel: self._collector.exchange(messages, panel))
            except SecAggError as error:
                notes.append(error.cause)
        elif messages:
            notes.append(f"only {len(messages)} of the sites sent any, and {min_clients} must")
        if means.too_few:
            notes.append(
                f"fewer than {min_clients} sites sent {some(means.too_few)}, or one site's sample "
                "count dominates without allow_dominance"
            )
        if means.garbled:
            notes.append(f"a site or a key holder sent garbage for {some(means.garbled)}")
        self.degrees, note = means.degrees, "; ".join(notes) or None
        self.recorded = RecordedMetrics(
            metrics=means.values, metric_sites=means.clients, metrics_note=note
        )
