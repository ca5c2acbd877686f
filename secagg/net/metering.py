"""One round's metrics at the aggregator: the sites' reports, and then their means."""

from collections.abc import Collection

from secagg.errors import RoundError, SecAggError
from secagg.federation.records import Record
from secagg.federation.store import Store
from secagg.net.board import Board
from secagg.roles import Evaluation, Means
from secagg.weights.names import some

_REPORTS = "open/metrics"


class Metering:
    def __init__(self, evaluation: Evaluation, store: Store, *, is_open: bool) -> None:
        self._evaluation, self._store, self._is_open = evaluation, store, is_open
        self._reports = store.by_part(_REPORTS)

    @property
    def seats(self) -> list[int]:
        return sorted(self._reports.copy())

    def receive(self, report: bytes, sender: bytes) -> None:
        """A site's later report replaces its earlier one."""
        seat = self._evaluation.seat_of(report, sender)
        with self._store.lock:
            if not self._is_open:
                raise RoundError("the round takes no more metrics")
            self._store.set_part(_REPORTS, seat, report)
            self._reports[seat] = report

    def close(self) -> None:
        """Key holders serve one set of reports, so that must be the same after a restart."""
        with self._store.lock:
            self._is_open = False

    def fields(self, board: Board, counted: Collection[int], min_clients: int) -> Record:
        """For the record: the means over the sites that are `counted`, and why any is missing."""
        reports = [report for seat, report in self._reports.items() if seat in counted]
        means, notes = Means(), []
        if len(reports) >= min_clients:
            try:
                means = board.evaluate(lambda holders: self._evaluation.poll(reports, holders))
            except SecAggError as error:
                notes.append(error.cause)
        elif reports:
            notes.append(f"only {len(reports)} sites sent any, and min_clients is {min_clients}")
        if means.too_few:
            notes.append(f"fewer than {min_clients} sites have a say in {some(means.too_few)}")
        if means.garbled:
            notes.append(f"a site or a key holder sent garbage for {some(means.garbled)}")
        note = "; ".join(notes) or None
        return {"metrics": means.values, "metric_sites": means.clients, "metrics_note": note}
