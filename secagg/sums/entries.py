"""A site's memory of the values that it has entered into sums.

Under one name, a site only ever sends the values that it sent first, so another try with the same
sites reveals nothing new. `secagg.roles.rosters` has the rule for a sum with other sites.
"""

import os
from hashlib import sha256
from pathlib import Path

import numpy as np

from secagg._util import files
from secagg._util.binary import Reader, pack
from secagg.errors import MessageError, StorageError, UsageError
from secagg.sums.summand import Summand
from secagg.weights.dtypes import Array
from secagg.wire.identity import Identity, decrypt_stored, encrypt_stored

_VALUES, _VERSION = b"SASV", 2
_UNVERIFIED = 1  # the version of a release that could not verify a sum. The fields are the same
_RESTORE = "restore it from a backup, or use another name at every site"


def _read(path: Path) -> tuple[int, bytes]:
    reader = Reader(files.read(path), str(path), _RESTORE)
    try:
        version = reader.preamble(_VALUES, _UNVERIFIED, _VERSION)
    except MessageError as error:
        raise StorageError(str(error)) from None
    return version, bytes(reader.rest())


class Entry:
    """What a site has entered under one name. Several processes may share the folder."""

    def __init__(self, folder: Path, identity: Identity, summand: Summand) -> None:
        self._identity, self._summand = identity, summand
        self._name = sha256(summand.description.name.encode()).hexdigest()
        self._path = folder / "values" / self._name

    def earlier(self) -> Array | None:
        """Return the values that the site has entered, if it has. Raise unless they are these."""
        if not os.path.exists(self._path):
            return None
        (_, stored), description = _read(self._path), self._summand.description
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

    @property
    def predates_verification(self) -> bool:
        """Whether the site has sent to this sum under an earlier release, and not since."""
        return os.path.exists(self._path) and _read(self._path)[0] == _UNVERIFIED

    def enter(self) -> Array:
        """Return the values to send, once they are durably on record."""
        if (vector := self.earlier()) is None:
            secret = self._summand.description.digest + self._summand.vector.astype("<f8").tobytes()
            sealed = encrypt_stored(self._identity, secret, self._name.encode())
            files.make_folder(self._path.parent)
            with files.atomic(self._path, replace=False) as file:
                file.write(_VALUES + pack("B", _VERSION) + sealed)
            return self.enter()  # another process may have come first
        if self.predates_verification:
            _, sealed = _read(self._path)
            with files.atomic(self._path) as file:
                file.write(_VALUES + pack("B", _VERSION) + sealed)
        return vector
