"""The node's side: a mod that encrypts what the train handler returns, or holds the key."""

from collections.abc import Callable
from typing import Any

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, RecordDict

from secagg._util.checks import whole
from secagg._util.keywrap import ENVIRONMENT, environment_passphrase
from secagg._util.wording import worded
from secagg.errors import MessageError, RangeError, SecAggError, UsageError
from secagg.flower import records
from secagg.flower.records import CONTROL, MESSAGES
from secagg.roles import Client, Journal, KeyHolder, Settings
from secagg.wire.identity import Identity, from_hex, sign

Handler = Callable[[Message, Context], Message]
# Error codes in replies, clear of Flower's own.
REFUSED, INVALID_UPDATE = 1001, 1002
_STATE = "secagg.key-holder"
_SPELLING = {
    **ENVIRONMENT,
    "bound": "the strategy's bound=",
    "max_norm": "the strategy's max_norm=",
    "degree": "the strategy's max_degree=",
    "min_clients": "the strategy's min_clients= and the nodes' secagg-min-clients",
    "clip": "secagg-clip=true in the node's configuration",
    "engine": "secagg-engine in the node's configuration",
    "roster": "secagg-roster in the node's configuration",
}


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
        return Message(Error(code, f"secagg: {worded(error, _SPELLING)}"), reply_to=message)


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
        return _greet(message, context, identity, holds_key)
    if step == "train":
        if holds_key:
            raise MessageError("policy", "the key holder does not train")
        return _train(message, context, call_next, identity)
    if not holds_key:
        raise MessageError("policy", "this is not the key holder, and no other node holds a key")
    return _hold_key(message, context, identity)


def _greet(message: Message, context: Context, identity: Identity, holds_key: bool) -> Message:
    challenge = records.bytes_in(records.control(message.content), "challenge")
    signature = sign(identity, records.greeting(challenge, context.node_id))
    hello = ConfigRecord({"identity": identity.public, "signature": signature})
    if holds_key:
        hello["roster"] = b"".join(_roster(context))
    return Message(RecordDict({CONTROL: hello}), reply_to=message)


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
        min_clients=_setting(context, "min-clients", Settings.min_clients),
        engine=_setting(context, "engine", Settings.engine),
    )
    content = message.content  # which the strategy may share among its messages
    message.content = RecordDict({key: record for key, record in content.items() if key != CONTROL})
    reply = call_next(message, context)
    if reply.has_error():
        return reply
    if len(arrays := reply.content.array_records) != 1:
        raise UsageError("the train handler must return exactly one ArrayRecord")
    [(key, record)] = arrays.items()
    weighted_by = str(control.get("weighted-by"))
    degree = _sample_count(reply.content, weighted_by) if client.states_degree else None
    upload = client.upload(records.weights_of(record), degree=degree, clip=clip)
    rest = {name: other for name, other in reply.content.items() if name != key}
    reply.content = RecordDict({**rest, MESSAGES: records.carrying(upload)})
    return reply


def _sample_count(content: RecordDict, metric: str) -> int:
    counts = [record[metric] for record in content.metric_records.values() if metric in record]
    if len(counts) != 1:
        raise UsageError(f"the train handler must return the metric {metric!r}, once")
    return whole(f"the metric {metric!r}", counts[0], 1)


class _StateJournal(Journal):
    """Each message runs in a new process, so the key holder's one entry is in `context.state`."""

    def __init__(self, state: RecordDict) -> None:
        self._state = state

    def read(self, name: str) -> bytes:
        return records.carried(self._state, _STATE)[0] if _STATE in self._state else b""

    def write(self, name: str, data: bytes) -> None:
        self._state[_STATE] = records.carrying([data])


def _hold_key(message: Message, context: Context, identity: Identity) -> Message:
    messages = records.carried(message.content)
    step = records.control(message.content).get("step")
    if step != "announce" and _STATE not in context.state:
        raise MessageError("wrong-round", "this node holds no round's key")
    holder = KeyHolder(
        identity,
        messages[0] if step == "announce" else None,
        aggregator=_public(context, "aggregator"),
        roster=_roster(context),
        reference=_reference(message),
        min_clients=_setting(context, "min-clients", Settings.min_clients),
        journal=_StateJournal(context.state),
    )
    if step == "abort":
        holder.abort()
    answer = holder.answer(messages) if step == "answer" else [holder.announcement]
    return Message(RecordDict({MESSAGES: records.carrying(answer)}), reply_to=message)
