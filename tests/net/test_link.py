"""What a caller takes from a service."""

from support import refused

from secagg.net.http import frames, link


def test_a_service_cannot_send_without_end():
    with refused("too-large"):
        list(frames.unframed([b"\xff" * 4]))
    with refused("too-large"):
        link._limited(iter([bytes(2**24), b"x"]))
