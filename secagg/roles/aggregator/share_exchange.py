"""The first exchange: each key holder gets its shares, and says which are valid (spec §6)."""

from collections.abc import Iterator
from typing import Any

from secagg._util.binary import Bytes, Reader, raw
from secagg.protocol.choice import drop_towering
from secagg.protocol.messages.framing import SignedBody, read_flags
from secagg.protocol.messages.requests import ShareRequest
from secagg.protocol.messages.shares import ShareBundle
from secagg.protocol.modes import Mode
from secagg.protocol.phases import Step
from secagg.protocol.schemes.linear import LinearScheme
from secagg.protocol.schemes.robust import RobustScheme
from secagg.roles.aggregator import spool
from secagg.roles.aggregator.decryption import LinearDecryption
from secagg.roles.aggregator.exchange import ClosedRound, Exchange
from secagg.roles.aggregator.gram_exchange import GramExchange
from secagg.roles.aggregator.sum_exchange import SumExchange
from secagg.wire.envelope import Message, Subject


class ShareExchange(Exchange[list[int]]):
    step = Step.SHARE

    def __init__(self, closed: ClosedRound, senders: list[int]) -> None:
        super().__init__(closed, list(range(len(closed.opening.offers))), 0)
        self._senders = senders
        self._digests: dict[int, bytes] = {}

    def _request(self, holder: int) -> SignedBody:
        """This is made anew at each call, since all holders' requests could take gigabytes."""
        closed, bundle = self._closed, ShareBundle.of(self._closed.opening)
        stored = closed.intake.stored(self._senders, len(closed.scheme.blocks))
        shares: list[tuple[Bytes, Bytes]] = []
        for client, words in zip(self._senders, spool.loaded(stored), strict=True):
            commitment, encrypted = bundle.split(raw(words))
            shares.append((bytes(commitment), bytes(encrypted[holder])))
            if client not in closed.commitments:
                closed.commitments[client] = Message.parse(commitment, Subject.COMMITMENT).digest
        chunks = ShareRequest.chunks(closed.opening, holder, shares)
        request = closed.signed(Subject.SHARES, *chunks)
        self._digests[holder] = request.digest
        return request

    def request(self, holder: bytes) -> Iterator[bytes]:
        return iter(self._request(self.panel.index(holder)).messages)

    def _request_digest(self, holder: int) -> bytes:
        return self._digests.get(holder) or self._request(holder).digest

    def _part(self, holder: int, reader: Reader) -> list[int]:
        opened = read_flags(reader, self._closed.parameters.clients)
        reader.end()
        return opened

    def _require_enough(self, answered: list[int]) -> None:
        opening, is_robust = self._closed.opening, self._closed.parameters.mode is Mode.ROBUST
        needed = opening.smallest_query_panel if is_robust else opening.smallest_panel
        if len(answered) < needed:  # [H6]
            raise self._too_few(f"the round needs {needed} key holders", answered)

    def follow(self, parts: dict[int, list[int]]) -> Exchange[Any]:
        closed, scheme, findings = self._closed, self._closed.scheme, self._closed.findings
        for holder, opened in parts.items():  # [H7]
            name = closed.opening.holders[holder].hex()[:8]
            for client in set(self._senders) - set(opened):
                reason = f"key holder {name} could not open its key share"
                findings.rejected.setdefault(client, reason)
        clients = [client for client in self._senders if client not in findings.rejected]
        closed.parameters.require_quorum(len(clients), findings.rejected)  # [H8]
        if isinstance(scheme, RobustScheme):
            return GramExchange(closed, scheme, clients, list(parts))
        assert isinstance(scheme, LinearScheme)
        degrees = closed.degrees(clients)
        findings.rejected |= drop_towering(closed.parameters, degrees)  # [H8]
        findings.coefficients = degrees / closed.parameters.divisor(degrees)
        decryption = LinearDecryption(closed, scheme, degrees)
        return SumExchange(closed, decryption, dict.fromkeys(parts, 0), self._number + 1)
