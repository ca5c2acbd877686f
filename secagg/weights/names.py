"""Match tensors by name, ignoring what wrappers and file formats add to the names."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Set

from secagg.errors import MismatchError, UsageError

# What torch.compile, FSDP, activation checkpointing and Opacus add. No real layer has these names.
_PRIVATE = re.compile(
    r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_module)\."
)
_PARALLEL = re.compile(r"(?<![^.])module\.")  # DataParallel adds this, but it may be a real name
# PEFT's files leave out the adapter's name, and np.savez numbers a list's arrays in its own way.
_FILED = re.compile(r"(\.lora_\w+)\.default(?![^.])|\.modules_to_save\.default(?=\.)|^arr_(?=\d+$)")
_SAME_MODEL = "build both from the same model, and save them in the same way"


def _unwrapped(names: list[str]) -> list[str]:
    return [_PRIVATE.sub("", name) for name in names]


def without_prefix(names: list[str]) -> list[str]:
    """Return the names without any wrapper's prefix that all of them start with."""
    while names and (found := _PRIVATE.match(names[0]) or _PARALLEL.match(names[0])):
        if not all(name.startswith(found[0]) for name in names):
            break
        names = [name.removeprefix(found[0]) for name in names]
    return names


def plain(names: Iterable[str]) -> list[str]:
    """Return the names as the module inside all the wrappers has them."""
    return without_prefix(_unwrapped(list(names)))


def _bare(names: list[str]) -> list[str]:
    return [
        _FILED.sub(r"\1", _PARALLEL.sub("", name)).replace("/", ".") for name in _unwrapped(names)
    ]


# The strictest spelling comes first, so that a layer named `module` is not taken for a wrapper.
_SPELLINGS: tuple[Callable[[list[str]], list[str]], ...] = (
    _unwrapped,
    plain,
    _bare,
)


def _unique(names: Collection[str], spell: Callable[[list[str]], list[str]]) -> dict[str, str]:
    spelt = spell(list(names))
    counts = Counter(spelt)
    return {key: name for key, name in zip(spelt, names, strict=True) if counts[key] == 1}


def counterparts(wanted: Collection[str], found: Collection[str]) -> dict[str, str]:
    """Map each wanted name to the one found name that means the same tensor, if there is one."""
    best = {name: name for name in wanted if name in found}
    for spell in _SPELLINGS:
        if len(best) == len(wanted):
            break
        theirs = _unique(found, spell)
        pairs = {name: theirs[key] for key, name in _unique(wanted, spell).items() if key in theirs}
        best = max(best, pairs, key=len)
    return best


def some(names: Iterable[str], most: int = 5) -> str:
    """Return the first few names for a message, with a count of the rest."""
    shown = [repr(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def require_printable(names: Iterable[object]) -> None:
    if not all(isinstance(name, str) and name.isprintable() for name in names):
        raise UsageError("tensors' names must be printable strings")


def _tensors(names: Set[str]) -> str:
    listed = some(sorted(names, key=str))
    return f"tensor {listed} is" if len(names) == 1 else f"tensors {listed} are"


def _renaming(missing: Set[str], extra: Set[str]) -> str:
    """Return the remedy for tensors that may be the missing ones, under other names."""
    if all(isinstance(name, str) for name in extra):
        for short, long, remedy in (
            (missing, extra, "remove the prefix {!r} from its names"),
            (extra, missing, "add the prefix {!r} to its names"),
        ):
            end = "." + min(short)
            for name in sorted(name for name in long if name.endswith(end)):
                prefix = name.removesuffix(end) + "."
                if all(prefix + each in long for each in short):
                    return remedy.format(prefix)
    return (
        "if these are the same tensors, give them the same names, which a transformers model's "
        "state_dict and its saved folder may not have"
    )


def require_no_odd_names(
    missing: Set[str], extra: Set[str], what: str, remedy: str = _SAME_MODEL
) -> None:
    """Raise if `what` lacks tensors or has others. With both, the names may be at fault."""
    if missing and extra:
        cause = f"{_tensors(missing)} missing from {what}, and {_tensors(extra)} not expected there"
        remedy = f"{_renaming(missing, extra)}; otherwise {remedy}"
    elif missing:
        cause = f"{_tensors(missing)} missing from {what}"
    elif extra:
        cause = f"{_tensors(extra)} not expected in {what}"
    else:
        return
    raise MismatchError(f"{cause}; {remedy}", tensor=min(missing or extra, key=str))


def matched(
    wanted: Collection[str], found: Collection[str], what: str, *, whole: bool = True
) -> dict[str, str]:
    """Return `counterparts`. Raise if a wanted name has none or, with `whole`, a found one."""
    pairs = counterparts(wanted, dict.fromkeys(name for name in found if isinstance(name, str)))
    missing, extra = set(wanted) - pairs.keys(), set(found) - set(pairs.values())
    require_no_odd_names(missing, extra if whole or missing else set(), what)
    return {name: pairs[name] for name in wanted}
