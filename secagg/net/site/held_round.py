"""The one round of a series for which a key holder has a key, and what its store has of it."""

from contextlib import suppress
from hashlib import sha256

from secagg._util.logs import log
from secagg.errors import MessageError, RoundError, StorageError
from secagg.federation.file import Federation
from secagg.federation.watched import Watched
from secagg.net.http.status import TaskKind
from secagg.net.site.agreement import GET_THE_FILE, other_parties
from secagg.net.site.consent import Consent
from secagg.roles import (
    LIFETIME,
    STATE,
    HolderConfiguration,
    KeyHolderRole,
    Phase,
    Proposal,
    SumMemory,
)
from secagg.storage.journals import CheckedJournal, DamagedError
from secagg.storage.store import Store
from secagg.wire.identity import Identity

_DEADLINES = 7  # in a round at most: two for the statements, one for the uploads, four exchanges
_PINS = "metrics"  # what the role's journal has besides its state


class HeldRound:
    """Its worker guards it with a lock. In the store, its items' names begin with `prefix`."""

    def __init__(
        self,
        prefix: str,
        file: Watched,
        consent: Consent,
        identity: Identity,
        memory: SumMemory,
        threads: int | None,
    ) -> None:
        self._prefix, self._file, self._consent, self._identity = prefix, file, consent, identity
        self._memory, self._threads = memory, threads
        self.role: KeyHolderRole | None = None

    def resume(self, store: Store) -> None:
        """Take up the stored round. If its state is damaged, delete the key and go on.

        Without the key, no share of that round opens here, so no pin is needed either.
        """
        journal, self.role = CheckedJournal(store, self._prefix), None
        store.get(self._prefix + STATE)  # a disk may recover, so that must raise from here
        try:
            journal.read(_PINS)
            self.role = KeyHolderRole.resume(self._identity, journal, self._memory, self._threads)
        except (DamagedError, MessageError, StorageError) as error:
            log.warning("the key holder gives up its round, and serves the next: %s", error.cause)
            with store.transaction():
                store.delete(self._prefix + STATE)
                store.delete(self._prefix + _PINS)

    def expire(self) -> None:
        if self.role is not None and self.role.phase is Phase.FAILED:
            self.role = None

    def retire(self, proposal: str | None) -> None:
        """Delete the round's key, unless it is for the proposal with this digest."""
        if self.role is not None and sha256(self.role.proposal).hexdigest() != proposal:
            self.role.abort()
            self.role = None

    def answer(
        self, request: list[bytes], kind: TaskKind, store: Store
    ) -> tuple[list[bytes], bytes | None]:
        """Return the answer, and the cohort attestation if the request is for the sum."""
        role = self.role
        if kind == "offer":
            proposal = b"".join(request)
            if role is None or role.proposal != proposal or role.phase is not Phase.OPEN:
                self.role = role = self._accept(proposal, CheckedJournal(store, self._prefix))
            return [role.offer], None
        if role is None:
            raise RoundError(
                "the key holder has lost its key for this round, and can serve the next"
            )
        if kind == "metrics":
            return list(role.answer_metrics(request)), None
        return list(role.answer(request)), role.attest(request)

    def _accept(self, proposal: bytes, journal: CheckedJournal) -> KeyHolderRole:
        """Check a proposal against the file, and draw a key that overwrites the last round's."""
        *earlier, own = self._consent.versions(self._file.read())
        for federation in earlier:
            with suppress(MessageError):
                return self._accept_under(federation, proposal, journal)
        role = self._accept_under(own, proposal, journal)
        self._consent.note_match(own, own)
        return role

    def _accept_under(
        self, federation: Federation, proposal: bytes, journal: CheckedJournal
    ) -> KeyHolderRole:
        configuration = federation.configuration
        try:
            return KeyHolderRole.accept(
                self._identity,
                proposal,
                HolderConfiguration(
                    aggregator=federation.aggregator.identity,
                    roster=federation.roster,
                    committee=federation.committee,
                    min_clients=configuration.min_clients,
                    allow_dominance=configuration.allow_dominance,
                    may_reveal=configuration.may_reveal,
                    may_reveal_sums=federation.may_reveal_sums,
                ),
                self._memory,
                lifetime=LIFETIME + _DEADLINES * federation.deadline,
                threads=self._threads,
                journal=journal,
            )
        except MessageError as error:
            if error.option not in ("key_holders", "roster"):
                raise
            proposed = Proposal.verified(proposal, federation.aggregator.identity)
            cause = other_parties(proposed, federation, "this key holder's federation file")
            raise MessageError(error.code, f"{cause}; {GET_THE_FILE}") from None
