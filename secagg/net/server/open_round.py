"""What the aggregator's store holds of the open round, besides the role's own journal.

Each item has a digest, so a damaged one raises `DamagedError` when it is read.
"""

import json
import shutil
import time
from pathlib import Path

from secagg.federation.file import Federation
from secagg.storage.journals import STATEMENTS, UPLOADS, CheckedJournal

METRICS, REFUSALS = "open/metrics", "open/refusals"  # by client index
FINGERPRINTS = "open/fingerprints"  # likewise
ATTESTATIONS = "open/words"  # by holder index
_IDENTITY = 32  # bytes


class OpenRound(CheckedJournal):
    @property
    def is_announced(self) -> bool:
        return bool(self.store.get("open/announcement", 0, 1))

    def announce(self, federation: Federation, announcement: bytes, is_evaluation: bool) -> None:
        with self.store.transaction():
            self.write("open/federation", federation.text)
            self.write("open/evaluation", b"yes" * is_evaluation)
            self.write("open/announcement", announcement)
            self.write("open/since", json.dumps(time.time()).encode())

    def announced(self, folder: Path) -> tuple[Federation, bool] | None:
        """Return any announced round's federation file, and whether the round is an evaluation."""
        if not self.announcement:
            return None
        federation = Federation.parse(self.read("open/federation"), folder)
        return federation, bool(self.read("open/evaluation"))

    @property
    def announcement(self) -> bytes:
        return self.read("open/announcement")

    @property
    def since(self) -> float:
        """When the round was announced, in seconds since 1970."""
        return float(self.read("open/since"))

    @property
    def is_closed(self) -> bool:
        return bool(self.read("open/closed"))

    def close_evaluation(self) -> None:
        self.write("open/closed", b"yes")  # a role notes its senders under the same name

    @property
    def is_reserved(self) -> bool:
        """Whether a site has said that its upload is about to begin."""
        return bool(self.read("open/reserved"))

    def reserve(self) -> None:
        self.write("open/reserved", b"yes")

    @property
    def excused(self) -> frozenset[bytes]:
        """The sites that sit the round out."""
        sites = self.read("open/excused")
        return frozenset(sites[at : at + _IDENTITY] for at in range(0, len(sites), _IDENTITY))

    def excuse(self, sites: frozenset[bytes]) -> None:
        self.write("open/excused", b"".join(sorted(sites)))

    def sweep(self) -> None:
        """Delete the segments of an ended round, and any that an earlier release left unsealed."""
        for name in ("spool",) if self.is_announced else ("spool", STATEMENTS, UPLOADS):
            shutil.rmtree(self.store.folder / name, ignore_errors=True)
