"""The tensors that one form of a model may have and another may lack.

A safetensors file keeps one name of a tied tensor, where a `state_dict` has them all. A hub's file
may have tensors that no module reads, and PEFT saves an embedding's frozen base with its adapter.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from secagg.weights import dtypes
from secagg.weights.dtypes import Array
from secagg.weights.layout import Layout

# What earlier versions of transformers have saved, and today's modules neither have nor read.
_OBSOLETE = re.compile(
    r"(?<![^.])(position_ids|rotary_emb\.inv_freq|h\.\d+\.attn\.(masked_)?bias"
    r"|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight)$"
)
_EMBEDDING = re.compile(r"embed|(?<![a-z])(emb|wte|shared)", re.IGNORECASE)
_SAMPLE = 2**14  # values, which are enough to tell a copy from another tensor
_DRIFT = 0.1  # rounds add their own noise to each copy, and unrelated tensors differ by about 1.4


def is_base_layer(name: str) -> bool:
    return name.endswith((".base_layer.weight", ".base_layer.bias"))


def is_untrained(name: str) -> bool:
    """Return whether the name is that of an obsolete tensor, or of a layer under a PEFT adapter."""
    return is_base_layer(name) or bool(_OBSOLETE.search(name))


def are_equal(first: Array, second: Array) -> bool:
    """Return whether two arrays are equal, apart from their rounding to different float dtypes."""
    if first.shape != second.shape:
        return False
    both = first.dtype, second.dtype
    relative = absolute = 0.0
    if both[0] != both[1] and all(map(dtypes.is_float, both)):
        relative = max(float(dtypes.float_info(dtype).eps) for dtype in both)
        absolute = max(float(dtypes.float_info(dtype).smallest_subnormal) for dtype in both)
    return all(
        np.allclose(first[run].astype("f8"), second[run].astype("f8"), relative, absolute, True)
        for run in dtypes.runs(first.shape)
    )


def _sample(name: str, value: Any) -> Array:
    array = dtypes.as_array(name, value)
    sample: Array = array.flat[:: array.size // _SAMPLE + 1].astype("f8")
    sample[~np.isfinite(sample)] = 0
    return sample


def _undecoded(name: str) -> str:
    """Return the other name of the bias in a head like BERT's."""
    return name.replace(".decoder.bias", ".bias")


def _is_copy(name: str, other: str, values: Mapping[str, Any]) -> bool:
    """Return whether two tensors are an embedding and its tied head, stored separately."""
    is_bias = _undecoded(name) == _undecoded(other)
    if getattr(values[name], "shape", None) != getattr(values[other], "shape", ()):
        return False
    ours, theirs = _sample(name, values[name]), _sample(other, values[other])
    is_telling = is_bias or (values[name].ndim == 2 and ours.size > 0 and np.ptp(ours) > 0)
    return bool(is_telling and np.linalg.norm(ours - theirs) <= _DRIFT * np.linalg.norm(ours))


def twins(
    names: Iterable[str],
    among: Collection[str],
    layout: Layout | None,
    values: Mapping[str, Any] | None,
) -> dict[str, str]:
    """Map each of `names` to the tensor `among` the model's others that it is tied to, if any.

    The model's `layout` shows the ties that it records, and its `values` show those of a head.
    """
    by_owner = {} if layout is None else {layout[name].owner: name for name in among}
    embeddings, found = [name for name in among if _EMBEDDING.search(name)], {}
    biases = {_undecoded(name): [name] for name in among}
    for name in names:
        if layout is not None and layout[name].owner in by_owner:
            found[name] = by_owner[layout[name].owner]
        elif values is not None:
            others = among if _EMBEDDING.search(name) else biases.get(_undecoded(name), embeddings)
            copies = (other for other in others if _is_copy(name, other, values))
            if (copy := next(copies, None)) is not None:
                found[name] = copy
    return found


def untrained(names: Collection[str], values: Mapping[str, Any]) -> set[str]:
    """Return those of a model's `names` that are untrained, or tied to one of them that is."""
    found = set(filter(is_untrained, names))
    return found | twins(set(names) - found, found, getattr(values, "layout", None), values).keys()


def essential(values: Mapping[Any, Any], used: Collection[str]) -> set[str]:
    """Return the names beyond `used` that a model cannot do without."""
    rest = {name for name in values if name not in used}
    named = {name for name in rest if isinstance(name, str)}
    others = named - (unused := untrained(named, values))
    return rest - unused - twins(others, used, getattr(values, "layout", None), values).keys()


def repeats(values: Mapping[str, Any], used: Collection[str]) -> set[str]:
    """Return the names beyond `used` that are exact copies of a used or an untrained tensor."""
    among = dict.fromkeys(name for name in values if name in used or is_untrained(name))
    rest = (name for name in values if name not in among)
    tied = twins(rest, among, getattr(values, "layout", None), values)
    return {
        name
        for name, twin in tied.items()
        if are_equal(dtypes.as_array(name, values[name]), dtypes.as_array(twin, values[twin]))
    }
