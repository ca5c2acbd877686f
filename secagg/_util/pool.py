"""Run kernels, which release the GIL, on several threads.

Each call makes its own pool, because a pool that is reused after a fork hangs.
"""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

from secagg._util.checks import whole

T = TypeVar("T")
R = TypeVar("R")


def thread_count(threads: int | None) -> int:
    """Return the checked `threads=` option. None means every core that this process may use."""
    if threads is not None:
        return whole("threads", threads, 1, 1024)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def submitted(
    executor: Executor, function: Callable[[T], R], items: Iterable[T], ahead: int
) -> Generator[R, None, None]:
    """Yield the results in order. At most `ahead` tasks are in flight, which bounds the memory."""
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def mapped(
    function: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """Yield `function(item)` for each item, in order, computed on up to `threads` threads."""
    if threads == 1 or (isinstance(items, Sequence) and len(items) <= 1):
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads, "secagg") as pool:
        yield from submitted(pool, function, items, 2 * threads)


def each(function: Callable[[T], object], items: Iterable[T], threads: int) -> None:
    """Call `function` on every item, on up to `threads` threads, and discard the results."""
    deque(mapped(function, items, threads), maxlen=0)
