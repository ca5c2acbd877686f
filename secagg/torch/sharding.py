"""Modules under FSDP, whose first version flattens the parameters and whose second has DTensors."""

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from secagg._util.extras import is_instance
from secagg.errors import UsageError
from secagg.weights.dtypes import is_sharded

_FSDP = "torch.distributed.fsdp"


def flatteners(module: nn.Module) -> list[Any]:
    """Return the module's wrappers of FSDP's first version."""
    return [m for m in module.modules() if is_instance(m, _FSDP, "FullyShardedDataParallel")]


def is_under_fsdp(module: nn.Module) -> bool:
    kinds = "FullyShardedDataParallel", "FSDPModule"
    return any(is_instance(m, _FSDP, *kinds) for m in module.modules())


@contextmanager
def opened(module: nn.Module, *, writes: bool = False, gradients: bool = False) -> Iterator[None]:
    """Within this block, the module's parameters have their own names and shapes."""
    if not isinstance(module, nn.Module):
        raise UsageError(f"expected a torch.nn.Module, not {type(module).__name__}")
    layer: Any
    for layer in module.modules():
        if is_instance(layer, _FSDP, "FSDPModule"):
            layer.reshard()  # a forward pass leaves gathered copies in the parameters' places
    if not (wrappers := flatteners(module)):
        yield
        return
    if gradients and not all(wrapper._use_orig_params for wrapper in wrappers):
        raise UsageError(
            "FSDP has flattened the gradients into '_flat_param'; pass it use_orig_params=True"
        )
    with wrappers[0].summon_full_params(module, writeback=writes, with_grads=gradients):
        yield


def gathered(values: Mapping[str, Any], module: nn.Module | None = None) -> dict[str, Any]:
    """Return the values with each DTensor whole, and apart from the memory that FSDP will free.

    FSDP could not free the tensors of an `opened` module once NumPy had viewed them.
    """
    copies = module is not None and bool(flatteners(module))
    whole: dict[object, Tensor] = {}
    for value in values.values():
        if not isinstance(value, Tensor) or (key := place(value)) in whole:
            continue
        if is_sharded(value):
            whole[key] = value.detach().full_tensor().cpu()  # type: ignore[attr-defined]
        else:
            whole[key] = value.detach().to("cpu", copy=True) if copies else value
    return {name: whole[place(x)] if isinstance(x, Tensor) else x for name, x in values.items()}


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor is a strided view of memory, and nothing more."""
    is_dense = str(tensor.layout) == "torch.strided" and not tensor.is_meta
    return type(tensor) in (Tensor, nn.Parameter) and is_dense


def place(tensor: Tensor) -> object:
    """Return a key that tied tensors share."""
    if not is_plain(tensor) or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def placed_like(whole: Tensor, like: Any) -> Any:
    """Return this process's share of `whole` if `like` is a DTensor. Nothing is communicated."""
    if not is_sharded(like):
        return whole
    tensors, mesh = sys.modules["torch.distributed.tensor"], like.device_mesh
    everywhere = [tensors.Replicate()] * mesh.ndim
    copies = tensors.DTensor.from_local(whole.to(like.device), mesh, everywhere, run_check=False)
    return copies.redistribute(mesh, like.placements)


def require_one_process(model: nn.Module | Iterable[Any]) -> None:
    """Raise if other processes hold shards of the model, since only one can act for a site."""
    wrappers = flatteners(model) if isinstance(model, nn.Module) else []
    tensors: Iterable[Any] = model.parameters() if isinstance(model, nn.Module) else model
    sizes = [wrapper.world_size for wrapper in wrappers]
    sizes += [tensor.device_mesh.size() for tensor in tensors if is_sharded(tensor)]
    if (size := max(sizes, default=1)) > 1:
        raise UsageError(
            f"FSDP has sharded the model over {size} processes, and only one can act for the site; "
            "there, call rounds() with no model and broadcast each round's weights, have every "
            "process call set_weights and get_weights, and submit what get_weights returns"
        )
