"""Aggregation rules. A rule gives each update a coefficient, from the updates' inner products."""

from secagg.rules.base import Mean, Rule, Sum
from secagg.rules.coordinate import Bulyan, CoordinateMedian, TrimmedMean
from secagg.rules.geometric import CentredClipping, FLTrust, GeometricMedian
from secagg.rules.gram import Gram
from secagg.rules.krum import Krum, MultiKrum
from secagg.rules.steps import NearestNeighbourMixing, NormBound, NormClip

__all__ = [
    "Bulyan",
    "CentredClipping",
    "CoordinateMedian",
    "FLTrust",
    "GeometricMedian",
    "Gram",
    "Krum",
    "Mean",
    "MultiKrum",
    "NearestNeighbourMixing",
    "NormBound",
    "NormClip",
    "Rule",
    "Sum",
    "TrimmedMean",
]
