"""One round's fingerprints at the aggregator, by which it rejects a site that has another base."""

import threading

from secagg._util import jsontext
from secagg.errors import MessageError
from secagg.net.http.status import MOST_FINGERPRINTS, is_phrase
from secagg.net.server.open_round import FINGERPRINTS, OpenRound
from secagg.roles import AggregatorRole, Phase
from secagg.roles.fingerprints import Fingerprints, outvoted, reason_for


def _parsed(body: bytes) -> Fingerprints:
    try:
        found = jsontext.parse(body)
    except ValueError:
        found = None
    is_map = isinstance(found, dict) and len(found) <= MOST_FINGERPRINTS
    if not (is_map and all(is_phrase(text) for pair in found.items() for text in pair)):
        cause = f"a site's fingerprints must map at most {MOST_FINGERPRINTS:,} phrases to digests"
        raise MessageError("malformed", cause)
    return dict(found)


class RoundFingerprints:
    def __init__(self, stored: OpenRound, role: AggregatorRole) -> None:
        self._stored, self._role, self._lock = stored, role, threading.Lock()
        self._sites = {i: _parsed(body) for i, body in stored.read_parts(FINGERPRINTS).items()}

    def receive(self, body: bytes, sender: bytes) -> None:
        """Store a site's fingerprints, unless the round has compared them all already."""
        role, found = self._role, _parsed(body)
        if (index := role.proposed.indices.get(sender)) is None:
            raise MessageError("stranger", "only a site can send fingerprints", party=sender)
        with self._lock:
            if role.phase in (Phase.STATING, Phase.OPEN) and not role.ranges:
                self._stored.write_part(FINGERPRINTS, index, body)
                self._sites[index] = found

    def close_round(self) -> None:
        """Close what the role has open, without the sites that differ from most other senders."""
        role = self._role
        with self._lock:
            sent = role.statements or role.uploads
            voters = {i: own for i, own in self._sites.items() if i in sent and sent[i].complete}
            for index, phrases in outvoted(voters).items():
                role.reject(index, reason_for(phrases))
            role.close()

    def abort_round(self) -> None:
        with self._lock:
            self._role.abort()
