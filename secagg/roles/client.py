"""`Client`: a site's side of one round."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from secagg._util.binary import Bytes
from secagg._util.checks import flag, whole
from secagg._util.remedies import KEYWORDS, Spelling
from secagg.encoding.base import Checked
from secagg.encoding.private import PrivateEncoding
from secagg.errors import LimitWarning, MessageError, UsageError
from secagg.protocol.charter import reference_digest
from secagg.protocol.committee import Committee, only_with_committee
from secagg.protocol.interface import Announced, Parties
from secagg.protocol.journal import Journal, Vault
from secagg.protocol.privacy import Ledger, Privacy
from secagg.protocol.configuration import Bound, Compute, Settings, as_degrees
from secagg.protocol.versions import PROTOCOLS, agreed_protocol, protocol_of
from secagg.roles import limits
from secagg.rules.base import RuleLike, as_rule
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout, unlike
from secagg.weights.weights import Weights, as_weights, flat_of, weights_over
from secagg.wire.envelope import Subject
from secagg.wire.identity import Identity, own_identity, public_identity


def read_announcement(data: Bytes, committee: Committee, aggregator: bytes | None) -> Announced:
    """Verify an announcement of any protocol. A reader of results need not be on the roster."""
    if aggregator is not None:
        public_identity("aggregator", aggregator)
    if isinstance(data, bytes) and not data:
        raise MessageError("truncated", "the announcement is empty until the aggregator opens")
    protocol = agreed_protocol(committee, data, Subject.ANNOUNCEMENT)
    return protocol.announced(data, committee, aggregator)


def parties_of(announcement: Bytes) -> Parties:
    """Whom an announcement names. This vouches for none of them."""
    return protocol_of(announcement, Subject.ANNOUNCEMENT).parties(announcement)


def model_digest(model: Weights) -> bytes:
    """As protocol 2 announces a reference."""
    return reference_digest(flat_of(model, "the model"), model.layout, PROTOCOLS[2].envelope.hash)


def upload_id(segment: Bytes) -> bytes:
    """What sets an upload apart from any other of the same client, from any of its segments."""
    return protocol_of(segment, Subject.UPLOAD).envelope.parse(segment, Subject.UPLOAD).series


class Client:
    """Check a round's announcement, encrypt an update for it, and check its result.

    The round must have these `key_holders` and `colluding`, or protocol 1's one `key_holder`. It
    must come from `aggregator` if that is given, and promise a cohort of `min_clients` or more.
    `reference`, `plan`, and any `label` and `kinds` must be the round's. In protocol 2, so must
    `degrees`, `max_degree`, the limit, `privacy`, and what `rule` measures and opens; its choice of
    weights is the aggregator's own. All have the defaults of `Aggregator`. `journal` and `ledger`
    are for drivers: the client then joins one announcement for each `label`, ever, and keeps to a
    privacy budget.
    """

    def __init__(
        self,
        identity: Identity,
        announcement: Bytes,
        *,
        key_holder: bytes | None = None,
        aggregator: bytes | None = None,
        reference: Any = None,
        plan: bytes | None = None,
        min_clients: int | None = None,
        engine: str = Settings.engine,
        threads: int | None = None,
        key_holders: Iterable[bytes] | None = None,
        colluding: int | None = None,
        rule: RuleLike | None = None,
        degrees: Iterable[int] | None = None,
        max_degree: int | None = None,
        bound: Bound | None = None,
        max_norm: float | None = None,
        label: bytes | None = None,
        journal: Journal | None = None,
        kinds: Mapping[Any, str] | None = None,
        privacy: Privacy | None = None,
        ledger: Ledger | None = None,
    ) -> None:
        self._identity = own_identity(identity)
        self._compute = Compute(engine, threads)
        committee = Committee.of(key_holder, key_holders, colluding)
        own = {"rule": rule, "degrees": degrees, "max_degree": max_degree, "journal": journal}
        for option, value in (own | {"bound": bound, "max_norm": max_norm}).items():
            if value is not None and committee.size is None:  # protocol 1 would ignore it
                raise only_with_committee(option)
        if journal is not None and not label:
            raise UsageError(
                "a client's journal tells rounds apart by labels that the client knows itself",
                option="label",
                remedies=["number the rounds with {label}, here and at the aggregator"],
            )
        self._round = read_announcement(announcement, committee, aggregator)
        charter = self._round.charter
        if identity.public not in charter.members:
            cause = f"{identity!r} is not on this round's roster"
            raise MessageError("stranger", cause, party=identity.public)
        settings = Settings(
            rule=as_rule(rule),
            degrees=as_degrees(degrees),
            max_degree=max_degree,
            bound=Settings.bound if bound is None else bound,
            max_norm=Settings.max_norm if max_norm is None else max_norm,
            min_clients=committee.min_clients(min_clients, charter.members, Settings.min_clients),
            engine=engine,
            key_holders=committee.size,
            colluding=committee.colluding,
            kinds=kinds,
            privacy=privacy,
        )
        charter.require_min_clients(settings.min_clients)
        charter.require_plan(plan)
        charter.require_label(label)
        self._terms = charter.terms
        self._seat = charter.members[identity.public]
        self._settings = settings
        self._kinds = self.layout.owners(settings.kinds or {}, "kinds")
        charter.require_kinds(self._kinds)
        reference = None if reference is None else as_weights(reference)
        self._encoding = charter.encoding(reference)
        # All parties have the reference's values in one order, so its labels hold for all.
        self._labelled = self.layout if reference is None else self.layout.like(reference.layout)
        self._own = self._labelled
        self._round.agree(settings, Vault(identity, journal))
        if not isinstance(ledger, Ledger | None):
            raise UsageError("ledger is for drivers; a federation's sites keep their own")
        self._ledger, self._announcement = ledger, bytes(announcement)
        if ledger is not None and self._seat not in settings.left_out:
            ledger.admit(self._announcement, self._terms.noise)
        self._largest_change = 0.0

    @property
    def layout(self) -> Layout:
        """What an update must look like."""
        return self._terms.layout

    @property
    def label(self) -> bytes:
        """Whatever the aggregator bound to the round, such as its number."""
        return self._round.charter.label

    @property
    def states_degree(self) -> bool:
        """Whether `upload` needs `degree`. Otherwise the round has fixed it."""
        return self._terms.declared

    @property
    def segment_count(self) -> int:
        """How many messages `upload` gives."""
        return self._round.segments(self._encoding)

    @property
    def largest_change(self) -> float:
        """For drivers: the most that the last upload changed a parameter. It must not leave."""
        return self._largest_change

    def upload(
        self, update: Any, *, degree: int | None = None, clip: bool = False, attempt: int = 0
    ) -> Iterator[bytes]:
        """Check the whole update now, and then encrypt it segment by segment.

        Pass `degree` if the round lets clients state theirs. `clip` cuts what is beyond the round's
        range in place of raising. A higher `attempt` replaces an upload that was left unfinished.
        A client whose degree is 0 has nothing to send. A private round always clips, and there a
        `degree` of 0, or an update with NaN, sends zero plus noise.
        """
        clip = flag("clip", clip)
        if self.is_left_out(degree):
            return iter(())
        checked, segments = self.prepare(update, degree, clip, attempt)
        for warning in self.limit_warnings(checked, clip, KEYWORDS):
            warnings.warn(warning, LimitWarning, stacklevel=2)
        return segments

    def is_left_out(self, degree: int | None) -> bool:
        """For drivers: whether it has nothing to send, as its degree, fixed or stated, is 0."""
        if self._terms.noise:  # to abstain would tell of its data
            return self._seat in self._settings.left_out
        return not self._degree(degree)

    def prepare(
        self, update: Any, degree: int | None, clip: bool, attempt: int = 0
    ) -> tuple[Checked, Iterator[bytes]]:
        """For drivers: `upload` unless `is_left_out`, with what it found in place of warnings."""
        degree, attempt = self._degree(degree), whole("attempt", attempt, 0, 2**32 - 1)
        encoding, compute, noise = self._encoding, self._compute, self._terms.noise
        if not degree and isinstance(encoding, PrivateEncoding):
            degree, checked = 1, encoding.blank([])
        else:
            whole("degree", degree, 1)
            checked = encoding.check(self._conformed(as_weights(update)), clip, compute.threads)
        if noise and self._ledger is not None:
            self._ledger.charge(self._announcement, noise, self.label)
        self._largest_change = checked.largest_change
        segments = self._round.upload(self._identity, encoding, checked, degree, attempt, compute)
        return checked, segments

    def slip(self, metrics: Mapping[str, float], degree: int) -> bytes:
        """For drivers: the message with metrics that `usable` has passed."""
        return self._round.slip(self._identity, metrics, degree)

    def limit_warnings(self, checked: Checked, clip: bool, spelling: Spelling) -> list[str]:
        """For drivers: what `upload` would warn of."""
        unused = limits.unused(self._settings, clip, spelling) if clip else None
        cut = limits.of_cut(self._terms, checked.cut, "the update", spelling)
        has_reference = self._encoding.reference is not None
        heavy = limits.of_norm(self._terms, checked.norm, "the update", has_reference, spelling)
        return [warning for warning in (unused, cut, heavy) if warning]

    def _conformed(self, update: Weights) -> Flat:
        flat = flat_of(update, "the update").aligned(self._labelled, "the update")
        if self._terms.noise:  # no value may cause an error, so the encoding sees to the ties
            self._labelled.require(flat.layout, "the update", "dtype")
        else:
            flat.conform(self._labelled, "the update", "dtype")
        for name, tensor in self.layout.items() if self._round.minds_kinds else ():
            if tensor.owner not in self._kinds and flat.layout[name].kind != tensor.kind:
                raise unlike(name, "the update", "kind", flat.layout[name].kind, tensor.kind)
        self._own = self._labelled.like(flat.layout)
        return flat

    def result(self, release: Iterable[Bytes]) -> Weights:
        """The round's result, from `Aggregator.release()`, if it is signed for this round.

        In protocol 1 the key holder signs it, and in protocol 2 the aggregator.
        """
        released = self._round.result(release)
        flat = Flat(released.values.layout.like(self._own), buffer=released.values.buffer)
        self._encoding.note_noise(flat, released.error_bound)
        return weights_over(flat)

    def _degree(self, degree: int | None) -> int:
        allowed = 0 if self._seat in self._settings.left_out else self._terms.degrees[self._seat]
        if isinstance(degree, Integral) and degree == 0:
            return 0
        if self._terms.noise and degree is not None:  # which stays here
            whole("degree", degree, 0, option="degree")
            return allowed
        if not self.states_degree:
            if degree not in (None, allowed):
                cause = f"this round fixes the client's degree at {allowed}"
                raise UsageError(cause, option="degree", remedies=["leave out {degree}"])
            return allowed
        if degree is None:
            cause = "this round weighs clients by their sample counts"
            raise UsageError(cause, option="degree", remedies=["pass {degree}"])
        return whole("degree, the sample count,", degree, 0, allowed, option="degree")
