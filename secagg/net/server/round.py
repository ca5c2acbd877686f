"""One round at the aggregator's service: what is stored of it while it is open, and its record.

The store holds the round's federation file, seeds and announcement, which sites sit it out, whether
it has closed, and the signed messages of the sites and key holders. A restart replays those through
a new `AggregatorRole`.
"""

import math
import shutil
import time
from base64 import b64encode
from decimal import ROUND_CEILING, Context
from pathlib import Path

from secagg.audit import records
from secagg.audit.records import EVALUATED, FAILED, RELEASED, Attestations, Draft, RoundOutcome
from secagg.errors import MessageError, RangeError, RoundError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.net.server.history import History, SpoiledStateError, Successor
from secagg.net.server.metrics import RoundMetrics
from secagg.roles import AggregatorRole, Phase, limits, precision
from secagg.storage.journals import STATEMENTS, UPLOADS, SegmentJournal
from secagg.storage.store import Store
from secagg.wire.identity import Identity

_ATTESTATIONS = "open/words"  # by holder index


def is_announced(store: Store) -> bool:
    return bool(store.get("open/announcement", 0, 1))


def stored_round(store: Store, folder: Path) -> tuple[Federation, bool] | None:
    """Return any announced round's federation file, and whether the round is an evaluation."""
    if not is_announced(store):
        return None
    federation = Federation.parse(store.get_bytes("open/federation"), folder)
    return federation, bool(store.get("open/evaluation"))


def sweep(store: Store) -> None:
    """Delete the unsealed segments, and the sealed ones too unless their round is still open."""
    for name in ("spool",) if is_announced(store) else ("spool", STATEMENTS, UPLOADS):
        shutil.rmtree(store.folder / name, ignore_errors=True)


class Round:
    """The round that follows the history's last. An evaluation takes metrics, and no updates."""

    def __init__(
        self,
        identity: Identity,
        federation: Federation,
        store: Store,
        history: History,
        is_evaluation: bool,
        threads: int | None,
    ) -> None:
        self.federation = federation  # the round keeps this version, whatever is edited later
        self.number, self.is_evaluation = history.checkpoint.ended + 1, is_evaluation
        self._store, self._history, self._journal = store, history, SegmentJournal(store)
        self.aggregator = AggregatorRole(
            identity,
            federation.configuration_for(history.model.layout),
            federation.scheme(history.model),
            federation.committee,
            federation.roster,
            label=federation.label(self.number, is_evaluation=is_evaluation).to_bytes(),
            threads=threads,
            spool=store.folder / "spool",
            journal=self._journal,
        )
        self.metrics = RoundMetrics(store)
        self.excused = frozenset(store.get("open/excused"))  # the sites that sit the round out
        self.deadline = math.inf  # by time.monotonic()
        self.failure: str | None = None

    def store_announcement(self) -> None:
        with self._store.transaction():
            self._store.put_bytes("open/federation", self.federation.text)
            self._store.put("open/evaluation", [b"yes"] * self.is_evaluation)
            self._store.put("open/announcement", [self.aggregator.announcement])
            self._store.put_json("open/since", time.time())

    def replay(self) -> bool:
        """Open the round with what the sites have sent. Return whether it has closed."""
        if self.aggregator.phase is Phase.PROPOSED:
            try:
                self.aggregator.reopen(self._store.get_bytes("open/announcement"))
            except MessageError as error:  # sites accept no second announcement of one round
                cause = f"its stored announcement does not fit its parameters ({error.cause})"
                raise RoundError(cause) from None
        if self.phase is Phase.STATING:
            self._journal.replay(self.aggregator)
            if self.aggregator.has_closed:
                self.aggregator.close()
        if self.aggregator.phase is Phase.OPEN:
            self._journal.replay(self.aggregator)
        self.metrics.open(self.aggregator.metrics_collector())
        return bool(self._store.get("open/closed"))

    @property
    def phase(self) -> Phase:
        """The role's phase, except that an evaluation takes no statements."""
        phase = self.aggregator.phase
        return Phase.OPEN if self.is_evaluation and phase is Phase.STATING else phase

    def allow_time(self) -> None:
        """Start the wait for the statements, or for the uploads. Each has a whole deadline."""
        self.deadline = time.monotonic() + self.federation.deadline

    def abort(self) -> None:
        """Take nothing more, since it would be stored as the next round's. A release stays."""
        self.metrics.close()
        self.aggregator.abort()

    def close(self) -> None:
        self.metrics.close()
        if self.is_evaluation:
            self._store.put("open/closed", [b"yes"])
        else:
            self.aggregator.close()  # the role notes the senders under the same name

    def excuse(self, site: bytes) -> None:
        """Stop waiting for this site."""
        with self._store.transaction():
            if self.phase not in (Phase.STATING, Phase.RANGING, Phase.OPEN):
                raise RoundError(f"round {self.number} is not open")
            if site not in self.federation.roster:
                raise MessageError("stranger", "only a site can sit a round out", party=site)
            self._store.put("open/excused", sorted(excused := self.excused | {site}))
            self.excused = excused

    def store_attestation(self, holder: bytes, attestation: bytes) -> None:
        """Keep a cohort attestation, because a replay does not ask for it again."""
        index = self.federation.committee.members.index(holder)
        self._store.set_part(_ATTESTATIONS, index, attestation)

    @property
    def senders(self) -> list[int]:
        return self.metrics.senders if self.is_evaluation else self.aggregator.senders

    @property
    def awaited(self) -> list[int]:
        """The sites that the round waits for, by index."""
        roster, role = self.federation.roster, self.aggregator
        due = role.awaited
        if self.is_evaluation:
            due = sorted(set(range(len(roster))) - {*self.senders, *role.rejected})
        return [index for index in due if roster[index] not in self.excused]

    def draft(self, outcome: RoundOutcome, reason: str | None) -> Draft:
        federation, role = self.federation, self.aggregator
        draft = records.draft_of(federation, self.number, outcome, reason)
        draft["terms"] = records.parameters_in(role.proposed)
        if opened := self._store.get_json("open/since"):
            draft["seconds"] = round(max(time.time() - opened, 0), 3)
        if self.is_evaluation:
            draft["sites"] = records.evaluators_of(federation, self.senders)
        else:
            draft["sites"] = records.sites_of(federation, role, self.excused, outcome)
        if excluded := records.excluded_of(federation, role):
            draft["excluded"] = excluded
        for index, degree in self.metrics.degrees.items():
            draft["sites"][index]["metric_degree"] = degree
        if result := role.result:
            # The bound's last digits would tell a reader of the records the largest value.
            rounded_up = Context(3, ROUND_CEILING).create_decimal(result.error_bound)
            draft["error_bound"] = float(rounded_up)
            draft["warning"] = precision.of_noise(role.parameters, len(result.selected), FILE_KEYS)
            draft["change"] = limits.change_of(role.scheme, result)
        draft = {**draft, **self.metrics.recorded}
        if note := draft["metrics_note"]:
            draft["metrics_note"] = federation.named(note)
        return draft

    def attestations(self) -> Attestations:
        """Return the proposal that the key holders accepted, and what they say of the cohort."""
        if not self.aggregator.result:
            return {}
        holders, stored = self.federation.committee.members, self._store.by_part(_ATTESTATIONS)
        attested = self.aggregator.attested({holders[i]: data for i, data in stored.items()})
        return {
            "proposal": b64encode(self.aggregator.proposal).decode(),
            "cohort": attested.digits,
            "words": {holder.hex(): each.hex() for holder, each in attested.signatures.items()},
        }

    def ending(self) -> tuple[Draft, Successor | None]:
        """Return the round's record, and the model that it leaves if it has a usable result."""
        failure, successor = self.failure, None
        if result := self.aggregator.result:
            release = [self.aggregator.announcement, *self.aggregator.release()]
            try:
                successor = self._history.stepped(self.federation, result.weights, release)
            except RangeError as error:
                failure = (
                    f"after the server optimiser's step, tensor {error.tensor!r} does not fit its "
                    "dtype; lower its lr"
                )
            except SpoiledStateError as error:
                failure = error.cause
        elif self.is_evaluation and not (failure or self.metrics.recorded.get("metrics")):
            failure = "the evaluation has no metric with a mean"
        outcome: RoundOutcome = FAILED if failure else EVALUATED if self.is_evaluation else RELEASED
        return self.draft(outcome, failure), successor
