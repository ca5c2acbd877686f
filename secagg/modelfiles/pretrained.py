"""Hugging Face folders: which files hold the model, and how a new one replaces an old one."""

import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from secagg.errors import StorageError, UsageError
from secagg.modelfiles import limits

INDEX = ".index.json"
# For each kind of model, its files in the order in which its library prefers them.
_FAMILIES = (
    ("model.safetensors", "pytorch_model.bin"),
    ("adapter_model.safetensors", "adapter_model.bin"),
    ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin"),
)
_MANIFESTS = ("modules.json", "model_index.json")  # of sentence-transformers, and of diffusers
_MOST_MODULES = 256
_NUMBERED = re.compile(r"\d+_[A-Z]\w*")  # as in 2_Dense

# What the names of other weight files and subfolders say of them.
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pkl")
_SAME_WEIGHTS = re.compile(  # in another dtype, format or sharding
    r"((adapter|pytorch|diffusion_pytorch|openvino)_)?model([.-].*)|(consolidated|openvino)\b.*"
)
_TRAINING = re.compile(
    r"^\.|checkpoint|ckpt|optim|scheduler|scaler|rng_state|random_state|training_args|epoch|step"
    r"|backup|(?<![a-z])(best|last|latest|final|merged|old|runs?|out(puts?)?)(?![a-z])"
)
_LAYER = re.compile(r"head|linear|proj|classifier|dense|pooler|trainables|lora|adapter|[en]coder")


def is_index(path: Path) -> bool:
    return path.name.lower().endswith(INDEX)


def is_entry(path: Path) -> bool:
    """Return whether a library would look for a folder's weights under this name."""
    return is_index(path) or any(path.name in family for family in _FAMILIES)


def _entries(folder: Path) -> list[list[Path]]:
    """Return, for each kind of model in the folder, its weight files and shard indexes."""
    paths = ([folder / (n + end) for n in names for end in ("", INDEX)] for names in _FAMILIES)
    # Unlike Path.exists, this does not raise in a folder that is closed, as lost+found is.
    return [found for family in paths if (found := list(filter(os.path.exists, family)))]


def holds_model(path: Path) -> bool:
    if is_index(path):
        return path.exists()
    return path.is_dir() and bool(_entries(path) or any((path / n).exists() for n in _MANIFESTS))


def config_at(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, which is empty if there is no such file or object."""
    document = limits.read_json(path) if path.exists() else None
    return document if isinstance(document, dict) else {}


@dataclass(frozen=True)
class Component:
    """The weights of one module, in one file or in shards."""

    entry: Path  # the index of the shards, or the only weight file
    index: dict[str, Any] | None
    prefix: str  # which the whole model puts before these tensors' names, as in "2_Dense/"

    @classmethod
    def at(cls, entry: Path, prefix: str = "") -> Self:
        return cls(entry, _read_index(entry) if is_index(entry) else None, prefix)

    @property
    def shards(self) -> list[Path]:
        if self.index is None:
            return [self.entry]
        return [self.entry.with_name(name) for name in sorted(set(self.places.values()))]

    @property
    def places(self) -> dict[str, str]:
        """The name of each tensor's shard, according to the index."""
        return {} if self.index is None else dict(self.index["weight_map"])


@dataclass(frozen=True)
class Folder:
    modules: dict[str, Path]  # the folder itself and the model's subfolders, by their prefixes
    components: list[Component]

    @classmethod
    def of(cls, path: Path) -> Self:
        """Return the model in a folder, or in the one that has the index `path`."""
        root, components = path if path.is_dir() else path.parent, []
        for prefix, module in (modules := _modules(root)).items():
            if module is root and not path.is_dir():
                components.append(Component.at(path))
            elif len(found := _entries(module)) > 1:
                names = " and ".join(family[0].name for family in found)
                raise UsageError(f"{module} has both {names}; name the one that you mean")
            elif found:
                components.append(Component.at(found[0][0], prefix))
        if not components:
            raise UsageError(
                f"{path} has no model.safetensors, adapter_model.safetensors or index of shards",
                remedies=_ways_to_a_model(root),
            )
        return cls(modules, components)

    @property
    def shards(self) -> list[Path]:
        return [shard for component in self.components for shard in component.shards]

    def require_whole(self) -> None:
        """Raise if weights that seem to be the model's would be left out, and warn of others."""
        known = {*self.shards, *self.modules.values()}
        with_weights = {component.prefix for component in self.components}
        for prefix, module in self.modules.items():
            for path in sorted(set(module.glob("*")) - known):
                name, is_bare = path.name.lower(), prefix not in with_weights
                if _TRAINING.search(name) or os.path.isfile(path / "trainer_state.json"):
                    continue
                if path.is_dir():
                    is_part = bool(_entries(path))
                elif path.suffix in _WEIGHTS and (is_bare or not _SAME_WEIGHTS.fullmatch(name)):
                    # A pipeline's top folder may have other forms of the whole model.
                    is_part = bool(prefix if is_bare else _LAYER.search(name))
                    if not is_part:
                        text = f"{path} is left out, since the model's library does not load it"
                        warnings.warn(text, stacklevel=1)
                else:
                    continue
                if is_part:
                    raise UsageError(
                        f"{path} holds weights that would be left out of the model; move it out "
                        "of the folder, and aggregate it by itself if the model needs it"
                    )


def _ways_to_a_model(root: Path) -> list[str]:
    """Return the remedies for a folder in which its library would find no weights by default."""
    if variant := next(root.glob("*/*model.*.safetensors"), None):
        return [f"it has {variant.relative_to(root)}, so save the pipeline with no variant"]
    if inner := next(filter(holds_model, sorted(root.glob("*"))), None):
        return [f"name the subfolder that has the model, such as {inner}"]
    return ["name the model's file"]


def _modules(root: Path) -> dict[str, Path]:
    """Return the folders that the model's library loads. A trainer's checkpoints are not such."""
    prefixes, modules = [""], {"": root}
    for prefix in prefixes:  # which grows
        for name in _submodules(modules[prefix]):
            if (inner := f"{prefix}{name}/") not in modules and (root / inner).is_dir():
                prefixes.append(inner)
                modules[inner] = root / inner
            if len(modules) > _MOST_MODULES:
                raise UsageError(f"{root} has more than the limit of {_MOST_MODULES} modules")
    return modules


def _submodules(folder: Path) -> list[str]:
    names: list[Any] = [path.name for path in sorted(folder.glob("*_tokenizer"))]
    if (folder / "modules.json").exists():
        names += [module.get("path") for module in listed_modules(folder)]
    else:
        names += sorted(path.name for path in folder.glob("*") if _NUMBERED.fullmatch(path.name))
    pipeline = config_at(folder / "model_index.json")
    names += [name for name, kind in pipeline.items() if isinstance(kind, list) and all(kind)]
    router = config_at(folder / "router_config.json")
    if not (router or _entries(folder)):
        router = config_at(folder / "config.json")  # where older releases have it
    names += list(router["types"]) if isinstance(router.get("types"), dict) else []
    for name in (names := [name for name in names if name not in ("", ".")]):
        if not _is_name(name):
            raise UsageError(f"{folder} lists the module {name!r}, which is not a subfolder of it")
    return names


def listed_modules(folder: Path) -> list[dict[str, Any]]:
    """Return the entries of sentence-transformers' modules.json."""
    listed = limits.read_json(path := folder / "modules.json")
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise UsageError(f"{path} is not a list of modules; save the model again")
    return listed


def _is_name(name: object) -> bool:
    """Return whether this names something in a folder, and not elsewhere."""
    is_text = isinstance(name, str) and name.isprintable() and len(name.encode()) < 256
    return is_text and name != ".." and not set(str(name)) & set("/\\:")


def _read_index(path: Path) -> dict[str, Any]:
    index = limits.read_json(path)
    places = index.get("weight_map") if isinstance(index, dict) else None
    if not places or not isinstance(places, dict):
        raise UsageError(f"{path} has no weight_map; save the model again")
    for shard in places.values():
        if not _is_name(shard) or not shard.endswith((".safetensors", ".bin")):
            raise UsageError(f"{path} names {shard!r}, which is not a shard in its folder")
    return dict(index)


def _replaced(target: Path, stage: Path) -> set[Path]:
    """Return the target's old safetensors files, which a loader might prefer to the new model."""
    names = [n for n, other in _FAMILIES if {*stage.glob(f"{n}*"), *stage.glob(f"{other}*")}]
    entries = (target / (name + end) for name in names for end in ("", INDEX))
    old = [Component.at(entry) for entry in entries if entry.exists()]
    return {path for component in old for path in (component.entry, *component.shards)}


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a folder to fill. Its files replace the target's model only if the block succeeds."""
    target = target.resolve()
    stage = (target if target.is_dir() else target.parent) / f".{os.urandom(4).hex()}.partial"
    try:
        stage.mkdir()
        yield stage
        if not target.exists():
            stage.rename(target)
            return
        places = {path: target / path.relative_to(stage) for path in (stage, *stage.rglob("*"))}
        stale = set[Path]()
        for folder in sorted(filter(Path.is_dir, places)):
            places[folder].mkdir(exist_ok=True)
            stale |= _replaced(places[folder], folder)
        for path in sorted(filter(Path.is_file, places), key=is_index):
            stale.discard(path.replace(places[path]))
        for path in stale:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot write {target}: {error.strerror}") from error
    finally:
        shutil.rmtree(stage, ignore_errors=True)
