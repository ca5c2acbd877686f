"""A federation whose rule is `sum`. Its model gives only the layout of its statistics."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from secagg.errors import UsageError
from secagg.roles import Configuration
from secagg.weights import Kind, Layout, Weights, dtypes


def require_possible(configuration: Configuration, *, has_optimiser: bool) -> None:
    if has_optimiser:
        raise UsageError("a sum is no model; leave out server_optimiser")
    if configuration.degrees and max(configuration.degrees) > 1:
        raise UsageError("a sum is not weighted; leave out the sites' degrees")


def zeros_like(template: Weights) -> Weights:
    """Return zeros in dtypes that hold any sum. The template may hold a site's true values."""
    return Weights(
        {
            name: np.zeros(tensor.shape, "f8" if dtypes.is_float(tensor.dtype) else "i8")
            for name, tensor in template.layout.items()
        }
    )


def configuration_for(configuration: Configuration, layout: Layout) -> Configuration:
    """Return the configuration for sums of this layout.

    A float tensor without a bound of its own is encoded like a running statistic, whose range and
    precision suit sums of any size. A private round clips all tensors as one vector instead.
    """
    if configuration.privacy:
        return configuration
    if isinstance(configuration.bound, Mapping):
        bounded = set(layout.owners(configuration.bound, "bound"))
    else:
        bounded = set() if configuration.bound == Configuration.bound else set(layout)
    floats = {t.name for t in layout.stored if dtypes.is_float(t.dtype)}
    own = layout.owners(configuration.kinds or {}, "kinds")
    return replace(configuration, kinds=dict.fromkeys(floats - bounded, Kind.RUNNING_MEAN) | own)
