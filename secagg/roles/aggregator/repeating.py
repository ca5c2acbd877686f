"""The aggregator's search for a sum that key holders will serve on a reference that has had one.

`secagg.protocol.repeats` has the rule. Key holders enforce it, so privacy rests on nothing here.
"""

from collections.abc import Iterator, Mapping, Set

import numpy as np

from secagg.encoding.robust import GROUP_NAMES
from secagg.protocol import weighing
from secagg.protocol.choice import spread_of
from secagg.protocol.cohort import hides, is_even
from secagg.protocol.messages.announcement import Opening
from secagg.protocol.repeats import LINEAR, ServedSum, classes, exposure, of_group
from secagg.ring.params import Floats
from secagg.rules.base import Selection
from secagg.rules.gram import Gram

LEFT_OUT = (
    "it is left out, so that the difference from an earlier result of the same model reveals no "
    "single update"
)
Weights = dict[bytes, int]
_LEEWAY = 1 / 8  # of the limit on a usual update: how far outliers may move a repeat's result


def _is_as_good(gram: Gram, coefficients: Floats, wanted: Floats) -> bool:
    """Return whether other coefficients give the outliers little more than the rule does."""
    sizes, limit = spread_of(gram, wanted)
    return bool(np.maximum(coefficients - wanted, 0) @ (sizes * (sizes > limit)) <= _LEEWAY * limit)


class Repeat:
    def __init__(self, opening: Opening, earlier: frozenset[ServedSum]) -> None:
        self.earlier, self._rule = earlier, opening.repeat_rule
        self._roster, self._parameters = opening.proposal.roster, opening.proposal.parameters

    def _trimmed(self, name: str, weights: Mapping[bytes, int]) -> Weights:
        """Drop the lightest clients of each class that this sum would split badly."""
        kept = dict(weights)
        for group in GROUP_NAMES if name == LINEAR else [name]:
            if not (sums := of_group(self.earlier, group)):
                continue
            for members in classes(sums, {*kept, *(c for each in sums for c in each.weights)}):
                for client in sorted(members & kept.keys(), key=lambda c: (kept[c], c)):
                    own = ServedSum.of(name, {c: kept[c] for c in members & kept.keys()})
                    if not any(self._rule.exposed([*sums, own], members)):
                        break
                    del kept[client]
        return kept

    def cohort(self, degrees: Floats) -> list[int]:
        """Return the clients that a linear sum must leave out, or raise if none would help."""
        weights = {self._roster[c]: int(degrees[c]) for c in np.flatnonzero(degrees)}
        if not (exposed := self._exposed(LINEAR, [weights])):
            return []
        kept, rule = self._trimmed(LINEAR, weights), self._rule
        is_cohort = hides(kept.values(), rule.min_clients, rule.allow_dominance)
        if not is_cohort or len(kept) < self._parameters.quorum or self._exposed(LINEAR, [kept]):
            raise exposure(exposed, "updates")
        return [index for index, c in enumerate(self._roster) if c in weights and c not in kept]

    def selection(self, group: int, valid: list[int], gram: Gram, wanted: Selection) -> Selection:
        """Return the rule's sums, or else allowed ones that serve as well, or raise.

        Other weights on the same updates would reveal the difference, so those are earlier ones.
        """
        name, min_clients = GROUP_NAMES[group], self._parameters.min_clients
        if not of_group(self.earlier, name):
            return wanted
        clients = [self._roster[index] for index in valid]

        def whole(row: Floats) -> Weights:
            weights, _ = weighing.whole(row, min_clients)
            return {
                c: weight for c, weight in zip(clients, weights.tolist(), strict=True) if weight
            }

        if not (exposed := self._exposed(name, list(map(whole, wanted.sums)))):
            return wanted
        chosen = {c for c, share in zip(clients, wanted.sums.sum(axis=0), strict=True) if share}
        reducer = self._parameters.reducer
        for present in (chosen - self._rule.may_reveal, chosen, set(clients)):
            for rows in self._earlier_rows(name, present):
                rows = [row for row in rows if is_even(row.values(), min_clients)]
                if len(rows) <= 2 * reducer.f:
                    continue
                sums = np.array([[row.get(c, 0) for c in clients] for row in rows], float)
                sums *= wanted.coefficients.sum() / sums.sum(axis=1, keepdims=True)
                is_good = reducer.name != "single" or _is_as_good(
                    gram, sums[0], wanted.coefficients
                )
                if is_good and not self._exposed(name, list(map(whole, sums))):
                    return Selection(sums, wanted.scores)
        # New weights expose everyone. But it is the absent and the outliers that call for them.
        sizes, limit = spread_of(gram, wanted.coefficients)
        usual = {c for c, size in zip(clients, sizes, strict=True) if c in chosen and size <= limit}
        raise exposure(exposed - usual or exposed, "updates")

    def _earlier_rows(self, name: str, present: Set[bytes]) -> Iterator[list[Weights]]:
        """Yield each earlier sum, or all of the classes as buckets, cut down to these clients."""

        def within(served: ServedSum, members: Set[bytes]) -> Weights:
            return self._trimmed(name, {c: w for c, w in served.terms if c in members})

        sums = of_group(self.earlier, name)
        if self._parameters.reducer.name == "single":
            yield from ([within(each, present)] for each in sums)
            return
        latest = {client: each for each in sums for client in each.weights}
        yield [within(latest[min(c)], c) for c in classes(sums, present & latest.keys())]

    def _exposed(self, name: str, rows: list[Weights]) -> set[bytes]:
        return self._rule.all_exposed(self.earlier, {ServedSum.of(name, row) for row in rows})
