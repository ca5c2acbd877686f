"""A key holder on a node, where Flower runs each message in a new process.

The key holder writes its state to the node's disk before an answer leaves. `context.state` would
not do: Flower stores it only after the reply, and may fail to. The key holder could then forget a
sum that it has served, and serve a second one.
"""

import shutil
import time
from contextlib import closing, suppress
from pathlib import Path

from secagg.errors import MessageError, StorageError
from secagg.flower import trust
from secagg.flower.config import NodeConfig
from secagg.roles import LIFETIME, STATE, KeyHolderRole
from secagg.storage.journals import StoredJournal
from secagg.storage.store import Store
from secagg.wire.identity import Identity


def serve(config: NodeConfig, step: object, messages: list[bytes]) -> list[bytes]:
    """Carry out a key holder's step, and return the reply's messages."""
    identity, folder = config.identity, config.folder / "key"
    own, memory = config.as_key_holder, config.memory
    if step == "announce":
        _forget_abandoned(config.folder.parent, identity)
    with closing(Store(folder, identity, patience=60)) as store:
        journal = StoredJournal(store)
        if step == "announce":
            offer = KeyHolderRole.accept(identity, messages[0], own, memory, journal=journal).offer
            return [offer, *trust.countersigned(config, messages[1:])]
        if (holder := KeyHolderRole.resume(identity, journal, memory)) is None:
            raise MessageError("wrong-round", "this node holds no round's key")
        own.check(identity.public, holder.proposal)  # the node may have become stricter since
        return list((holder.answer_metrics if step == "metrics" else holder.answer)(messages))


def forget(config: NodeConfig) -> None:
    """Delete this run's key, if the node has one."""
    _forget(config.folder / "key", config.identity)


def _forget_abandoned(runs: Path, identity: Identity) -> None:
    """Delete the keys of runs that were cut off, once those keys have expired."""
    for stored in runs.glob("*/key/state.sqlite"):
        with suppress(OSError, StorageError):
            if stored.stat().st_mtime < time.time() - LIFETIME:
                _forget(stored.parent, identity)


def _forget(folder: Path, identity: Identity) -> None:
    if folder.exists():
        with closing(Store(folder, identity, patience=60)) as store:
            store.delete(STATE)  # this overwrites the key, which removing the file would not
        shutil.rmtree(folder, ignore_errors=True)
