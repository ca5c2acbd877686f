"""Secure, robust aggregation in Flower: `SecureFedAvg` on the server, `secagg_mod` on nodes."""

from secagg._util import extras

extras.require("flower", "flwr")

from secagg.flower.mod import secagg_mod
from secagg.flower.strategy import SecureFedAvg

__all__ = ["SecureFedAvg", "secagg_mod"]
