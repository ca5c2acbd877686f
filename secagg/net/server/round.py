"""One round at the aggregator's service, and what goes on record of it."""

import math
import time
from base64 import b64encode
from dataclasses import dataclass

from secagg.audit import records
from secagg.audit.records import (
    EVALUATED,
    FAILED,
    RELEASED,
    ROLLED_BACK,
    Attestations,
    Draft,
    RecordedMetrics,
    RoundOutcome,
)
from secagg.errors import RangeError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.net.server.history import History, SpoiledStateError, Successor
from secagg.net.server.metrics import RoundMetrics
from secagg.roles import AggregatorRole, Scheme, limits, precision
from secagg.storage.store import Store

WORDS = "open/words"  # by the key holder's place in the committee


@dataclass
class Round:
    number: int
    federation: Federation  # as it was when the round was announced
    scheme: Scheme
    aggregator: AggregatorRole
    is_evaluation: bool  # whether it takes only metrics, of the last model
    deadline: float = math.inf  # by time.monotonic()
    excused: frozenset[bytes] = frozenset()  # the sites that have stated a degree of 0
    metrics: RoundMetrics | None = None  # once it is announced

    @property
    def senders(self) -> list[int]:
        return (
            self.metrics.seats if self.is_evaluation and self.metrics else self.aggregator.senders
        )

    def is_complete(self) -> bool:
        roster = self.federation.roster
        heard = {roster[seat] for seat in (*self.senders, *self.aggregator.rejected)}
        return len(heard | self.excused) == len(roster)

    def record(self, store: Store, outcome: RoundOutcome, reason: str | None) -> Draft:
        federation, result = self.federation, self.aggregator.result
        label = federation.label(self.number, is_evaluation=self.is_evaluation)
        record = records.draft_of(federation, self.number, outcome, reason)
        record["terms"] = records.parameters_in(
            label.to_bytes(), self.scheme.parameters, federation.committee
        )
        if opened := store.get_json("open/since"):
            record["seconds"] = round(max(time.time() - opened, 0), 3)
        if self.is_evaluation:
            record["sites"] = records.evaluators_of(federation, self.senders)
        else:
            record["sites"] = records.sites_of(federation, self.aggregator, self.excused, outcome)
        for seat, degree in self.metrics.degrees.items() if self.metrics else ():
            record["sites"][seat]["metric_degree"] = degree
        if result:
            record["error_bound"] = result.error_bound
            record["warning"] = precision.of_result(self.scheme, result, FILE_KEYS)
            record["change"] = limits.change_of(self.scheme, result)
        return record

    def evidence(self, store: Store) -> Attestations:
        """For the record's seal: what the key holders agreed to, and say of the cohort."""
        if not self.aggregator.result:
            return {}
        proposal, holders = self.aggregator.proposal, self.federation.committee.members
        stored = store.by_part(WORDS)
        given = {holder: stored[place] for place, holder in enumerate(holders) if place in stored}
        attested = self.aggregator.attested(given)
        words = {holder.hex(): word.hex() for holder, word in attested.signatures.items()}
        return {"proposal": b64encode(proposal).decode(), "cohort": attested.digits, "words": words}

    def ending(
        self, store: Store, history: History, failure: str | None, metrics: RecordedMetrics
    ) -> tuple[Draft, Successor | None]:
        aggregator, successor = self.aggregator, None
        if result := aggregator.result:
            release = [aggregator.announcement, *aggregator.release()]
            try:
                successor = history.stepped(self.federation, result.weights, release)
            except RangeError as error:
                failure = (
                    f"after the server optimiser's step, tensor {error.tensor!r} does not fit its "
                    "dtype; lower its lr"
                )
            except SpoiledStateError as error:
                failure = error.cause
        elif self.is_evaluation and not (failure or metrics["metrics"]):
            failure = "the evaluation has no metric with a mean"
        outcome: RoundOutcome = FAILED if failure else EVALUATED if self.is_evaluation else RELEASED
        return {**self.record(store, outcome, failure), **metrics}, successor


def rolled_back(
    this: Round | None, store: Store, latest: Federation, number: int, to: int
) -> Draft:
    """A rollback ends the open round, or else takes the next number."""
    reason = "the coordinator went back to " + (f"round {to}'s model" if to else "the first model")
    if this is None:
        return records.draft_of(latest, number, ROLLED_BACK, reason) | {"restored": to}
    return this.record(store, ROLLED_BACK, reason) | {"restored": to}
