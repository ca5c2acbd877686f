"""A Flower round's plan: the digest of everything that the server can make a handler read.

A server that gave all nodes but one a learning rate of 0 would find that node's update in the sum.
So the proposal pins the plan, each node computes its own, and `ClientRole` joins only if they
agree. The plan covers the message, and the node's `context_digest`.
"""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager

from blake3 import blake3
from flwr.app import DEFAULT_TTL, ArrayRecord, ConfigRecord, Context, Message, Metadata, RecordDict
from flwr.app.message import make_message
from flwr.common.constant import SUPERLINK_NODE_ID

from secagg.errors import UsageError
from secagg.flower.config import NodeConfig
from secagg.flower.records import CONTROL

_HISTORY = "secagg.history"  # the record in `context.state` with the plans that have written there


def _digest(*parts: object) -> bytes:
    """Hash JSON's types, and bytes. No two different values have the same text."""
    text = json.dumps(parts, default=lambda data: {"blake3": blake3(data).hexdigest()})
    return blake3(text.encode(), derive_key_context="secagg flower plan 1").digest()


def _content_digest(content: RecordDict) -> bytes:
    """Hash every record, with its key and in its order."""
    described: list[object] = []
    for key, record in content.items():
        if isinstance(record, ArrayRecord):
            arrays = [(name, a.dtype, a.shape, a.stype, a.data) for name, a in record.items()]
            described.append((key, arrays))
        else:
            described.append((key, record.deflate()))  # this has the record's type too
    return _digest(described)


def _app_content(message: Message) -> RecordDict:
    return RecordDict({key: record for key, record in message.content.items() if key != CONTROL})


def plan_of(messages: list[Message], context: bytes) -> bytes:
    """Return the plan of these messages to nodes with this context. Raise if they differ."""
    contents = {id(message.content): message for message in messages}  # most share one object
    digests = {_content_digest(_app_content(message)) for message in contents.values()}
    kinds = {(message.metadata.message_type, message.metadata.group_id) for message in messages}
    if len(digests) > 1 or len(kinds) > 1:
        raise UsageError(
            "the strategy sends different messages to different nodes, which would let a server "
            "single out one node's update; send all nodes the same, and put what differs in each "
            "node's --node-config"
        )
    return _digest(*digests, *kinds, context)


def context_digest(context: Context, config: NodeConfig) -> bytes:
    """Return the digest of the run, and of the plans under which a handler has changed its state.

    A ServerApp's strategy has no context, so the nodes report this. It holds nothing of their data.
    """
    history = _history(context) if config.has_even_state else None
    return _digest(context.run_id, context.series_id, sorted(context.run_config.items()), history)


def _history(context: Context) -> object:
    return context.state.config_records.get(_HISTORY, ConfigRecord()).get("digest", b"")


@contextmanager
def noting_changes(context: Context, plan: bytes) -> Iterator[None]:
    """Enclose a handler's call, and add the plan to the history if the handler changes its state.

    Otherwise the server could use an earlier round, without one node, to spoil the others' state.
    """
    history = _history(context)
    context.state.pop(_HISTORY, None)
    before = _content_digest(context.state)
    try:
        yield
    finally:
        if _content_digest(context.state) != before:
            history = _digest(history, plan)
        if isinstance(history, bytes) and history:
            context.state[_HISTORY] = ConfigRecord({"digest": history})


@contextmanager
def keeping_configs(context: Context) -> Iterator[None]:
    """Enclose a handler's call, and undo its changes to the configurations. Flower stores those."""
    kept = context.run_config, context.node_config
    context.run_config, context.node_config = map(dict, kept)
    try:
        yield
    finally:
        context.run_config, context.node_config = kept


def for_handler(message: Message, context: Context) -> Message:
    """Return a copy of the message that has only what the plan covers, and the node's id.

    Some of Flower's metadata differs from node to node, so the node fills that in by itself.
    """
    metadata = Metadata(
        run_id=context.run_id,
        message_id="",
        src_node_id=SUPERLINK_NODE_ID,
        dst_node_id=context.node_id,
        reply_to_message_id="",
        group_id=message.metadata.group_id,
        created_at=time.time(),
        ttl=DEFAULT_TTL,
        message_type=message.metadata.message_type,
    )
    return make_message(metadata, _app_content(message))
