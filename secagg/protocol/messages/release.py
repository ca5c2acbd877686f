"""The release: a round's result for the clients, signed by the party that decrypted it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from secagg._util.binary import pack, raw
from secagg.weights.flat import Flat, byte_size
from secagg.weights.layout import Layout
from secagg.wire.envelope import MAX_BODY, NOTHING, Envelope, Series, SeriesWriter, Subject
from secagg.wire.identity import Identity


@dataclass(frozen=True)
class Release:
    values: Flat
    error_bound: float

    def messages(
        self, envelope: Envelope, identity: Identity, round_id: bytes, request: bytes = NOTHING
    ) -> Iterator[bytes]:
        head = pack("d", self.error_bound)
        writer = SeriesWriter(envelope, identity, Subject.RELEASE, round_id, head, request)
        yield writer.head
        buffer = self.values.buffer
        for number, start in enumerate(range(0, len(buffer), MAX_BODY)):
            yield writer.part(number, raw(buffer[start : start + MAX_BODY]))

    @classmethod
    def read(cls, series: Series, layout: Layout) -> Self:
        head, size = series.head.reader(), byte_size(layout)
        error_bound = head.one("d")
        head.end()
        if not 0 <= error_bound < math.inf:
            raise head.malformed("its error bound is not a finite number, 0 or more")
        buffer = bytearray()  # it grows as the parts arrive: the layout's size is only a claim
        for part in series.parts(-(-size // MAX_BODY)):
            reader = series.verified(part)
            buffer += reader.take(min(MAX_BODY, size - len(buffer)))
            reader.end()
        series.end()
        return cls(Flat(layout, buffer=np.frombuffer(buffer, np.uint8)), error_bound)
