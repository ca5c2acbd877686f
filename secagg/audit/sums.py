"""The audit log's second chain, which has a record for each sum, and the sums' stored results."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from secagg.audit import cohorts
from secagg.audit.chain import MISSHAPEN, START, Chain, Fault, canonical
from secagg.audit.checkpoint import signed_fields
from secagg.audit.models import recorded_digest, salted
from secagg.audit.records import RELEASED, Record, parameters_in
from secagg.errors import MessageError, SecAggError
from secagg.roles import Announcement, Proposal, Witnesses, false_result, naming, verified_result
from secagg.storage import migrations
from secagg.sums.description import Description, label_of
from secagg.weights import Weights
from secagg.wire.identity import Identity, sign

_MAGIC, _VERSION = b"SASH\1", 1


@dataclass(frozen=True)
class SumsCheckpoint:
    """The aggregator signs one with each sum's record, so that the last cannot go missing."""

    ended: int = 0
    digest: str = START

    def signed_by(self, identity: Identity) -> dict[str, Any]:
        fields = {"version": _VERSION, "ended": self.ended, "digest": self.digest}
        return fields | {"signature": sign(identity, _MAGIC + canonical(fields)).hex()}

    @classmethod
    def verified(cls, signed: Any, aggregator: bytes) -> Self:
        return signed_fields(signed, aggregator, _MAGIC, _VERSION, cls)


def description_in(record: Record) -> Description:
    return Description.from_json(record.get("sum"))


def read_sum(
    messages: Iterable[bytes],
    aggregator: bytes,
    record: Record,
    witnesses: Witnesses,
    *,
    predates_verification: bool,
) -> tuple[Proposal, Weights]:
    """Verify and return a sum's proposal and its result, which must be what its record says.

    Only a site that knows that the sum `predates_verification` takes one that has no hashes.
    """
    salt, rest = salted(messages)
    announcement = Announcement.verified(next(rest, b""), aggregator)
    proposal, description = announcement.proposal, description_in(record)
    if (proposal.label, proposal.plan) == (label_of(record["round"]), description.digest):
        what = f"the sum {description.name!r}"
        if proposal.is_current:
            with naming(what):
                result = verified_result(announcement, rest, None, witnesses)
        elif predates_verification:
            result = migrations.unhashed_result(rest, announcement)
        else:
            reason = "it is from an earlier release, and this site had no part in it"
            raise false_result(reason, what, "make it again under a new name")
        is_whole = result.layout.size == description.limbs * description.size
        if is_whole and recorded_digest(result, salt) == record.get("model"):
            return proposal, result
    cause = f"the result of the sum {description.name!r} is not the one on record"
    raise MessageError("altered", f"{cause}; ask the coordinator why")


class SumsVerdict:
    """Verifies the whole chain of sums, up to its checkpoint."""

    def __init__(
        self, files: cohorts.Files, checkpoint: SumsCheckpoint, records: list[Any]
    ) -> None:
        self.checkpoint, self._files = checkpoint, files
        self.chain = chain = Chain(records, 1, files[0].aggregator.identity, "sum")
        self.faults = chain.faults_up_to(checkpoint.ended, checkpoint.digest)
        self.is_intact = not self.faults
        self.descriptions: dict[int, Description] = {}  # of the records that can be read
        self.confirmed: list[int] = []  # by the key holders
        self._done: dict[str, int] = {}
        for number, record in chain.sound.items():
            try:
                flaw = self._flaw(record)
            except (SecAggError, *MISSHAPEN):
                flaw = "its record's evidence cannot be read"
            if flaw:
                self.faults.append(Fault(number, flaw, "sum"))

    def _flaw(self, record: Record) -> str | None:
        number, description = record["round"], description_in(record)
        if not record["signed"]:
            return "its record is unsigned"
        self.descriptions[number] = description
        if record["outcome"] != RELEASED:
            return None
        if (first := self._done.setdefault(description.name, number)) != number:
            return f"it is a second result under the name of sum {first}"
        proposed = cohorts.proposal_in(record, self._files)
        stated = label_of(number), description.digest, record["terms"]
        if (proposed.label, proposed.plan, parameters_in(proposed)) != stated:
            return "its name, shapes or parameters are not those that the key holders agreed to"
        fault = cohorts.misnamed(record, proposed, self._files)
        if not (fault := fault or cohorts.unconfirmed(record, proposed, self._files)):
            self.confirmed.append(number)
        return fault
