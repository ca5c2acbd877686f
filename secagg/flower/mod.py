"""The node's side: a mod that encrypts what the train handler returns, or holds the key."""

from collections.abc import Callable
from typing import Any

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict

from secagg._util.checks import whole
from secagg._util.keywrap import environment_passphrase
from secagg.errors import MessageError, RangeError, SecAggError, UsageError
from secagg.flower import records
from secagg.flower.records import CONTROL, MESSAGES
from secagg.roles import Client
from secagg.roles.resumable import ResumableKeyHolder
from secagg.wire.identity import Identity, from_hex, sign

Handler = Callable[[Message, Context], Message]
# Error codes in replies, clear of Flower's own.
REFUSED, INVALID_UPDATE = 1001, 1002
_STATE = "secagg.key-holder"


def _setting(context: Context, name: str, default: Any = None) -> Any:
    if (value := context.node_config.get(f"secagg-{name}", default)) is None:
        raise UsageError(f"the node configuration lacks secagg-{name}; see docs/flower.md")
    return value


def _public(context: Context, name: str) -> bytes:
    return from_hex(f"secagg-{name}", _setting(context, name))


def _roster(context: Context) -> list[bytes]:
    return [from_hex("secagg-roster", word) for word in str(_setting(context, "roster")).split(",")]


def secagg_mod(message: Message, context: Context, call_next: Handler) -> Message:
    """Give this to the ClientApp: `ClientApp(mods=[secagg_mod])`, first among its mods.

    No array leaves the node in plaintext: without a valid announcement, the reply is an error.
    """
    try:
        return _handle(message, context, call_next)
    except SecAggError as error:
        code = INVALID_UPDATE if isinstance(error, RangeError) else REFUSED
        return Message(Error(code, f"secagg: {error}"), reply_to=message)


def _handle(message: Message, context: Context, call_next: Handler) -> Message:
    control = records.control(message.content)
    if not message.metadata.message_type.startswith(MessageType.TRAIN):
        reply = call_next(message, context)
        if reply.has_content() and reply.content.array_records:
            raise UsageError("only a train handler may return arrays, as only those are encrypted")
        return reply
    if (step := control.get("step")) is None:
        raise MessageError(
            "policy", "there is no announcement; the ServerApp must use SecureFedAvg"
        )
    identity = Identity.load(str(_setting(context, "identity")), environment_passphrase())
    holds_key = identity.public == _public(context, "key-holder")
    if step == "hello":
        statement = records.greeting(records.bytes_in(control, "challenge"), context.node_id)
        hello = ConfigRecord({"identity": identity.public, "signature": sign(identity, statement)})
        if holds_key:
            hello["roster"] = b"".join(_roster(context))
        return Message(RecordDict({CONTROL: hello}), reply_to=message)
    if holds_key == (step == "train"):
        raise MessageError("policy", "the key holder does not train, and no other node holds a key")
    if holds_key:
        return _hold_key(message, context, identity)
    return _train(message, context, call_next, identity)


def _reference(message: Message) -> Any:
    key = records.control(message.content).get("arrays")
    if not isinstance(key, str) or key not in message.content.array_records:
        raise MessageError("malformed", "the message has no model")
    return records.weights_of(message.content.array_records[key])


def _train(message: Message, context: Context, call_next: Handler, identity: Identity) -> Message:
    control = records.control(message.content)
    if not isinstance(clip := _setting(context, "clip", False), bool):
        raise UsageError("secagg-clip must be true or false, without quotes")
    named = "secagg-aggregator" in context.node_config
    client = Client(
        identity,
        records.bytes_in(control, "announcement"),
        key_holder=_public(context, "key-holder"),
        aggregator=_public(context, "aggregator") if named else None,
        reference=_reference(message),
        min_clients=_setting(context, "min-clients", 2),
        engine=_setting(context, "engine", "seal"),
    )
    content = message.content  # which the strategy may share among its messages
    message.content = RecordDict({key: record for key, record in content.items() if key != CONTROL})
    reply = call_next(message, context)
    if reply.has_error():
        return reply
    if len(arrays := reply.content.array_records) != 1:
        raise UsageError("the train handler must return exactly one ArrayRecord")
    [(key, record)], degree = arrays.items(), None
    if client._scheme.terms.declared:
        weighted_by = str(control.get("weighted-by"))
        counts = [m[weighted_by] for m in reply.content.metric_records.values() if weighted_by in m]
        if len(counts) != 1:
            raise UsageError(f"the train handler must return the metric {weighted_by!r}, once")
        degree = whole(weighted_by, counts[0], 1)
    upload = client.upload(records.weights_of(record), degree=degree, clip=clip)
    rest = {name: other for name, other in reply.content.items() if name != key}
    reply.content = RecordDict({**rest, MESSAGES: records.carrying(upload)})
    return reply


def _hold_key(message: Message, context: Context, identity: Identity) -> Message:
    """Each message runs in a new process, so the round lives in `context.state`."""

    def save(state: bytes) -> None:
        context.state[_STATE] = records.carrying([state])

    messages = records.carried(message.content)
    step = records.control(message.content).get("step")
    if step != "announce" and _STATE not in context.state:
        raise MessageError("wrong-round", "this node holds no round's key")
    holder = ResumableKeyHolder(
        identity,
        messages[0] if step == "announce" else None,
        None if step == "announce" else records.carried(context.state, _STATE)[0],
        save,
        aggregator=_public(context, "aggregator"),
        roster=_roster(context),
        reference=_reference(message),
        min_clients=_setting(context, "min-clients", 2),
    )
    if step == "abort":
        holder.abort()
    answer = holder.answer(messages) if step == "answer" else [holder.announcement]
    return Message(RecordDict({MESSAGES: records.carrying(answer)}), reply_to=message)
