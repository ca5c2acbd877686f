"""Fingerprints of a module's frozen parameters, on which the tensors that it sends depend."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor, nn

from secagg._util.binary import pack, raw
from secagg._util.extras import is_instance
from secagg.errors import UsageError
from secagg.weights.names import some, without_prefix

_SAMPLE, _TAIL = 2**16, 2**12  # values from all over a tensor, and from its end, where tokens join
_RUN = 2**22  # values that are added up at a time
# A digest of fewer distinct values, or of fewer of either sign, could be reversed by guessing.
_DISTINCT, _OF_EACH_SIGN = 8, 128
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _precision(values: Tensor) -> str:
    """Name the dtype, and any narrower one that the values have been rounded to on their way."""
    narrower = (torch.bfloat16, torch.float16, torch.float32) if values.is_floating_point() else ()
    passed = (d for d in narrower if d.itemsize < values.element_size())
    rounded = [d for d in passed if torch.equal(values.to(d).to(values.dtype), values)]
    return " by way of ".join(str(d).removeprefix("torch.") for d in [values.dtype, *rounded[:1]])


def _digests(name: str, tensor: Tensor) -> Iterator[tuple[str, str]]:
    """Yield a digest of the values, and one of their signs, which a narrower dtype has too."""
    values, phrase = tensor.detach().reshape(-1), f"the frozen tensor {name!r} {list(tensor.shape)}"
    bits = values.view(_INTEGERS[values.element_size()])
    body, tail = bits[:-_TAIL], bits[-_TAIL:]
    sample = (sampled := torch.cat([body[:: len(body) // _SAMPLE | 1], tail]).cpu()).numpy()
    if len(np.unique(sample[:: len(sample) // _TAIL + 1])) < _DISTINCT:
        return
    sums = [int(run.sum(dtype=torch.int64)) for run in torch.split(bits, _RUN)]
    digest = blake3(pack("Q", sum(sums) % 2**64) + raw(sample)).hexdigest(16)
    yield f"{phrase} in {_precision(sampled.view(tensor.dtype))}", digest
    signs = sample < 0
    if tensor.is_floating_point() and min(signs.sum(), (~signs).sum()) >= _OF_EACH_SIGN:
        yield phrase, blake3(raw(signs)).hexdigest(16)


class _Snapshot(NamedTuple):
    """A parameter as it was at one time."""

    dtype: torch.dtype
    digests: dict[str, str]

    @classmethod
    def of(cls, name: str, parameter: Tensor) -> Self:
        return cls(parameter.dtype, dict(_digests(name, parameter)))

    def is_like(self, other: Self) -> bool:
        """Return whether the values are the same, as far as a change of dtype lets one tell."""
        if self.dtype == other.dtype:
            return self.digests == other.digests
        return bool(self.digests.items() & other.digests.items())


_START = WeakKeyDictionary[nn.Module, dict[str, _Snapshot]]()


def _is_readable(parameter: Tensor) -> bool:
    """Return False for a parameter that is sharded, packed, offloaded or not yet made."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    is_whole = not parameter.is_meta and not hasattr(parameter, "_fsdp_flattened")
    return is_plain and is_whole and parameter.element_size() in _INTEGERS and parameter.numel() > 0


def _replaced(module: nn.Module) -> Iterator[Tensor]:
    """Yield the parameters that PEFT keeps beside a trainable copy, and no longer uses.

    A new classifier is among those, and each site has drawn its own at random.
    """
    for layer in module.modules():
        if is_instance(layer, "peft.utils", "ModulesToSaveWrapper"):
            wrapper: Any = layer
            if any(name in wrapper.modules_to_save for name in wrapper.active_adapters):
                yield from wrapper.original_module.parameters()


def _parameters(module: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    """Yield each parameter's name without any wrapper's prefix, its own name, and itself."""
    given = dict(module.named_parameters())
    yield from zip(without_prefix(list(given)), given, given.values(), strict=True)


def note_start(module: nn.Module, loaded: Iterable[Tensor]) -> None:
    """Remember the rest of a module when a part is loaded, to see later what has trained."""
    shared = set(map(id, loaded))
    rest = ((n, p) for n, _, p in _parameters(module) if id(p) not in shared)
    _START[module] = {name: _Snapshot.of(name, p) for name, p in rest if _is_readable(p)}


class FrozenBase:
    """Follows a site's module over its rounds, to tell its frozen base from its own layers.

    A parameter is the site's own from when it is found trainable, with a gradient, or changed. So
    a layer that is frozen only while another one trains, as in FedRep, is never compared.
    """

    def __init__(self, local: Iterable[str] = ()) -> None:
        self._local = local if isinstance(local, str) else list(local)
        self._first: dict[str, _Snapshot] = {}
        self._own = set[str]()

    def marked(self, module: nn.Module) -> set[str]:
        """Return the parameters that `local` names, themselves or by a module that holds them."""
        names, marked = dict(module.named_parameters()), set[str]()
        for entry in [self._local] if isinstance(self._local, str) else self._local:
            if not (found := {name for name in names if f".{entry}." in f".{name}."}):
                raise UsageError(
                    f"local has {entry!r}, and the module has no such parameter or submodule; it "
                    f"has {some(names)}",
                    option="local",
                )
            marked |= found
        return marked

    def fingerprints(self, module: nn.Module, sent: Iterable[Tensor] = ()) -> dict[str, str]:
        """Return those of the frozen parameters that are neither `sent` nor marked as local."""
        marked, skipped = self.marked(module), set(map(id, (*sent, *_replaced(module))))
        self._first = _START.get(module, {}) | self._first
        found: dict[str, str] = {}
        for name, own, parameter in _parameters(module):
            is_trained = parameter.requires_grad or parameter.grad is not None
            if is_trained or own in marked or id(parameter) in skipped:
                self._own.add(name)
            if name in self._own or not _is_readable(parameter):
                continue
            now = _Snapshot.of(name, parameter)
            if now.is_like(self._first.setdefault(name, now)):
                found |= now.digests
            else:
                self._own.add(name)
        return found
