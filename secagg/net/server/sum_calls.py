"""The sites' calls of `site.sum` that are waiting, and whether they ask for the same sum.

Nothing here is stored. A site repeats its call every few seconds, until it has an answer.
"""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass

from secagg.federation.file import Federation
from secagg.sums.description import Description, differences

LAPSE = 10.0  # seconds of silence after which a site no longer counts as asking
SKEW = 5.0  # seconds for which sites that disagree wait for the others, so that all hear of it


@dataclass
class Call:
    id: str
    description: Description
    began: float  # by time.monotonic()
    heard: float
    conflict: str | None = None  # who has asked for what, if that has ended the call
    failure: str | None = None  # why the sum has failed, if that has ended it
    told: object = None  # what the site has last been told


class SumCalls:
    def __init__(self) -> None:
        self._lock, self._calls = threading.Lock(), dict[bytes, Call]()

    def note(self, site: bytes, id: str, description: Description) -> Call:
        """A site has one call at a time, so a new one replaces any other."""
        with self._lock:
            now = time.monotonic()
            if (call := self._calls.get(site)) is None or call.id != id:
                self._calls[site] = call = Call(id, description, now, now)
            call.heard = now
            return call

    def withdraw(self, site: bytes, id: str) -> None:
        with self._lock:
            if (call := self._calls.get(site)) and call.id == id:
                del self._calls[site]

    def has_called(self, site: bytes) -> bool:
        """Return whether a site has a call that it has not withdrawn, however old."""
        return site in self._calls

    def waiting(self, roster: Collection[bytes], done: Collection[str]) -> dict[bytes, Call]:
        """Return these sites' calls that have no answer yet. `done` has the finished sums."""
        with self._lock:
            return {
                site: call
                for site in roster
                if (call := self._calls.get(site)) and call.heard > time.monotonic() - LAPSE
                if not (call.conflict or call.failure or call.description.name in done)
            }

    def fail(self, description: Description, reason: str) -> None:
        with self._lock:
            for call in self._calls.values():
                if call.description == description and not call.conflict:
                    call.failure = reason


def end_conflict(calls: dict[bytes, Call], federation: Federation) -> bool:
    """End calls that ask for different sums, once no more are expected. Return whether it has."""
    if len({call.description for call in calls.values()}) < 2:
        return False
    last = max(call.began for call in calls.values())
    if len(calls) < len(federation.sites) and time.monotonic() < last + SKEW:
        return False
    if any(call.heard < last for call in calls.values()):  # its script may have been stopped since
        return False
    names = {site.identity: site.name for site in federation.sites}
    conflict = differences({names[site]: call.description for site, call in calls.items()})
    for call in calls.values():
        call.conflict = conflict
    return True
