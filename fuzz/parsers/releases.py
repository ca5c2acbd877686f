"""A release as a verifier reads it, and an endorsement."""

from parsers.common import SERVER, SITES, named, target
from parsers.rounds import LINEAR, RANGED, ROBUST, SINGLE, body_of
from secagg._util.binary import Reader, blob, pack
from secagg.protocol.messages.endorsement import Endorsement
from secagg.protocol.messages.release import signed_release
from secagg.protocol.messages.shares import ShareBundle
from secagg.ring.packing import RESIDUE_WORDS
from secagg.wire.identity import sign


def fields_of(played):
    """Return the body of the release's head, and its parts' bodies end to end."""
    head, *parts = map(body_of, played.release)
    return head, b"".join(parts)


def values(played, head, parts):
    round_id = played.first.announcement.opening.round_id
    result = played.first.result(signed_release(SERVER, round_id, head, parts))
    return result._flat().buffer.tobytes()


def window_target(name, played, start, size, *, is_bound=True):
    """The input replaces some bytes of the parts. If those are bound, the result cannot change."""
    head, whole = fields_of(played)
    true, start = values(played, head, [whole]), start % len(whole)

    @named(name, whole[start : start + size])
    def parse(data):
        found = values(played, head, [whole[:start] + data + whole[start + size :]])
        assert found == true or not is_bound


def after_hashes(played):
    """Return how far the listing, the share commitments and the hashes reach."""
    hashed = 8 * played.opening.proposal.secrets.hash_words
    return len(SITES) * (1 + ShareBundle.of(played.opening).commitment_bytes + hashed)


WEIGHING, POLYNOMIAL = len(SITES) + 8, 3 * 8 * RESIDUE_WORDS
window_target("released_listing", RANGED, 0, 400)
window_target("released_key", LINEAR, after_hashes(LINEAR), 16)
window_target("released_sum", LINEAR, -16, 16)
window_target("released_weights", SINGLE, 0, len(SITES) + WEIGHING, is_bound=False)
window_target("released_width", SINGLE, after_hashes(SINGLE) + WEIGHING + POLYNOMIAL, 4)
HEAD, VALUES = fields_of(ROBUST)


@target(blob(HEAD) + blob(VALUES[:2]) + blob(VALUES[2:]))
def release_parts(data):
    """The input is the head's body and each part's, as blobs. A reducer's values are as stated."""
    reader, parts = Reader(data, "it"), []
    head = bytes(reader.blob())
    while reader._rest:
        parts.append(bytes(reader.blob()))
    assert b"".join(parts).endswith(values(ROBUST, head, parts))
    assert head == HEAD


SIGNED = Endorsement(SITES[0].public, b"f" * 32, 7, b"m" * 32, b"c" * 32).signed_by(
    SITES[0], SERVER.public
)


@target(pack("?", False) + SIGNED, pack("?", True) + SIGNED[:-64])
def endorsement(data):
    """The input is whether the target signs the rest, and then the rest."""
    signs, data = (reader := Reader(data, "it")).one("?"), bytes(reader.rest())
    data += sign(SITES[0], data + SERVER.public) if signs else b""
    assert Endorsement.verified(data, SERVER.public).signed_by(SITES[0], SERVER.public) == data
