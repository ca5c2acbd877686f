"""One round at the aggregator's service: whom it waits for and how long, and its record.

A restart replays the stored messages of the sites and key holders through a new `AggregatorRole`.
"""

import math
import time
from collections.abc import Set
from decimal import ROUND_CEILING, Context
from itertools import chain

from secagg.audit import records
from secagg.audit.records import (
    EVALUATED,
    FAILED,
    FILE_CHANGED,
    RELEASED,
    Attestations,
    Draft,
    RoundOutcome,
)
from secagg.errors import MessageError, RangeError, RoundError
from secagg.federation.file import Federation
from secagg.federation.keys import FILE_KEYS
from secagg.net.http.status import REFUSAL_CAUSES, UNCLOSED
from secagg.net.server.attendance import Attendance, indispensable
from secagg.net.server.fingerprints import RoundFingerprints
from secagg.net.server.history import History, SpoiledStateError, Successor
from secagg.net.server.metrics import RoundMetrics
from secagg.net.server.open_round import ATTESTATIONS, REFUSALS, OpenRound
from secagg.roles import LIFETIME, AggregatorRole, Announcement, Phase, precision
from secagg.storage.journals import SegmentJournal
from secagg.wire.identity import Identity

# Seconds that a round waits for its first site. The key holders' keys last for LIFETIME, besides
# the round's deadlines.
LONGEST_UNATTENDED = LIFETIME * 3 / 7


class Round:
    """The round that follows the history's last. An evaluation takes metrics, and no updates."""

    def __init__(
        self,
        identity: Identity,
        federation: Federation,
        stored: OpenRound,
        history: History,
        attendance: Attendance,
        is_evaluation: bool,
        threads: int | None,
    ) -> None:
        self.federation = federation  # the round keeps this version, whatever is edited later
        self.number, self.is_evaluation = history.checkpoint.ended + 1, is_evaluation
        self._stored, self._history, self._attendance = stored, history, attendance
        self._journal, model = SegmentJournal(stored.store), history.lend_model(federation)
        self.aggregator = AggregatorRole(
            identity,
            federation.configuration,
            federation.scheme(model),
            federation.committee,
            federation.roster,
            label=federation.label(self.number, is_evaluation=is_evaluation).to_bytes(),
            threads=threads,
            journal=self._journal,
            in_place=True,
            scratch=stored.store.folder,
        )
        self.metrics = RoundMetrics(stored)
        self.fingerprints = RoundFingerprints(stored, self.aggregator)
        self.excused = stored.excused  # the sites that sit the round out
        self._is_reserved = stored.is_reserved
        self._refusals = {i: cause.decode() for i, cause in stored.read_parts(REFUSALS).items()}
        self._attestations = stored.read_parts(ATTESTATIONS)
        self._gone = attendance.gone and attendance.gone - indispensable(history, federation)
        parameters = self.aggregator.parameters
        # With fewer senders than this, the round waits for the sites that are gone too.
        self._fewest = parameters.min_clients if is_evaluation else parameters.quorum
        self.holders_needed = federation.committee.needed(parameters.mode)
        self._since: float | None = None  # when it was announced, by time.time()
        self._began = self.deadline = math.inf  # of the present wait, by time.monotonic()
        self._is_under_way = False  # whether that wait counts from its start, and not from a join
        self.holders: Set[bytes] = frozenset()  # the key holders whose offers are announced
        self.missed: Set[bytes] = frozenset()  # the sites that it has waited for in vain
        self.removed: Set[bytes] = frozenset()  # its sites that the file in effect no longer has
        self.failure: str | None = None

    def store_announcement(self) -> None:
        self._stored.announce(self.federation, self.aggregator.announcement, self.is_evaluation)

    def replay(self) -> bool:
        """Open the round with what the sites have sent. Return whether it has closed."""
        role, self._since = self.aggregator, self._stored.since
        if role.phase is Phase.PROPOSED:
            try:
                role.reopen(self._stored.announcement)
            except MessageError as error:  # sites accept no second announcement of one round
                cause = f"its stored announcement does not fit its parameters ({error.cause})"
                raise RoundError(cause) from None
        announced = Announcement.verified(role.announcement, role.proposed.aggregator)
        self.holders = frozenset(announced.opening.holders)
        if self.phase is Phase.STATING:
            self._journal.replay(role)
            if role.has_closed:
                self.fingerprints.close_round()
        if role.phase is Phase.OPEN:
            self._journal.replay(role)
        self.metrics.open(role.metrics_collector())
        return self._stored.is_closed

    @property
    def phase(self) -> Phase:
        """The role's phase, except that an evaluation takes no statements."""
        phase = self.aggregator.phase
        return Phase.OPEN if self.is_evaluation and phase is Phase.STATING else phase

    def allow_time(self) -> None:
        """Start the wait for the statements, or for the uploads. Each has a whole deadline."""
        self._began = time.monotonic()
        self.deadline = self._began + self.federation.deadline
        self._is_under_way = self.is_evaluation or self.has_received or bool(self.excused)

    @property
    def has_received(self) -> bool:
        """Whether any site has sent a part of a statement or of an upload, or is about to."""
        role = self.aggregator
        return bool(role.statements or role.uploads or role.ranges or self._is_reserved)

    def reserve(self, site: bytes) -> None:
        """Promise a site that the round will not give way, since an upload cannot move on."""
        with self._stored.store.transaction():
            if self.failure:  # once that is on record, the site can find any successor
                raise MessageError("busy", f"round {self.number} is about to end")
            if self.phase is Phase.OPEN and not (self._is_reserved or self.is_evaluation):
                self._require_open_to(site)
                self._stored.reserve()
                self._is_reserved = True

    def give_way(self, reason: str) -> bool:
        """End the round in favour of the next, unless it is reserved. Return whether it ends."""
        with self._stored.store.lock:
            if not self._is_reserved:
                self.failure = reason
            return not self._is_reserved

    @property
    def is_joined(self) -> bool:
        return self._is_under_way or self._attendance.first_joined is not None

    def _unattended(self, now: float) -> float:
        """For how many seconds the present wait has stood still, until the first site joined."""
        if self._is_under_way:
            return 0
        until = self._attendance.first_joined or now
        return min(max(until - self._began, 0), LONGEST_UNATTENDED)

    def has_lapsed(self, is_wanted: bool) -> bool:
        """Return whether a round that no site has joined should end.

        Its age counts across restarts, as that of its keys does. One that a pause or the end of the
        federation waits for lasts only one deadline.
        """
        if self.is_joined or self.has_received or self._since is None:
            return False
        is_old = time.time() - self._since > LONGEST_UNATTENDED
        return is_old or (not is_wanted and self.deadline < time.monotonic())

    def abort(self) -> None:
        """Take nothing more, since it would be stored as the next round's. A release stays."""
        self.metrics.close()
        self.fingerprints.abort_round()

    def close(self) -> None:
        """Take no more statements, or no more uploads."""
        is_stating = self.phase is Phase.STATING
        if self.is_evaluation:
            self._stored.close_evaluation()
        else:
            self.fingerprints.close_round()
        if not is_stating:
            self.metrics.close()

    def try_to_close(self) -> bool:
        """Close, unless the senders are no cohort while a site that is gone still has time left."""
        phase, due, delivered = self.phase, self.due, self._delivered
        overdue = {site for site in due if not self.seconds_left(site)}
        self.missed |= overdue
        try:
            self.close()
        except RoundError:
            if self.phase is not phase or len(overdue) == len(due) or delivered < self._fewest:
                raise
            self._fewest = delivered + 1
            return False
        return True

    def _require_open_to(self, site: bytes) -> None:
        if self.phase not in UNCLOSED:
            raise RoundError(f"round {self.number} is not open")
        if site not in self.federation.roster:
            raise MessageError("stranger", "only a site can sit a round out", party=site)

    def excuse(self, site: bytes) -> None:
        """Stop waiting for this site."""
        with self._stored.store.transaction():
            self._require_open_to(site)
            self._stored.excuse(excused := self.excused | {site})
            self.excused = excused

    def note_refusal(self, site: bytes, cause: str) -> None:
        """Keep why a site stays out. It may still join, once it has mended the cause."""
        if cause not in REFUSAL_CAUSES:
            raise MessageError("malformed", "a site's refusal must name one of the known causes")
        with self._stored.store.transaction():
            self._require_open_to(site)
            index = self.federation.roster.index(site)
            self._stored.write_part(REFUSALS, index, cause.encode())
            self._refusals = self._refusals | {index: cause}
            self._attendance.note_refusal(site)

    @property
    def refusals(self) -> dict[int, str]:
        """Why sites have refused the round, by index, unless they have joined it since."""
        roster, role = self.federation.roster, self.aggregator
        active = {*role.statements, *role.uploads, *self.metrics.senders}
        return {
            index: REFUSAL_CAUSES[cause]
            for index, cause in sorted(self._refusals.items())
            if index not in active and roster[index] not in self._attendance.joined
        }

    def store_attestation(self, holder: bytes, attestation: bytes) -> None:
        """Keep a cohort attestation, because a replay does not ask for it again."""
        index = self.federation.committee.members.index(holder)
        self._stored.write_part(ATTESTATIONS, index, attestation)
        self._attestations[index] = attestation

    @property
    def senders(self) -> list[int]:
        """This takes no lock, so that it answers while the round computes."""
        if self.is_evaluation:
            return self.metrics.senders
        return [index for index, upload in self.aggregator.uploads.items() if upload.complete]

    @property
    def _delivered(self) -> int:
        """How many sites have sent what the round now takes."""
        if self.phase is Phase.STATING:
            return sum(statement.complete for statement in self.aggregator.statements.values())
        return len(self.senders)

    @property
    def due(self) -> list[bytes]:
        """The sites from which the round would still take something."""
        roster, role = self.federation.roster, self.aggregator
        due = role.awaited
        if self.is_evaluation and self.metrics.is_open:
            due = sorted(set(range(len(roster))) - {*self.senders, *role.rejected})
        elif self.is_evaluation:
            due = []
        return [roster[index] for index in due if roster[index] not in self.excused]

    def seconds_left(self, site: bytes) -> float:
        """Return a site's time to send. It has a whole deadline from when it joined.

        Otherwise a site that is late once would begin the next round late, and miss that too.
        """
        unattended = self._unattended(now := time.monotonic())
        began = self._began + unattended
        delay = self._attendance.joined.get(site, began) - began
        deadline = self.deadline + unattended + min(max(delay, 0), self.federation.deadline)
        return max(deadline - now, 0)

    def _is_expected(self, site: bytes) -> bool:
        """A site that was gone, and now waits for a round, has a grace period to join this one."""
        attendance, grace = self._attendance, self.federation.grace
        if site not in self._gone or site in attendance.joined:
            return True
        is_calling = attendance.called.get(site, -math.inf) > self._began - grace
        has_refused = self.federation.roster.index(site) in self._refusals
        return is_calling and not has_refused and time.monotonic() < self._began + grace

    @property
    def awaited(self) -> list[bytes]:
        """The sites that the round waits for."""
        removed = self.removed - self._attendance.joined.keys()
        due = [site for site in self.due if self.seconds_left(site) and site not in removed]
        expected = list(filter(self._is_expected, due))
        return expected if self._delivered + len(expected) >= self._fewest else due

    def _absences(self) -> dict[int, str]:
        """Return why the round lacks sites, by index, as far as the aggregator knows."""
        reasons = {}
        for index, site in enumerate(self.federation.roster):
            has_joined = site in self._attendance.joined
            if self.failure in (records.REPLACED, FILE_CHANGED):
                reasons[index] = "the next round takes its update"
            elif site in self.missed and has_joined:
                reasons[index] = "it fetched the model, and sent nothing before the deadline"
            elif site in self.removed and not has_joined:
                reasons[index] = "it has been removed from the federation"
            elif site in self._gone and not (has_joined or site in self.missed):
                reasons[index] = "it has missed a whole round before, and was not waited for"
        return reasons | {i: records.REFUSED + why for i, why in self.refusals.items()}

    def draft(self, outcome: RoundOutcome, reason: str | None) -> Draft:
        federation, role, absences = self.federation, self.aggregator, self._absences()
        draft = records.draft_of(federation, self.number, outcome, reason)
        draft["terms"] = records.parameters_in(role.proposed)
        if self._since:
            draft["seconds"] = round(max(time.time() - self._since, 0), 3)
        if self.is_evaluation:
            draft["sites"] = records.evaluators_of(federation, self.senders, absences)
        else:
            draft["sites"] = records.sites_of(federation, role, self.excused, absences, outcome)
        if excluded := records.excluded_of(federation, role):
            draft["excluded"] = excluded
        for index, degree in self.metrics.degrees.items():
            draft["sites"][index]["metric_degree"] = degree
        if result := role.result:
            # The bound's last digits would tell a reader of the records the largest value.
            rounded_up = Context(3, ROUND_CEILING).create_decimal(result.error_bound)
            draft["error_bound"] = float(rounded_up)
            draft["warning"] = precision.of_noise(role.parameters, len(result.selected), FILE_KEYS)
            draft["change"] = role.change
        draft = {**draft, **self.metrics.recorded}
        if note := draft["metrics_note"]:
            draft["metrics_note"] = federation.named(note)
        return draft

    def attestations(self) -> Attestations:
        holders, stored = self.federation.committee.members, self._attestations
        return records.attestations_of(self.aggregator, {holders[i]: x for i, x in stored.items()})

    def ending(self) -> tuple[Draft, Successor | None]:
        """Return the round's record, and the model that it leaves if it has a usable result."""
        failure, successor = self.failure, None
        if result := self.aggregator.result:
            release = chain([self.aggregator.announcement], self.aggregator.release())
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
