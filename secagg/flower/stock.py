"""What Flower's own strategies need of a round, and what they make of its mean."""

import numpy as np
from flwr.app import Array, ArrayRecord
from flwr.serverapp import strategy as flower

from secagg.errors import UsageError
from secagg.weights import Weights
from secagg.weights.layout import Kind

_CLIPPING = "rule=rules.NormClip(), which clips each update but adds no noise"
# A subclass stands before its base.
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


def needs_updates(kind: type, rule: str | None = None) -> UsageError:
    instead = f"use FedAvg with {rule}" if rule else "choose by a rule= of your own, or use FedAvg"
    return UsageError(
        f"{kind.__name__} needs single updates, which the server never sees; {instead}"
    )


def require_averaging(kind: type) -> None:
    for stock, rule in _NEEDS_UPDATES.items():
        if issubclass(kind, stock):
            raise needs_updates(kind, rule)
    if not issubclass(kind, flower.FedAvg):
        raise UsageError(f"{kind.__name__} is not a FedAvg, nor derived from it; wrap one that is")


def as_model(arrays: ArrayRecord, mean: Weights) -> ArrayRecord:
    """A server's optimiser treats every tensor as a float64 parameter. Each gets its dtype back,
    as the nodes will reply in that, and a variance that has overshot zero is the mean's."""
    for tensor in mean.layout.stored:
        if tensor.name in arrays and tensor.kind is Kind.RUNNING_VAR:
            values = arrays[tensor.name].numpy()
            arrays[tensor.name] = Array(np.where(values < 0, mean[tensor.name], values))
    for name, like in mean.items():
        if name in arrays and arrays[name].dtype != str(like.dtype):
            values = arrays[name].numpy()
            values = values if like.dtype.kind == "f" else np.rint(values)
            arrays[name] = Array(np.asarray(values, like.dtype))
    return arrays
