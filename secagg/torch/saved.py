"""Match a module to the folder that transformers 5 saves of it, by that library's own conversions.

Saving renames tensors, and it splits or joins some. This code follows `from_pretrained`.
"""

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from secagg._util.extras import is_instance
from secagg.errors import MismatchError
from secagg.weights.names import plain, some

_LOADING = "transformers.core_model_loading"


def pretrained_in(module: nn.Module) -> Any:
    """Return the outermost transformers model in the module, or None."""
    where = "transformers.modeling_utils"
    return next((m for m in module.modules() if is_instance(m, where, "PreTrainedModel")), None)


def ignored(module: nn.Module, names: Iterable[str], fault: str) -> set[str]:
    """Return the names that the model's class allows to be "unexpected" or "missing" in a file."""
    patterns = getattr(pretrained_in(module), f"_keys_to_ignore_on_load_{fault}", None) or ()
    return {name for name in names if any(re.search(each, str(name)) for each in patterns)}


@dataclass
class Conversion:
    """Saved tensors that are split, joined or rearranged to give some of the module's."""

    model: Any
    converter: Any
    first: str  # the name that transformers gives to the whole conversion
    own: Mapping[str, str]  # the module's name for each of the model's, which has no wrappers
    sources: dict[str, tuple[str, str]] = field(default_factory=dict)  # new name and pattern

    def loaded(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the module's tensors by name, given the saved ones."""
        inputs = [(name, pattern, tensors[name]) for name, (_, pattern) in self.sources.items()]
        outputs = self._run(self.converter, self.first, inputs)
        if not outputs.keys() <= self.own.keys():
            raise self._refusal()
        return {self.own[name]: tensor for name, tensor in outputs.items()}

    def saved(self, state: Mapping[str, Tensor], shapes: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the saved tensors by name. `shapes` has a tensor like each of them."""
        rename, reverse = (
            sys.modules[_LOADING].rename_source_key,
            self.converter.reverse_transform(),
        )
        plainly = {own: name for name, own in self.own.items()}
        names = {own: rename(plainly[own], [], [reverse]) for own in self.loaded(shapes)}
        inputs = [(plainly[own], names[own][1], state[own].detach()) for own in names]
        outputs = self._run(reverse, next(iter(names.values()))[0], inputs)
        prefix = f"{self.model.base_model_prefix}."
        outputs = {name.removeprefix(prefix): tensor for name, tensor in outputs.items()}
        wanted = {name: new.removeprefix(prefix) for name, (new, _) in self.sources.items()}
        if set(wanted.values()) != outputs.keys():
            raise self._refusal()
        return {name: outputs[new] for name, new in wanted.items()}

    def _run(self, converter: Any, first: str, inputs: list[tuple[str, str, Tensor]]) -> Any:
        converter = deepcopy(converter)  # it keeps what it is given
        try:
            for name, pattern, tensor in inputs:
                converter.add_tensor(first, name, pattern, tensor)
            outputs = converter.convert(first, model=self.model, config=self.model.config)
        except Exception as error:
            raise self._refusal() from error
        return {name: x[0] if isinstance(x, list) else x for name, x in outputs.items()}

    def _refusal(self) -> MismatchError:
        return MismatchError(
            f"transformers cannot convert between {some(self.sources)} and the module's "
            f"{self.first!r}; build the module from the saved model's config",
            tensor=next(iter(self.sources)),
        )


def conversions(
    module: nn.Module, state: Collection[str], names: Collection[str]
) -> tuple[dict[str, str], list[Conversion]]:
    """Return the name in `state` of each saved tensor that is only renamed, and the conversions."""
    if (model := pretrained_in(module)) is None or (loading := sys.modules.get(_LOADING)) is None:
        return {}, []  # transformers 4 saves a module's tensors as they are
    mapping = sys.modules["transformers.conversion_mapping"].get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    own = dict(zip(plain(state), state, strict=True))
    pairs, found, prefix = {}, dict[str, Conversion](), model.base_model_prefix
    saved = zip(plain(names), names, strict=True)
    for key, name in sorted(saved, key=lambda pair: loading.dot_natural_key(pair[0])):
        new, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if new not in own and key in own:
            new, pattern = key, None
        if new in own and pattern is None:
            pairs[name] = own[new]
        elif new in own:
            conversion = found.setdefault(new, Conversion(model, by_pattern[pattern], new, own))
            conversion.sources[name] = loading.rename_source_key(key, renamings, [])[0], pattern
    return pairs, list(found.values())
