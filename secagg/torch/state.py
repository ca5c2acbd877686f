"""A module's tensors by name: all of them, the trainable ones, or those that PEFT saves."""

import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secagg._util.checks import flag
from secagg._util.extras import is_instance
from secagg.errors import UsageError
from secagg.torch.sharding import flatteners
from secagg.weights.dtypes import Array

State = dict[str, Tensor]
_FSDP_WRAPPERS = re.compile(r"_(fsdp|checkpoint)_wrapped_module\.")  # its state_dict drops these


def as_tensor(array: Array) -> Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _held(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield what `state_dict` would without its hooks, which FSDP forbids while it is opened."""
    for path, layer in module.named_modules(remove_duplicate=False):
        passing = layer._non_persistent_buffers_set
        for named in (nn.Module.named_parameters, nn.Module.named_buffers):
            for name, tensor in named(layer, recurse=False, remove_duplicate=False):
                if name not in passing:
                    yield _FSDP_WRAPPERS.sub("", f"{path}.{name}".removeprefix(".")), tensor


def entries_of(module: nn.Module, trainable_only: bool | None = False) -> dict[str, Any]:
    """Return the state or the trainable parameters of a module that is `sharding.opened`."""
    if flag("trainable_only", trainable_only):
        return {name: p for name, p in module.named_parameters() if p.requires_grad}
    return dict(_held(module)) if flatteners(module) else module.state_dict(keep_vars=True)


def tensors_in(entries: dict[str, Any]) -> State:
    """Return the entries that are tensors. A module's other extra state is never sent."""
    return {name: value for name, value in entries.items() if isinstance(value, Tensor)}


def _is_packed(value: object) -> bool:
    if isinstance(value, tuple | list):
        return any(isinstance(item, Tensor) or _is_packed(item) for item in value)
    return isinstance(value, torch.ScriptObject) or getattr(value, "is_quantized", False)


def require_unpacked(entries: dict[str, Any]) -> None:
    """Raise for quantized or packed weights, which `tensors_in` could silently skip."""
    for name, value in entries.items():
        if _is_packed(value) and not name.endswith("_extra_state"):
            raise UsageError(
                f"{name!r} holds quantized or packed weights, which cannot be averaged; aggregate "
                "the float module, and quantize the result",
                tensor=name,
            )


def require_present(state: State) -> None:
    if absent := [name for name, value in state.items() if value.is_meta]:
        raise UsageError(
            f"tensor {absent[0]!r} is on the meta device, so it is offloaded or has no memory yet; "
            "keep it on a device, call the module's to_empty(), or leave it out if it is frozen",
            tensor=absent[0],
        )


def require_held(state: State) -> State:
    """Raise for a tensor that has no values to read."""
    require_present(state)
    if lazy := [name for name, value in state.items() if nn.parameter.is_lazy(value)]:
        raise UsageError(
            f"tensor {lazy[0]!r} has no shape yet; run the module on a batch first", tensor=lazy[0]
        )
    return state


def adapter_of(module: nn.Module) -> State:
    """Return a PEFT model's active adapter under the names in its file, or {} for other models."""
    peft = sys.modules.get("peft")
    model: Any = next((m for m in module.modules() if is_instance(m, "peft", "PeftModel")), None)
    if peft is None or model is None:
        return {}
    state = entries_of(model)
    own = {id(tensor) for tensor in state.values()}
    saved = peft.get_peft_model_state_dict(
        model, state, model.active_adapter, save_embedding_layers=False
    )
    return {name: tensor for name, tensor in saved.items() if id(tensor) in own}  # skip any copies
