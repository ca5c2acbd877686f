"""The three roles of a round. They take bytes and return bytes; each object serves one round."""

from secagg.roles.aggregator import Aggregator
from secagg.roles.client import Client
from secagg.roles.key_holder import KeyHolder
from secagg.roles.result import Result

__all__ = ["Aggregator", "Client", "KeyHolder", "Result"]
