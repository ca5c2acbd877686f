"""A key holder on a node, where each message runs in a new process.

Its state is on the node's disk before its answer leaves. Flower stores `context.state` only after
the reply, and may fail to, which would undo a pin.
"""

import shutil
import time
from contextlib import closing, suppress
from pathlib import Path

from secagg.errors import MessageError, StorageError
from secagg.storage.journals import StoredJournal
from secagg.storage.store import Store
from secagg.flower.config import NodeConfig
from secagg.roles import STATE, KeyHolder
from secagg.weights import Weights
from secagg.wire.identity import Identity

_WEEK = 7 * 24 * 3600


def hold_key(
    config: NodeConfig, step: object, messages: list[bytes], reference: Weights | None
) -> list[bytes]:
    identity, folder, is_new = config.identity, config.folder / "key", step == "announce"
    if is_new:
        for stale in config.runs.glob("*/key/state.sqlite"):  # of runs that were cut off
            with suppress(OSError, StorageError):
                if stale.stat().st_mtime < time.time() - _WEEK:
                    forget(stale.parent, identity)
    with closing(Store(folder, identity, patience=60)) as store:
        if not (is_new or store.get(STATE, 0, 1)):
            raise MessageError("wrong-round", "this node holds no round's key")
        committee = config.committee.keywords if config.committee.size else {}
        holder = KeyHolder(
            identity,
            messages[0] if is_new else None,
            aggregator=config.aggregator,
            roster=config.roster,
            reference=reference,
            min_clients=config.get("min-clients"),
            journal=StoredJournal(store),
            **committee,
        )
        return [holder.offer] if is_new else list(holder.answer(messages))


def forget(folder: Path, identity: Identity) -> None:
    if folder.exists():
        with closing(Store(folder, identity, patience=60)) as store:
            store.delete(STATE)  # which overwrites it
        shutil.rmtree(folder, ignore_errors=True)
