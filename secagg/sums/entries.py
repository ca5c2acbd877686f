"""A site's memory of what it has entered into sums, which keeps two sums from exposing a site.

Under one name, a site only ever sends the values that it sent first. A sum needs every site, so
another try reveals nothing new, and the key holders refuse one with other sites. Under a new name,
the key holders cannot know that the values are the same. So the site applies their rule itself.
"""

import os
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path

import numpy as np

from secagg._util import files
from secagg._util.binary import Reader, pack
from secagg.errors import MessageError, RoundError, StorageError, UsageError
from secagg.roles import LINEAR, Proposal, RepeatRule, ServedSum
from secagg.sums.summand import Summand
from secagg.weights.dtypes import Array
from secagg.wire.identity import Identity, decrypt_stored, encrypt_stored, sign

_VALUES, _COHORT, _VERSION = b"SASV", b"SASC", 1
_RESTORE = "restore it from a backup, or use another name at every site"


def _read(path: Path, magic: bytes) -> bytes:
    reader = Reader(files.read(path), str(path), _RESTORE)
    try:
        reader.preamble(magic, _VERSION)
    except MessageError as error:
        raise StorageError(str(error)) from None
    return bytes(reader.rest())


class Entry:
    """What a site has entered under one name. Several processes may share the folder."""

    def __init__(self, folder: Path, identity: Identity, summand: Summand) -> None:
        self._folder, self._identity, self._summand = folder, identity, summand
        self._name = sha256(summand.description.name.encode()).hexdigest()
        self._path = folder / "values" / self._name

    def earlier(self) -> Array | None:
        """Return the values that the site has entered, if it has. Raise unless they are these."""
        if not os.path.exists(self._path):
            return None
        stored, description = _read(self._path, _VALUES), self._summand.description
        try:
            secret = decrypt_stored(self._identity, stored, self._name.encode())
        except StorageError:
            raise StorageError(f"{self._path} is damaged; {_RESTORE}") from None
        vector = np.frombuffer(secret, "<f8", offset=32)
        if secret[:32] != description.digest or not self._summand.is_near(vector):
            raise UsageError(
                f"this site has entered other values into the sum {description.name!r}, and a "
                "second sum under one name could reveal the change; nothing is sent",
                option="name",
                remedies=["pass a new name= at every site", "go back to the earlier data"],
            )
        return vector

    def enter(self, proposal: Proposal) -> Array:
        """Return the values to send to this round, once they are durably on record."""
        if (vector := self.earlier()) is None:
            secret = self._summand.description.digest + self._summand.vector.astype("<f8").tobytes()
            sealed = encrypt_stored(self._identity, secret, self._name.encode())
            files.make_folder(self._path.parent)
            with files.atomic(self._path, replace=False) as file:
                file.write(_VALUES + pack("B", _VERSION) + sealed)
            return self.enter(proposal)  # another process may have come first
        if not proposal.parameters.noise:
            self._require_hiding(vector, proposal)
        return vector

    def _require_hiding(self, vector: Array, proposal: Proposal) -> None:
        """Raise if these values have been in a sum whose sites differed by one or two."""
        # Only the site's key can link the folder's name to the values.
        mark = sha256(sign(self._identity, _COHORT + sha256(vector.tobytes()).digest()))
        folder, cohort = self._folder / "cohorts" / mark.hexdigest(), b"".join(proposal.roster)
        waived = proposal.require_safeguards().may_reveal
        rule = RepeatRule(proposal.parameters.min_clients, False, waived)
        if exposed := rule.all_exposed(set(self._cohorts(folder)), {_served(cohort)}):
            raise RoundError(
                "this site has entered the same values into an earlier sum, which had other "
                "sites, so the difference between the two could reveal what one site sent",
                option="may_reveal",
                remedies=["use the earlier sum", "name those at risk with {may_reveal}"],
                details=f". At risk: {', '.join(sorted(site.hex()[:8] for site in exposed))}",
            )
        name = f"{self._name}-{sha256(cohort).hexdigest()}"
        files.write_once(folder / name, _COHORT + pack("B", _VERSION) + cohort)

    def _cohorts(self, folder: Path) -> Iterator[ServedSum]:
        """Leave out this name's, since the key holders know which of its tries have had a sum."""
        for path in folder.glob("[0-9a-f]*"):
            if not path.name.startswith(self._name):
                yield _served(_read(path, _COHORT))


def _served(cohort: bytes) -> ServedSum:
    return ServedSum.of(LINEAR, {cohort[at : at + 32]: 1 for at in range(0, len(cohort), 32)})
