"""The strategy's link to a key holder that is a node of the grid."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, Message, MessageType, RecordDict

from secagg.errors import RoundError, UnreachableError
from secagg.flower import records
from secagg.flower.nodes import Nodes
from secagg.flower.records import CONTROL, MESSAGES
from secagg.roles import KeyHolderLink
from secagg.roles.links import Request
from secagg.weights import Weights


class NodeLink(KeyHolderLink):
    """It serves one round. The node keeps no model, so `arrays` go with every message."""

    def __init__(self, nodes: Nodes, arrays_key: str, arrays: ArrayRecord) -> None:
        self._nodes = nodes
        self._arrays_key = arrays_key
        self._arrays = arrays

    def announce(self, proposal: bytes, reference: Weights | None) -> bytes:
        return self._exchange("announce", [proposal])[0]

    def answer(self, request: Request) -> list[bytes]:
        return self._exchange("answer", request())

    def abort(self) -> None:
        self._exchange("abort", [b"abort"])

    def _exchange(self, step: str, messages: Iterable[bytes]) -> list[bytes]:
        if (node := self._nodes.key_holder_node()) is None:
            raise UnreachableError("the key holder's node is not connected")
        content = RecordDict()
        content[CONTROL] = records.order(step, self._arrays_key)
        content[MESSAGES] = records.carrying(messages)
        content[self._arrays_key] = self._arrays
        request = Message(content, node, MessageType.TRAIN)
        for reply in self._nodes.grid.send_and_receive([request], timeout=self._nodes.timeout):
            if reply.has_error():
                raise RoundError(f"the key holder says: {reply.error.reason}")
            return records.carried(reply.content)
        raise UnreachableError("the key holder's node did not answer in time")
