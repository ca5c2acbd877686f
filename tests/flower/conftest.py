import os
import sqlite3
from functools import cache, partial

import pytest
from flower_grid import flower_task
from nacl.signing import VerifyKey


class _Unsynced(sqlite3.Connection):
    def execute(self, statement, *values):
        return super().execute(statement.replace("synchronous=FULL", "synchronous=OFF"), *values)


@pytest.fixture(autouse=True)
def _task(monkeypatch):
    """No test here cuts the power, and waiting for the disk would take much of their time."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=_Unsynced))
    # Every node checks the same signatures again. A check that fails is not remembered.
    monkeypatch.setattr(VerifyKey, "verify", cache(VerifyKey.verify))
    with flower_task():
        yield
