"""Reading and writing a module's state. A write is checked in full before anything changes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secagg.errors import MismatchError, UsageError
from secagg.weights import dtypes
from secagg.weights.dtypes import Array
from secagg.weights.layout import require_names
from secagg.weights.weights import Weights

_DTYPES = {getattr(torch, name): name for name in dtypes.NAMES}


def _state(module: nn.Module, trainable_only: bool) -> dict[str, Tensor]:
    """Extra state that is not a tensor stays with the module."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if trainable_only:
        state: dict[str, Any] = {n: p for n, p in module.named_parameters() if p.requires_grad}
    else:
        state = module.state_dict(keep_vars=True)
    if lazy := [name for name, value in state.items() if nn.parameter.is_lazy(value)]:
        raise UsageError(
            f"tensor {lazy[0]!r} has no shape yet; run the module on a batch first", tensor=lazy[0]
        )
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def _converted(name: str, value: Any, like: Tensor) -> Tensor:
    """`value` on the CPU, with the shape and dtype of `like`. It may share the caller's memory."""
    array = dtypes.as_array(name, value)
    if array.shape != like.shape:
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
    """A mapping as it is, and a list matched with `names` in order."""
    if isinstance(values, Weights) and values.layout.container != "mapping":
        values = values.values()
    if isinstance(values, Mapping):
        return values
    if not isinstance(values, Iterable):
        raise UsageError(f"pass the {what} as Weights, a mapping or a list; of a Result, .weights")
    values, names = list(values), list(names)
    if len(values) != len(names):
        raise MismatchError(f"there are {len(values)} arrays for the module's {len(names)} {what}")
    return dict(zip(names, values, strict=True))


def get_weights(module: nn.Module, *, trainable_only: bool = False) -> Weights:
    """A copy of the module's state, or of its trainable parameters alone, as for LoRA."""
    return Weights(_state(module, trainable_only))


def set_weights(module: nn.Module, weights: Any, *, trainable_only: bool | None = None) -> None:
    """Copy `weights` into the module, which keeps its dtypes, devices and ties.

    They must be the whole state or exactly the trainable parameters; `trainable_only` insists on
    one.
    """
    state = _state(module, bool(trainable_only))
    named = _by_name(weights, state, "tensors")
    if trainable_only is None and named.keys() == (trainable := _state(module, True)).keys():
        state = trainable
    require_names(state.keys(), named.keys(), "the weights")
    _copy_in(state, named)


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
            state[name].copy_(tensors[name])


def select(module: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    """The module's tensors of these names, for a federation whose model may be a part of it."""
    state, names = _state(module, False), list(names)
    require_names(set(names), state.keys() & names, "the module")
    return {name: state[name] for name in names}


def load_part(module: nn.Module, weights: Weights) -> None:
    """Load a federation's model. If that has a tied tensor twice, the first copy serves."""
    first = {
        id(tensor): (name, tensor) for name, tensor in reversed(select(module, weights).items())
    }
    _copy_in(dict(first.values()), weights)


def update_weights(
    module: nn.Module, arrays: Iterable[Any], *, trainable_only: bool = False
) -> None:
    """Copy arrays into the module, in the order that `get_weights` gives them."""
    set_weights(module, arrays, trainable_only=trainable_only)


def get_gradients(module: nn.Module) -> Weights:
    """A copy of each trainable parameter's gradient. A missing one is zeros, so that all sites
    have the same layout."""
    parameters = _state(module, True).items()
    return Weights({n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in parameters})


def set_gradients(module: nn.Module, gradients: Any) -> None:
    """Give each trainable parameter its `.grad`, whether it had one or not. None clears one."""
    parameters = _state(module, True)
    named = _by_name(gradients, parameters, "trainable parameters")
    require_names(parameters.keys(), named.keys(), "the gradients")
    tensors = {
        name: None if named[name] is None else _converted(name, named[name], parameter)
        for name, parameter in parameters.items()
    }
    for name, tensor in tensors.items():
        parameter = parameters[name]
        parameter.grad = None if tensor is None else torch.empty_like(parameter).copy_(tensor)


class BaseModule(nn.Module):
    """Inherit from this, alone or beside another module class, to have the adapters as methods."""

    def get_weights(
        self, return_numpy: bool = False, *, trainable_only: bool = False
    ) -> Weights | list[Array]:
        """`Weights`, or with `return_numpy` the list of arrays that `update_weights` takes."""
        weights = get_weights(self, trainable_only=trainable_only)
        return list(weights.unboxed().values()) if return_numpy else weights

    def set_weights(self, weights: Any, *, trainable_only: bool | None = None) -> None:
        """As the function `set_weights`."""
        set_weights(self, weights, trainable_only=trainable_only)

    def update_weights(self, arrays: Iterable[Any], *, trainable_only: bool = False) -> None:
        """As the function `update_weights`."""
        update_weights(self, arrays, trainable_only=trainable_only)

    def get_gradients(self) -> Weights:
        """As the function `get_gradients`."""
        return get_gradients(self)

    def set_gradients(self, gradients: Any) -> None:
        """As the function `set_gradients`."""
        set_gradients(self, gradients)
