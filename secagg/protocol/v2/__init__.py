"""Protocol 2: a key for each upload, shared among a committee. protocols/spec-2.md specifies it."""

from secagg._util.binary import Bytes
from secagg.ckks.symmetric import require_engine
from secagg.protocol.committee import Committee
from secagg.protocol.interface import AggregatorSide, Announced, Opener, Parties, Proposed, Protocol
from secagg.protocol.job import Job
from secagg.protocol.settings import Settings
from secagg.protocol.terms import Terms
from secagg.protocol.v2 import weighing
from secagg.protocol.v2.aggregator import Aggregating
from secagg.protocol.v2.client import Joining
from secagg.protocol.v2.framing import ENVELOPE, UPLOAD_OVERHEAD
from secagg.protocol.v2.key_holder import Invited
from secagg.protocol.v2.opening import MOST_CLIENTS, Proposal
from secagg.protocol.v2.schemes import scheme_of
from secagg.protocol.v2.sizes import plain_format
from secagg.wire.envelope import Subject


class Protocol2(Protocol):
    envelope = ENVELOPE
    most_clients = MOST_CLIENTS
    applied = staticmethod(weighing.applied)

    def require_terms(self, settings: Settings, terms: Terms) -> None:
        require_engine(settings.engine)
        plain_format(terms)

    def segment_bytes(self, job: Job) -> list[int]:
        holders, colluding = job.settings.key_holders or 1, job.settings.colluding or 0
        sizes = scheme_of(job.terms, job.encoding).sizes(holders, colluding)
        return [8 * size + UPLOAD_OVERHEAD for size in sizes]

    def expected_error(self, job: Job, degree: int) -> float:
        return scheme_of(job.terms, job.encoding).expected_error(degree)

    def parties(self, message: Bytes) -> Parties:
        parsed = ENVELOPE.parse(message, Subject.PROPOSAL, Subject.ANNOUNCEMENT)
        proposal = Proposal.read(parsed.reader(), parsed.sender)  # both begin with it
        return Parties(parsed.sender, proposal.committee, proposal.outline.roster)

    def propose(self, opener: Opener) -> AggregatorSide:
        return Aggregating(opener)

    def proposed(
        self, proposal: Bytes, own: bytes, committee: Committee, aggregator: bytes
    ) -> Proposed:
        return Invited(proposal, own, committee, aggregator)

    def announced(
        self, announcement: Bytes, committee: Committee, aggregator: bytes | None
    ) -> Announced:
        return Joining(announcement, committee, aggregator)
