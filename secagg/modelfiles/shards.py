"""A model whose tensors are spread over files: reading them as one, and writing them back."""

import json
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from secagg.errors import UsageError
from secagg.modelfiles import companions, formats, pretrained
from secagg.modelfiles.contents import Contents, Entry
from secagg.modelfiles.pretrained import Component, Folder
from secagg.weights import dtypes, spare
from secagg.weights.dtypes import Array
from secagg.weights.layout import Tensor
from secagg.weights.names import counterparts, require_no_odd_names, some, without_prefix


@dataclass(frozen=True)
class Shard:
    path: Path
    component: Component
    contents: Contents
    names: dict[str, str]  # the whole model's name for each of the file's

    @property
    def tensors(self) -> dict[str, Tensor]:
        named = ((self.names[own], tensor) for own, tensor in self.contents.tensors.items())
        return {name: replace(t, name=name, owner=self.names[t.owner]) for name, t in named}


def of(components: Iterable[Component]) -> list[Shard]:
    shards = []
    for component in components:
        held = {path: formats.contents(path) for path in component.shards}
        found = [(name, path.name) for path, each in held.items() for name in each.tensors]
        odd = sorted({name for name, _ in component.places.items() ^ found})
        if component.index and odd:
            raise UsageError(
                f"{component.entry} and its shards disagree on {some(odd)}; save the model again",
                tensor=odd[0],
            )
        if len({path.suffix for path in held}) > 1:
            raise UsageError(f"{component.entry} names shards of two formats; save the model again")
        own = [name for name, _ in found]
        bare = dict(zip(own, without_prefix(own), strict=True))
        for path, each in held.items():
            names = {name: component.prefix + bare[name] for name in each.tensors}
            shards.append(Shard(path, component, each, names))
    counts = Counter(name for shard in shards for name in shard.names.values())
    if twice := [name for name, count in counts.items() if count > 1]:
        raise UsageError(f"{shards[0].path} and a subfolder both have {some(twice)}; keep one")
    return shards


def tensors_of(shards: Iterable[Shard]) -> dict[str, Tensor]:
    return {name: tensor for shard in shards for name, tensor in shard.tensors.items()}


def copy_into(shards: Iterable[Shard], targets: Mapping[str, Array]) -> None:
    for shard in shards:
        with formats.reading(shard.path):
            shard.contents.copy_into(
                {o: targets[n] for o, n in shard.names.items() if n in targets}
            )


def _stand_ins(
    folder: Folder, shards: list[Shard], found: Mapping[str, Entry], extra: Collection[str]
) -> dict[str, Entry]:
    """Return entries for the template's tensors that are not `found` in the model.

    A tied one follows its twin. An untrained one keeps the template's values, and so does a
    subfolder that the model lacks altogether. Any other is an error.
    """
    tensors = tensors_of(shards)
    if not (lacking := [name for name in tensors if name not in found]):
        return {}
    shapes = {tensors[name].shape for name in lacking}
    alike = [name for name in found if tensors[name].shape in shapes]
    values = {name: np.empty(tensors[name].shape, tensors[name].dtype) for name in lacking + alike}
    copy_into(shards, values)
    tied = spare.twins(lacking, alike, None, values)
    kept = spare.untrained([name for name in lacking if name not in tied], values)
    for component in folder.components:
        own = {n for shard in shards if shard.component is component for n in shard.names.values()}
        if component.prefix and found and not own & found.keys():
            text = (
                f"the model has no {component.prefix}, so the output has {component.entry} as it is"
            )
            warnings.warn(text, stacklevel=1)
            kept |= own
    if missing := set(lacking) - kept - tied.keys():
        require_no_odd_names(missing, set(extra), f"the model for {folder.modules['']}")
    stand_ins = {name: Entry(values[name], values[name].dtype) for name in kept}
    return stand_ins | {name: found[twin] for name, twin in tied.items()}


def _main_float(sizes: Iterable[tuple[dtypes.DType, int]]) -> str | None:
    """Return the float dtype that most of the values have."""
    counts = Counter[str]()
    for dtype, size in sizes:
        counts[dtype.name] += size * dtypes.is_float(dtype)
    return next((name for name, count in counts.most_common(1) if count), None)


def write(target: Path, entries: Mapping[str, Entry], like: Folder) -> None:
    """Write a folder with the template's subfolders, shards, configs and tokenizer."""
    shards = of(like.components)
    pairs = counterparts(tensors_of(shards), entries)
    extra = sorted(entries.keys() - pairs.values())
    found = {name: entries[own] for name, own in pairs.items()}
    found |= _stand_ins(like, shards, found, extra)
    parts = {shard.path: {own: found[n] for own, n in shard.names.items()} for shard in shards}
    for name in extra:  # as a head that the template leaves out for being tied
        prefix = name[: name.rfind("/") + 1]
        if not (home := next((c for c in like.components if c.prefix == prefix), None)):
            raise UsageError(
                f"{like.modules[''] / prefix} has no weights, so there is no place for {name!r}",
                remedies=["name a folder of the whole model with {like}", "write a single file"],
            )
        parts[home.shards[-1]][name.removeprefix(home.prefix)] = entries[name]
    with pretrained.staged(target) as stage:
        for prefix in like.modules:
            (stage / prefix).mkdir(exist_ok=True)
        companions.copy(like, stage)
        for component in like.components:
            own = {path: parts[path] for path in component.shards}
            old = tensors_of(shard for shard in shards if shard.component is component)
            _write_component(stage / component.prefix, component, own, old.values())


def _write_component(
    folder: Path, like: Component, parts: dict[Path, dict[str, Entry]], old: Iterable[Tensor]
) -> None:
    for path, part in parts.items():
        formats.write(folder / path.name, part, path)
    entries = [entry for part in parts.values() for entry in part.values()]
    if (index := like.index) is not None:
        places = {name: path.name for path, part in parts.items() for name in sorted(part)}
        metadata = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
        metadata = metadata | {"total_size": sum(entry.nbytes for entry in entries)}
        index = index | {"metadata": metadata, "weight_map": places}
        (folder / like.entry.name).write_text(json.dumps(index, indent=2) + "\n")
    dtype = _main_float((entry.dtype, entry.values.size) for entry in entries)
    if dtype and dtype != _main_float((tensor.dtype, tensor.size) for tensor in old):
        companions.restate_dtype(folder / "config.json", dtype)
