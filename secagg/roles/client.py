"""`Client`: a site's side of one round."""

from collections.abc import Iterable, Iterator
from typing import Any

from secagg._util.binary import Bytes
from secagg._util.checks import whole
from secagg.errors import MessageError, UsageError
from secagg.protocol.interface import Announced
from secagg.protocol.settings import Compute, Settings
from secagg.protocol.versions import protocol_of
from secagg.weights.layout import Layout
from secagg.weights.weights import Weights, conformed, weights_over
from secagg.wire.envelope import Subject
from secagg.wire.identity import Identity, own_identity, public_identity


def read_announcement(data: Bytes, key_holder: bytes, aggregator: bytes | None) -> Announced:
    """Verify an announcement of any protocol. A reader of results need not be on the roster."""
    key_holder = public_identity("key_holder", key_holder)
    if aggregator is not None:
        public_identity("aggregator", aggregator)
    return protocol_of(data, Subject.ANNOUNCEMENT).announced(data, key_holder, aggregator)


class Client:
    """Check a round's announcement, encrypt an update for it, and check its result.

    The announcement must be signed by `key_holder`, proposed by `aggregator` if that is given, and
    promise a cohort of `min_clients` or more. `reference` and `plan` must be the round's.
    """

    def __init__(
        self,
        identity: Identity,
        announcement: Bytes,
        *,
        key_holder: bytes,
        aggregator: bytes | None = None,
        reference: Any = None,
        plan: bytes | None = None,
        min_clients: int = Settings.min_clients,
        engine: str = Settings.engine,
        threads: int | None = None,
    ) -> None:
        self._identity = own_identity(identity)
        self._compute = Compute(engine, threads)
        self._round = read_announcement(announcement, key_holder, aggregator)
        charter = self._round.charter
        if identity.public not in charter.members:
            cause = f"{identity!r} is not on this round's roster"
            raise MessageError("stranger", cause, party=identity.public)
        charter.require_min_clients(min_clients)
        charter.require_plan(plan)
        self._terms = charter.terms
        self._seat = charter.members[identity.public]
        self._encoding = charter.encoding(reference)
        self._largest_change = 0.0

    @property
    def layout(self) -> Layout:
        """What an update must look like."""
        return self._terms.layout

    @property
    def label(self) -> bytes:
        """Whatever the aggregator bound to the round, such as its number."""
        return self._round.charter.label

    @property
    def states_degree(self) -> bool:
        """Whether `upload` needs `degree`. Otherwise the round has fixed it."""
        return self._terms.declared

    @property
    def segment_count(self) -> int:
        """How many messages `upload` gives."""
        return len(self._encoding.blocks)

    @property
    def largest_change(self) -> float:
        """For drivers: the most that the last upload changed a parameter. It must not leave."""
        return self._largest_change

    def upload(
        self, update: Any, *, degree: int | None = None, clip: bool = False, attempt: int = 0
    ) -> Iterator[bytes]:
        """Check the whole update now, and then encrypt it segment by segment.

        Pass `degree` if the round lets clients state theirs. `clip` cuts what is beyond the round's
        range in place of raising. A higher `attempt` replaces an upload that was left unfinished.
        """
        degree, attempt = self._degree(degree), whole("attempt", attempt, 0, 2**32 - 1)
        flat = conformed(update, self.layout, "the update", "dtype")
        encoding, compute = self._encoding, self._compute
        checked = encoding.check(flat, clip, compute.threads)
        self._largest_change = checked.largest_change
        return self._round.upload(self._identity, encoding, checked, degree, attempt, compute)

    def result(self, release: Iterable[Bytes]) -> Weights:
        """The round's result, from `Aggregator.release()`, if the key holder signed it."""
        return weights_over(self._round.result(release))

    def _degree(self, degree: int | None) -> int:
        allowed = self._terms.degrees[self._seat]
        if not self.states_degree:
            if degree not in (None, allowed):
                cause = f"this round fixes the client's degree at {allowed}"
                raise UsageError(cause, option="degree", remedies=["leave out {degree}"])
            return allowed
        if degree is None:
            cause = "this round weighs clients by their sample counts"
            raise UsageError(cause, option="degree", remedies=["pass {degree}"])
        return whole("degree, the sample count,", degree, 1, allowed, option="degree")
