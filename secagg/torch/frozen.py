"""Fingerprints of a module's frozen parameters, on which the tensors that it sends depend."""

from collections.abc import Collection, Iterable, Iterator

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor, nn

from secagg._util.binary import pack, raw
from secagg.errors import UsageError
from secagg.weights.names import some, without_prefix

_SAMPLE, _TAIL = 2**16, 2**12  # values from all over a tensor, and from its end, where tokens join
_RUN = 2**22  # values that are added up at a time
# A digest of fewer distinct values, or of fewer of either sign, could be reversed by guessing.
_DISTINCT, _OF_EACH_SIGN = 8, 128
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _digests(name: str, tensor: Tensor) -> Iterator[tuple[str, str]]:
    """Yield a digest of the values, and one of their signs, which a narrower dtype has too."""
    values, phrase = tensor.detach().reshape(-1), f"the frozen tensor {name!r} {list(tensor.shape)}"
    bits = values.view(_INTEGERS[values.element_size()])
    body, tail = bits[:-_TAIL], bits[-_TAIL:]
    sample = torch.cat([body[:: len(body) // _SAMPLE | 1], tail]).cpu().numpy()
    if len(np.unique(sample[:: len(sample) // _TAIL + 1])) >= _DISTINCT:
        sums = [int(run.sum(dtype=torch.int64)) for run in torch.split(bits, _RUN)]
        digest = blake3(pack("Q", sum(sums) % 2**64) + raw(sample)).hexdigest(16)
        yield f"{phrase} in {str(tensor.dtype).removeprefix('torch.')}", digest
    signs = sample < 0
    if tensor.is_floating_point() and min(signs.sum(), (~signs).sum()) >= _OF_EACH_SIGN:
        yield phrase, blake3(raw(signs)).hexdigest(16)


def _is_readable(parameter: Tensor) -> bool:
    """Return False for a parameter that is sharded, packed, offloaded or not yet made."""
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    is_whole = not parameter.is_meta and not hasattr(parameter, "_fsdp_flattened")
    return is_plain and is_whole and parameter.element_size() in _INTEGERS and parameter.numel() > 0


def _marked(names: Collection[str], local: Iterable[str]) -> set[str]:
    """Return the tensors that `local` names, by themselves or by a module that holds them."""
    marked = set[str]()
    for entry in [local] if isinstance(local, str) else local:
        if not (found := {name for name in names if f".{entry}." in f".{name}."}):
            raise UsageError(
                f"local has {entry!r}, and the module has no such parameter or submodule; it has "
                f"{some(names)}",
                option="local",
            )
        marked |= found
    return marked


class FrozenBase:
    """Follows a site's module over its rounds, to tell its frozen base from its own layers.

    A parameter that has ever been trainable, or has changed, is the site's own. So a layer that is
    frozen only while another one trains, as in FedRep, is never compared.
    """

    def __init__(self, local: Iterable[str] = ()) -> None:
        self._local = local if isinstance(local, str) else list(local)
        self._first: dict[str, dict[str, str]] = {}
        self._own = set[str]()

    def fingerprints(self, module: nn.Module, sent: Iterable[Tensor] = ()) -> dict[str, str]:
        """Return those of the frozen parameters that are neither `sent` nor marked as local."""
        given = dict(module.named_parameters())
        marked, skipped = _marked(given, self._local), set(map(id, sent))
        found: dict[str, str] = {}
        for name, (own, parameter) in zip(without_prefix(list(given)), given.items(), strict=True):
            if parameter.requires_grad or own in marked or id(parameter) in skipped:
                self._own.add(name)
            if name in self._own or not _is_readable(parameter):
                continue
            digests = dict(_digests(name, parameter))
            first = self._first.setdefault(name, digests)
            if any(first.get(phrase, digest) != digest for phrase, digest in digests.items()):
                self._own.add(name)
            else:
                found |= digests
        return found
