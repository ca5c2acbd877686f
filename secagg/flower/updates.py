"""A node's update: how it is read from a handler's reply, and what the node keeps during a round.

Flower runs each message in a new process. So a stated update waits for the ranges, and the round's
reference for the release, on the node's disk and encrypted under the node's identity. Flower would
store `context.state` in clear.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, BinaryIO, Self

from flwr.app import RecordDict

from secagg._util import files
from secagg._util.binary import Reader, blob, pack
from secagg.errors import MessageError, UsageError
from secagg.flower import records
from secagg.flower.config import NodeConfig
from secagg.flower.lineage import Lineage
from secagg.roles import LIFETIME, ClientRole
from secagg.weights import Payload, Weights
from secagg.weights.parts import part_of
from secagg.weights.weights import segments_of
from secagg.wire.identity import decrypt_stored, encrypt_stored

_UPDATE, _REFERENCE = "update", "reference"  # folders within the run's
_MAGIC, _VERSION = b"SAFR", 1


def trained(content: RecordDict) -> Weights:
    if len(arrays := content.array_records) != 1:
        raise UsageError("the train handler must return exactly one ArrayRecord")
    return records.weights_of(*arrays.values())


def for_client(client: ClientRole, update: Weights, reference: Weights) -> dict[str, Any]:
    """Return the keywords that give a client this update, with its floats in the round's dtypes."""
    part = part_of(update, client.parameters.layout, reference=reference, whole=True)
    return {"update": part, "trained_as": part.trained_as}


@dataclass(frozen=True, repr=False)
class Reference:
    """The model that a node has trained from, and will add the round's sum to."""

    lineage: Lineage
    model: Weights

    def keep(self, config: NodeConfig, announcement: bytes) -> None:
        files.make_folder((path := _path(config, _REFERENCE, announcement)).parent)
        with files.atomic(path) as file:
            file.write(_MAGIC + pack("B", _VERSION))
            _write(file, config, path, [self.lineage.to_bytes(), *segments_of(self.model)])

    @classmethod
    def kept(cls, config: NodeConfig, announcement: bytes) -> Self | None:
        if not (path := _path(config, _REFERENCE, announcement)).exists():
            return None
        reader = Reader(files.read(path), "the kept reference", "wait for the next round")
        reader.preamble(_MAGIC, _VERSION)
        parts = _read(reader, config, path)
        return cls(Lineage.from_bytes(next(parts, b"")), Payload.from_segments(parts).weights)


@dataclass(frozen=True, repr=False)
class StatedUpdate:
    """What a node needs beside the reference to join its round again, and upload."""

    plan: bytes
    update: Weights
    count: int  # the sample count that the node has stated

    def keep(self, config: NodeConfig, announcement: bytes) -> None:
        files.make_folder((path := _path(config, _UPDATE, announcement)).parent)
        with files.atomic(path) as file:
            file.write(blob(self.plan))
            _write(file, config, path, Payload(self.update, self.count).to_segments())

    @classmethod
    def take(cls, config: NodeConfig, announcement: bytes) -> tuple[Self, Weights]:
        """Return this round's update and reference. Delete the update, so it is uploaded once."""
        path = _path(config, _UPDATE, announcement)
        missing = MessageError("wrong-round", "this node has no update for the round")
        with files.trying_to(f"take the update from {path.parent}"):
            try:  # of two processes, only one can rename it
                taken = path.rename(path.with_name(os.urandom(8).hex()))
            except FileNotFoundError:
                raise missing from None
            reader = Reader(taken.read_bytes(), "the stated update", "wait for the next round")
            taken.unlink()
            files.sync_folder(path.parent)
        if (reference := Reference.kept(config, announcement)) is None:
            raise missing
        plan, update = bytes(reader.blob()), Payload.from_segments(_read(reader, config, path))
        return cls(plan, update.weights, update.get_degree()), reference.model


def _path(config: NodeConfig, folder: str, announcement: bytes) -> Path:
    return config.folder / folder / sha256(announcement).hexdigest()


def _write(file: BinaryIO, config: NodeConfig, path: Path, parts: list[bytes]) -> None:
    file.write(pack("I", len(parts)))
    for part in parts:
        file.write(blob(encrypt_stored(config.identity, part, path.name.encode())))


def _read(reader: Reader, config: NodeConfig, path: Path) -> Iterator[bytes]:
    for _ in range(reader.one("I")):
        yield decrypt_stored(config.identity, bytes(reader.blob()), path.name.encode())


def forget(config: NodeConfig) -> None:
    """Delete this run's update and reference, and those of runs that were cut off long ago."""
    expired = time.time() - LIFETIME
    for folder in (_UPDATE, _REFERENCE):
        for path in config.folder.parent.glob(f"*/{folder}/*"):
            with suppress(OSError):
                if path.parent.parent == config.folder or path.stat().st_mtime < expired:
                    path.unlink()
