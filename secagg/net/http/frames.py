"""Puts several messages into one HTTP body, with its length in front of each."""

from collections.abc import Iterable, Iterator

from secagg.errors import MessageError

MAX_MESSAGE = 2**24  # bytes; a proposal with the most tensors and clients fits


def framed(messages: Iterable[bytes]) -> Iterator[bytes]:
    for message in messages:
        yield len(message).to_bytes(4, "little")
        yield message


def unframed(chunks: Iterable[bytes]) -> Iterator[bytes]:
    held = bytearray()
    for chunk in chunks:
        held += chunk
        while len(held) >= 4:
            end = 4 + int.from_bytes(held[:4], "little")
            if end > 4 + MAX_MESSAGE:
                raise MessageError("too-large", f"a message is over {MAX_MESSAGE:,} bytes")
            if len(held) < end:
                break
            yield bytes(memoryview(held)[4:end])
            del held[:end]
    if held:
        raise MessageError("truncated", "the last message is truncated")
