"""Convert torch modules to and from `Weights`, and train them. This needs the `torch` extra."""

from secagg._util import extras

extras.require("torch", "torch", "safetensors")

from secagg.torch.adapters import (
    BaseModule,
    get_gradients,
    get_weights,
    set_gradients,
    set_weights,
    update_weights,
)
from secagg.torch.model import TorchModel
from secagg.torch.plan import Plan

__all__ = [
    "BaseModule",
    "Plan",
    "TorchModel",
    "get_gradients",
    "get_weights",
    "set_gradients",
    "set_weights",
    "update_weights",
]
