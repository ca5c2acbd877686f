"""The release: the key holder's signed result, which the aggregator passes on to the clients."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from secagg._binary import pack, raw
from secagg.weights.flat import Flat
from secagg.weights.layout import Layout
from secagg.wire.envelope import MAX_BODY, Series, SeriesWriter, Subject
from secagg.wire.identity import Identity


@dataclass(frozen=True)
class Release:
    values: Flat
    error_bound: float

    def messages(self, identity: Identity, round_id: bytes, request: bytes) -> Iterator[bytes]:
        writer = SeriesWriter(
            identity, Subject.RELEASE, round_id, pack("d", self.error_bound), request
        )
        yield writer.head
        buffer = self.values.buffer
        for number, start in enumerate(range(0, len(buffer), MAX_BODY)):
            yield writer.part(number, raw(buffer[start : start + MAX_BODY]))

    @classmethod
    def read(cls, series: Series, layout: Layout) -> Self:
        head, values = series.head.reader(), Flat(layout)
        error_bound = head.one("d")
        head.end()
        starts = range(0, len(values.buffer), MAX_BODY)
        for start, part in zip(starts, series.parts(len(starts)), strict=True):
            reader, target = series.opened(part), values.buffer[start : start + MAX_BODY]
            target[:] = np.frombuffer(reader.take(len(target)), np.uint8)
            reader.end()
        series.end()
        return cls(values, error_bound)
