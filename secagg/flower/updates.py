"""A node's update: how it is read from a handler's reply, and kept until the round has its ranges.

Flower runs each message in a new process, so a stated update waits on the node's disk, encrypted
under the node's identity. Flower would store `context.state` in clear.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from flwr.app import RecordDict

from secagg._util import files
from secagg._util.binary import Reader, blob, pack
from secagg.errors import MessageError, UsageError
from secagg.flower import records
from secagg.flower.config import NodeConfig
from secagg.roles import LIFETIME, ClientRole
from secagg.weights import Payload, Weights
from secagg.weights.parts import part_of
from secagg.wire.identity import decrypt_stored, encrypt_stored

_FOLDER = "update"  # within the run's


def trained(content: RecordDict) -> Weights:
    if len(arrays := content.array_records) != 1:
        raise UsageError("the train handler must return exactly one ArrayRecord")
    return records.weights_of(*arrays.values())


def for_client(client: ClientRole, update: Weights, reference: Weights) -> dict[str, Any]:
    """Return the keywords that give a client this update, with its floats in the round's dtypes."""
    part = part_of(update, client.parameters.layout, reference=reference, whole=True)
    return {"update": part, "trained_as": part.trained_as}


@dataclass(frozen=True, repr=False)
class StatedUpdate:
    """What a node needs in order to join its round again, and upload. A run has one at a time."""

    plan: bytes
    reference: Weights
    update: Weights
    count: int  # the sample count that the node has stated

    def keep(self, config: NodeConfig, announcement: bytes) -> None:
        files.make_folder((path := _path(config, announcement)).parent)
        with files.atomic(path) as file:
            file.write(blob(self.plan))
            for payload in (Payload(self.reference), Payload(self.update, self.count)):
                file.write(pack("I", len(parts := payload.to_segments())))
                for part in parts:
                    file.write(blob(encrypt_stored(config.identity, part, path.name.encode())))

    @classmethod
    def take(cls, config: NodeConfig, announcement: bytes) -> Self:
        """Return this round's update, and delete it, so that it is uploaded only once."""
        path = _path(config, announcement)
        with files.trying_to(f"take the update from {path.parent}"):
            try:  # of two processes, only one can rename it
                taken = path.rename(path.with_name(os.urandom(8).hex()))
            except FileNotFoundError:
                raise MessageError("wrong-round", "this node has no update for the round") from None
            reader = Reader(taken.read_bytes(), "the stated update", "wait for the next round")
            taken.unlink()
            files.sync_folder(path.parent)

        def payload() -> Payload:
            parts, context = [reader.blob() for _ in range(reader.one("I"))], path.name.encode()
            return Payload.from_segments(
                decrypt_stored(config.identity, bytes(part), context) for part in parts
            )

        plan, reference, update = bytes(reader.blob()), payload(), payload()
        return cls(plan, reference.weights, update.weights, update.get_degree())


def _path(config: NodeConfig, announcement: bytes) -> Path:
    return config.folder / _FOLDER / sha256(announcement).hexdigest()


def forget(config: NodeConfig) -> None:
    """Delete this run's update, and those of runs that were cut off and whose keys have expired."""
    own, expired = config.folder / _FOLDER, time.time() - LIFETIME
    for path in config.folder.parent.glob(f"*/{_FOLDER}/*"):
        with suppress(OSError):
            if path.parent == own or path.stat().st_mtime < expired:
                path.unlink()
