"""Flower's metrics in the encrypted sum, which takes single numbers by name.

The number `loss` of a train handler travels as "train:loss", and item 3 of an evaluate handler's
list `recall` as "evaluate.3:recall". Key holders sum a name on one model only over one cohort, so
training and evaluation must not share names.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from logging import WARNING

from flwr.app import Message, MetricRecord, RecordDict
from flwr.common import log

from secagg._util.wording import worded
from secagg.errors import MessageError, RoundError, SecAggError
from secagg.flower import records
from secagg.flower.nodes import Nodes
from secagg.roles import Means, MetricsCollector, hand_in, usable
from secagg.weights.names import some


def flattened(content: RecordDict, step: str, weight: str) -> tuple[dict[str, float], list[str]]:
    """Return a handler's metrics under their names on the wire, and why any are left out."""
    values, faults = dict[str, float](), list[str]()
    metrics = {k: v for record in content.metric_records.values() for k, v in record.items()}
    metrics.pop(weight, None)
    for name, value in metrics.items():
        if isinstance(value, list):
            named = {f"{step}.{index}:{name}": item for index, item in enumerate(value)}
        else:
            named = {f"{step}:{name}": value}
        more, reasons = usable(values | named)
        values = values if reasons else more  # a list travels whole, or not at all
        faults += reasons[:1]
    return values, faults


def _record(values: Mapping[str, float], step: str) -> MetricRecord:
    """Undo `flattened`. A list ends before the first item that has no mean."""
    record, lists = MetricRecord(), defaultdict[str, dict[int, float]](dict)
    for name, value in values.items():
        if found := re.fullmatch(rf"{step}(?:\.([0-9]+))?:(.*)", name):
            if found[1] is None:
                record[found[2]] = value
            else:
                lists[found[2]][int(found[1])] = value
    for name, items in lists.items():
        if length := min(set(range(len(items) + 1)) - items.keys()):
            record[name] = [items[index] for index in range(length)]
    return record


def averaged(
    collector: MetricsCollector,
    nodes: Nodes,
    holders: Iterable[bytes],
    replies: list[Message],
    step: str,
    spelling: Mapping[str, str],
) -> MetricRecord:
    """Return the weighted means of these replies' metrics. The log says why any is missing."""
    if not (messages := _checked(collector, nodes, replies)):
        return MetricRecord()
    try:
        means = _means(collector, nodes, list(holders), messages)
    except SecAggError as error:
        log(WARNING, "secagg: there are no %s metrics: %s", step, worded(error, spelling))
        return MetricRecord()
    if means.too_few:
        cause = "too few nodes have sent it, or their sample counts are too unequal to hide them"
        log(WARNING, "secagg: %s has no mean: %s", some(means.too_few), cause)
    if means.garbled:
        log(WARNING, "secagg: a node has sent garbage for %s", some(means.garbled))
    return _record(means.values, step)


def _checked(collector: MetricsCollector, nodes: Nodes, replies: list[Message]) -> list[bytes]:
    messages = {}  # by client index
    for reply in replies:
        node, control = reply.metadata.src_node_id, records.control(reply.content)
        if control.get("omits"):
            log(WARNING, "secagg: node %d has left out metrics, and its log says why", node)
        if isinstance(message := control.get("metrics"), bytes):
            try:
                messages[collector.check(message, nodes.identities.get(node, b""))] = message
            except MessageError as error:
                log(WARNING, "secagg: the metrics of node %d are left out: %s", node, error)
    return list(messages.values())


def _means(
    collector: MetricsCollector, nodes: Nodes, holders: list[bytes], messages: list[bytes]
) -> Means:
    """Ask a panel for the sums. If a key holder fails, ask another panel without it."""
    means, exchange = list[Means](), collector.exchange(messages, holders)

    def accept(answers: Mapping[bytes, list[bytes]]) -> None:
        means.append(exchange.means(answers))

    while not means:
        answers, faults = nodes.ask("metrics", exchange.panel, exchange.request)
        try:
            hand_in(answers, faults, accept)
        except RoundError as error:
            if not faults:
                raise
            holders = [holder for holder in holders if holder not in faults]
            try:
                exchange = collector.exchange(messages, holders)
            except RoundError:
                raise error from None  # this one has the key holders' reasons
    return means[0]
