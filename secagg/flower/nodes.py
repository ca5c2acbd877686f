"""The server's view of the grid: each node's identity, who may train, and how to ask a node."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from logging import WARNING
from typing import Any, cast

from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.common import log
from flwr.serverapp import Grid

from secagg.errors import MessageError, RoundError, SecAggError, UnreachableError, UsageError
from secagg.flower import records
from secagg.flower.records import CONTROL, MESSAGES, OTHER_PLAN
from secagg.roles import Committee, Mode
from secagg.wire.identity import is_signed, public_identity

_BRIEF_SECONDS = 120  # the longest wait for a step that costs a node no work
_LOOKS = 2  # how often `FedAvg` lists the nodes to draw a sample, unless it has to wait for more


class Nodes:
    """Stands in for the grid when `FedAvg` samples, and shows it only the nodes that may train."""

    def __init__(self, committee: Committee, mode: Mode) -> None:
        self.grid: Grid
        self.timeout: float = 3600
        self.identities: dict[int, bytes] = {}
        self.first_model = b""  # the digest of the run's, which each node learns from its hello
        self.strict: set[int] = set()  # the nodes that refuse a server optimiser's model
        self._committee, self._needed = committee, committee.needed(mode)
        self._rosters: dict[bytes, set[bytes]] = {}  # by key holder
        self._contexts: dict[int, bytes] = {}  # by node, the last `plan.context_digest` it has sent
        self._greeted: set[int] = set()
        self._refusals: dict[int, str] = {}
        self._sent: list[Message] = []
        self._looks = 0

    def begin(self, grid: Grid) -> None:
        """Begin a round, in which each node that is not fully known is greeted once more."""
        self.sampling(grid)
        self._greeted = set(self._contexts)

    def sampling(self, grid: Grid) -> Grid:
        """Return the grid for `FedAvg` to draw one sample from."""
        self.grid, self._looks = grid, 0
        return cast(Grid, self)

    @property
    def roster(self) -> set[bytes] | None:
        """The clients that enough key holders accept, or None until enough have said so."""
        if len(self._rosters) < self._needed:
            return None
        counts = Counter(identity for roster in self._rosters.values() for identity in roster)
        return {identity for identity, count in counts.items() if count >= self._needed}

    def require_roster(self, quorum: int) -> None:
        """Raise if all key holders have sent their rosters, and too few sites are on them."""
        if len(self._rosters) == len(self._committee.members) and len(self.roster or ()) < quorum:
            raise UsageError(
                f"a round needs {quorum} sites, and the key holders' secagg-roster has "
                f"{len(self.roster or ())}; add sites, or choose another rule= or min_clients="
            )

    def online(self) -> dict[bytes, int]:
        """Greet any new nodes, and return each identity's node: the newest, if it has several."""
        online = set(self.grid.get_node_ids())
        if new := online - self._greeted:
            self._greeted |= new
            self._greet(new)
        if online and online <= self._refusals.keys():
            raise UsageError(
                f"no node can take part; one says: {next(iter(self._refusals.values()))}"
            )
        return {identity: node for node, identity in self.identities.items() if node in online}

    def get_node_ids(self) -> list[int]:
        self._looks += 1
        if self._looks > _LOOKS:  # the run is waiting, perhaps for a node that missed its hello
            self._greeted = set(self.identities)
        online, members = self.online(), self._committee.members
        if (roster := self.roster) is None:
            absent = ", ".join(holder.hex()[:8] for holder in members if holder not in online)
            log(WARNING, "secagg: waiting for the nodes of key holders: %s", absent)
            return []
        return [online[identity] for identity in sorted(online) if identity in roster]

    def sending(self, messages: list[Message]) -> list[Message]:
        """Remember what the strategy sends, so that `traced` can match the replies to it."""
        self._sent = messages
        return messages

    def traced(self, replies: Iterable[Message]) -> list[Message]:
        sent, self._sent = self._sent, []
        for reply in (traced := _traced(sent, replies)):
            node = reply.metadata.src_node_id
            if reply.has_error():
                if reply.error.code == OTHER_PLAN:  # the reply with its last change may be lost
                    self._contexts.pop(node, None)
            elif node in self.identities:
                context = records.control(reply.content).get("context")
                if isinstance(context, bytes):
                    self._contexts[node] = context
        return traced

    def usual_context(self, nodes: list[int]) -> bytes:
        """Return the context that most of these nodes have. The others will refuse the round."""
        counts = Counter(self._contexts[node] for node in nodes if node in self._contexts)
        return max(counts, key=counts.__getitem__, default=b"")

    def ask(
        self, step: str, holders: Iterable[bytes], request: Callable[[bytes], Iterable[bytes]]
    ) -> tuple[dict[bytes, list[bytes]], dict[bytes, Exception]]:
        """Send these identities their requests at once. Return the answers, and the faults."""
        online, asked, messages, answers = self.online(), {}, [], {}
        faults: dict[bytes, Exception] = {}
        for holder in holders:
            if holder not in online:
                faults[holder] = UnreachableError("its node is not connected")
                continue
            faults[holder] = UnreachableError("its node did not answer in time")
            content = RecordDict({CONTROL: ConfigRecord({"step": step})})
            content[MESSAGES] = records.carrying(request(holder))
            asked[online[holder]] = holder
            messages.append(Message(content, online[holder], MessageType.TRAIN))
        for reply in self._exchange(messages, brief=step == "abort"):
            if (sender := asked.get(reply.metadata.src_node_id)) is not None:
                try:
                    if reply.has_error():
                        raise RoundError(f"its node says: {reply.error.reason}")
                    answers[sender] = records.carried(reply.content)
                    faults.pop(sender, None)
                except SecAggError as error:
                    faults[sender] = error
        return answers, faults

    def tell(self, nodes: Iterable[int], control: ConfigRecord) -> list[Message]:
        """Send these nodes one control record, and return their replies."""
        content = RecordDict({CONTROL: control})
        messages = [Message(content, node, MessageType.TRAIN) for node in nodes]
        return self._exchange(messages, brief=control["step"] == "hello")

    def _exchange(self, messages: list[Message], *, brief: bool) -> list[Message]:
        timeout = min(self.timeout, _BRIEF_SECONDS) if brief else self.timeout
        replies = self.grid.send_and_receive(messages, timeout=timeout) if messages else ()
        return _traced(messages, replies)

    def _greet(self, nodes: set[int]) -> None:
        """Have these nodes prove their identities, by signing a fresh challenge."""
        challenge = os.urandom(32)
        hello = ConfigRecord({"step": "hello", "challenge": challenge})
        hello["first-model"] = self.first_model
        for reply in self.tell(sorted(nodes), hello):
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
            cause = f"it needs secagg_mod and a node configuration ({reply.error.reason})"
            raise MessageError("policy", cause)
        hello = records.control(reply.content)
        identity = public_identity("identity", records.bytes_in(hello, "identity"), "its identity")
        signature = records.bytes_in(hello, "signature")
        if not is_signed(identity, signature, records.greeting(challenge, node)):
            raise MessageError("signature", "it claims an identity that is not its own")
        if (
            not isinstance(context := hello.get("context"), bytes)
            or "server-optimiser" not in hello
        ):
            raise MessageError("version", "it runs an earlier release", remedies=["upgrade secagg"])
        if identity in self._committee.members:
            if not isinstance(roster := hello.get("roster"), bytes):
                raise MessageError("policy", "by its own configuration it is not a key holder")
            self._rosters[identity] = {roster[at : at + 32] for at in range(0, len(roster), 32)}
        self.identities[node], self._contexts[node] = identity, context
        (self.strict.discard if hello["server-optimiser"] else self.strict.add)(node)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("grid"), name)


def _traced(sent: list[Message], replies: Iterable[Message]) -> list[Message]:
    """Attribute each error to the node that was asked. The SuperLink reports losses as itself."""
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
