"""Sums of spooled ciphertexts, in this process or on an executor."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from secagg._util.pool import submitted
from secagg.ring.params import Words
from secagg.roles.aggregator import spool
from secagg.roles.aggregator.spool import Stored

Total = TypeVar("Total", bound=NDArray[Any], covariant=True)


class Adder(Protocol[Total]):
    def __call__(self, uploads: Iterable[Words], *, count: int) -> Total: ...


@dataclass(frozen=True)
class SumTask(Generic[Total]):
    """An executor's task: arithmetic on ciphertexts, with no key and no randomness."""

    stored: list[Stored]
    count: int
    add: Adder[Total]

    def run(self) -> Total:
        return self.add(spool.loaded(self.stored), count=self.count)


def deferred(
    tasks: Iterable[SumTask[Total]], executor: Executor | None
) -> Iterator[Callable[[], Total]]:
    """Return a call for each task's total. Without an executor, that call does the work."""
    if executor is None:
        return (task.run for task in tasks)
    totals = submitted(executor, SumTask.run, tasks, 32)
    return (partial(np.array, total) for total in totals)  # a worker's result may be read-only
