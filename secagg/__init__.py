"""Secure and robust aggregation for federated learning."""

from secagg import describe, errors, rules, segments
from secagg._connect import connect
from secagg.ckks.cipher import Cipher
from secagg.ckks.stock import TenSEALCipher
from secagg.errors import SecAggError
from secagg.local import aggregate
from secagg.roles import Aggregator, Client, KeyHolder, Result
from secagg.weights import Kind, Layout, Payload, Weights
from secagg.wire.identity import Identity

__all__ = [
    "Aggregator",
    "Cipher",
    "Client",
    "Identity",
    "KeyHolder",
    "Kind",
    "Layout",
    "Payload",
    "Result",
    "SecAggError",
    "TenSEALCipher",
    "Weights",
    "aggregate",
    "connect",
    "describe",
    "errors",
    "rules",
    "segments",
]
