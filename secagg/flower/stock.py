"""Flower's stock strategies: which of them can be wrapped, and how they get a round's mean."""

import numpy as np
from flwr.app import Array, ArrayRecord, Message
from flwr.serverapp import strategy as flower
from flwr.serverapp.strategy.strategy_utils import aggregate_metricrecords

from secagg.errors import UsageError
from secagg.weights import Weights
from secagg.weights.dtypes import is_float
from secagg.weights.layout import Kind

_CLIPPING = "privacy=secagg.Privacy(...), or with rule=rules.NormClip() to clip and add no noise"
# The strategies that read single updates, each with its replacement. A subclass precedes its base.
_NEEDS_UPDATES: dict[type, str | None] = {
    flower.Krum: "rule=rules.Krum(f)",
    flower.MultiKrum: "rule=rules.MultiKrum(f)",
    flower.Bulyan: "rule=rules.Bulyan(f)",
    flower.FedMedian: "rule=rules.CoordinateMedian(f)",
    flower.FedTrimmedAvg: "rule=rules.TrimmedMean(f)",
    flower.DifferentialPrivacyServerSideFixedClipping: _CLIPPING,
    flower.DifferentialPrivacyServerSideAdaptiveClipping: _CLIPPING,
    flower.QFedAvg: None,
    flower.FedXgbBagging: None,
    flower.FedXgbCyclic: None,
}


def _needs_updates(kind: type, rule: str | None) -> UsageError:
    instead = f"use FedAvg with {rule}" if rule else "choose by a rule= of your own, or use FedAvg"
    return UsageError(
        f"{kind.__name__} needs single updates, which the server never sees; {instead}"
    )


def needs_replies(kind: type) -> UsageError:
    return UsageError(
        f"{kind.__name__} needs single updates or metrics, which the server never sees; work from "
        "what super().aggregate_train and super().aggregate_evaluate return, or choose updates by "
        "a rule= of your own"
    )


def require_means(strategy: flower.FedAvg) -> None:
    """Refuse a function of single nodes' metrics. Given only the means, it would be wrong."""
    for option in ("train_metrics_aggr_fn", "evaluate_metrics_aggr_fn"):
        if getattr(strategy, option) is not aggregate_metricrecords:
            raise UsageError(
                f"{option}= needs single nodes' metrics, which the server never sees; leave it "
                "out, and work from the weighted means in the result"
            )


def require_averaging(kind: type) -> None:
    for stock, rule in _NEEDS_UPDATES.items():
        if issubclass(kind, stock):
            raise _needs_updates(kind, rule)
    if not issubclass(kind, flower.FedAvg):
        raise UsageError(f"{kind.__name__} is not a FedAvg, nor derived from it; wrap one that is")


def as_mean(mean: Weights, names: list[str]) -> ArrayRecord:
    """Return the mean in floats, as `FedAvg` does. An optimiser's integer sums could wrap."""
    floats = {name: x if is_float(x.dtype) else x.astype(np.float64) for name, x in mean.items()}
    return ArrayRecord({name: Array(floats[name]) for name in names})


def as_model(arrays: ArrayRecord, mean: Weights) -> ArrayRecord:
    """Repair the output of a server optimiser, which treats every tensor as a float64 parameter.

    Each tensor gets its dtype back, since the nodes will reply in that. The mean's value is kept
    for a variance or an integer that has left its range, and for a mask's infinity, now a NaN.
    """
    variances = {tensor.name for tensor in mean.layout.stored if tensor.kind is Kind.RUNNING_VAR}
    for name, like in mean.items():
        is_infinite = np.isinf(like)
        is_special = name in variances or is_infinite.any()
        if name in arrays and (is_special or arrays[name].dtype != str(like.dtype)):
            values = np.where(is_infinite, like, arrays[name].numpy())
            if name in variances:
                values = np.where(values < 0, like, values)
            elif not is_float(like.dtype):
                with np.errstate(invalid="ignore"):
                    whole = np.rint(values).astype(like.dtype)
                values = np.where(whole == np.rint(values), whole, like)
            arrays[name] = Array(np.asarray(values, like.dtype))
    return arrays


def weights_in(replies: list[Message], key: str) -> dict[int, list[str]]:
    """Return the weight that each node's reply states."""
    return {
        reply.metadata.src_node_id: [
            repr(r.get(key)) for r in reply.content.metric_records.values()
        ]
        for reply in replies
        if reply.has_content()
    }
