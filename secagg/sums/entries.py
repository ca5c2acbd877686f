"""A site's memory of what it has entered into sums, which keeps two sums from exposing a site.

Under one name, a site only ever sends the values that it sent first. A sum needs every site, so
another try with the same sites reveals nothing new. With other sites, the key holders apply their
rule on repeats. Under a new name they cannot know that the values are the same, so the site applies
that rule too.
"""

import json
import os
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
_MARKED_BITS = 20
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
        # Unrelated sums often have only zeros at one site. In a repeat, another site will refuse.
        if vector.any() and not proposal.parameters.noise:
            self._require_hiding(vector, proposal)
        return vector

    def _require_hiding(self, vector: Array, proposal: Proposal) -> None:
        """Raise if these values have been in a sum whose sites differed by one or two."""
        folder, cohort = self._folder / "cohorts" / self._mark(vector), b"".join(proposal.roster)
        earlier = {_served(_read(path, _COHORT)) for path in folder.glob("[0-9a-f]*")}
        waived = proposal.require_safeguards().may_reveal
        rule = RepeatRule(proposal.parameters.min_clients, False, waived)
        if exposed := rule.all_exposed(earlier, {_served(cohort)}):
            # A site that has left has no name in the file, so may_reveal needs all its digits.
            at_risk = (site.hex()[: 8 if site in proposal.roster else 64] for site in exposed)
            raise RoundError(
                "this site has entered the same values into an earlier sum, which had other "
                "sites, so the difference between the two could reveal what one site sent",
                option="may_reveal",
                remedies=[
                    "use the earlier sum if it has a result",
                    "name those at risk with {may_reveal}",
                    "if this is another quantity that happens to be equal, pass it under a key of "
                    "its own",
                ],
                details=f". At risk: {', '.join(sorted(at_risk))}",
            )
        if _served(cohort) not in earlier:
            stored = _COHORT + pack("B", _VERSION) + cohort
            files.write_once(folder / sha256(cohort).hexdigest(), stored)

    def _mark(self, vector: Array) -> str:
        """Name these arrays and their values' first six digits. That takes the site's key."""
        mantissas, exponents = np.frexp(vector + 0.0)
        rounded = np.ldexp(np.rint(np.ldexp(mantissas, _MARKED_BITS)), exponents - _MARKED_BITS)
        entries = json.dumps(self._summand.description.entries).encode()
        content = sha256(entries + rounded.astype("<f8").tobytes()).digest()
        return sha256(sign(self._identity, _COHORT + content)).hexdigest()


def _served(cohort: bytes) -> ServedSum:
    return ServedSum.of(LINEAR, {cohort[at : at + 32]: 1 for at in range(0, len(cohort), 32)})
