"""The rule on repeats for sums that need every site, which can be applied before any upload.

Any two sums may overlap, as two tables do that both count the rows. So the rule covers all sums of
a federation, whatever their names and values. The key holders apply it too, but they change with
the sites. Two rosters that differ by one or two have a site in common, which refuses the second.
"""

from collections.abc import Iterable, Set

from secagg.errors import RoundError
from secagg.protocol import agreement
from secagg.protocol.messages.proposal import Proposal, topic_of_sums
from secagg.protocol.repeats import LINEAR, RepeatRule, ServedSum
from secagg.roles.memory import SumMemory


def sum_over(roster: Iterable[bytes]) -> ServedSum:
    return ServedSum.of(LINEAR, dict.fromkeys(roster, 1))


def exposed_sites(proposal: Proposal, earlier: Set[ServedSum]) -> set[bytes]:
    """Return the sites that a sum over the whole roster would expose, with or without a waiver."""
    rule = RepeatRule(proposal.parameters.min_clients, False, frozenset())
    return rule.all_exposed(earlier, {sum_over(proposal.roster)})


def require_hidden_sites(proposal: Proposal, earlier: Set[ServedSum]) -> None:
    if exposed := exposed_sites(proposal, earlier) - proposal.require_safeguards().may_reveal:
        # A site that has left has no name in the file, so its waiver needs all its digits.
        at_risk = sorted(site.hex()[: 8 if site in proposal.indices else 64] for site in exposed)
        raise RoundError(
            "an earlier sum had other sites, so the difference between two sums could reveal the "
            f"totals of {', '.join(at_risk)}; nothing is sent",
            option="may_reveal_sums",
            remedies=[
                "if the sites accept that, have the coordinator list each of those in "
                "may_reveal_sums = [...] under [round] in the federation file, and then have every "
                "party run `secagg accept`"
            ],
        )


class Rosters:
    """A site's memory of the rosters of the sums that it has joined."""

    def __init__(self, memory: SumMemory) -> None:
        self._memory = memory

    def enter(self, proposal: Proposal, may_reveal: Iterable[bytes]) -> None:
        """Record a sum's roster durably, or raise. Only the site's own waivers count."""
        agreement.require_may_reveal(proposal, may_reveal)
        if not proposal.parameters.noise:
            self._memory.add(
                topic_of_sums(proposal.aggregator),
                {sum_over(proposal.roster)},
                lambda served: require_hidden_sites(proposal, frozenset().union(*served)),
            )
