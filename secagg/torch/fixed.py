"""The tensors that `fit` keeps out of a private round, which would only add noise to them."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import nn

from secagg.errors import LimitWarning
from secagg.weights import Kind, Layout, Weights
from secagg.weights.layout import as_kinds
from secagg.weights.names import counterparts, some
from secagg.weights.parts import assembled


class Fixed:
    """A model's frozen parameters, and its float buffers that are not running statistics.

    The model alone decides the set, because which tensors a site has changed depends on its data.
    """

    def __init__(self, model: nn.Module, first: Weights, kinds: Mapping[Any, str] | None) -> None:
        parameters = model.named_parameters(remove_duplicate=False)
        frozen = [name for name, parameter in parameters if not parameter.requires_grad]
        buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
        layout = first.layout
        marked = layout.owners(as_kinds(kinds) or {}, "kinds")
        self._first = first
        self._names = [
            name
            for name in counterparts([*frozen, *buffers], first).values()
            if layout[name].kind is Kind.PARAMETER and layout[name].owner not in marked
        ]
        self._sent = Layout(tensor for name, tensor in layout.items() if name not in self._names)

    def taken_from(self, weights: Weights) -> Weights:
        """Return `weights` without the fixed tensors. Warn if training has changed one."""
        first = self._first
        if moved := [n for n in self._names if not np.array_equal(weights[n], first[n], True)]:
            warnings.warn(
                f"training changes {some(moved)}, which a private fit keeps as it was; mark a "
                "running statistic in kinds=",
                LimitWarning,
                stacklevel=4,
            )
        return assembled(self._sent, weights)

    def added_to(self, weights: Weights) -> Weights:
        """Return `weights` with the fixed tensors put back, at their first values."""
        return assembled(self._first.layout, {**self._first, **weights})
