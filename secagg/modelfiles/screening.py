"""Which of a round's model files can be averaged, and which of them the output takes after."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from secagg.errors import SecAggError, UsageError
from secagg.modelfiles import companions, formats, limits, modelfile
from secagg.modelfiles.meaning import Meaning, differences, digest, disagreement, meaning_of
from secagg.modelfiles.pretrained import Folder, config_at
from secagg.roles.fingerprints import outvoted

_REMEDY = "train every model from the same first one, with its labels, tokenizer and config"


def require_alike(models: Sequence[Path]) -> None:
    """Raise if any two of these models disagree on what their tensors mean."""
    known: dict[str, tuple[Path, Meaning]] = {}  # the first model that states each aspect
    for path in dict.fromkeys(models):
        for aspect, value in (own := meaning_of(path)).items():
            first, theirs = known.setdefault(aspect, (path, own))
            if theirs[aspect] != value:
                raise UsageError(
                    f"{disagreement(first, path, differences(theirs, own))}; {_REMEDY}"
                )


def misfits(models: Mapping[int, Path], reference: Path | None, quorum: int) -> dict[int, str]:
    """Return the models that a robust round leaves out, by their indexes, with the reasons.

    Those are the ones that cannot be read, and those that disagree with the reference or else with
    most of the models that state an aspect. Raise unless most of the models are left, and at least
    the `quorum` that the rule needs.
    """
    standard, meanings, faults = meaning_of(reference) if reference else {}, {}, {}
    for index, path in models.items():
        try:
            modelfile.opened(path)
            _copied(path)  # which must not fail once the round is over
            meanings[index] = meaning_of(path)
        except SecAggError as error:
            faults[index] = error
    lost = outvoted(meanings)
    for index, own in meanings.items():
        other, odd = reference, differences(own, standard)
        if not odd:
            odd = [aspect for aspect in lost.get(index, ()) if aspect not in standard]
            unlike = (
                i for i, theirs in meanings.items() if odd and odd[0] in differences(own, theirs)
            )
            other = models[next(unlike, index)]
        if odd:
            faults[index] = UsageError(f"{disagreement(models[index], other, odd)}; {_REMEDY}")
    if faults and len(models) - len(faults) < max(quorum, len(models) // 2 + 1):
        raise faults[min(faults)]
    return {index: str(error) for index, error in sorted(faults.items())}


def _copied(path: Path) -> dict[tuple[str, str], str]:
    """Return a digest of each thing that an output would take from this model, by file and key."""
    found, documents = {}, dict[str, Mapping[Any, Any]]()
    if modelfile.format_of(path) == "folder":
        for place, file in companions.of(Folder.of(path)).items():
            documents[place] = config_at(file) if place.endswith("config.json") else {}
            if not documents[place]:
                found[place, ""] = hashlib.sha256(limits.read_small(file)).hexdigest()
    for component in modelfile.components_of(path):
        documents[f"{component.prefix}index"] = component.index or {}
        for number, file in enumerate(component.shards):
            documents[f"{component.prefix}{number}"] = formats.inherited(file)
    for place, document in documents.items():
        found |= {(place, str(key)): digest(value) for key, value in document.items()}
    return found


def most_usual(models: Sequence[Path]) -> Path:
    """Return the first model among those whose configs and other files are nearest the others'.

    What only one of many sites has put in its folder then stays out of a robust round's output.
    """
    found = [_copied(path) for path in models]
    keys = Counter(key for own in found for key in own)
    values = Counter(item for own in found for item in own.items())

    def distance(own: Mapping[tuple[str, str], str]) -> int:
        unlike = sum(len(found) - values[item] + len(found) - keys[item[0]] for item in own.items())
        return unlike + 2 * sum(count for key, count in keys.items() if key not in own)

    return models[min(range(len(models)), key=lambda index: distance(found[index]))]


def fullest(models: Sequence[Path]) -> Path:
    """Return the first model, unless another states all that it does and more, like a tokenizer."""
    best, stated = models[0], meaning_of(models[0]).keys()
    for path in models[1:]:
        if (own := meaning_of(path).keys()) > stated:
            best, stated = path, own
    return best
