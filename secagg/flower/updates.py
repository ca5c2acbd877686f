"""A node's update: how it is read from a handler's reply, and kept until the round has its ranges.

Flower runs each message in a new process, so a stated update waits on the node's disk, encrypted
under the node's identity. Flower would store `context.state` in clear.
"""

from dataclasses import dataclass
from hashlib import sha256
from typing import Any, Self

from flwr.app import RecordDict

from secagg.errors import MessageError, UsageError
from secagg.flower import records, stores
from secagg.flower.config import NodeConfig
from secagg.roles import STATE, ClientRole
from secagg.weights import Payload, Weights
from secagg.weights.parts import part_of
from secagg.weights.weights import conformed, weights_over
from secagg.wire.identity import decrypt_stored, encrypt_stored

_PAYLOADS = ("reference", "update")  # the store's entries, beside the round's digest and its plan


def trained(content: RecordDict) -> Weights:
    if len(arrays := content.array_records) != 1:
        raise UsageError("the train handler must return exactly one ArrayRecord")
    return records.weights_of(*arrays.values())


def for_client(client: ClientRole, update: Weights) -> dict[str, Any]:
    """Return the keywords that give a client this update, with its floats in the round's dtypes."""
    layout = client.parameters.layout
    part = part_of(weights_over(conformed(update, layout, "the update")), layout)
    return {"update": part, "trained_as": part.trained_as}


@dataclass(frozen=True, repr=False)
class StatedUpdate:
    """What a node needs in order to join its round again, and upload. A run has one at a time."""

    plan: bytes
    reference: Weights
    update: Weights
    count: int  # the sample count that the node has stated

    def keep(self, config: NodeConfig, announcement: bytes) -> None:
        digest = sha256(announcement).digest()
        payloads = Payload(self.reference), Payload(self.update, self.count)
        with stores.opened(config, stores.UPDATE) as store, store.transaction():
            store.put(STATE, [digest, self.plan])
            for name, payload in zip(_PAYLOADS, payloads, strict=True):
                parts, context = payload.to_segments(), digest + name.encode()
                store.put(name, (encrypt_stored(config.identity, part, context) for part in parts))

    @classmethod
    def take(cls, config: NodeConfig, announcement: bytes) -> Self:
        """Return this round's update, and delete it, so that it is uploaded only once."""
        digest = sha256(announcement).digest()
        missing = MessageError("wrong-round", "this node holds no update for the round")
        if not stores.exists(config, stores.UPDATE):
            raise missing

        def payload(name: str) -> Payload:
            parts, context = store.get(name), digest + name.encode()
            return Payload.from_segments(decrypt_stored(config.identity, p, context) for p in parts)

        with stores.opened(config, stores.UPDATE) as store:
            if (head := store.get(STATE))[:1] != [digest]:
                raise missing
            store.delete(STATE)  # another process may be waiting for the store
            reference, update = map(payload, _PAYLOADS)
        stores.delete(config, stores.UPDATE)
        return cls(head[1], reference.weights, update.weights, update.get_degree())
