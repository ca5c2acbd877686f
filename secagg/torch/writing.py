"""Write values into tensors, a few at a time, after all of them have been checked."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from secagg.errors import MismatchError, UsageError
from secagg.torch.sharding import is_plain, place, placed_like
from secagg.torch.state import State, as_tensor, entries_of, require_present
from secagg.weights import dtypes
from secagg.weights.dtypes import Array, DType

Values = Callable[[], Iterable[tuple[str, Any]]]  # read once to check them, and once to write
_DTYPES = {getattr(torch, name): name for name in dtypes.NAMES}
_LAST_PLACES = 8  # how far a round's noise, or a hook's arithmetic, may move a value


def _dtype(name: str, tensor: Tensor) -> DType:
    if tensor.dtype not in _DTYPES:
        cause = f"the module's tensor {name!r} is {tensor.dtype}, which is not supported"
        raise UsageError(cause, tensor=name)
    return dtypes.named(_DTYPES[tensor.dtype])


def checked(name: str, value: Any, like: Tensor) -> Array:
    """Return `value` as an array. Raise unless it fits the shape and the dtype of `like`."""
    array = dtypes.as_array(name, value)
    if not nn.parameter.is_lazy(like) and array.shape != like.shape:
        raise MismatchError(
            f"tensor {name!r} has shape {array.shape}, and the module's has {tuple(like.shape)}; "
            "build both from the same model",
            tensor=name,
        )
    dtypes.require_fit(name, array, _dtype(name, like))
    return array


def converted(name: str, array: Array, like: Tensor) -> Tensor:
    """Return the array on the CPU in the dtype of `like`, perhaps uncopied."""
    return as_tensor(dtypes.cast(name, array, _dtype(name, like)))


def _are_close(first: Array, second: Array, *coarser: DType) -> bool:
    """Return whether two arrays differ only in the last places of their largest value."""
    floats = [d for d in (first.dtype, second.dtype, *coarser) if dtypes.is_float(d)]
    eps = max((float(dtypes.float_info(dtype).eps) for dtype in floats), default=0.0)
    peak = gap = 0.0
    for run in dtypes.runs(first.shape):
        ours, theirs = first[run].astype("f8"), second[run].astype("f8")
        is_finite = np.isfinite(ours) & np.isfinite(theirs)
        if not np.array_equal(ours[~is_finite], theirs[~is_finite], equal_nan=True):
            return False
        peak = max(peak, np.abs(ours[is_finite]).max(initial=0))
        gap = max(gap, np.abs(ours[is_finite] - theirs[is_finite]).max(initial=0))
    return gap <= _LAST_PLACES * eps * peak


def _check(state: State, values: Values, has_noisy_ties: bool) -> list[str]:
    """Return the names to write, which are the first of each tie."""
    counts, first, names = Counter(map(place, state.values())), dict[object, Any](), []
    for name, value in values():
        require_present({name: (target := state[name])})
        array = checked(name, value, target)
        if (key := place(target)) not in first:
            first[key] = name, value if counts[key] > 1 else None
            names.append(name)
            continue
        other, earlier = first[key]
        if other == name:
            raise MismatchError(f"two tensors would be loaded into {name!r}; keep one", tensor=name)
        if not (has_noisy_ties or _are_close(dtypes.as_array(other, earlier), array)):
            raise MismatchError(
                f"the module ties {name!r} to {other!r}, but their values differ; untie them, or "
                "leave one out",
                tensor=name,
            )
    return names


def _copy(name: str, array: Array, target: Tensor) -> None:
    if isinstance(target, nn.UninitializedParameter | nn.UninitializedBuffer):
        target.materialize(array.shape)
    if not is_plain(target):
        target.copy_(placed_like(converted(name, array, target), target))
        return
    for run in dtypes.runs(array.shape):
        target[run].copy_(converted(name, array[run], target))


def write(
    state: State, values: Values, module: nn.Module | None = None, *, has_noisy_ties: bool = False
) -> None:
    """Copy the values into the tensors of `state`, which is `module`'s if that is given.

    `has_noisy_ties` is for a federation's model. If it has two copies of a tie, the first is used.
    """
    names = set(_check(state, values, has_noisy_ties))
    with torch.no_grad():
        if module is not None and (hooked := names & (foreign := _foreign(module, state))):
            arrays = {n: dtypes.as_array(n, value) for n, value in values() if n in hooked}
            _load_through_hooks(module, state, foreign, arrays)
            names -= hooked
        for name, value in values():
            if name in names:
                _copy(name, dtypes.as_array(name, value), state[name])


def _memory(tensor: Tensor) -> object:
    if is_plain(tensor) and tensor.numel():
        return tensor.device, tensor.untyped_storage().data_ptr()
    return id(tensor)


def _foreign(module: nn.Module, state: State) -> set[str]:
    """Return the names whose tensors a hook has made, so that writing to them would do nothing."""
    own = set(map(_memory, (*module.parameters(), *module.buffers())))
    return {name for name, tensor in state.items() if _memory(tensor) not in own}


def _local(name: str, tensor: Any) -> Array:
    return dtypes.as_array(name, tensor.to_local() if dtypes.is_sharded(tensor) else tensor)


def _load_through_hooks(
    module: nn.Module, state: State, foreign: set[str], arrays: Mapping[str, Array]
) -> None:
    """Call `load_state_dict` and read the state back. Undo that unless the values have arrived."""
    rest = {name: tensor for name, tensor in state.items() if name not in foreign}
    shown = set(map(_memory, rest.values()))
    hidden = [t for t in (*module.parameters(), *module.buffers()) if _memory(t) not in shown]
    backup = [(t, t.to("cpu", copy=True) if is_plain(t) else t.clone()) for t in hidden]
    old = {n: state[n].clone() if n.endswith("_extra_state") else state[n] for n in arrays}
    coarse = {dtypes.named(_DTYPES[t.dtype]) for t in hidden if t.dtype in _DTYPES}

    def new(name: str) -> Any:
        """Floats keep their width, since a hook may show fewer digits than the module has."""
        is_float = state[name].is_floating_point() and dtypes.is_float(arrays[name].dtype)
        like = as_tensor(arrays[name]) if is_float else converted(name, arrays[name], state[name])
        return placed_like(like, state[name])

    def has_arrived(name: str, found: Tensor) -> bool:
        now, wanted, before = _local(name, found), _local(name, new(name)), _local(name, old[name])
        if now.shape != wanted.shape:
            return False
        if np.array_equal(now, before, equal_nan=True):  # then only rounding can excuse a change
            rounded = (wanted.astype(d).astype(now.dtype) for d in (now.dtype, *coarse))
            return any(np.array_equal(now, each, equal_nan=True) for each in rounded)
        return _are_close(wanted, now, *coarse)

    fault, cause = next(iter(arrays)), None
    try:
        module.load_state_dict(rest | {name: new(name) for name in arrays}, strict=False)
        now = entries_of(module)
        if not (faults := [name for name in arrays if not has_arrived(name, now[name])]):
            return
        fault = faults[0]
    except Exception as error:
        cause = error
    with suppress(Exception):  # for extra state. The backup restores the tensors in any case
        module.load_state_dict(rest | old, strict=False)
    for tensor, values in backup:
        tensor.copy_(values)
    raise UsageError(
        f"a state_dict hook computes tensor {fault!r}, and load_state_dict does not put it back; "
        "register a hook that undoes it on loading, or remove the hook",
        tensor=fault,
    ) from cause
