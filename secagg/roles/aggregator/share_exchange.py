"""The first exchange: each key holder gets its shares, and says which are valid (spec §6)."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from secagg._util.binary import Bytes, Reader
from secagg.protocol.messages.framing import SignedBody, read_flags
from secagg.protocol.messages.requests import ShareRequest
from secagg.protocol.phases import Step
from secagg.protocol.repeats import ServedSum, read_sums
from secagg.protocol.schemes.robust import RobustScheme
from secagg.protocol.schemes.rounded import RoundedScheme
from secagg.roles.aggregator.decryption import LinearDecryption
from secagg.roles.aggregator.exchange import ClosedRound, Exchange
from secagg.roles.aggregator.gram_exchange import GramExchange
from secagg.roles.aggregator.repeating import LEFT_OUT, Repeat
from secagg.roles.aggregator.sum_exchange import SumExchange
from secagg.wire.envelope import Subject


class Report(NamedTuple):
    """One key holder's answer."""

    served: frozenset[ServedSum]  # its earlier sums on the round's topic
    unopened: set[int]  # the clients whose shares it could not open


class ShareExchange(Exchange[Report]):
    step = Step.SHARE

    def __init__(self, closed: ClosedRound, senders: list[int]) -> None:
        super().__init__(closed, list(range(len(closed.opening.offers))), 0)
        self._senders = senders
        self._digests: dict[int, bytes] = {}

    def _request(self, holder: int) -> SignedBody:
        """This is made anew at each call, since all holders' requests could take gigabytes."""
        closed = self._closed
        shares: list[tuple[Bytes, Bytes]] = [
            (bytes(each.commitment), bytes(each.encrypted[holder]))
            for each in closed.bundles(self._senders)
        ]
        chunks = ShareRequest.chunks(closed.opening, holder, shares)
        request = closed.signed(Subject.SHARES, *chunks)
        self._digests[holder] = request.digest
        return request

    def request(self, holder: bytes) -> Iterator[bytes]:
        return iter(self._request(self.panel.index(holder)).messages)

    def _request_digest(self, holder: int) -> bytes:
        return self._digests.get(holder) or self._request(holder).digest

    def _part(self, holder: int, reader: Reader) -> Report:
        opened, served = read_flags(reader, self._closed.parameters.clients), read_sums(reader)
        reader.end()
        return Report(served, set(self._senders) - set(opened))

    @property
    def _needed(self) -> int:
        return self._closed.opening.proposal.committee.needed(self._closed.parameters.mode)

    def _require_enough(self, answered: list[int]) -> None:
        if len(answered) < self._needed:  # [H6]
            raise self._too_few(f"the round needs {self._needed} key holders", answered)

    def _credible(self, reports: dict[int, Report]) -> list[int]:
        """Return the key holders to go on with ([H7]), and note the others in the findings.

        What no more than c of them claim may be a lie, told in order to shape the cohort. So the
        round does without those that claim it, as long as the rest make a panel. A doubtful sum
        counts first, since a client can make an honest key holder fail to open its share.
        """
        opening = self._closed.opening
        claims = Counter(c for each in reports.values() for c in (*each.unopened, *each.served))
        doubts = {
            holder: [sum(claims[c] <= opening.colluding for c in part) for part in report]
            for holder, report in reports.items()
        }
        ranked = sorted(reports, key=lambda holder: (doubts[holder], holder))
        kept = [h for rank, h in enumerate(ranked) if rank < self._needed or not any(doubts[h])]
        for holder in sorted(set(reports) - set(kept)):
            reason = "it reports an earlier sum that the other key holders do not"
            if not doubts[holder][0]:
                clients = ", ".join(f"client {c}" for c in sorted(reports[holder].unopened)[:10])
                reason = (
                    f"unlike the other key holders, it could not open the key share of {clients}"
                )
            self._closed.findings.excluded[opening.holders[holder]] = reason
        return sorted(kept)

    def follow(self, parts: dict[int, Report]) -> Exchange[Any]:
        closed, scheme, findings = self._closed, self._closed.scheme, self._closed.findings
        holders = self._credible(parts)
        for holder in holders:  # [H7]
            name = closed.opening.holders[holder].hex()[:8]
            for client in parts[holder].unopened:
                reason = f"key holder {name} could not open its key share"
                findings.rejected.setdefault(client, reason)
        clients = [client for client in self._senders if client not in findings.rejected]
        closed.parameters.require_quorum(len(clients), findings.rejected)  # [H8]
        repeat = Repeat(closed.opening, frozenset().union(*(parts[h].served for h in holders)))
        if isinstance(scheme, RobustScheme):
            return GramExchange(closed, scheme, clients, holders, repeat)
        assert isinstance(scheme, RoundedScheme)
        closed.require_cohort(clients)  # [H8]
        degrees = closed.degrees(clients)
        degrees[left_out := repeat.cohort(degrees)] = 0
        findings.rejected |= dict.fromkeys(left_out, LEFT_OUT)
        scheme.require_precise(degrees)
        findings.coefficients = degrees / closed.parameters.divisor(degrees)
        decryption = LinearDecryption(closed, scheme, degrees, repeat.earlier)
        return SumExchange(closed, decryption, dict.fromkeys(holders, 0), self._number + 1)
