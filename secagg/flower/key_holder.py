"""A key holder on a node, where Flower runs each message in a new process.

The key holder writes its state to the node's disk before an answer leaves. `context.state` would
not do: Flower stores it only after the reply, and may fail to. The key holder could then forget a
sum that it has served, and serve a second one.
"""

from secagg.errors import MessageError
from secagg.flower import stores
from secagg.flower.config import NodeConfig
from secagg.roles import KeyHolderRole
from secagg.storage.journals import StoredJournal


def serve(config: NodeConfig, step: object, messages: list[bytes]) -> list[bytes]:
    """Carry out a key holder's step, and return the reply's messages."""
    identity, own, memory = config.identity, config.as_key_holder, config.memory
    if step == "announce":
        stores.delete_abandoned(config)
    with stores.opened(config, stores.KEY) as store:
        journal = StoredJournal(store)
        if step == "announce":
            return [KeyHolderRole.accept(identity, messages[0], own, memory, journal=journal).offer]
        if (holder := KeyHolderRole.resume(identity, journal, memory)) is None:
            raise MessageError("wrong-round", "this node holds no round's key")
        own.check(identity.public, holder.proposal)  # the node may have become stricter since
        return list((holder.answer_metrics if step == "metrics" else holder.answer)(messages))
