"""A service's state folder."""

import sqlite3
from contextlib import closing

import pytest

from secagg import Identity
from secagg.errors import StorageError
from secagg.storage.store import Store


def test_state_has_a_version_an_owner_and_one_user(tmp_path):
    owner = Identity.generate()
    with closing(Store(tmp_path, owner)), pytest.raises(StorageError, match="another process"):
        Store(tmp_path, owner)
    with pytest.raises(StorageError, match="another identity"):
        Store(tmp_path, Identity.generate())
    with closing(sqlite3.connect(tmp_path / "state.sqlite")) as database:
        database.execute("PRAGMA user_version=3")
    with pytest.raises(StorageError, match="format version 3"):
        Store(tmp_path, owner)
