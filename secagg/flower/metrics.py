"""Combines the nodes' metrics, so that one node's malformed metrics cannot end the run."""

import math
from collections import Counter
from collections.abc import Callable
from logging import WARNING

from flwr.app import Message, MetricRecord, RecordDict
from flwr.common import log


def combined(
    replies: list[Message], combine: Callable[[list[RecordDict], str], MetricRecord], weight: str
) -> MetricRecord:
    """Combine the metrics that have the most common form, and leave out the rest."""
    shapes = [_shape(reply.content, weight) for reply in replies]
    counts = Counter(shape for shape in shapes if shape)
    usual = max(counts, key=counts.__getitem__, default=frozenset())
    kept = [reply.content for reply, shape in zip(replies, shapes, strict=True) if shape == usual]
    if unlike := len(replies) - len(kept):
        log(WARNING, "secagg: the metrics of %d nodes are unlike the rest", unlike)
    return combine(kept, weight) if kept else MetricRecord()


def _shape(content: RecordDict, weight: str) -> frozenset[tuple[str, int]] | None:
    """Return the metrics' names and lengths, if they are one record with a positive weight."""
    if len(content.metric_records) != 1:
        return None
    [metrics] = content.metric_records.values()
    if not isinstance(count := metrics.get(weight), int | float) or not 0 < count < math.inf:
        return None
    return frozenset((k, len(v) if isinstance(v, list) else -1) for k, v in metrics.items())
