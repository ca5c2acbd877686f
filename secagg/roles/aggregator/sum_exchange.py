"""The last exchange: a panel gives the sums of the cohort's keys, and another one if it fails."""

from functools import cached_property
from typing import Any

from secagg.ring.params import Residues
from secagg.protocol.interface import Exchange, Released
from secagg.protocol.phases import Step
from secagg.protocol.messages.release import Release
from secagg.roles.aggregator.exchange import Desk, Masked
from secagg.protocol.messages.framing import ENVELOPE, Written
from secagg.roles.aggregator.decryption import Releasing
from secagg.protocol.messages.requests import flags
from secagg.wire.envelope import Subject

_CHANCES = 2  # a holder that was silent once is asked again only if it is needed


class Summing(Masked):
    step = Step.RELEASE

    def __init__(
        self, desk: Desk, releasing: Releasing, misses: dict[int, int], number: int
    ) -> None:
        """`misses` has the holders that took the shares, and how often each has been silent."""
        panel = sorted(misses, key=misses.__getitem__)[: desk.opened.smallest_panel]
        super().__init__(desk, sorted(panel), number)
        self._releasing = releasing
        self._misses = misses
        self._rows = sum(map(len, releasing.sums.rows())) * desk.opened.proposal.secrets.rank

    @cached_property
    def _request(self) -> Written:
        desk, panel = self._desk, flags(self._places, len(self._desk.opened.offers))
        return desk.written(Subject.SUM, panel, self._releasing.sums.to_bytes(desk.terms))

    def _counted(self, answered: list[int]) -> dict[int, int]:
        silent = set(self._places) - set(answered)
        return {place: count + (place in silent) for place, count in self._misses.items()}

    def _require_enough(self, answered: list[int]) -> None:
        left = sum(count < _CHANCES for count in self._counted(answered).values())
        if left < (needed := len(self._places)):
            missed = (place for place, count in self._misses.items() if count)
            raise self._too_few(f"the sum needs {needed} key holders", answered, missed)

    def _follow(self, parts: dict[int, Residues]) -> Exchange[Any] | Released:
        desk = self._desk
        if len(parts) < len(self._places):
            return Summing(desk, self._releasing, self._counted(list(parts)), self._number + 1)
        values, error = self._releasing.decrypt(self._total(parts))
        release = Release(values, desk.opener.job.encoding.finish(values, error))
        messages = release.messages(ENVELOPE, desk.opener.identity, desk.opened.round_id)
        return Released(values, release.error_bound, list(messages))
