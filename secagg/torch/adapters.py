"""Read and write a module's state. A write is checked in full before anything changes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secagg._util.checks import flag
from secagg.errors import MismatchError, UsageError
from secagg.torch.state import (
    State,
    adapter_of,
    entries_of,
    require_shaped,
    require_unpacked,
    tensors_in,
)
from secagg.weights import dtypes
from secagg.weights.dtypes import Array
from secagg.weights.names import counterparts, matched
from secagg.weights.weights import Weights, flat_of

_DTYPES = {getattr(torch, name): name for name in dtypes.NAMES}


def _converted(name: str, value: Any, like: Tensor) -> Tensor:
    """Check the shape, and return `value` on the CPU in the dtype of `like`, perhaps uncopied."""
    array = dtypes.as_array(name, value)
    if not nn.parameter.is_lazy(like) and array.shape != like.shape:
        raise MismatchError(
            f"tensor {name!r} has shape {array.shape}, and the module's has {tuple(like.shape)}",
            tensor=name,
        )
    if like.dtype not in _DTYPES:
        raise UsageError(
            f"the module's tensor {name!r} is {like.dtype}, which is not supported", tensor=name
        )
    return as_tensor(dtypes.cast(name, array, dtypes.named(_DTYPES[like.dtype])))


def as_tensor(array: Array) -> Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _by_name(values: Any, names: Iterable[str], what: str) -> Mapping[str, Any]:
    """Return a mapping unchanged, or a list's items paired with `names` in order."""
    if isinstance(values, Weights) and values.layout.container != "mapping":
        values = values.values()
    if isinstance(values, Mapping):
        return values
    if not isinstance(values, Iterable):
        raise UsageError(f"pass the {what} as Weights (a Result's .weights), a mapping or a list")
    values, names = list(values), list(names)
    if len(values) != len(names):
        raise MismatchError(f"there are {len(values)} arrays for the module's {len(names)} {what}")
    return dict(zip(names, values, strict=True))


def get_weights(module: nn.Module, *, trainable_only: bool = False) -> Weights:
    """Return a copy of the module's state, or of only its trainable parameters, as for LoRA."""
    require_unpacked(entries := entries_of(module, trainable_only))
    return Weights(require_shaped(tensors_in(entries)))


def set_weights(module: nn.Module, weights: Any, *, trainable_only: bool | None = None) -> None:
    """Copy `weights` into the module, which keeps its dtypes, devices and tied tensors.

    `weights` is the whole state, or exactly the trainable parameters, or a PEFT adapter's tensors.
    `trainable_only=False` accepts only the first, and True only the other two. Names match whatever
    prefixes wrappers such as DataParallel have added.
    """
    state = tensors_in(entries := entries_of(module, trainable_only))
    named = _by_name(weights, state, "tensors")
    if (trainable_only is None or trainable_only) and named.keys() != state.keys():
        parts = adapter_of(module), entries_of(module, True)
        if part := next((part for part in parts if _has_names(named, part)), None):
            entries = state = part
    require_unpacked(entries)
    pairs = matched(state, named, "the weights")
    _copy_in(state, {name: named[theirs] for name, theirs in pairs.items()})


def _has_names(named: Mapping[str, Any], state: State) -> bool:
    return len(named) == len(state) == len(counterparts(state, dict.fromkeys(map(str, named))))


def _copy_in(state: Mapping[str, Tensor], named: Mapping[str, Any]) -> None:
    tensors = {name: _converted(name, named[name], target) for name, target in state.items()}
    first: dict[int, str] = {}
    for name, target in state.items():
        other = first.setdefault(id(target), name)
        if other != name and not torch.allclose(tensors[name], tensors[other], 0, 0, True):
            raise MismatchError(
                f"the module ties {name!r} to {other!r}, but their values differ", tensor=name
            )
    with torch.no_grad():
        for name in first.values():
            if isinstance(lazy := state[name], nn.UninitializedParameter | nn.UninitializedBuffer):
                lazy.materialize(tensors[name].shape)
            state[name].copy_(tensors[name])


def load_part(state: State, weights: Mapping[str, Any]) -> None:
    """Load a federation's model. If it has two copies of a tied tensor, use the first."""
    first = {id(tensor): (name, tensor) for name, tensor in reversed(state.items())}
    _copy_in(dict(first.values()), weights)


def update_weights(
    module: nn.Module, arrays: Iterable[Any], *, trainable_only: bool = False
) -> None:
    """Copy arrays into the module, in the order that `get_weights` gives them."""
    set_weights(module, arrays, trainable_only=trainable_only)


def get_gradients(module: nn.Module) -> Weights:
    """Return a copy of each trainable parameter's gradient. A missing gradient is given as zeros,
    so that all sites have the same layout."""
    parameters = require_shaped(entries_of(module, True)).items()
    return Weights({n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in parameters})


def set_gradients(module: nn.Module, gradients: Any) -> None:
    """Set each trainable parameter's `.grad`, whether or not it had one. None clears it.

    A sparse embedding gets a sparse gradient, without its rows of zeros. If a `Cipher` has
    decrypted the gradients, a tensor or such a row that holds only its noise counts as zero.
    """
    parameters = require_shaped(entries_of(module, True))
    named = _by_name(gradients, parameters, "trainable parameters")
    names = matched(parameters, named, "the gradients")
    tensors = {
        name: None if named[theirs] is None else _converted(name, named[theirs], parameters[name])
        for name, theirs in names.items()
    }
    noise = {}
    if isinstance(gradients, Weights):
        known = flat_of(gradients, "the gradient").noise
        noise = {name: known.get(own, 0) for name, own in zip(named, gradients, strict=True)}
    sparse = _sparse(module)
    for name, tensor in tensors.items():
        parameter = parameters[name]
        grad = None if tensor is None else torch.empty_like(parameter).copy_(tensor)
        is_sparse = id(parameter) in sparse
        if grad is not None and (limit := noise.get(names[name])):
            # Adam would take a full step along mere noise. The limit is cast as the values were.
            is_noise = grad.abs() <= grad.new_tensor(1.01 * limit)
            grad[is_noise.all(dim=1) if is_sparse else is_noise.all()] = 0
        parameter.grad = grad.to_sparse(1) if grad is not None and is_sparse else grad


def _sparse(module: nn.Module) -> set[int]:
    """Return the ids of parameters that only sparse embeddings use and have no dense `.grad`."""
    sparse, dense = set[int](), set[int]()
    for layer in module.modules():
        is_sparse = isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse
        for name, p in layer.named_parameters(recurse=False):
            is_dense = name != "weight" or (p.grad is not None and not p.grad.is_sparse)
            (sparse if is_sparse and not is_dense else dense).add(id(p))
    return sparse - dense


class BaseModule(nn.Module):
    """A module with this package's functions as methods. It can be mixed into another class."""

    def get_weights(
        self, return_numpy: bool = False, *, trainable_only: bool = False
    ) -> Weights | list[Array]:
        """Return `Weights` or, with `return_numpy`, the list that `update_weights` takes."""
        weights = get_weights(self, trainable_only=trainable_only)
        return list(weights.unboxed().values()) if flag("return_numpy", return_numpy) else weights

    def set_weights(self, weights: Any, *, trainable_only: bool | None = None) -> None:
        """Call the function `set_weights` on this module."""
        set_weights(self, weights, trainable_only=trainable_only)

    def update_weights(self, arrays: Iterable[Any], *, trainable_only: bool = False) -> None:
        """Call the function `update_weights` on this module."""
        update_weights(self, arrays, trainable_only=trainable_only)

    def get_gradients(self) -> Weights:
        """Call the function `get_gradients` on this module."""
        return get_gradients(self)

    def set_gradients(self, gradients: Any) -> None:
        """Call the function `set_gradients` on this module."""
        set_gradients(self, gradients)
