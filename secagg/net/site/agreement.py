"""A site's check of an announced round against its own copy of the federation file."""

from collections.abc import Callable
from contextlib import suppress

from secagg.errors import MessageError, UsageError
from secagg.federation.file import Federation
from secagg.federation.label import Label
from secagg.federation.watched import Watched
from secagg.net.site.consent import Consent
from secagg.roles import Announcement, Proposal, agreement, model_digest
from secagg.weights import Weights

GET_THE_FILE = "get the consortium's current file with `secagg accept`"
_REMEDY = (
    f"{GET_THE_FILE}. If you have it, the round is under an earlier version: wait for the next "
    "round, and see whether `secagg status` shows a change that waits"
)


class DisagreementError(MessageError):
    """The round does not match this site's file. A later round, or a newer file, may match."""


class FileVersions:
    """The versions of its federation file under which a site may join a round.

    An earlier version holds while a change that the site has accepted waits for the others. A round
    can have opened before an edit, so a replaced version also holds for one more announcement.
    """

    def __init__(
        self,
        file: Watched,
        consent: Consent | None = None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_change` is called whenever the federation file turns out to have changed."""
        self._file, self.consent, self._on_change = file, consent, on_change
        self.latest = file.latest
        self._replaced: list[tuple[int | None, Federation]] = []  # each with the round then open
        self._matched: dict[bytes, Federation] = {}  # for the last announcement only

    def refresh(self, open_round: int | None) -> None:
        if (latest := self._file.read()) is not self.latest:
            kept = [*self._replaced, (open_round, self.latest)]
            self._replaced = [entry for entry in kept if entry[0] == open_round]
            self.latest = latest
            self._on_change()

    def versions(self) -> list[Federation]:
        """Return the versions under which the site takes part now, with the one in effect first."""
        held = self.consent.versions(self.latest) if self.consent else [self.latest]
        return [version for version in held if not is_less_private(version, self.latest)]

    def holds_keys(self, party: bytes) -> bool:
        held = self.consent.versions(self.latest) if self.consent else [self.latest]
        return any(party in version.committee.members for version in held)

    def note_match(self, version: Federation) -> None:
        """Note that a round or a sum matches this one of `versions`, and none before it."""
        if self.consent:
            self.consent.note_match(version, self.latest)

    def matching(
        self, signed: bytes, number: int, model: Weights, stored: bytes | None, is_evaluation: bool
    ) -> tuple[Announcement, Federation]:
        """Verify an announcement, and return it with the version of the file that it matches.

        `stored` is the version under which an earlier process accepted this same announcement.
        """
        agreed = None
        with suppress(UsageError):  # an earlier release may have stored one that is refused today
            agreed = Federation.parse(stored, self.latest.folder) if stored else None
        versions = [
            *self.versions(),
            self._matched.get(signed),
            agreed,
            self.consent.replaced(number) if self.consent else None,
            *(federation for held, federation in self._replaced if held == number),
        ]
        errors = []
        for federation in (v for v in versions if v and not is_less_private(v, self.latest)):
            try:
                announcement = Announcement.verified(signed, federation.aggregator.identity)
                _require_match(federation, announcement, number, model, is_evaluation)
            except MessageError as error:
                if error.code not in ("policy", "stranger", "version"):
                    raise
                errors.append(error)
            else:
                self._replaced, self._matched = [], {signed: federation}
                self.note_match(federation)
                if self.consent and federation is self.latest:
                    self.consent.forget_replaced()
                return announcement, federation
        first = errors[0]
        raise DisagreementError(first.code, first.cause, option=first.option, remedies=[_REMEDY])


def is_less_private(earlier: Federation, latest: Federation) -> bool:
    """Return whether a round under `earlier` would void the ε that `latest` promises.

    A lower noise multiplier does not, because the ledger charges more for it.
    """
    theirs, ours = earlier.configuration.privacy, latest.configuration.privacy
    return ours is not None and (not theirs or theirs.colluding_clients < ours.colluding_clients)


def other_parties(proposal: Proposal, federation: Federation, file: str) -> str | None:
    """Name a site or key holder in which a round differs from the federation, if there is one.

    A proposal has no names, so a party that the `file` lacks altogether is shown by its identity.
    """
    for role, theirs, ours in (
        ("site", proposal.roster, federation.roster),
        ("key holder", proposal.committee.members, federation.committee.members),
    ):
        added, missing = sorted({*theirs} - {*ours}), sorted({*ours} - {*theirs})
        if missing:
            name = federation.name_of(missing[0])
            if added and len(theirs) == len(ours):
                return f"the round has another identity in place of the {role} {name!r} of {file}"
            return f"the round lacks the {role} {name!r}, which {file} has"
        if added:
            name = federation.name_of(added[0]) or f"{added[0].hex()[:8]}..."
            return f"the round has the {role} {name!r}, which {file} lacks"
    return None


def _require_match(
    federation: Federation,
    announced: Announcement,
    number: int,
    model: Weights,
    is_evaluation: bool,
) -> None:
    proposal, theirs = announced.proposal, announced.parameters
    file = f"your {federation.path.name if federation.path else 'federation file'}"
    agreement.require_safeguards(proposal, federation.configuration.allow_dominance)
    if cause := other_parties(proposal, federation, file):
        raise MessageError("policy", cause, option="roster")
    agreement.require_committee(proposal, federation.committee)
    label = Label.parse(proposal.label).require_round(number)
    if proposal.reference != model_digest(model):
        raise MessageError("altered", "the model is not the one that the round has announced")
    if label != (expected := federation.label(number, is_evaluation=is_evaluation)):
        own = expected.method if federation.optimiser else federation.rule
        cause = f"the round runs the rule {label.method!r}, and this federation file says {own!r}"
        raise MessageError("policy", cause, option="rule")
    if proposal.roster != federation.roster:
        cause = f"the round lists the sites in another order than {file}"
        raise MessageError("policy", cause, option="roster")
    if theirs != (ours := federation.parameters(model.layout)):
        # These checks name the difference, if they can.
        agreement.require_noise(theirs, ours.noise)
        agreement.require_min_clients(proposal, ours.min_clients)
        if theirs.layout == ours.layout:
            agreement.require_parameters(theirs, federation.configuration)
        raise MessageError("policy", f"the round's min_clients or kinds differ from {file}'s")
