"""Declare a model's state as class attributes, so that parties agree on a layout without torch."""

from secagg.describe.decorators import attributes, on_data, on_init
from secagg.describe.fields import Biases, Dimension, Gradient, Input, Moment, Output, Synapses
from secagg.describe.model import Model

__all__ = [
    "Biases",
    "Dimension",
    "Gradient",
    "Input",
    "Model",
    "Moment",
    "Output",
    "Synapses",
    "attributes",
    "on_data",
    "on_init",
]
