"""A module's tensors by name: all of them, the trainable ones, or those that PEFT saves."""

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from secagg._util.checks import flag
from secagg._util.extras import is_instance
from secagg.errors import UsageError
from secagg.weights.names import counterparts, matched

State = dict[str, Tensor]


def entries_of(module: nn.Module, trainable_only: bool | None = False) -> dict[str, Any]:
    if not isinstance(module, nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(module).__name__}")
    if flag("trainable_only", trainable_only):
        return {name: p for name, p in module.named_parameters() if p.requires_grad}
    return module.state_dict(keep_vars=True)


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


def require_shaped(state: State) -> State:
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
    state = model.state_dict(keep_vars=True)
    own = {id(tensor) for tensor in state.values()}
    saved = peft.get_peft_model_state_dict(
        model, state, model.active_adapter, save_embedding_layers=False
    )
    return {name: tensor for name, tensor in saved.items() if id(tensor) in own}  # skip any copies


def select(module: nn.Module, names: Collection[str]) -> State:
    """Return the module's tensors with these names. A federation may train only part of it."""
    state = tensors_in(entries_of(module))
    if not state.keys() >= set(names) and (adapter := adapter_of(module)):
        saved = {id(tensor) for tensor in adapter.values()}
        filed = {name: t for name, t in state.items() if id(t) not in saved} | adapter
        state = max(filed, state, key=lambda found: len(counterparts(names, found)))
    pairs = matched(names, state, "the module", whole=False)
    return {name: state[own] for name, own in pairs.items()}
