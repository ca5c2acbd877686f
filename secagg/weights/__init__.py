"""Named tensors in one flat buffer, either plaintext or encrypted."""

from secagg.weights.layout import Kind, Layout
from secagg.weights.weights import Payload, Weights

__all__ = ["Kind", "Layout", "Payload", "Weights"]
