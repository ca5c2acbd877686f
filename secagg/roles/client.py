"""The client's role: it checks a round, encrypts one update, and reads the result (spec §3 to §5).

Each upload is encrypted under a fresh key of its own, which the client shares among the key holders
and then forgets.
"""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from secagg._util.binary import Bytes, pack
from secagg._util.checks import whole
from secagg._util.logs import log
from secagg._util.pool import thread_count
from secagg.encoding.base import Checked
from secagg.encoding.changes import Changes
from secagg.encoding.private import PrivateEncoding
from secagg.errors import MessageError, RangeError, RoundError, UsageError
from secagg.protocol import agreement
from secagg.protocol.committee import Committee
from secagg.protocol.configuration import Configuration
from secagg.protocol.messages.announcement import STATEMENTS, Announcement, Opening
from secagg.protocol.messages.framing import digest_of
from secagg.protocol.messages.metrics import MetricsMessage
from secagg.protocol.messages.proposal import reference_digest
from secagg.protocol.messages.ranges import opening_under, verified_ranges
from secagg.protocol.metrics import usable
from secagg.protocol.modes import Mode
from secagg.protocol.parameters import MAX_DEGREE
from secagg.protocol.privacy import no_metrics
from secagg.protocol.ranges import OUTLIER
from secagg.protocol.schemes import scheme_of
from secagg.protocol.schemes.statements import Statement, StatementScheme, statement_of
from secagg.protocol.sizes import has_statements
from secagg.roles import precision
from secagg.roles.journal import Journal, Ledger, SealedJournal
from secagg.roles.rosters import Rosters
from secagg.roles.uploading import Uploader
from secagg.roles.verifier import verified_result
from secagg.weights.dtypes import DType, is_wider
from secagg.weights.flat import Flat
from secagg.weights.layout import unlike
from secagg.weights.names import counterparts
from secagg.weights.parts import with_floats
from secagg.weights.weights import Weights, as_weights, flat_of, weights_over
from secagg.wire.envelope import Message, Subject
from secagg.wire.identity import Identity, own_identity

_MOST_ATTEMPTS = 2**32 - 1
TrainedAs = Mapping[str, DType] | None  # the client's own dtype, where a driver has cast a tensor


class ClientRole:
    """One client in one round. The constructor raises unless the client should join."""

    def __init__(
        self,
        identity: Identity,
        announcement: Announcement,
        configuration: Configuration,
        committee: Committee,
        *,
        reference: Any = None,
        plan: bytes | None = None,
        label: bytes | None = None,
        threads: int | None = None,
        journal: Journal | None = None,
        ledger: Ledger | None = None,
        rosters: Rosters | None = None,
    ) -> None:
        """With a `journal`, the client joins only one announcement under each `label`, ever. With
        a `ledger`, it keeps to a privacy budget. With `rosters`, it keeps out of a sum that could
        be subtracted from an earlier one."""
        self._identity, self._threads = own_identity(identity), thread_count(threads)
        self.announcement, self.configuration = announcement, configuration
        self.parameters = parameters = announcement.parameters
        proposal, layout = announcement.proposal, parameters.layout
        if journal is not None and not label:
            raise UsageError(
                "a client's journal tells rounds apart by labels that the client knows itself",
                option="label",
                remedies=["number the rounds with {label}, here and at the aggregator"],
            )
        proposal.require_safeguards()
        agreement.require_committee(proposal, committee)
        if identity.public not in proposal.indices:  # [A6]
            cause = f"{identity!r} is not on this round's roster"
            raise MessageError("stranger", cause, party=identity.public)
        self.index = proposal.indices[identity.public]
        agreement.require_min_clients(proposal, configuration.min_clients)
        agreement.require_safeguards(proposal, configuration.allow_dominance)
        agreement.require_plan(proposal, plan)
        agreement.require_label(proposal, label)
        self._kinds = layout.owners(configuration.kinds or {}, "kinds")
        agreement.require_kinds(layout, self._kinds)
        reference = None if reference is None else as_weights(reference)
        agreed = agreement.agreed_reference(proposal, layout, reference)
        agreement.require_parameters(parameters, configuration)
        if configuration.hides:
            agreement.require_topic(proposal, parameters, agreed)
        self.scheme = self._unranged = scheme_of(parameters, agreed, configuration.hides)
        # Every party has the reference's values in one order, so its row labels hold for all.
        self._labelled = layout if reference is None else layout.arranged_as(reference.layout)
        self._result_like = self._labelled
        self.has_statements = has_statements(parameters)
        self._statement: Statement | None = None
        self._kept: tuple[Any, Changes] | None = None  # the stated update, and its measured copy
        # Why the last upload is spoiled, if it is. Raise this only once all of it has been sent.
        self.spoiled: RoundError | None = None
        self._record_joining(SealedJournal(identity, journal))
        self._ledger, self._has_samples = ledger, self.index not in configuration.left_out
        if ledger is not None and self._has_samples:
            ledger.admit(announcement.message, parameters.noise)
        if rosters is not None:
            rosters.enter(proposal, configuration.may_reveal)

    def _record_joining(self, journal: SealedJournal) -> None:
        """Check [A10]. One update in two rounds would enter two sums, which could be subtracted."""
        label, round_id = self.announcement.proposal.label, self.announcement.opening.round_id
        if (earlier := _joined(journal, label)) is None:
            journal.note(_note_name(label), round_id)
        elif earlier != round_id:
            raise MessageError(
                "wrong-round",
                f"this client has joined another announcement of the round {label!r}",
                remedies=["wait for the next round"],
            )

    @property
    def segment_count(self) -> int:
        """In a round that has statements, this holds only once `upload` has had the ranges."""
        return len(self.scheme.blocks) + 1  # the last segment is the share bundle

    def is_left_out(self, degree: int | None) -> bool:
        """Return whether the client has nothing to send, because its sample count is 0."""
        if self.parameters.noise:  # there, a client that abstained would tell of its data
            return not self._has_samples
        return not self._degree(degree)

    def statement(
        self,
        update: Any,
        degree: int | None = None,
        clip: bool = False,
        attempt: int = 0,
        trained_as: TrainedAs = None,
        *,
        keeps: bool = True,
    ) -> Iterator[bytes]:
        """Check a whole update now, and return the segments that state its size (spec §12).

        Call this unless `is_left_out`. There are no segments unless the round `has_statements`.
        If the client `keeps` the update, `upload` takes that same object for what it was here.
        """
        if not self.has_statements:
            return iter(())
        degree = whole("degree", self._degree(degree), 1)
        uploader = self._uploader(self.announcement.opening.at(STATEMENTS), degree, attempt)
        scheme, changes = self._unranged, self._changes(update, trained_as)
        self._statement = statement = statement_of(scheme, changes, clip, self._threads)
        self._kept = (update, changes) if keeps else None
        if self.parameters.mode is Mode.ROBUST:
            return iter([uploader.segment(0, pack("Q", *statement.levels))])
        values, engine = StatementScheme.encoded(statement), self.configuration.engine
        return uploader.encrypted(StatementScheme(scheme), values, engine, self._threads)

    def upload(
        self,
        update: Any,
        degree: int | None = None,
        clip: bool = False,
        attempt: int = 0,
        trained_as: TrainedAs = None,
        *,
        ranges: Bytes = b"",
        is_stated: bool = False,
    ) -> tuple[Checked, Iterator[bytes]]:
        """Check a whole update now. Return what was found, and the lazily encrypted segments.

        Call this unless `is_left_out`, and look at `spoiled` after the last segment has left. Pass
        `is_stated` if another object has made the statement, of this very update.
        """
        degree, noise = self._degree(degree), self.parameters.noise
        opening = self._opening_under(ranges, degree)
        uploader = self._uploader(opening, degree or 1, attempt)
        if not degree and isinstance(encoding := self.scheme.encoding, PrivateEncoding):
            checked = encoding.blank([])
        else:
            whole("degree", degree, 1)
            kept, self._kept = self._kept, None
            changes = kept[1] if kept and kept[0] is update else self._changes(update, trained_as)
            checked = self.scheme.encoding.check(changes, clip, self._threads)
            error = precision.swamping(self.scheme, changes.update, checked, degree)
            if error and self.configuration.hides:  # one process can look at all the updates
                raise error
        self.spoiled = self._misfit(checked, is_stated)
        if noise and self._ledger is not None:
            self._ledger.charge(self.announcement.message, noise, self.announcement.proposal.label)
        engine, spoils = self.configuration.engine, bool(self.spoiled)
        segments = uploader.encrypted(self.scheme, checked, engine, self._threads, spoils=spoils)
        return checked, segments

    def _uploader(self, opening: Opening, degree: int, attempt: int) -> Uploader:
        attempt = whole("attempt", attempt, 0, _MOST_ATTEMPTS)
        return Uploader(self._identity, opening, degree, attempt)

    def _changes(self, update: Any, trained_as: TrainedAs) -> Changes:
        weights, layout = as_weights(update), self.parameters.layout
        own = {n: weights.layout[its].dtype for n, its in counterparts(layout, weights).items()}
        narrow = {name: dtype for name, dtype in own.items() if is_wider(layout[name].dtype, dtype)}
        if narrow and not weights.is_encrypted:  # no value can make this cast fail
            weights = with_floats(weights, {name: layout[name] for name in narrow})
            trained_as = narrow | dict(trained_as or {})
        flat = self._conformed(weights)
        return Changes(flat, self.scheme.encoding.reference, trained_as)

    def _opening_under(self, signed: Bytes, degree: int) -> Opening:
        """Take up the round's ranges, if it has any, and return the stage of the uploads."""
        if not self.has_statements:
            return self.announcement.opening
        if isinstance(signed, bytes) and not signed:
            raise UsageError(
                "this round sets its own ranges, so send Client.statement() first",
                option="ranges",
                remedies=[
                    "pass what Aggregator.settle() then returns as {ranges}",
                    f"give every party a {{{self.parameters.mode.limit_option}}}",
                ],
            )
        ranges, statement = verified_ranges(signed, self.announcement), self._statement
        if self.index not in ranges.clients or degree > ranges.total:  # [G8]
            is_robust = self.parameters.mode is Mode.ROBUST
            if is_robust and statement and statement.levels[0] > ranges.levels[0]:
                cause = f"the update's norm is over {2**OUTLIER} times the clients' median"
                raise RangeError(f"{cause}, so the round goes on without it; check the training")
            raise RoundError(
                "the round has set its ranges without this client's statement",
                remedies=["wait for the next round"],
            )
        reference = self.scheme.encoding.reference
        self.scheme = scheme_of(self.parameters, reference, self.configuration.hides, ranges)
        return opening_under(ranges, self.announcement.opening)

    def _misfit(self, checked: Checked, is_stated: bool) -> RoundError | None:
        """Check [G9], for an update that is beyond the ranges. Return why it must be spoiled.

        If a client refused ranges that are too small for its statement, the aggregator could search
        for its levels. If all cut their values, it could read their signs from a weighted sum.

        A robust client does refuse, since the aggregator has its level. If it scaled its update
        down, two sums under different limits would differ by a multiple of that update.
        """
        if not checked.exceeded:
            return None
        name, statement = checked.exceeded[0], self._statement
        is_robust = self.parameters.mode is Mode.ROBUST
        if is_robust and not self.configuration.hides:
            return None
        if is_robust or not (is_stated or (statement and statement.changes == checked.changes)):
            raise RangeError(
                f"tensor {name!r} is beyond the round's ranges",
                tensor=name,
                remedies=["send the update that this client has stated", "wait for the next round"],
            )
        error = RoundError(
            f"the aggregator's range for tensor {name!r} is below what this client has stated, so "
            "the client has sent noise, and the round will fail; tell the coordinator",
            tensor=name,
        )
        log.error("%s", error)
        return error

    def metrics_message(self, metrics: Mapping[str, Any], degree: int) -> bytes:
        """Encrypt metrics, to be weighted by this sample count (spec §10)."""
        if self.parameters.noise:
            raise no_metrics()
        values, faults = usable(metrics)
        if faults or not values:
            raise UsageError(faults[0] if faults else "there are no metrics; pass at least one")
        degree = whole("degree", degree, 1, MAX_DEGREE)
        return MetricsMessage.signed_by(self._identity, self.announcement.opening, values, degree)

    def result(self, release: Iterable[Bytes]) -> Weights:
        """Verify the release, and return the result in the form of this client's update."""
        if self.spoiled:
            raise self.spoiled
        reference, engine = self._unranged.encoding.reference, self.configuration.engine
        start = None if reference is None else weights_over(reference)
        result = verified_result(
            self.announcement, release, start, None, engine=engine, threads=self._threads
        )
        values = flat_of(result, "the result")
        return weights_over(
            Flat(values.layout.arranged_as(self._result_like), buffer=values.buffer)
        )

    def _conformed(self, update: Weights) -> Flat:
        """Return the update in the round's layout, or raise."""
        flat = flat_of(update, "the update").aligned(self._labelled, "the update")
        if self.parameters.noise:  # no value may cause an error, so the encoding checks the ties
            self._labelled.require(flat.layout, "the update", "dtype")
        else:
            flat.conform(self._labelled, "the update", "dtype")
        # An aggregator that called one tensor a statistic could have it measured by itself.
        for name, tensor in self.parameters.layout.items():
            if tensor.owner not in self._kinds and flat.layout[name].kind != tensor.kind:
                raise unlike(name, "the update", "kind", flat.layout[name].kind, tensor.kind)
        self._result_like = self._labelled.arranged_as(flat.layout)
        return flat

    def _degree(self, degree: int | None) -> int:
        """Return the sample count that the upload carries, given the caller's `degree=`."""
        allowed = self.parameters.degrees[self.index] if self._has_samples else 0
        if isinstance(degree, Integral) and degree == 0:
            return 0
        if self.parameters.noise and degree is not None:  # the true count stays at the client
            whole("degree", degree, 0, option="degree")
            return allowed
        if not self.parameters.declared:
            if degree not in (None, allowed):
                cause = f"this round fixes the client's degree at {allowed}"
                raise UsageError(cause, option="degree", remedies=["leave out {degree}"])
            return allowed
        if degree is None:
            cause = "this round weighs clients by their sample counts"
            raise UsageError(cause, option="degree", remedies=["pass {degree}"])
        return whole("degree, the sample count,", degree, 0, allowed, option="degree")


def _note_name(label: bytes) -> str:
    return f"joined/{digest_of('label', label).hex()}"


def _joined(journal: SealedJournal, label: bytes) -> bytes | None:
    note = journal.recall(_note_name(label))
    return None if note is None else bytes(note.rest())


def joined_round(identity: Identity, journal: Journal, label: bytes) -> bytes | None:
    """Return the id of the round that a client has joined under this label, if it has."""
    return _joined(SealedJournal(identity, journal), label)


def model_digest(model: Weights) -> bytes:
    """Return the digest by which a proposal would name this model as its reference."""
    return reference_digest(flat_of(model, "the model"), model.layout)


def upload_id(segment: Bytes) -> bytes:
    """Return what tells an upload from any other of the same client, given one of its segments."""
    return Message.parse(segment, Subject.UPLOAD).series
