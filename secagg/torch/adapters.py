"""Read and write a module's state. A write is checked in full before anything changes."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from secagg._util.checks import flag
from secagg.errors import MismatchError, UsageError
from secagg.torch import saved, sharding, writing
from secagg.torch.frozen import FrozenBase, note_start
from secagg.torch.matching import Match
from secagg.torch.state import (
    State,
    adapter_of,
    entries_of,
    require_held,
    require_unpacked,
    tensors_in,
)
from secagg.weights import spare
from secagg.weights.dtypes import Array
from secagg.weights.names import counterparts, matched, require_no_odd_names
from secagg.weights.parts import SAME_AS_FIRST
from secagg.weights.weights import Weights, flat_of

_TO_LOAD_PART = "pass partial=True to load only these weights, and keep the module's others"
_TO_LOAD_LESS = "leave such tensors out, or build the module like the one that they came from"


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


def get_weights(
    module: nn.Module, *, trainable_only: bool = False, local: Iterable[str] = ()
) -> Weights:
    """Return a copy of the module's state, or of only its trainable parameters, as for LoRA.

    `aggregate` refuses trainable parameters that come from different frozen ones. `local` names the
    frozen parameters or submodules that may differ, because each site has its own.
    """
    with sharding.opened(module):
        require_unpacked(entries := entries_of(module, trainable_only))
        weights = Weights(sharding.gathered(require_held(tensors_in(entries)), module))
    if trainable_only:
        weights._fingerprints = FrozenBase(local).fingerprints(module)
    return weights


def set_weights(
    module: nn.Module, weights: Any, *, trainable_only: bool | None = None, partial: bool = False
) -> None:
    """Copy `weights` into the module, which keeps its dtypes, devices and tied tensors.

    `weights` is the whole state, or exactly the trainable parameters, or a PEFT adapter's tensors.
    `trainable_only=False` accepts only the first, and True only the other two. With `partial`, it
    may be any part of those, and the module keeps the rest, as FedBN needs. Names match whatever
    prefixes wrappers such as DataParallel have added, and also as `save_pretrained` writes them.
    """
    takes_whole, takes_part = not flag("trainable_only", trainable_only), trainable_only is None
    partial, takes_part = flag("partial", partial), takes_part or not takes_whole
    with sharding.opened(module, writes=True):
        state, trainable = tensors_in(entries := entries_of(module)), entries_of(module, True)
        named = _by_name(weights, state if takes_whole else trainable, "tensors")
        takes_part = takes_part and not (takes_whole and _has_names(named, state))
        if takes_part and trainable and _has_names(named, trainable):
            state = trainable  # the parameters themselves, whatever a hook makes of them
        match = Match.of(module, state, named)
        filled, extra = match.targets(named), match.unexpected(module, named)
        if takes_part and _is_part(module, state, filled):
            wanted = filled
        elif takes_whole:
            require_unpacked({} if partial else entries)
            wanted = state.keys() - saved.ignored(module, state, "missing")
        else:
            places = set(map(sharding.place, (*trainable.values(), *adapter_of(module).values())))
            wanted = {name for name, tensor in state.items() if sharding.place(tensor) in places}
            extra |= filled - wanted
        missing = set() if partial and filled else wanted - filled
        remedy = _TO_LOAD_PART if missing else _TO_LOAD_LESS
        require_no_odd_names(missing, extra, "the weights", remedy)
        writing.write(state, lambda: match.values(named), module)
        if partial:
            note_start(module, (state[name] for name in filled))


def _has_names(named: Mapping[str, Any], state: State) -> bool:
    return len(named) == len(state) == len(counterparts(state, dict.fromkeys(map(str, named))))


def _is_part(module: nn.Module, state: State, filled: set[str]) -> bool:
    """Return whether these are the trainable tensors or an adapter, with any saved base."""
    places = {sharding.place(state[name]) for name in filled}
    beside = {sharding.place(state[name]) for name in filled if spare.is_base_layer(name)}
    if (adapter := adapter_of(module)) and (model := saved.pretrained_in(module)):
        with suppress(NotImplementedError):  # PEFT saves a resized embedding
            layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
            beside |= {sharding.place(p) for layer in layers for p in layer.parameters()}
    parts = ({*map(sharding.place, part.values())} for part in (adapter, entries_of(module, True)))
    return any(part and part <= places <= part | beside for part in parts)


def load_part(module: nn.Module, weights: Weights) -> None:
    """Load a federation's model, which may be only a part of the module."""
    with sharding.opened(module, writes=True):
        match = Match.of(module, state := tensors_in(entries_of(module)), weights)
        if missing := match.unexpected(module, weights) if match.used else set(weights):
            extra = state.keys() - match.targets(weights)
            require_no_odd_names(missing, extra, "the module", SAME_AS_FIRST)
        writing.write(state, lambda: match.values(weights), module, has_noisy_ties=True)
        note_start(module, (state[name] for name in match.targets(weights)))


def update_weights(
    module: nn.Module, arrays: Iterable[Any], *, trainable_only: bool = False
) -> None:
    """Copy arrays into the module, in the order that `get_weights` gives them."""
    set_weights(module, arrays, trainable_only=trainable_only)


def get_gradients(module: nn.Module) -> Weights:
    """Return a copy of each trainable parameter's gradient. A missing gradient is given as zeros,
    so that all sites have the same layout."""
    with sharding.opened(module, gradients=True):
        parameters = require_held(entries_of(module, True)).items()
        found = {n: torch.zeros_like(p) if p.grad is None else p.grad for n, p in parameters}
        return Weights(sharding.gathered(found, module))


def set_gradients(module: nn.Module, gradients: Any) -> None:
    """Set each trainable parameter's `.grad`, whether or not it had one. None clears it.

    A sparse embedding gets a sparse gradient, without its rows of zeros. If a `Cipher` has
    decrypted the gradients, a tensor or such a row that holds only its noise counts as zero.
    """
    with sharding.opened(module, writes=True, gradients=True):
        _set_gradients(module, gradients)


def _set_gradients(module: nn.Module, gradients: Any) -> None:
    parameters = require_held(entries_of(module, True))
    named = _by_name(gradients, parameters, "trainable parameters")
    names = matched(parameters, named, "the gradients")
    arrays = {
        name: writing.checked(name, named[theirs], parameters[name])
        for name, theirs in names.items()
        if named[theirs] is not None
    }
    # FSDP's first version takes new values only into the gradients that it has.
    is_flat = bool(sharding.flatteners(module))
    for name, parameter in parameters.items() if is_flat else ():
        if (parameter.grad is None) == (name in arrays):
            cause = f"FSDP cannot add or clear the gradient of {name!r}; set it after backward()"
            raise UsageError(cause, tensor=name)
    noise = {}
    if isinstance(gradients, Weights):
        known = flat_of(gradients, "the gradient").noise
        noise = {name: known.get(own, 0) for name, own in zip(named, gradients, strict=True)}
    sparse = _sparse(module)
    for name, parameter in parameters.items():
        if name not in arrays:
            parameter.grad = None
            continue
        values = writing.converted(name, arrays[name], parameter)
        is_sparse = id(parameter) in sparse
        if limit := noise.get(names[name]):
            # Adam would take a full step along mere noise. The limit is cast as the values were.
            is_noise = values.abs() <= values.new_tensor(1.01 * limit)
            values = values.masked_fill(is_noise.all(1, True) if is_sparse else is_noise.all(), 0)
        grad = parameter.grad if is_flat else torch.empty_like(parameter)
        assert grad is not None
        grad.copy_(sharding.placed_like(values, parameter))
        parameter.grad = grad.to_sparse(1) if is_sparse else grad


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

    def set_weights(
        self, weights: Any, *, trainable_only: bool | None = None, partial: bool = False
    ) -> None:
        """Call the function `set_weights` on this module."""
        set_weights(self, weights, trainable_only=trainable_only, partial=partial)

    def update_weights(self, arrays: Iterable[Any], *, trainable_only: bool = False) -> None:
        """Call the function `update_weights` on this module."""
        update_weights(self, arrays, trainable_only=trainable_only)

    def get_gradients(self) -> Weights:
        """Call the function `get_gradients` on this module."""
        return get_gradients(self)

    def set_gradients(self, gradients: Any) -> None:
        """Call the function `set_gradients` on this module."""
        set_gradients(self, gradients)
