"""The last exchange: a panel gives the sum of the cohort's keys (spec §6, "Sum")."""

from functools import cached_property
from typing import Any

from secagg.protocol.messages.framing import SignedBody
from secagg.protocol.phases import Step
from secagg.protocol.ranges import Ranges
from secagg.protocol.schemes.base import Decrypted
from secagg.ring.params import Residues
from secagg.roles.aggregator.decryption import Decryption
from secagg.roles.aggregator.exchange import ClosedRound, Exchange, MaskedExchange
from secagg.wire.envelope import Subject

_CHANCES = 2  # a key holder that has been silent this often is not asked again


class SumExchange(MaskedExchange):
    """If a member of the panel is silent, another panel is asked for the same sum ([S6])."""

    def __init__(
        self, closed: ClosedRound, decryption: Decryption, misses: dict[int, int], number: int
    ) -> None:
        """`misses` has the key holders that took the shares, and how often each was silent."""
        panel = sorted(misses, key=misses.__getitem__)[: closed.opening.smallest_panel]
        super().__init__(closed, sorted(panel), number)
        self.step = Step.SET_RANGES if closed.opening.is_for_statements else Step.RELEASE
        self._decryption, self._misses = decryption, misses
        self._rows = sum(map(len, decryption.request.rows())) * closed.scheme.secrets.rank

    @cached_property
    def _request(self) -> SignedBody:
        return self._signed(Subject.SUM, self._decryption.request.to_bytes(self._closed.parameters))

    def _misses_after(self, answered: list[int]) -> dict[int, int]:
        silent = set(self._holders) - set(answered)
        return {holder: count + (holder in silent) for holder, count in self._misses.items()}

    def _require_enough(self, answered: list[int]) -> None:
        left = sum(count < _CHANCES for count in self._misses_after(answered).values())
        if left < (needed := len(self._holders)):  # [S6]
            missed = (holder for holder, count in self._misses.items() if count)
            raise self._too_few(f"the sum needs {needed} key holders", answered, missed)

    def follow(self, parts: dict[int, Residues]) -> Exchange[Any] | Decrypted | Ranges:
        if len(parts) < len(self._holders):
            misses = self._misses_after(list(parts))
            return SumExchange(self._closed, self._decryption, misses, self._number + 1)
        return self._decryption.decrypt(self._total(parts))
