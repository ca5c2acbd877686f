"""Protocol 2: a key for each upload, shared among a committee. protocols/spec-2.md specifies it."""

from secagg._util.binary import Bytes
from secagg.ckks.symmetric import require_engine
from secagg.protocol.committee import Committee
from secagg.protocol.interface import AggregatorSide, Announced, Opener, Proposed, Protocol
from secagg.protocol.job import Job
from secagg.protocol.settings import Settings
from secagg.protocol.terms import Terms
from secagg.protocol.v2 import weighing
from secagg.protocol.v2.aggregator import Aggregating
from secagg.protocol.v2.client import Joining
from secagg.protocol.v2.framing import ENVELOPE, UPLOAD_OVERHEAD
from secagg.protocol.v2.key_holder import Invited
from secagg.protocol.v2.opening import MOST_CLIENTS
from secagg.protocol.v2.schemes import scheme_of
from secagg.protocol.v2.sizes import plain_format


class Protocol2(Protocol):
    envelope = ENVELOPE
    most_clients = MOST_CLIENTS
    applied = staticmethod(weighing.applied)

    def require_terms(self, settings: Settings, terms: Terms) -> None:
        require_engine(settings.engine)
        plain_format(terms)

    def upload_bytes(self, job: Job) -> int:
        holders, colluding = job.settings.key_holders or 1, job.settings.colluding or 0
        sizes = scheme_of(job.terms, job.encoding).sizes(holders, colluding)
        return 8 * sum(sizes) + UPLOAD_OVERHEAD * len(sizes)

    def expected_error(self, job: Job) -> float:
        return scheme_of(job.terms, job.encoding).expected_error()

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
