"""The audit log's second chain, which has a record for each sum, and the sums' stored results."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from secagg.audit.chain import START, canonical
from secagg.audit.checkpoint import signed_fields
from secagg.audit.models import recorded_digest, salted
from secagg.audit.records import Record
from secagg.errors import MessageError
from secagg.roles import Announcement, Proposal, Release
from secagg.sums.description import Description, label_of
from secagg.weights import Weights
from secagg.weights.weights import weights_over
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
    messages: Iterable[bytes], aggregator: bytes, record: Record
) -> tuple[Proposal, Weights]:
    """Return a sum's proposal and its result, if they are what its verified record says."""
    salt, rest = salted(messages)
    announcement = Announcement.verified(next(rest, b""), aggregator)
    proposal, description = announcement.proposal, description_in(record)
    if (proposal.label, proposal.plan) == (label_of(record["round"]), description.digest):
        result = weights_over(Release.verified(rest, announcement).values)
        is_whole = result.layout.size == description.limbs * description.size
        if is_whole and recorded_digest(result, salt) == record.get("model"):
            return proposal, result
    cause = f"the result of the sum {description.name!r} is not the one on record"
    raise MessageError("altered", f"{cause}; ask the coordinator why")
