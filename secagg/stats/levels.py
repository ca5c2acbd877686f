"""Find the categories of columns through sums, without summing the label of a rare one.

1. The sites count records by the first 8 bits of their label's hash.
2. In each bucket that passes the cell rule, they count the records that have each further bit.
   If every count is none or all, the bucket has one label. Otherwise it is split on a bit, and
   the halves that pass go through this step again.
3. They add the label's bytes over each bucket that has one label, and divide by its count.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from secagg.errors import UsageError
from secagg.stats import cells
from secagg.stats.columns import Column, Kind
from secagg.stats.pool import Array, Pool

MOST_LEVELS = 100
_BUCKETS = 256
_BITS = np.arange(8, 40)
_BLOCK = 32  # labels are padded to a multiple of this many bytes, so a length says little


@dataclass(frozen=True)
class Levels:
    """The categories that pass the cell rule, in order. There are none if there are too many."""

    labels: list[str]
    values: list[Any]
    has_others: bool  # whether some records are in none of them
    are_too_many: bool

    def codes(self, column: Column) -> Array:
        """Return each row's level: -1 if it is missing, and one past the last for any other."""
        codes, labels = column.coded
        index = {label: code for code, label in enumerate(self.labels)}
        return np.array([*(index.get(label, len(index)) for label in labels), -1])[codes]

    def require_all(self, name: object, min_cell: int) -> None:
        convert = "convert the column if it has numbers that were read as text"
        if self.are_too_many:
            raise UsageError(
                f"{name!r} has more than {MOST_LEVELS} categories", remedies=["merge some", convert]
            )
        if self.has_others:
            remedy = "merge rare categories or drop their rows"
            raise cells.refusal(f"a category of {name!r}", min_cell, remedy, convert)


class _Bucket(NamedTuple):
    """The records of a column whose hash has `value` in the bits of `mask`."""

    column: int
    mask: int
    value: int
    size: int


class _Tally:
    """One site's labels of one column, with their hashes and counts."""

    def __init__(self, column: Column) -> None:
        codes, labels = column.coded
        # The last byte marks where the padding starts.
        self.texts = [label.encode(errors="surrogatepass") + b"\1" for label in labels]
        digests = (hashlib.sha256(text).digest()[:5] for text in self.texts)
        self.hashes = np.array([int.from_bytes(digest) for digest in digests], np.int64)
        self.counts = np.bincount(codes[codes >= 0], minlength=len(labels))

    def buckets(self) -> Array:
        return np.bincount(np.repeat(self.hashes % _BUCKETS, self.counts), minlength=_BUCKETS)

    def _inside(self, bucket: _Bucket) -> Array:
        return np.flatnonzero(self.hashes & bucket.mask == bucket.value)

    def bits(self, bucket: _Bucket) -> Array:
        """Count the records that have each bit, and then the blocks that their labels fill."""
        inside = self._inside(bucket)
        blocks = np.array([-(-len(self.texts[i]) // _BLOCK) for i in inside], np.int64)
        bits = self.hashes[inside, None] >> _BITS & 1
        return np.asarray(self.counts[inside] @ np.column_stack([bits, blocks]))

    def words(self, bucket: _Bucket, blocks: int) -> Array:
        total = np.zeros(blocks * _BLOCK // 2, np.int64)
        for index in self._inside(bucket):
            padded = self.texts[index].ljust(blocks * _BLOCK, b"\0")[: blocks * _BLOCK]
            total += np.frombuffer(padded, "<u2").astype(np.int64) * self.counts[index]
        return total


def find(pool: Pool, parts: Sequence[Sequence[Column]], kinds: Sequence[Kind]) -> list[Levels]:
    """Return the levels of each column. `parts` has the same columns for each part."""
    if not kinds:
        return []
    tallies = [[_Tally(column) for column in part] for part in parts]
    counts = pool.add("buckets", ([tally.buckets() for tally in part] for part in tallies))
    buckets = [_Bucket(c, _BUCKETS - 1, b, int(counts[c, b])) for c, b in np.argwhere(counts)]
    pure, crowded = _separate(pool, tallies, buckets)
    found: list[dict[str, int]] = [{} for _ in kinds]
    if pure:
        totals = pool.sum(
            "labels",
            (
                {str(i): part[b.column].words(b, blocks) for i, (b, blocks) in enumerate(pure)}
                for part in tallies
            ),
        )
        for (bucket, _), words in zip(pure, totals.values(), strict=True):
            text = (words // bucket.size).astype("<u2").tobytes().rstrip(b"\0")[:-1]
            found[bucket.column][text.decode(errors="surrogatepass")] = bucket.size
    labels = [sorted(each, key=kind.value) for each, kind in zip(found, kinds, strict=True)]
    _reorder(
        pool, parts, {c: each for c, each in enumerate(labels) if kinds[c].has_own_order and each}
    )
    return [
        Levels(
            labels[c],
            [kind.value(label) for label in labels[c]],
            has_others=sum(found[c].values()) < int(counts[c].sum()),
            are_too_many=c in crowded,
        )
        for c, kind in enumerate(kinds)
    ]


def _separate(
    pool: Pool, tallies: list[list[_Tally]], buckets: list[_Bucket]
) -> tuple[list[tuple[_Bucket, int]], set[int]]:
    """Return the buckets of one label with its blocks, and the columns that have too many."""
    pure: list[tuple[_Bucket, int]] = []
    crowded: set[int] = set()
    while True:
        # Small buckets count here too, so the repeated values of an identifier stay unread.
        columns = [bucket.column for bucket in buckets] + [bucket.column for bucket, _ in pure]
        crowded |= {column for column in set(columns) if columns.count(column) > MOST_LEVELS}
        buckets = [bucket for bucket in buckets if bucket.column not in crowded]
        buckets = [bucket for bucket in buckets if bucket.size >= pool.min_cell]
        if not buckets:
            return [each for each in pure if each[0].column not in crowded], crowded
        totals = pool.add("bits", ([part[b.column].bits(b) for b in buckets] for part in tallies))
        halves = []
        for bucket, (*ones, blocks) in zip(buckets, totals.tolist(), strict=True):
            column, mask, value, size = bucket
            best = int(np.argmin(np.abs(2 * np.array(ones) - size)))
            if ones[best] in (0, size):
                pure.append((bucket, int(blocks // size)))
                continue
            bit = 1 << int(_BITS[best])
            halves.append(_Bucket(column, mask | bit, value, size - ones[best]))
            halves.append(_Bucket(column, mask | bit, value | bit, ones[best]))
        buckets = halves


def _reorder(pool: Pool, parts: Sequence[Sequence[Column]], labels: dict[int, list[str]]) -> None:
    """Put sorted labels into the order of the sites' categoricals, unless the sites disagree."""

    def precedes(column: Column, labels: list[str]) -> Array:
        place = {label: index for index, label in enumerate(column.declared)}
        places = np.array([place.get(label, np.nan) for label in labels])
        return np.asarray(np.less.outer(places, places), np.int64)

    if not labels:
        return
    votes = pool.sum(
        "order", ({str(c): precedes(part[c], each) for c, each in labels.items()} for part in parts)
    )
    for each, before in zip(labels.values(), votes.values(), strict=True):
        left, order = list(range(len(each))), []
        while ready := [index for index in left if not before[left, index].any()]:
            left.remove(ready[0])
            order.append(each[ready[0]])
        if not left:
            each[:] = order
