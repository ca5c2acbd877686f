"""Which identity each of a grid's nodes has."""

import os
from collections.abc import Iterable
from logging import WARNING
from typing import Any

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from secagg.errors import MessageError, SecAggError, UsageError
from secagg.flower import records
from secagg.wire.identity import is_signed, public_identity

_HELLO_SECONDS = 120


class Nodes:
    """Stands in for the grid when `FedAvg` samples, and shows it only nodes that may train."""

    def __init__(self, key_holder: bytes, roster: Iterable[bytes] | None, *, in_grid: bool) -> None:
        self.grid: Grid
        self.timeout: float = 3600
        self._key_holder, self._in_grid = key_holder, in_grid
        self._roster = None if roster is None else set(roster)
        self.identities: dict[int, bytes] = {}
        self._asked: set[int] = set()
        self._refusals: dict[int, str] = {}

    def begin(self, grid: Grid) -> None:
        """Those that did not answer are asked again, once a round."""
        self.grid, self._asked = grid, set(self.identities)

    def _online(self) -> dict[bytes, int]:
        """One node for each identity: the newest, if a site has come back under a new id."""
        online = set(self.grid.get_node_ids())
        if new := online - self._asked:
            self._asked |= new
            self._greet(new)
        if online and online <= self._refusals.keys():
            raise UsageError(
                f"no node can take part; one says: {next(iter(self._refusals.values()))}"
            )
        return {identity: node for node, identity in self.identities.items() if node in online}

    def key_holder_node(self) -> int | None:
        return self._online().get(self._key_holder)

    def get_node_ids(self) -> list[int]:
        online = self._online()
        if self._in_grid and self._key_holder not in online:
            short = self._key_holder.hex()[:8]
            log(WARNING, "secagg: waiting for the key holder's node, %s", short)
        if self._in_grid and self._roster is None:
            return []
        allowed = online.keys() - {self._key_holder}
        if self._roster is not None:
            allowed &= self._roster
        return [online[identity] for identity in sorted(allowed)]

    def _greet(self, nodes: set[int]) -> None:
        challenge = os.urandom(32)
        content = RecordDict(
            {records.CONTROL: ConfigRecord({"step": "hello", "challenge": challenge})}
        )
        hellos = [Message(content, node, MessageType.TRAIN) for node in sorted(nodes)]
        for reply in self.grid.send_and_receive(hellos, timeout=min(self.timeout, _HELLO_SECONDS)):
            node = reply.metadata.src_node_id
            try:
                self._enrol(node, reply, challenge)
                self._refusals.pop(node, None)
            except SecAggError as error:
                self._refusals[node] = str(error)
                log(WARNING, "secagg: node %d is left out: %s", node, error)

    def _enrol(self, node: int, reply: Message, challenge: bytes) -> None:
        if reply.has_error():
            raise MessageError(
                "policy", f"it needs secagg_mod and its settings ({reply.error.reason})"
            )
        hello = records.control(reply.content)
        identity = public_identity("identity", records.bytes_in(hello, "identity"), "its identity")
        signature = records.bytes_in(hello, "signature")
        if not is_signed(identity, signature, records.greeting(challenge, node)):
            raise MessageError("signature", "it claims an identity that is not its own")
        if identity == self._key_holder and self._in_grid:
            roster = records.bytes_in(hello, "roster")
            self._roster = {roster[at : at + 32] for at in range(0, len(roster), 32)}
        self.identities[node] = identity

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("grid"), name)
