"""The float32 copy that `fit` keeps of a 16-bit model, in which small changes can add up."""

from dataclasses import replace

import numpy as np

from secagg.roles import Changes
from secagg.weights import Weights, dtypes
from secagg.weights.flat import Flat
from secagg.weights.weights import flat_of, weights_over


def widened(weights: Weights, loaded_from: Weights | None = None) -> Weights:
    """Return a module's weights with its 16-bit floats as float32.

    If the module was `loaded_from` a wider model, return that plus what the module has changed
    since. The rounding on the way in would otherwise undo each change of under half a last place.
    """
    own = flat_of(weights, "the module")
    narrow = {t.name: t.dtype for t, _ in own if dtypes.is_half(t.dtype)}
    if not narrow:
        return weights
    tensors = own.layout.values()
    single = (replace(t, dtype=np.dtype("f4")) if t.owner in narrow else t for t in tensors)
    wide = Flat(own.layout.with_tensors(single))
    for tensor, values in wide:
        values[:] = own[tensor.name]
    if loaded_from is None:
        return weights_over(wide)
    model = flat_of(loaded_from, "the model")
    model.layout.require(own.layout, "the trained module")
    changes = Changes(own, model, narrow)
    for name in narrow:
        for at in range(0, own.layout[name].size, dtypes.RUN):
            base = model[name][run := slice(at, at + dtypes.RUN)]
            changes.write(name, run, change := np.empty(len(base)))
            np.add(base, change, out=wide[name][run], where=np.isfinite(change))
    return weights_over(wide)
