"""Which identity each of a grid's nodes has, and which of them may train."""

import os
from collections import Counter
from collections.abc import Iterable
from logging import WARNING
from typing import Any, Self

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from secagg.errors import MessageError, SecAggError, UsageError
from secagg.flower import records
from secagg.roles import Committee
from secagg.wire.identity import is_signed, public_identity

_BRIEF_SECONDS = 120  # for a step that takes a node no time
_LOOKS = 2  # at the nodes, that `FedAvg` takes to sample if it need not wait


class Nodes:
    """Stands in for the grid when `FedAvg` samples, and shows it only nodes that may train."""

    def __init__(self, committee: Committee, roster: set[bytes] | None) -> None:
        """Without a `roster`, the key holders are nodes, and it is theirs."""
        self.grid: Grid
        self.timeout: float = 3600
        self.needed = 1  # of the key holders, for a round to open
        self.identities: dict[int, bytes] = {}
        self._committee, self._roster = committee, roster
        self._rosters: dict[bytes, set[bytes]] = {}
        self._asked: set[int] = set()
        self._refusals: dict[int, str] = {}
        self._sent: list[Message] = []
        self._looks = 0

    def begin(self, grid: Grid) -> None:
        """Those that were left out are greeted again, once a round."""
        self.sampling(grid)
        self._asked = set(self.identities)

    def sampling(self, grid: Grid) -> Self:
        self.grid, self._looks = grid, 0
        return self

    @property
    def roster(self) -> set[bytes] | None:
        """Those whom enough key holders would seat, once that is known."""
        if self._roster is not None or len(self._rosters) < self.needed:
            return self._roster
        seats = Counter(identity for roster in self._rosters.values() for identity in roster)
        return {identity for identity, count in seats.items() if count >= self.needed}

    def require_roster(self, quorum: int) -> None:
        """Once every key holder has named too few sites, it is no use waiting for more."""
        if len(self._rosters) == len(self._committee.members) and len(self.roster or ()) < quorum:
            raise UsageError(
                f"a round needs {quorum} sites, and the key holders' secagg-roster has "
                f"{len(self.roster or ())}; add sites, or choose another rule= or min_clients="
            )

    def online(self) -> dict[bytes, int]:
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

    def get_node_ids(self) -> list[int]:
        self._looks += 1
        if self._looks > _LOOKS:  # the run waits, perhaps for one that missed its hello
            self._asked = set(self.identities)
        online, members = self.online(), self._committee.members
        if (roster := self.roster) is None:
            absent = ", ".join(holder.hex()[:8] for holder in members if holder not in online)
            log(WARNING, "secagg: waiting for the nodes of key holders: %s", absent)
            return []
        allowed = online.keys() - (() if self._committee.size else members)
        return [online[identity] for identity in sorted(allowed) if identity in roster]

    def sending(self, messages: list[Message]) -> list[Message]:
        """Note what the strategy sends, for `traced`."""
        self._sent = messages
        return messages

    def traced(self, replies: Iterable[Message]) -> list[Message]:
        sent, self._sent = self._sent, []
        return _traced(sent, replies)

    def exchange(self, messages: list[Message], *, brief: bool) -> list[Message]:
        timeout = min(self.timeout, _BRIEF_SECONDS) if brief else self.timeout
        replies = self.grid.send_and_receive(messages, timeout=timeout) if messages else ()
        return _traced(messages, replies)

    def _greet(self, nodes: set[int]) -> None:
        challenge = os.urandom(32)
        content = RecordDict(
            {records.CONTROL: ConfigRecord({"step": "hello", "challenge": challenge})}
        )
        hellos = [Message(content, node, MessageType.TRAIN) for node in sorted(nodes)]
        for reply in self.exchange(hellos, brief=True):
            node = reply.metadata.src_node_id
            if reply.has_error() and reply.error.code in records.UNDELIVERED:
                log(WARNING, "secagg: node %d has missed its hello: %s", node, reply.error.reason)
                continue
            try:
                self._enrol(node, reply, challenge)
                self._refusals.pop(node, None)
            except SecAggError as error:
                if self._refusals.get(node) != str(error):
                    log(WARNING, "secagg: node %d is left out: %s", node, error)
                self._refusals[node] = str(error)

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
        if identity in self._committee.members and self._roster is None:
            if not isinstance(roster := hello.get("roster"), bytes):
                raise MessageError("policy", "by its own settings it is not a key holder")
            self._rosters[identity] = {roster[at : at + 32] for at in range(0, len(roster), 32)}
        self.identities[node] = identity

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("grid"), name)


def _traced(sent: list[Message], replies: Iterable[Message]) -> list[Message]:
    """The SuperLink reports a lost node or message under its own id. Put the node's there."""
    asked = {message.metadata.message_id: message.metadata for message in sent}
    traced = []
    for reply in replies:
        to = asked.get(reply.metadata.reply_to_message_id)
        if to and to.message_id and reply.has_error():
            question = Message(RecordDict(), to.dst_node_id, to.message_type)
            traced.append(Message(reply.error, reply_to=question))
        else:
            traced.append(reply)
    return traced
