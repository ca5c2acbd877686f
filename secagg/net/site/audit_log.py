"""The aggregator's audit log, as another party fetches and verifies it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from secagg.audit import bundle
from secagg.audit.chain import Chain, Fault, sections_for
from secagg.audit.checkpoint import Checkpoint
from secagg.audit.membership import Membership
from secagg.audit.records import Record
from secagg.audit.seen import SeenRecords
from secagg.audit.sums import SumsCheckpoint, SumsVerdict
from secagg.audit.verdict import Verdict
from secagg.errors import MessageError, RoundError
from secagg.federation.file import Federation
from secagg.net.site.routes import AggregatorRoutes
from secagg.storage.journals import JoinedRound


class AuditLog:
    def __init__(
        self, routes: AggregatorRoutes, aggregator: bytes, seen: SeenRecords, folder: Path | None
    ) -> None:
        self._routes, self._aggregator, self.seen, self._folder = routes, aggregator, seen, folder
        self.sums = SumsLog(routes, aggregator, SeenRecords(folder and folder / "sums"))

    def inspect(self, first: int) -> tuple[list[Record], list[Fault]]:
        """Return the sound records from `first` on, and any faults since this party last looked."""
        first, known = max(first, 1), self.seen.recall()
        start = min(first, known or first)
        chain = Chain(self._routes.records(start), start, self._aggregator)
        if chain.ends_unsigned:  # only the checkpoint, or a later record, can vouch for that one
            checkpoint = self.checkpoint()
            chain = Chain(self._routes.records(start), start, self._aggregator)
            if chain.ends_unsigned and checkpoint.digest != chain.digests[chain.last]:
                return [], [Fault(chain.last, "its record is unsigned, and not the checkpoint's")]
        if not (faults := sorted([*chain.faults, *self.seen.faults(chain)])):
            self.seen.keep(chain)
        return [record for number, record in chain.sound.items() if number >= first], faults

    def records(self, first: int) -> list[Record]:
        """Return the records from `first` on, or raise if the log has a fault."""
        records, faults = self.inspect(first)
        if faults:
            raise MessageError("rewritten", self.explained(faults[0]))
        return records

    def explained(self, fault: Fault) -> str:
        return _explained(fault, self.seen)

    def checkpoint(self) -> Checkpoint:
        return Checkpoint.verified(self._routes.checkpoint(), self._aggregator)

    def verdict(
        self,
        files: Sequence[Federation],
        reader: bytes,
        *,
        with_models: bool,
        export: bundle.Writer | None = None,
    ) -> Verdict:
        """Verify the whole log. A model that the aggregator drops meanwhile is not checked."""
        self.seen.recall()
        sections = sections_for(files[0], reader)
        checkpoint = Checkpoint.verified(signed := self._routes.checkpoint(), self._aggregator)
        records = _padded(self._routes.records(1), checkpoint.ended)
        sums = self.sums.verdict(files, export)
        verdict, later, gone = Verdict(files, checkpoint, records, sections, sums), None, []
        for number in verdict.endorsed.sites:
            verdict.endorsed.add(endorsements := self._routes.endorsements(number))
            if export:
                export.endorsements(number, endorsements)
        site = None if reader == self._aggregator else files[0].site_of(reader)
        membership, since = Membership(verdict.chain.sound.values()), 0
        if with_models:
            since = membership.first_model(site, checkpoint.model) if site else 0
            for number in sorted(n for n in checkpoint.kept if n >= since):
                messages = self._routes.model(number)
                try:
                    verdict.check_model(
                        number, export.model(number, messages) if export else messages
                    )
                except RoundError:
                    gone.append(number)
            now = Checkpoint.verified(later := self._routes.checkpoint(), self._aggregator)
            if site:  # a round that opened before the site joined may have ended meanwhile
                since = membership.first_model(site, now.model)
            for number in (n for n in gone if n in now.kept and n >= since):
                verdict.check_model(number, ())
        for number in verdict.unconfirmed:  # sites note only the rounds that key holders attest
            if self._folder and JoinedRound(self._folder, number).path.exists():
                text = "this site joined it, so its key holders' attestations have been left out"
                verdict.faults.append(Fault(number, text))
        verdict.faults += (differences := self.seen.faults(verdict.chain))
        if verdict.is_intact and not differences:
            self.seen.keep(verdict.chain)
        if export:
            export.audit_log(signed, records, sections, later, since)
        return verdict


class SumsLog:
    """The audit log's chain of sums."""

    def __init__(self, routes: AggregatorRoutes, aggregator: bytes, seen: SeenRecords) -> None:
        self._routes, self._aggregator, self.seen = routes, aggregator, seen

    def record(self, number: int) -> Record:
        """Return one sum's record. Raise unless the log continues what this party has seen."""
        known = self.seen.recall()
        first = max(min(number, known or number), 1)
        chain = Chain(self._routes.sum_records(first, number), first, self._aggregator, "sum")
        faults = [*chain.faults, *(f for f in self.seen.faults(chain) if f.round <= number)]
        if not faults and not (number in chain.sound and chain.sound[number]["signed"]):
            faults = [Fault(number, "its record is withheld, or unsigned", "sum")]
        if faults:
            raise MessageError("rewritten", _explained(min(faults), self.seen))
        self.seen.keep(chain)
        return chain.sound[number]

    def verdict(
        self, files: Sequence[Federation], export: bundle.Writer | None = None
    ) -> SumsVerdict:
        self.seen.recall()
        signed = self._routes.sums_checkpoint()
        checkpoint = SumsCheckpoint.verified(signed, self._aggregator)
        records = _padded(self._routes.sum_records(1, checkpoint.ended), checkpoint.ended)
        verdict = SumsVerdict(files, checkpoint, records)
        verdict.faults += (differences := self.seen.faults(verdict.chain))
        if verdict.is_intact and not differences:
            self.seen.keep(verdict.chain)
        if export:
            export.sums(signed, records)
        return verdict


def _padded(records: list[Any], ended: int) -> list[Any]:
    """Return the records up to a checkpoint, with None for each that is missing at the end."""
    if ended - len(records) > bundle.MOST_MISSING:
        cause = f"the aggregator states {ended:,} records and has {len(records):,}"
        raise MessageError("too-large", f"{cause}; ask the coordinator why")
    return records[:ended] + [None] * (ended - len(records))


def _explained(fault: Fault, seen: SeenRecords) -> str:
    return f"the federation's history has been rewritten at {fault}. {seen.remedy}"
