"""Split a byte string into segments of a bounded size, and join them again.

The checksums detect accidents, but not forgeries. A round's messages are signed instead.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

from secagg._util.binary import Bytes, Reader, pack
from secagg._util.checks import whole
from secagg.errors import MessageError, UsageError

__all__ = ["DEFAULT_SIZE", "join", "split"]

DEFAULT_SIZE = 4 * 2**20
_MAGIC, _VERSION = b"SASG", 1
_FIELDS = "32sQQQ"  # the payload's id, the segment's index, the segment count, the body's length
_OVERHEAD = 5 + 56 + 32


class _Segment(NamedTuple):
    payload: tuple[bytes, int]
    number: int
    body: memoryview
    digest: bytes


def _payload_id(digests: Iterable[bytes]) -> bytes:
    return sha256(b"".join(digests)).digest()


def split(data: Bytes, max_size: int = DEFAULT_SIZE) -> Iterator[bytes]:
    """Yield `data` as segments of at most `max_size` bytes each, headers included."""
    return split_joined([data], max_size)


def _bodies(chunks: Iterable[Bytes], step: int) -> list[Bytes]:
    """Cut the joined chunks into bodies. Only one that spans two chunks is a copy."""
    bodies: list[Bytes] = [b""]
    for chunk in chunks:
        view, room = Reader(chunk, "the data").rest(), step - len(bodies[-1])
        bodies[-1] = b"".join([bodies[-1], view[:room]]) if bodies[-1] else view[:room]
        bodies += (view[start : start + step] for start in range(room, len(view), step))
    return bodies


def split_joined(chunks: Iterable[Bytes], max_size: int = DEFAULT_SIZE) -> Iterator[bytes]:
    """Do what `split` does with the joined chunks, without joining them."""
    bodies = _bodies(chunks, whole("max_size", max_size, _OVERHEAD + 1) - _OVERHEAD)
    digests = [sha256(body).digest() for body in bodies]
    payload = _payload_id(digests)

    def segment(index: int) -> bytes:
        body = bodies[index]
        head = _MAGIC + pack("B" + _FIELDS, _VERSION, payload, index, len(bodies), len(body))
        return b"".join([head, sha256(head + digests[index]).digest(), body])

    return map(segment, range(len(bodies)))


def _parse(data: Bytes, position: int) -> _Segment:
    reader = Reader(data, f"the segment that arrived at position {position}")
    reader.preamble(_MAGIC, _VERSION)
    payload, index, count, length = reader.unpack(_FIELDS)
    reader.what = f"segment {index} (arrived at position {position})"
    checksum, body = reader.take(32), reader.take(length)
    digest = sha256(body).digest()
    expected = sha256(bytes(data[: _OVERHEAD - 32]) + digest).digest()
    if reader.rest() or index >= count or checksum != expected:
        raise MessageError("altered", f"{reader.what} was altered; get it again")
    return _Segment((payload, count), index, body, digest)


def join(segments: Iterable[Bytes]) -> bytes:
    """Join segments, in any order and with any repeats. Raise if one is damaged or missing."""
    if isinstance(segments, Bytes):
        raise UsageError("pass the segments as a list or an iterator, not as one byte string")
    received: dict[tuple[tuple[bytes, int], int], _Segment] = {}
    for position, data in enumerate(segments):
        segment = _parse(data, position)
        if received.setdefault((segment.payload, segment.number), segment).digest != segment.digest:
            raise MessageError("altered", f"two copies of segment {segment.number} differ")
    if not received:
        raise MessageError("missing", "every segment is missing")
    [(payload, found)] = Counter(payload for payload, _ in received).most_common(1)
    for other, index in received:
        if other != payload:
            raise MessageError(
                "foreign",
                f"segment {index} belongs to another payload ({other[0].hex()[:8]}, not "
                f"{payload[0].hex()[:8]}); keep each payload's segments apart",
            )
    count = payload[1]
    if found < count:
        missing = islice((str(i) for i in range(count) if (payload, i) not in received), 10)
        raise MessageError(
            "missing", f"missing {count - found} of {count} segments: segment {', '.join(missing)}"
        )
    ordered = [received[payload, index] for index in range(count)]
    if _payload_id(segment.digest for segment in ordered) != payload[0]:
        raise MessageError("altered", "the segments do not add up to the payload that was sent")
    return b"".join(segment.body for segment in ordered)


def join_in_order(segments: Iterable[Bytes]) -> bytearray:
    """Join segments that come in order and once each, while holding only one of them at a time."""
    data, digests, payload = bytearray(), list[bytes](), None
    for position, segment in enumerate(segments):
        parsed = _parse(segment, position)
        if (parsed.payload, parsed.number) != (payload := payload or parsed.payload, position):
            raise MessageError("order", f"the segment at position {position} is out of place")
        data += parsed.body
        digests.append(parsed.digest)
    if payload != (_payload_id(digests), len(digests)):
        raise MessageError("missing", "the segments do not add up to the payload that was sent")
    return data
