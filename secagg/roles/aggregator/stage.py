"""`Stage`: what the aggregator collects from the clients, which is statements or uploads."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from secagg.errors import RoundError, StorageError
from secagg.protocol.messages.announcement import STATEMENTS, Opening
from secagg.protocol.messages.framing import flags, read_flags
from secagg.protocol.modes import Mode
from secagg.protocol.schemes import Scheme
from secagg.protocol.schemes.statements import StatementScheme
from secagg.roles.aggregator.intake import Intake
from secagg.roles.aggregator.spool import Spool
from secagg.roles.journal import SealedJournal, UploadJournal


@dataclass(frozen=True, repr=False)
class Stage:
    scheme: Scheme
    intake: Intake

    @classmethod
    def of_statements(
        cls,
        scheme: Scheme,
        opening: Opening,
        spool: Spool,
        journal: UploadJournal | None,
        may_drop_out: bool,
    ) -> Self:
        """Statements are checked as uploads are ([G1]). A robust one is only one sealed word."""
        sizes, counts = [1], []
        if scheme.parameters.mode is Mode.LINEAR:
            scheme = StatementScheme(scheme, may_drop_out)
            sizes = scheme.sizes(len(opening.offers), opening.colluding)
            counts = [block.count for block in scheme.blocks]
        return cls(scheme, Intake(opening.at(STATEMENTS), sizes, counts, spool, journal))

    @classmethod
    def of_uploads(
        cls,
        scheme: Scheme,
        opening: Opening,
        spool: Spool,
        journal: UploadJournal | None,
        stated: Mapping[int, int] | None = None,
    ) -> Self:
        sizes = scheme.sizes(len(opening.offers), opening.colluding)
        counts = [block.count for block in scheme.blocks]
        return cls(scheme, Intake(opening, sizes, counts, spool, journal, stated))

    @property
    def _name(self) -> str:
        """The stored name of the senders that the stage has closed with."""
        return "open/stated" if self.intake.opening.is_for_statements else "open/closed"

    def record_close(self, journal: SealedJournal, senders: list[int]) -> None:
        opening = self.intake.opening
        journal.note(self._name, opening.round_id + flags(senders, self.scheme.parameters.clients))

    def recorded_close(self, journal: SealedJournal) -> list[int] | None:
        """Return the senders that count, if the stage had closed before a restart.

        It closes only once, because a robust round's probes are drawn for those uploads.
        """
        if (reader := journal.recall(self._name)) is None:
            return None
        if reader.take(32) != self.intake.opening.round_id:
            raise StorageError(
                "the aggregator's journal holds another round; empty it between rounds"
            )
        senders = read_flags(reader, self.scheme.parameters.clients)
        reader.end()
        if len(senders) < self.scheme.parameters.quorum:
            raise reader.malformed("it has too few senders")
        if missing := set(senders) - set(self.intake.complete()):
            what = "statement" if self.intake.opening.is_for_statements else "upload"
            raise RoundError(
                f"the round closed with client {min(missing)}'s {what}, which is not here",
                remedies=["replay every journaled segment first", "start a new round"],
            )
        return senders

    def has_closed(self, journal: SealedJournal) -> bool:
        return journal.recall(self._name) is not None
