"""Brings what an earlier release remembered of each named sum under the one topic of all sums."""

from collections.abc import Iterable
from pathlib import Path

from secagg._util import files
from secagg._util.binary import Reader
from secagg.errors import MessageError, StorageError
from secagg.roles import ServedSum, SumMemory, sum_over, topic_of_sums


def _merge(memory: SumMemory, aggregator: bytes, sums: Iterable[ServedSum]) -> None:
    memory.add(topic_of_sums(aggregator), frozenset(sums), lambda _: None)


def merge_cohorts(memory: SumMemory, aggregator: bytes, folder: Path) -> None:
    """Add the rosters in a site's `cohorts` folder, in which equal rosters have equal names."""
    paths = {path.name: path for path in folder.glob("*/[0-9a-f]*")}
    _merge(memory, aggregator, map(_cohort_in, paths.values()))


def _cohort_in(path: Path) -> ServedSum:
    reader = Reader(files.read(path), str(path), "restore it from a backup, or from another site")
    try:
        reader.preamble(b"SASC", 1)
    except MessageError as error:
        raise StorageError(str(error)) from None
    sites = bytes(reader.rest())
    return sum_over(sites[at : at + 32] for at in range(0, len(sites), 32))


def merge_named(memory: SumMemory, aggregator: bytes, names: Iterable[str]) -> None:
    """Add the sums that a key holder has served under the topics of these names."""
    topics = (topic_of_sums(aggregator, name) for name in names)
    _merge(
        memory, aggregator, (x for topic in topics for sums in memory.recall(topic) for x in sums)
    )
