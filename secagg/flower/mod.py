"""The node's side: a mod that encrypts the trained arrays, and acts as a key holder."""

from collections.abc import Callable, Iterator
from logging import ERROR, WARNING

from flwr.app import ArrayRecord, ConfigRecord, Context, Error, Message, MessageType, RecordDict
from flwr.common import log

from secagg._util.checks import whole
from secagg._util.wording import worded
from secagg.errors import MessageError, RangeError, SecAggError, UsageError
from secagg.flower import key_holder, records
from secagg.flower.config import SPELLING, NodeConfig
from secagg.flower.records import CONTROL, INVALID_UPDATE, MESSAGES, REFUSED
from secagg.roles import NO_SAMPLES, ClientRole, limits
from secagg.weights import Weights
from secagg.wire.identity import sign

Handler = Callable[[Message, Context], Message]


def secagg_mod(message: Message, context: Context, call_next: Handler) -> Message:
    """Encrypt a node's trained arrays. Put this first in `ClientApp(mods=[secagg_mod])`.

    No array leaves the node unencrypted. Without a valid announcement, the reply is an error.
    """
    try:
        return _handle(message, context, call_next, NodeConfig(context))
    except SecAggError as error:
        code = INVALID_UPDATE if isinstance(error, RangeError) else REFUSED
        return Message(Error(code, f"secagg: {worded(error, SPELLING)}"), reply_to=message)


def _handle(message: Message, context: Context, call_next: Handler, config: NodeConfig) -> Message:
    if not message.metadata.message_type.startswith(MessageType.TRAIN):
        if config.privacy:
            raise MessageError("policy", "a private node only trains: other replies have no noise")
        reply = call_next(message, context)
        if reply.has_content() and reply.content.array_records:
            raise UsageError("only a train handler may return arrays, as only those are encrypted")
        return reply
    if (step := records.control(message.content).get("step")) is None:
        raise MessageError(
            "policy", "there is no announcement; the ServerApp must use SecureFedAvg or Secure"
        )
    if step == "hello":
        return _greet(message, context, config)
    if step == "train":
        return _train(message, context, call_next, config)
    if not config.holds_key:
        raise MessageError("policy", "this node is not among its own secagg-key-holders")
    answer = key_holder.serve(config, step, records.carried(message.content))
    return Message(RecordDict({MESSAGES: records.carrying(answer)}), reply_to=message)


def _greet(message: Message, context: Context, config: NodeConfig) -> Message:
    """Prove the node's identity to the server. A key holder also sends its roster."""
    challenge = records.bytes_in(records.control(message.content), "challenge")
    signature = sign(config.identity, records.greeting(challenge, context.node_id))
    hello = ConfigRecord({"identity": config.identity.public, "signature": signature})
    if config.holds_key:
        hello["roster"] = b"".join(config.roster)
    return Message(RecordDict({CONTROL: hello}), reply_to=message)


def _reference(message: Message) -> Weights:
    key = records.control(message.content).get("arrays")
    if not isinstance(key, str) or key not in message.content.array_records:
        raise MessageError("malformed", "the message has no model")
    return records.weights_of(message.content.array_records[key])


def _train(message: Message, context: Context, call_next: Handler, config: NodeConfig) -> Message:
    """Check the round, call the train handler, and put the upload in place of its arrays."""
    control, clip = records.control(message.content), config.clip
    client = config.join(records.bytes_in(control, "announcement"), _reference(message))
    content = message.content  # other messages may share this object, so it must not change
    message.content = RecordDict({key: record for key, record in content.items() if key != CONTROL})
    if config.privacy:
        upload = _private_upload(client, lambda: call_next(message, context))
        return Message(RecordDict({MESSAGES: records.carrying(upload)}), reply_to=message)
    if (reply := call_next(message, context)).has_error():
        return reply
    key, record = _trained(reply)
    weighted_by = str(control.get("weighted-by"))
    degree = _sample_count(reply.content, weighted_by) if client.parameters.declared else None
    if client.is_left_out(degree):
        return Message(Error(INVALID_UPDATE, f"secagg: {NO_SAMPLES}"), reply_to=message)
    checked, upload = client.upload(records.weights_of(record), degree, clip)
    for warning in limits.of_upload(client, checked, clip, SPELLING):
        log(WARNING, "secagg: %s", warning)
    rest = {name: other for name, other in reply.content.items() if name != key}
    reply.content = RecordDict({**rest, MESSAGES: records.carrying(upload)})
    return reply


def _trained(reply: Message) -> tuple[str, ArrayRecord]:
    if reply.has_error():
        raise UsageError(f"the train handler has failed: {reply.error.reason}")
    if len(arrays := reply.content.array_records) != 1:
        raise UsageError("the train handler must return exactly one ArrayRecord")
    return next(iter(arrays.items()))


def _private_upload(client: ClientRole, train: Callable[[], Message]) -> Iterator[bytes]:
    """Train and encrypt. If training fails in any way, encrypt zero plus noise.

    The server must not learn of a failure, since it could choose a model that fails on some data.
    """
    try:
        checked, upload = client.upload(records.weights_of(_trained(train())[1]))
    except Exception:
        checked, upload = client.upload(None, degree=0)  # if the ledger refused, it does so again
        log(ERROR, "secagg: there is no update, so zero plus noise is sent", exc_info=True)
    for warning in limits.of_upload(client, checked, False, SPELLING):
        log(WARNING, "secagg: %s", warning)
    return upload


def _sample_count(content: RecordDict, metric: str) -> int:
    counts = [record[metric] for record in content.metric_records.values() if metric in record]
    if len(counts) != 1:
        raise UsageError(f"the train handler must return the metric {metric!r}, once")
    return whole(f"the metric {metric!r}", counts[0], 0)
