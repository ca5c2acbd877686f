"""Bring updates to one set of tensors, although each library saves a model in a form of its own.

No trained value is dropped on the way. A name that only some parties have must be a tie, or a
tensor that no update has changed.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from secagg.errors import LimitWarning, MismatchError
from secagg.weights import parts, spare
from secagg.weights.dtypes import Array
from secagg.weights.layout import Layout
from secagg.weights.names import counterparts, require_no_odd_names, some
from secagg.weights.weights import Weights, flat_of, weights_over


class Form:
    """The tensors that a round averages. `reference` is the caller's, cut down to those."""

    def __init__(
        self, updates: Sequence[Any], layouts: Mapping[int, Layout], reference: Weights | None
    ) -> None:
        """`layouts` has the names of each update that counts, by its index."""
        self._updates, self._layouts = updates, layouts
        self._whole = self.reference = reference
        self._names: list[str] = []  # empty if the updates are to be taken as they are
        self._kept: dict[str, Array] = {}  # the reference's tensors that the result takes over
        self._untrained: dict[str, Array] = {}  # the tensors that the result leaves out
        fullest = max(layouts, key=lambda index: len(layouts[index]))
        model = layouts[fullest] if reference is None else reference.layout
        distinct = {id(layout): layout for layout in (model, *layouts.values())}.values()
        if any(layout.container != "mapping" for layout in distinct) or all(
            len(layout) == len(model) == len(counterparts(model, layout)) for layout in distinct
        ):
            return
        self._model = self._read(fullest) if reference is None else _plain(reference, "reference")
        self._twins: dict[tuple[str, ...], dict[str, str]] = {}
        self._settle()

    def _read(self, index: int) -> Weights:
        return _plain(self._updates[index], f"update {index}")

    def _sources(self, layout: Layout) -> dict[str, str]:
        """Map the model's names to the update's. A tied name that it lacks maps to its twin's."""
        pairs = counterparts(model := self._model, layout)
        lacking = tuple(name for name in model if name not in pairs)
        if lacking not in self._twins:
            self._twins[lacking] = spare.twins(lacking, pairs, model.layout, model)
        return pairs | {name: pairs[twin] for name, twin in self._twins[lacking].items()}

    def _settle(self) -> None:
        model = self._model
        sources = {index: self._sources(layout) for index, layout in self._layouts.items()}
        lacks = {name: sum(name not in own for own in sources.values()) for name in model}
        odd = [name for name, count in lacks.items() if count]
        if self._whole is None:
            left_out = spare.untrained(odd, model)
            left_out |= {name for name in odd if 2 * lacks[name] >= len(sources)}
        else:
            changes = dict.fromkeys(odd, 0)
            for index, own in sources.items():
                if present := own.keys() & changes.keys():
                    update = self._read(index)
                    for name in present:
                        changes[name] += not spare.are_equal(update[own[name]], model[name])
            # The fewer updates are at fault, so that one cannot have a robust round reject others.
            left_out = {name for name in odd if lacks[name] > changes[name]}
        self._names = [name for name in model if name not in left_out]
        if self._whole is not None and self._names and left_out:
            self._kept = {name: model[name] for name in model if name in left_out}
            self._require_no_hidden_tie()
            self.reference = parts.renamed(model, {name: name for name in self._names})
        self._find_untrained(sources)

    def _require_no_hidden_tie(self) -> None:
        """A copy of a trained tensor may be a tie, which must follow it, or a frozen layer."""

        def key(values: Array) -> object:
            return values.shape, values.flat[:64].tobytes()

        trained = {key(self._model[name]): name for name in self._names}
        for name, values in self._kept.items():
            if (twin := trained.get(key(values))) is None or not values.size:
                continue
            if np.any(values != values.flat[0]) and spare.are_equal(values, self._model[twin]):
                raise MismatchError(
                    f"the updates lack tensor {name!r}, which equals {twin!r} in the reference "
                    "and may be tied to it; add it to the updates, or take it out of the reference",
                    tensor=name,
                )

    def _extras(self, layout: Layout, sources: Mapping[str, str]) -> list[str]:
        """Return the update's names that neither the round nor the reference has a place for."""
        placed = {sources[name] for name in (*self._names, *self._kept) if name in sources}
        return [name for name in layout if name not in placed]

    def _copies(self, sources: Mapping[int, Mapping[str, str]]) -> Iterator[tuple[str, Array]]:
        for index, own in sources.items():
            extras = self._extras(self._layouts[index], own)
            if names := [name for name in extras if spare.is_untrained(name)]:
                update = self._read(index)
                yield from ((name, update[name]) for name in names)

    def _find_untrained(self, sources: Mapping[int, Mapping[str, str]]) -> None:
        """Find the value that most copies of each such tensor have, by Boyer and Moore's vote."""
        leads, counts = dict[str, int](), dict[str, int]()
        for own, values in self._copies(sources):
            name = counterparts([own], self._untrained).get(own, own)
            counts[name] = counts.get(name, 0) + 1
            if not leads.get(name):
                self._untrained[name], leads[name] = values.copy(), 1
            else:
                leads[name] += 1 if spare.are_equal(values, self._untrained[name]) else -1
        if single := [n for n, count in counts.items() if count == 1 and spare.is_base_layer(n)]:
            warnings.warn(
                f"only one update has {some(single)}, which the result leaves out as an adapter's "
                "frozen base; if the sites train it, save it in every update and in any reference",
                LimitWarning,
                stacklevel=7,  # the caller of `aggregate`
            )

    def fitted(self, update: Weights) -> Weights:
        """Return the update with the round's tensors. Raise if that would lose a trained one."""
        if not self._names:
            return update
        sources = self._sources(update.layout)
        extras = set(self._extras(update.layout, sources))
        extras -= spare.repeats(update, update.keys() - extras)
        unchanged = {
            sources[name]: values for name, values in self._kept.items() if name in sources
        }
        for own, name in counterparts(extras, self._untrained).items():
            unchanged[own] = self._untrained[name]
        extras -= unchanged.keys()
        # What the result would take from the reference may be these, under other names.
        renamed = self._kept.keys() - spare.untrained(self._kept, self._model) if extras else ()
        require_no_odd_names(
            {*self._names, *renamed} - sources.keys(),
            extras,
            "the update",
            "give every update the same tensors" + ", and the reference too" * bool(self._whole),
        )
        for name, values in unchanged.items():
            if not spare.are_equal(update[name], values):
                raise MismatchError(
                    f"tensor {name!r} has been trained or differs between the sites, but not all "
                    "of them have it; add it to every update and to any reference, or leave it out",
                    tensor=name,
                )
        return parts.renamed(update, {name: sources[name] for name in self._names})

    def completed(self, result: Weights) -> Weights:
        """Return the result with the reference's tensors that no update has changed."""
        if not self._kept:
            return result
        model = self._model.layout
        layout = model.with_tensors(result.layout.get(name, t) for name, t in model.items())
        return parts.assembled(layout, {**self._kept, **result})


def _plain(values: Any, what: str) -> Weights:
    return weights_over(flat_of(values, what))
