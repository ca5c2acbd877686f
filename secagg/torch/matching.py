"""Find a module's tensors under the names that a file or a federation has for them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from secagg.torch import saved, sharding
from secagg.torch.state import State, adapter_of, as_tensor, entries_of, require_held, tensors_in
from secagg.weights import Layout, Weights, dtypes, spare
from secagg.weights.names import counterparts


@dataclass
class Match:
    """`pairs` maps given names to those of `state`, and `conversions` account for further ones."""

    state: State
    pairs: dict[str, str]
    conversions: Sequence[saved.Conversion] = ()

    @classmethod
    def of(cls, module: nn.Module, state: State, given: Mapping[Any, Any]) -> Self:
        """Take the names for the module's own, a PEFT file's or a saved folder's, as fits best."""
        names = dict.fromkeys(name for name in given if isinstance(name, str))
        matches = [cls(state, counterparts(names, state))]
        if names.keys() <= state.keys():
            return matches[0]
        if adapter := {id(tensor): name for name, tensor in adapter_of(module).items()}:
            filed = {adapter.get(id(tensor), name): name for name, tensor in state.items()}
            pairs = counterparts(names, filed)
            matches.insert(0, cls(state, {name: filed[own] for name, own in pairs.items()}))
        if all(len(match.pairs) < len(names) for match in matches):
            matches.append(cls(state, *saved.conversions(module, state, names)))
        return max(matches, key=lambda match: len(match.used))

    @property
    def used(self) -> list[str]:
        return [*self.pairs, *(name for each in self.conversions for name in each.sources)]

    def targets(self, given: Mapping[str, Any]) -> set[str]:
        """Return the names in `state` that the given tensors fill, with those tied to them."""
        converted = (name for each in self.conversions for name in each.loaded(_like(each, given)))
        places = {sharding.place(self.state[name]) for name in (*self.pairs.values(), *converted)}
        return {name for name, tensor in self.state.items() if sharding.place(tensor) in places}

    def unexpected(self, module: nn.Module, given: Mapping[str, Any]) -> set[str]:
        """Return the given names that the module has no place for, and should have."""
        rest = spare.essential(given, set(self.used))
        return rest - saved.ignored(module, rest, "unexpected")

    def values(self, given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
        """Yield each name in `state` with its new value. One conversion is in memory at a time."""
        yield from ((own, given[name]) for name, own in self.pairs.items())
        for each in self.conversions:
            tensors = {name: as_tensor(dtypes.as_array(name, given[name])) for name in each.sources}
            yield from each.loaded(tensors).items()


def _like(conversion: saved.Conversion, given: Mapping[str, Any]) -> State:
    """Return tensors with the shapes of a conversion's inputs, which take no memory."""
    shaped = given.layout if isinstance(given, Weights) else given
    values = {name: shaped[name] for name in conversion.sources}
    arrays = {n: x if hasattr(x, "shape") else dtypes.as_array(n, x) for n, x in values.items()}
    return {name: torch.empty(array.shape, device="meta") for name, array in arrays.items()}


def select(module: nn.Module, layout: Layout) -> State:
    """Return the module's tensors that `layout` names, uncopied unless sharded or converted."""
    with sharding.opened(module):
        match = Match.of(module, state := tensors_in(entries_of(module)), layout)
        needed = match.targets(layout)
        state = require_held({name: tensor for name, tensor in state.items() if name in needed})
        state = sharding.gathered(state, module)
    tensors: dict[str, Tensor] = {name: state[own] for name, own in match.pairs.items()}
    for conversion in match.conversions:
        tensors |= conversion.saved(state, _like(conversion, layout))
    return tensors
