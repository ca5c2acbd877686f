"""The stores in which a node keeps a run's secrets from one message to the next."""

import shutil
import time
from contextlib import closing, suppress
from pathlib import Path

from secagg.errors import StorageError
from secagg.flower.config import NodeConfig
from secagg.roles import LIFETIME, STATE
from secagg.storage.store import Store
from secagg.wire.identity import Identity

KEY, UPDATE = "key", "update"  # the stores' folders, within the run's


def opened(config: NodeConfig, name: str) -> closing[Store]:
    return _opened(config.folder / name, config.identity)


def _opened(folder: Path, identity: Identity) -> closing[Store]:
    return closing(Store(folder, identity, patience=60))


def exists(config: NodeConfig, name: str) -> bool:
    return (config.folder / name).exists()


def delete(config: NodeConfig, name: str) -> None:
    _delete(config.folder / name, config.identity)


def delete_abandoned(config: NodeConfig) -> None:
    """Delete what runs that were cut off have left, once their rounds' keys have expired."""
    for stored in config.folder.parent.glob("*/*/state.sqlite"):
        with suppress(OSError, StorageError):
            if stored.stat().st_mtime < time.time() - LIFETIME:
                _delete(stored.parent, config.identity)


def _delete(folder: Path, identity: Identity) -> None:
    if folder.exists():
        with _opened(folder, identity) as store:
            store.delete(STATE)  # this overwrites a key, which removing the file would not
        shutil.rmtree(folder, ignore_errors=True)
