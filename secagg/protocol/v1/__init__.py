"""Protocol 1: one key a round, at one key holder. protocols/spec.md specifies it, and is frozen."""

import struct

from secagg._util.binary import Bytes
from secagg.protocol.committee import Committee
from secagg.protocol.interface import AggregatorSide, Announced, Opener, Parties, Proposed, Protocol
from secagg.protocol.job import Job
from secagg.protocol.v1.aggregator import Aggregating
from secagg.protocol.v1.client import Joining
from secagg.protocol.v1.key_holder import Invited
from secagg.protocol.v1.messages import (
    ENVELOPE,
    MOST_CLIENTS,
    UPLOAD_FIELDS,
    Announcement,
    Proposal,
)
from secagg.protocol.v1.schemes import scheme_of
from secagg.wire.envelope import OVERHEAD, Subject


class Protocol1(Protocol):
    envelope = ENVELOPE
    most_clients = MOST_CLIENTS

    def segment_bytes(self, job: Job) -> list[int]:
        framing = OVERHEAD + struct.calcsize("<" + UPLOAD_FIELDS)
        words = scheme_of(job.terms, job.encoding).words
        return [8 * words * block.count + framing for block in job.encoding.blocks]

    def expected_error(self, job: Job, degree: int) -> float:
        return scheme_of(job.terms, job.encoding).expected_error(degree)

    def parties(self, message: Bytes) -> Parties:
        parsed = ENVELOPE.parse(message, Subject.PROPOSAL, Subject.ANNOUNCEMENT)
        if parsed.subject is Subject.ANNOUNCEMENT:
            message = parsed.reader().blob()
        proposal = Proposal.verified(message, None)
        charter = proposal.charter
        return Parties(charter.aggregator, Committee((proposal.key_holder,)), charter.roster)

    def propose(self, opener: Opener) -> AggregatorSide:
        return Aggregating(opener)

    def proposed(
        self, proposal: Bytes, own: bytes, committee: Committee, aggregator: bytes
    ) -> Proposed:
        return Invited(proposal, own, aggregator)

    def announced(
        self, announcement: Bytes, committee: Committee, aggregator: bytes | None
    ) -> Announced:
        [key_holder] = committee.members
        return Joining(Announcement.verified(announcement, key_holder, aggregator))
