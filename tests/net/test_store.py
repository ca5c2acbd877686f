"""A party's SQLite store."""

import sqlite3
from contextlib import closing

import pytest

from secagg import Identity
from secagg.errors import StorageError
from secagg.storage.store import InUseError, Store


def test_state_has_a_version_an_owner_and_one_user(tmp_path):
    owner = Identity.generate()
    with closing(Store(tmp_path, owner)), pytest.raises(InUseError, match="another process"):
        Store(tmp_path, owner)
    with pytest.raises(StorageError, match="another identity"):
        Store(tmp_path, Identity.generate())
    with closing(sqlite3.connect(tmp_path / "state.sqlite")) as database:
        database.execute("PRAGMA user_version=3")
    with pytest.raises(StorageError, match="format version 3"):
        Store(tmp_path, owner)


def test_only_a_lock_counts_as_being_in_use(tmp_path):
    with closing(Store(tmp_path, Identity.generate())) as store:
        with pytest.raises(StorageError, match="no such table") as caught, store.transaction():
            store._db.execute("SELECT * FROM locked")
        assert not isinstance(caught.value, InUseError)
    with pytest.raises(StorageError, match="closed"):
        store.get("owner")
