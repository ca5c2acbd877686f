"""The aggregator's records and kept models, as a caller gets and checks them."""

from collections.abc import Sequence
from itertools import count, takewhile
from typing import Any

from secagg.audit import bundle
from secagg.audit.chain import Chain, Fault, sections_for
from secagg.audit.checkpoint import Checkpoint
from secagg.audit.records import Record
from secagg.audit.seen import SeenRecords
from secagg.audit.verdict import Verdict
from secagg.errors import MessageError, RoundError
from secagg.federation.file import Federation
from secagg.net.http.link import Link


class Trail:
    def __init__(self, link: Link, aggregator: bytes, seen: SeenRecords) -> None:
        self._link, self._aggregator, self.seen = link, aggregator, seen

    def _pages(self, first: int) -> list[Any]:
        records: list[Any] = []
        while page := self._link.json(f"/v1/records/{first + len(records)}"):
            records += page
        return records

    def look(self, first: int) -> tuple[list[Record], list[Fault]]:
        """The sound records from `first` on, and the faults since this party last looked."""
        first, known = max(first, 1), self.seen.recall()
        records = self._pages(start := min(first, known or first))
        if not known and all(isinstance(each, dict) and "seal" not in each for each in records):
            return [{"signed": False, "metrics": {}} | r for r in records], []  # an earlier release
        chain = Chain(records, start, self._aggregator)
        if chain.ends_unsigned:  # so only the head, or a record since, vouches for it
            head = self.head()
            chain = Chain(self._pages(start), start, self._aggregator)
            if chain.ends_unsigned and head.digest != chain.digests[chain.last]:
                return [], [Fault(chain.last, "its record is unsigned, and not the head's")]
        if not (faults := sorted([*chain.faults, *self.seen.faults(chain)])):
            self.seen.keep(chain)
        return [record for number, record in chain.sound.items() if number >= first], faults

    def records(self, first: int) -> list[Record]:
        records, faults = self.look(first)
        if faults:
            raise MessageError("rewritten", self.told(faults[0]))
        return records

    def told(self, fault: Fault) -> str:
        return f"the federation's history has been rewritten at {fault}. {self.seen.remedy}"

    def signed_head(self) -> Any:
        try:
            return self._link.json("/v1/head")
        except MessageError as error:
            if error.code != "http":
                raise
            cause = f"{error.cause}. An aggregator of an earlier release has no trail; upgrade it"
            raise MessageError("http", cause) from None

    def head(self) -> Checkpoint:
        return Checkpoint.verified(self.signed_head(), self._aggregator)

    def messages(self, model: int) -> list[bytes]:
        parts = (self._link.call("GET", f"/v1/models/{model}/{part}") for part in count())
        return list(takewhile(len, parts))

    def verdict(
        self,
        files: Sequence[Federation],
        reader: bytes,
        *,
        with_models: bool,
        export: bundle.Writer | None = None,
    ) -> Verdict:
        """Rounds may go on meanwhile. A model that they make the aggregator drop is not checked."""
        self.seen.recall()
        sections = sections_for(files[0], reader)
        head = Checkpoint.verified(signed := self.signed_head(), self._aggregator)
        records = self._pages(1)[: head.ended]
        records += [None] * (head.ended - len(records))
        verdict, later, gone = Verdict.of(files, head, records, sections), None, []
        if with_models:
            for number in sorted(head.kept):
                try:
                    messages = self.messages(number)
                except RoundError:
                    gone.append(number)
                    continue
                verdict.check_model(number, messages)
                if export:
                    export.model(number, messages)
            kept = Checkpoint.verified(later := self.signed_head(), self._aggregator).kept
            for number in filter(kept.__contains__, gone):
                verdict.check_model(number, None)
        verdict.faults += (differences := self.seen.faults(verdict.chain))
        if verdict.is_intact and not differences:
            self.seen.keep(verdict.chain)
        if export:
            export.audit_log(signed, records, sections, later)
        return verdict
