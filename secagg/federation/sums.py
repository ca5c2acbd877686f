"""A federation whose rule is `sum`. Its model gives only the layout of its statistics."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from secagg.errors import UsageError
from secagg.roles import Settings
from secagg.weights import Kind, Layout, Weights, dtypes


def require_possible(settings: Settings, *, has_optimiser: bool) -> None:
    if settings.key_holders is None:
        raise UsageError(
            "a federation of sums needs protocol 2",
            remedies=["choose that with {key_holders}", "choose another rule"],
        )
    if has_optimiser:
        raise UsageError("a sum is no model; leave out server_optimiser")
    if settings.degrees and max(settings.degrees) > 1:
        raise UsageError("a sum is not weighted; leave out the sites' degrees")


def zeros_like(template: Weights) -> Weights:
    """In dtypes that hold any sum. The template's own values may be some site's true ones."""
    return Weights(
        {
            name: np.zeros(tensor.shape, "f8" if dtypes.is_float(tensor.dtype) else "i8")
            for name, tensor in template.layout.items()
        }
    )


def settings_for(settings: Settings, layout: Layout) -> Settings:
    """Floats that the file gives no bound go as running statistics do: in a wide range, and so
    finely that sums of unlike sizes need no care. In a private round, all are one vector."""
    if settings.privacy:
        return settings
    if isinstance(settings.bound, Mapping):
        bounded = set(layout.owners(settings.bound, "bound"))
    else:
        bounded = set() if settings.bound == Settings.bound else set(layout)
    floats = {t.name for t in layout.stored if dtypes.is_float(t.dtype)}
    own = layout.owners(settings.kinds or {}, "kinds")
    return replace(settings, kinds=dict.fromkeys(floats - bounded, Kind.RUNNING_MEAN) | own)
