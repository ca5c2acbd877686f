"""The node's side: a mod that encrypts what the handlers return, and acts as a key holder.

The mod builds each reply itself, so nothing of a handler's reply leaves the node as it is. In a
round that sets its own ranges, the reply to "train" has the statement, and "upload" gets the rest.
"verify" brings the release, and gets the node's endorsement of the result.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from logging import ERROR, WARNING

from flwr.app import ConfigRecord, Context, Error, Message, MessageType, MetricRecord, RecordDict
from flwr.common import log

from secagg._util.checks import whole
from secagg._util.wording import worded
from secagg.errors import MessageError, RangeError, SecAggError, StorageError, UsageError
from secagg.flower import key_holder, lifespan, metrics, plan, records, trust, updates
from secagg.flower.config import SPELLING, NodeConfig
from secagg.flower.lifespan import Handler
from secagg.flower.records import CONTROL, INVALID_UPDATE, MESSAGES, OTHER_PLAN, REFUSED
from secagg.flower.updates import Reference, StatedUpdate
from secagg.roles import MAX_DEGREE, NO_SAMPLES, Checked, ClientRole, limits
from secagg.weights import Weights
from secagg.wire.identity import sign

_OTHER_PLAN = (
    "this node has another message or run configuration than the round's other nodes, or other "
    "rounds have written to its context.state; if the app keeps state and nodes miss rounds, set "
    "secagg-uneven-state=true on every node"
)


def secagg_mod(message: Message, context: Context, call_next: Handler) -> Message:
    """Encrypt a node's arrays and metrics. Put this first in `ClientApp(mods=[secagg_mod])`.

    A handler is called only for a valid announcement, and on a model that the node has verified.
    Otherwise the reply is an error.
    """
    try:
        reply = _handle(message, context, call_next, NodeConfig(context))
    except SecAggError as error:
        if isinstance(error, MessageError) and error.code == "false-result":
            log(ERROR, "secagg: %s", worded(error, SPELLING))  # the server may keep it to itself
        if error.option == "plan":
            reply = _error(message, OTHER_PLAN, _OTHER_PLAN)
        else:
            reply = _error(message, REFUSED, worded(error, SPELLING))
    return lifespan.kept(reply)


lifespan.guard(secagg_mod)


def _error(message: Message, code: int, reason: str) -> Message:
    return Message(Error(code, f"secagg: {reason}"), reply_to=message)


def _carrying(message: Message, messages: Iterable[bytes]) -> Message:
    return Message(RecordDict({MESSAGES: records.carrying(messages)}), reply_to=message)


def _withheld(message: Message, code: int, reason: str, error: Exception) -> Message:
    """Return the reply for an error whose text may quote the node's data, and log that text."""
    told = worded(error, SPELLING) if isinstance(error, SecAggError) else repr(error)
    log(ERROR, "secagg: %s: %s", reason, told, exc_info=not isinstance(error, SecAggError))
    return _error(message, code, f"{reason}; the node's log says more")


def _handle(message: Message, context: Context, call_next: Handler, config: NodeConfig) -> Message:
    category = message.metadata.message_type.partition(".")[0]
    if category != MessageType.TRAIN and config.privacy:
        raise MessageError("policy", "a private node only trains: other replies have no noise")
    if category not in (MessageType.TRAIN, MessageType.EVALUATE):
        raise MessageError(
            "policy",
            "this node answers only train and evaluate messages, since any other reply would "
            "travel unencrypted; return the numbers as an evaluate handler's metrics",
        )
    if (step := records.control(message.content).get("step")) is None:
        raise MessageError(
            "policy", "there is no announcement; the ServerApp must use SecureFedAvg or Secure"
        )
    if step == "hello":
        return _greet(message, context, config)
    if step == category:
        return _take_part(message, context, call_next, config, category)
    if step == "upload":
        return _upload(message, config)
    if step == "verify":
        endorsement = trust.verify(config, records.carried(message.content))
        updates.forget(config)
        return _carrying(message, [endorsement])
    if step == "abort":
        updates.forget(config)
        key_holder.forget(config)
        return _carrying(message, [b"done"])
    if not config.holds_key:
        raise MessageError("policy", "this node is not among its own secagg-key-holders")
    return _carrying(message, key_holder.serve(config, step, records.carried(message.content)))


def _greet(message: Message, context: Context, config: NodeConfig) -> Message:
    """Prove the node's identity to the server. A key holder also sends its roster."""
    control = records.control(message.content)
    challenge = records.bytes_in(control, "challenge")
    with suppress(SecAggError):  # a node that has to train will meet the error again, and say so
        if len(first := records.bytes_in(control, "first-model")) == 32:
            trust.first_model(config, first)  # even a node that is not sampled now knows it
    signature = sign(config.identity, records.greeting(challenge, context.node_id))
    hello = ConfigRecord({"identity": config.identity.public, "signature": signature})
    hello["context"] = plan.context_digest(context, config)
    hello["server-optimiser"] = config.takes_optimiser
    if config.holds_key:
        hello["roster"] = b"".join(config.roster)
    return Message(RecordDict({CONTROL: hello}), reply_to=message)


def _reference(message: Message, config: NodeConfig) -> Weights:
    """Return the model that the handler starts from.

    The server has no say in which record that is. By naming a decoy that changes in each round, it
    could have the key holders take a repeat for a round on a new model.
    """
    arrays = message.content.array_records
    if (key := config.get("arrays")) is None and len(arrays) > 1:
        raise UsageError(
            "the message has several ArrayRecords; set secagg-arrays in the node's configuration "
            "to the key of the one that is the model"
        )
    if (record := arrays.get(next(iter(arrays), "") if key is None else key)) is None:
        raise MessageError("malformed", "the message has no model")
    return records.weights_of(record)


def _take_part(
    message: Message, context: Context, call_next: Handler, config: NodeConfig, step: str
) -> Message:
    """Check the round, call the train or evaluate handler, and encrypt what it returns."""
    control, clip = records.control(message.content), config.clip
    announcement, reference = records.bytes_in(control, "announcement"), _reference(message, config)
    own_plan = plan.plan_of([message], plan.context_digest(context, config))
    weighted_by = config.agreed_weight(control.get("weighted-by"))
    announced, label = config.announced(announcement)
    lineage = trust.accepted(config, control, reference, label)
    client = config.join(announced, label, reference, own_plan, step)
    updates.forget(config)  # an earlier round's
    if step == MessageType.TRAIN:
        Reference(lineage, reference).keep(config, announcement)

    def call() -> RecordDict:
        noting = plan.noting_changes(context, own_plan) if config.has_even_state else nullcontext()
        with noting, plan.keeping_configs(context):
            reply = call_next(plan.for_handler(message, context), context)
        if reply.has_error():
            raise UsageError(f"the {step} handler has failed: {reply.error.reason}")
        return reply.content

    def send(update: Weights, count: int | None) -> Iterator[bytes]:
        given = updates.for_client(client, update, reference)
        if not client.has_statements:
            return _warned(client, *client.upload(**given, degree=count, clip=clip), clip)
        statement = client.statement(**given, degree=count, clip=clip)
        StatedUpdate(own_plan, update, count or 1).keep(config, announcement)
        return statement

    if config.privacy:
        return _carrying(message, _private_upload(client, reference, call))
    try:
        content = call()
    except Exception as error:
        return _withheld(message, REFUSED, f"the {step} handler has failed", error)
    try:
        reply = _encrypted(client, content, step, weighted_by, send)
    except StorageError as error:
        return _withheld(message, REFUSED, "the node cannot keep its update", error)
    except Exception as error:
        reason = f"the {step} handler's reply does not fit the round"
        if isinstance(error, RangeError):
            reason = "the update is not finite, or does not suit the round's limit"
        return _withheld(message, INVALID_UPDATE, reason, error)
    if reply is None:
        return _error(message, INVALID_UPDATE, NO_SAMPLES)
    reply.config_records[CONTROL]["context"] = plan.context_digest(context, config)
    return Message(reply, reply_to=message)


def _upload(message: Message, config: NodeConfig) -> Message:
    """Encrypt the stated update under the round's ranges. This calls no handler.

    The reply must not show whether the update fits them, or the server could search for its size.
    """
    control, clip = records.control(message.content), config.clip
    announcement, ranges = (records.bytes_in(control, key) for key in ("announcement", "ranges"))
    stated, reference = StatedUpdate.take(config, announcement)
    client = config.join(*config.announced(announcement), reference, stated.plan, MessageType.TRAIN)
    count = stated.count if client.parameters.declared else None
    try:
        given = updates.for_client(client, stated.update, reference)
        upload = client.upload(**given, degree=count, clip=clip, ranges=ranges, is_stated=True)
        reply = _carrying(message, _warned(client, *upload, clip))
    except Exception as error:
        return _withheld(message, REFUSED, "the node cannot upload under these ranges", error)
    if client.spoiled:
        log(ERROR, "secagg: %s", client.spoiled)
    return reply


def _warned(
    client: ClientRole, checked: Checked, upload: Iterator[bytes], clip: bool
) -> Iterator[bytes]:
    """Log the warnings about an upload, and return it."""
    for warning in limits.of_upload(client, checked, clip, SPELLING):
        log(WARNING, "secagg: %s", warning)
    return upload


def _encrypted(
    client: ClientRole,
    content: RecordDict,
    step: str,
    weighted_by: str,
    send: Callable[[Weights, int | None], Iterator[bytes]],
) -> RecordDict | None:
    """Return the reply that stands for a handler's, or None if the node has no samples."""
    parameters, control = client.parameters, ConfigRecord()
    reply, count = RecordDict({CONTROL: control}), None
    if step == MessageType.TRAIN:
        count = _sample_count(content, weighted_by) if parameters.declared else None
        if client.is_left_out(count):
            return None
        reply[MESSAGES] = records.carrying(send(updates.trained(content), count))
    elif content.array_records:
        raise UsageError("only a train handler may return arrays")
    values, faults = metrics.flattened(content, step, weighted_by)
    if values and count is None:
        try:
            fixed = client.configuration.degrees
            count = fixed[client.index] if fixed else _sample_count(content, weighted_by)
        except UsageError as error:  # the update needs no count, so it goes without the metrics
            faults.append(f"the metrics are left out: {error}")
    if count:  # the statement, the upload or the metrics message shows it anyway
        reply["metrics"] = MetricRecord({weighted_by: count})
        if values:
            control["metrics"] = client.metrics_message(values, count)
    for fault in faults:
        log(WARNING, "secagg: %s", fault)
        control["omits"] = True
    return reply


def _private_upload(
    client: ClientRole, reference: Weights, train: Callable[[], RecordDict]
) -> Iterator[bytes]:
    """Train and encrypt. If training fails in any way, encrypt zero plus noise.

    The server must not learn of a failure, since it could choose a model that fails on some data.
    """
    try:
        given = updates.for_client(client, updates.trained(train()), reference)
        checked, upload = client.upload(**given)
    except Exception:
        checked, upload = client.upload(None, degree=0)  # if the ledger refused, it does so again
        log(ERROR, "secagg: there is no update, so zero plus noise is sent", exc_info=True)
    return _warned(client, checked, upload, False)


def _sample_count(content: RecordDict, metric: str) -> int:
    counts = [record[metric] for record in content.metric_records.values() if metric in record]
    if len(counts) != 1:
        raise UsageError(f"the handler must return the metric {metric!r}, once")
    return whole(f"the metric {metric!r}", counts[0], 0, MAX_DEGREE)
