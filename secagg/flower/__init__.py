"""Secure aggregation in Flower: `Secure` or `SecureFedAvg` on the server, `secagg_mod` on nodes."""

from secagg._util import extras

extras.require("flower", "flwr")

from secagg.flower.lineage import model_digest
from secagg.flower.mod import secagg_mod
from secagg.flower.strategy import Secure, SecureFedAvg

__all__ = ["Secure", "SecureFedAvg", "model_digest", "secagg_mod"]
