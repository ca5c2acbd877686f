"""The release: a round's result for the clients, signed by the aggregator (spec §7)."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from secagg._util.binary import Bytes, pack, raw
from secagg.encoding.assembly import Move
from secagg.protocol.messages.announcement import Announcement
from secagg.weights.flat import Flat, byte_size
from secagg.wire.envelope import MAX_BODY, Series, Subject, signed_series
from secagg.wire.identity import Identity


@dataclass(frozen=True, repr=False)
class Release:
    values: Flat
    error_bound: float
    moves: Sequence[Move] = ()  # the aggregator's own notes, which the messages do not carry

    def signed_by(self, identity: Identity, round_id: bytes) -> Iterator[bytes]:
        """Return the messages. Each is made from the values as they are when it is read."""
        buffer, head = self.values.buffer, pack("d", self.error_bound)
        parts = (raw(buffer[start : start + MAX_BODY]) for start in range(0, len(buffer), MAX_BODY))
        return signed_series(identity, Subject.RELEASE, round_id, head, parts)[0]

    @classmethod
    def verified(cls, messages: Iterable[Bytes], announcement: Announcement) -> Self:
        """Read the release of the announced round."""
        aggregator, round_id = announcement.proposal.aggregator, announcement.opening.round_id
        series = Series(messages, aggregator, round_id, Subject.RELEASE)
        head, layout = series.head.reader(), announcement.parameters.result_layout
        error_bound, size = head.one("d"), byte_size(layout)
        head.end()
        if not 0 <= error_bound < math.inf:  # [D5]
            raise head.malformed("its error bound is not a finite number, 0 or more")
        values = Flat(layout)  # the size is only a claim, but memory is taken as the parts fill it
        for start in range(0, size, MAX_BODY):
            reader, place = series.part().reader(), raw(values.buffer[start : start + MAX_BODY])
            place[:] = reader.take(len(place))
            reader.end()
        series.end()
        return cls(values, error_bound)
