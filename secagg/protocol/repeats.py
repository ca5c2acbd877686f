"""Which further sums a key holder may serve on a reference that has been summed (spec §6).

Clients that train from one model twice may send the same updates twice, so any linear combination
of the sums is as good as a sum. Those combinations cannot tell apart the clients of a *class*: the
clients that every sum weighs in the same proportions. So each class must hide its members.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from secagg._util.binary import Reader, pack, text
from secagg.encoding.robust import GROUP_NAMES
from secagg.errors import RoundError
from secagg.protocol.cohort import FEWEST, hides, is_even

LINEAR = "linear"  # the name of a linear round's sum, which has the values of both groups


@dataclass(frozen=True, order=True)
class ServedSum:
    name: str  # LINEAR, the name of a robust round's group, or the name of a metric
    terms: tuple[tuple[bytes, int], ...] = field(repr=False)  # each client's identity and weight

    @classmethod
    def of(cls, name: str, weights: Mapping[bytes, int]) -> Self:
        return cls(name, tuple(sorted(weights.items())))

    @cached_property
    def weights(self) -> dict[bytes, int]:
        """A linear sum's weights are its sample counts."""
        return dict(self.terms)


def sums_to_bytes(sums: Collection[ServedSum]) -> bytes:
    fields = [pack("I", len(sums))]
    for each in sorted(sums):
        fields += [text(each.name), pack("I", len(each.terms))]
        fields += (pack("32sQ", *term) for term in each.terms)
    return b"".join(fields)


def read_sums(reader: Reader) -> frozenset[ServedSum]:
    sums: list[ServedSum] = []
    for _ in range(reader.one("I")):
        name, terms = reader.text(), tuple(reader.unpack("32sQ") for _ in range(reader.one("I")))
        weights = {client: weight for client, weight in terms if weight}
        sums.append(ServedSum.of(name, weights))
        if not terms or sums[-1].terms != terms or sums[-2:] != sorted({*sums[-2:]}):  # [R4]
            raise reader.malformed(
                "an earlier sum is empty, has a weight of 0, or is repeated or out of order"
            )
    return frozenset(sums)


def of_group(sums: Iterable[ServedSum], group: str) -> list[ServedSum]:
    return sorted(each for each in sums if each.name in (LINEAR, group))


def classes(sums: Collection[ServedSum], clients: Iterable[bytes]) -> list[set[bytes]]:
    """Split clients into their classes, under these sums of one group."""
    by_column = defaultdict[tuple[int, ...], set[bytes]](set)
    for client in sorted(clients):
        column = [each.weights.get(client, 0) for each in sums]
        divisor = math.gcd(*column) or 1
        by_column[tuple(weight // divisor for weight in column)].add(client)
    return list(by_column.values())


@dataclass(frozen=True)
class RepeatRule:
    """The rule of one round. `may_reveal` has the clients that need no hiding."""

    min_clients: int
    allow_dominance: bool
    may_reveal: Set[bytes]

    def _hides(self, members: set[bytes], served: ServedSum) -> bool:
        weights = [served.weights[client] for client in members if client in served.weights]
        fewest = min(self.min_clients, FEWEST)
        if served.name != LINEAR:
            return not weights or is_even(weights, fewest)
        return not weights or hides(weights, fewest, self.allow_dominance)

    def exposed(self, sums: Collection[ServedSum], among: Iterable[bytes]) -> Iterator[bytes]:
        """Yield those `among` the clients whose classes do not hide them in one group's sums."""
        for members in classes(sums, among):
            if not all(self._hides(members, each) for each in sums):
                yield from members - self.may_reveal

    def all_exposed(self, earlier: Set[ServedSum], new: Set[ServedSum]) -> set[bytes]:
        found = set[bytes]()
        for group in GROUP_NAMES:
            if of_group(earlier, group) and of_group(new, group):
                sums = of_group(earlier | new, group)
                found.update(self.exposed(sums, {c for each in sums for c in each.weights}))
        return found

    def require_hiding(self, earlier: Set[ServedSum], new: Set[ServedSum]) -> None:
        if exposed := self.all_exposed(earlier, new):  # [S8]
            raise exposure(exposed, "updates")

    def require_same_cohorts(self, earlier: Iterable[Set[ServedSum]], new: Set[ServedSum]) -> None:
        """Raise unless each metric has the cohort and sample counts that it had ([N8])."""
        cohorts = {each.name: each.weights.items() for each in new}
        for before in (each for sums in earlier for each in sums if each.name in cohorts):
            changed = {client for client, _ in before.weights.items() ^ cohorts[before.name]}
            if exposed := changed - self.may_reveal:
                raise exposure(exposed, "metrics")


def exposure(clients: Collection[bytes], what: str) -> RoundError:
    names = [client.hex()[:8] for client in sorted(clients)]
    return RoundError(
        f"these {what} have been summed before, from the same model or statistics, with other "
        "clients or other weights, and the difference between the results could reveal what one "
        "client sent",
        option="may_reveal",
        remedies=[
            "repeat the round with the same clients, sample counts and rule",
            "name those at risk with {may_reveal}, which all other key holders must accept while "
            "online",
        ],
        details=f". At risk: {', '.join(names[:10])}{', ...' * (len(names) > 10)}",
    )
