"""The first exchange: the shares go to their holders, which say whose they could open."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from secagg._util.binary import Bytes, Reader, raw
from secagg.ring.params import Floats
from secagg.roles.aggregator import spool
from secagg.protocol.choice import drop_towering
from secagg.protocol.interface import Exchange
from secagg.protocol.phases import Step
from secagg.roles.aggregator.exchange import Asking, Desk
from secagg.protocol.messages.framing import ENVELOPE, Written
from secagg.roles.aggregator.gram_exchange import Measuring
from secagg.protocol.schemes.linear import PlainScheme
from secagg.roles.aggregator.decryption import PlainRelease
from secagg.protocol.messages.requests import Handover, read_flags
from secagg.protocol.schemes.robust import RobustScheme
from secagg.protocol.messages.shares import Parcel
from secagg.roles.aggregator.sum_exchange import Summing
from secagg.wire.envelope import Subject


def degrees_of(desk: Desk, seats: list[int]) -> Floats:
    degrees = np.zeros(desk.terms.clients)
    degrees[seats] = [desk.intake.uploads[seat].degree for seat in seats]
    return degrees


class Handing(Asking[list[int]]):
    step = Step.SHARE

    def __init__(self, desk: Desk, scheme: PlainScheme | RobustScheme, senders: list[int]) -> None:
        super().__init__(desk, list(range(len(desk.opened.offers))), 0)
        self._scheme = scheme
        self._senders = senders
        self._digests: dict[int, bytes] = {}

    def _written(self, place: int) -> Written:
        """Made anew for each call: all holders' requests together could take gigabytes."""
        desk, parcel = self._desk, Parcel.of(self._desk.opened)
        stored = desk.intake.stored(self._senders, len(self._scheme.blocks))
        items: list[tuple[Bytes, Bytes]] = []
        for seat, words in zip(self._senders, spool.loaded(stored), strict=True):
            ticket, boxes = parcel.split(raw(words))
            items.append((bytes(ticket), bytes(boxes[place])))
            if seat not in desk.tickets:
                desk.tickets[seat] = ENVELOPE.parse(ticket, Subject.TICKET).digest
        written = desk.written(Subject.SHARES, *Handover.chunks(desk.opened, place, items))
        self._digests[place] = written.digest
        return written

    def request(self, holder: bytes) -> Iterator[bytes]:
        return iter(self._written(self.panel.index(holder)).messages)

    def _digest(self, place: int) -> bytes:
        return self._digests.get(place) or self._written(place).digest

    def _part(self, place: int, reader: Reader) -> list[int]:
        opened = read_flags(reader, self._desk.terms.clients)
        reader.end()
        return opened

    def _require_enough(self, answered: list[int]) -> None:
        opened, robust = self._desk.opened, isinstance(self._scheme, RobustScheme)
        needed = opened.smallest_measuring_panel if robust else opened.smallest_panel
        if len(answered) < needed:
            raise self._too_few(f"the round needs {needed} key holders", answered)

    def _follow(self, parts: dict[int, list[int]]) -> Exchange[Any]:
        desk, scheme, tally = self._desk, self._scheme, self._desk.tally
        for place, opened in parts.items():
            holder = desk.opened.holders[place].hex()[:8]
            for seat in set(self._senders) - set(opened):
                tally.rejected.setdefault(seat, f"key holder {holder} could not open its key share")
        seats = [seat for seat in self._senders if seat not in tally.rejected]
        desk.terms.require_quorum(len(seats), tally.rejected)
        if isinstance(scheme, RobustScheme):
            return Measuring(desk, scheme, seats, list(parts))
        degrees = degrees_of(desk, seats)
        tally.rejected |= drop_towering(desk.terms, degrees)
        tally.coefficients = degrees / desk.terms.divisor(degrees)
        return Summing(desk, PlainRelease(desk, scheme, degrees), dict.fromkeys(parts, 0), 1)
