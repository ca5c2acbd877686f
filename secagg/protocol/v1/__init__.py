"""Protocol 1: one key a round, at one key holder. protocols/spec.md specifies it, and is frozen."""

import struct

from secagg._util.binary import Bytes
from secagg.protocol.committee import Committee
from secagg.protocol.interface import AggregatorSide, Announced, Opener, Proposed, Protocol
from secagg.protocol.job import Job
from secagg.protocol.v1.aggregator import Aggregating
from secagg.protocol.v1.client import Joining
from secagg.protocol.v1.key_holder import Invited
from secagg.protocol.v1.messages import ENVELOPE, MOST_CLIENTS, UPLOAD_FIELDS, Announcement
from secagg.protocol.v1.schemes import scheme_of
from secagg.wire.envelope import OVERHEAD


class Protocol1(Protocol):
    envelope = ENVELOPE
    most_clients = MOST_CLIENTS

    def upload_bytes(self, job: Job) -> int:
        framing = OVERHEAD + struct.calcsize("<" + UPLOAD_FIELDS)
        words = job.encoding.ciphertexts * scheme_of(job.terms, job.encoding).words
        return 8 * words + framing * len(job.encoding.blocks)

    def expected_error(self, job: Job) -> float:
        return scheme_of(job.terms, job.encoding).expected_error()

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
