"""What a key holder's own user has agreed to, against which it checks each proposal (spec §3)."""

from collections.abc import Iterable
from dataclasses import dataclass

from secagg._util.binary import Bytes
from secagg._util.checks import flag
from secagg.errors import MessageError
from secagg.protocol import agreement
from secagg.protocol.cohort import default_min_clients
from secagg.protocol.committee import Committee
from secagg.protocol.messages.proposal import Proposal, topic_of_sums
from secagg.wire.identity import public_identities, public_identity


@dataclass(frozen=True, kw_only=True)
class HolderConfiguration:
    aggregator: bytes
    roster: Iterable[bytes]  # every client that a round may have
    committee: Committee
    min_clients: int | None = None  # by default, what each round's roster and rule call for
    allow_dominance: bool = False
    may_reveal: Iterable[bytes] = ()
    may_reveal_sums: Iterable[bytes] = ()  # as `may_reveal`, but only in sums of statistics

    def __post_init__(self) -> None:
        public_identity("aggregator", self.aggregator)
        flag("allow_dominance", self.allow_dominance)
        object.__setattr__(self, "roster", public_identities(self.roster))
        object.__setattr__(self, "may_reveal", public_identities(self.may_reveal, "may_reveal"))

    def check(self, holder: bytes, signed: Bytes) -> Proposal:
        """Return the proposal in this message, or raise unless `holder` should serve it."""
        proposal = Proposal.verified(signed, self.aggregator)
        parameters, least = proposal.parameters, self.min_clients
        proposal.require_safeguards()
        if holder not in proposal.committee.members:  # [P10]
            raise MessageError("stranger", "the proposal is for other key holders")
        agreement.require_committee(proposal, self.committee)
        agreement.require_known(proposal, self.roster)
        if least is None:
            least = default_min_clients(
                self.committee,
                proposal.roster,
                needs_all=parameters.summed and not parameters.noise,
                has_buckets=parameters.reducer.name != "single",
            )
        agreement.require_min_clients(proposal, least)
        agreement.require_safeguards(proposal, self.allow_dominance)
        waived = {*self.may_reveal}
        if proposal.topic == topic_of_sums(self.aggregator):  # no client sends an update to that
            waived.update(self.may_reveal_sums)
        agreement.require_may_reveal(proposal, waived)
        return proposal
