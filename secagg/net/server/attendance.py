"""Which sites a round expects, going by what each has done in the rounds before it.

A site may train for a long time without calling, so silence alone shows nothing. A site counts as
gone only once a round has waited a whole deadline for it, and it has not even fetched that round's
model. It is back as soon as it fetches the current one. Nothing here is stored, so a restarted
aggregator expects every site again.
"""

import time
from collections.abc import Iterable, Set

from secagg.audit.records import RELEASED
from secagg.federation.file import Federation
from secagg.net.server.history import History

_FAILURES = 2  # after this many rounds in a row have failed, the missing sites may be the cause


class Attendance:
    """Times are by `time.monotonic()`. Routes call the first three methods, from any thread."""

    def __init__(self) -> None:
        self.joined: dict[bytes, float] = {}  # when each site first fetched the due round's model
        self.called: dict[bytes, float] = {}  # when each last asked to hear of a change
        self.gone: Set[bytes] = frozenset()

    def note_call(self, site: bytes) -> None:
        self.called[site] = time.monotonic()

    def note_joining(self, site: bytes) -> None:
        self.joined.setdefault(site, time.monotonic())

    def note_refusal(self, site: bytes) -> None:
        self.joined.pop(site, None)
        self.called.pop(site, None)

    def end_round(self, missed: Iterable[bytes], stopped: Set[bytes]) -> None:
        """Go on to the next round. The last one has waited in vain for the `missed` sites.

        One of those that had joined may still be training, so the next round expects it, unless it
        is known to have `stopped`.
        """
        joined, self.joined = self.joined.copy(), {}
        lost = {site for site in missed if site not in joined or site in stopped}
        self.gone = (self.gone - joined.keys()) | lost


def indispensable(history: History, federation: Federation) -> set[bytes]:
    """Return the sites that the next round waits for even if they are gone.

    Those are the sites of an earlier sum that the round repeats, since the key holders would refuse
    it without them, or have others left out too.
    """
    checkpoint, configuration = history.checkpoint, federation.configuration
    if checkpoint.failures >= _FAILURES:
        return set(federation.roster)
    if configuration.privacy:  # a private round has no rule on repeats
        return set()
    names, reference = set[str](), checkpoint.kept[checkpoint.model].digest
    for number in range(checkpoint.ended, 0, -1):
        if not (record := history.records(number, 1, ())[0]):
            return set(federation.roster)
        is_same = record.get("reference") == reference
        if is_same:
            names |= {s["name"] for s in record["sites"] if s["outcome"] in ("selected", "sent")}
        if record["outcome"] == RELEASED and (is_same or number == checkpoint.model):
            break
    needed = {site.identity for site in federation.sites if site.name in names}
    return needed - set(configuration.may_reveal)
