"""One pool of threads for all work that releases the GIL."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from numbers import Integral
from typing import TypeVar

Task = TypeVar("Task")
Result = TypeVar("Result")

_chosen: int | None = None
_local = threading.local()


def get_threads() -> int:
    """The number of threads in use: as set, else `OCTL_THREADS`, else every available core."""
    return getattr(_local, "limit", None) or _chosen or _default()


def set_threads(count: int | None) -> None:
    """Use `count` threads from now on, or the default if None. Results never depend on it.

    Raises ValueError unless `count` is a positive whole number.
    """
    global _chosen
    if count is not None and (not isinstance(count, Integral) or count < 1):
        raise ValueError(f"The number of threads must be a whole number from 1 up, not {count!r}.")
    _chosen = count


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    """Give `count` threads to the work that the calling thread starts inside the block."""
    before = getattr(_local, "limit", None)
    _local.limit = count
    try:
        yield
    finally:
        _local.limit = before


def parallel(function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
    """`[function(task) for task in tasks]`, shared among the threads.

    The caller works too. An error or Ctrl-C stops every thread after its current task, so keep
    each task well under a second.
    """
    count = min(get_threads(), len(tasks))
    if count <= 1:
        return [function(task) for task in tasks]
    results: dict[int, Result] = {}
    queue = iter(range(len(tasks)))

    def work() -> None:
        try:
            with using_threads(1):
                for i in queue:
                    results[i] = function(tasks[i])
        finally:
            list(queue)  # Leaves nothing for the others after an error.

    helpers = [pool().submit(work) for _ in range(count - 1)]
    try:
        work()
    finally:
        started = [helper for helper in helpers if not helper.cancel()]
        wait(started)
    for helper in started:
        helper.result()
    return [results[i] for i in range(len(tasks))]


def pool() -> ThreadPoolExecutor:
    """The threads that help the caller, of which there must be some."""
    return _pool(get_threads() - 1, os.getpid())


@cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    # Keyed by process, since a forked child inherits the pool but none of its threads.
    return ThreadPoolExecutor(size, thread_name_prefix="octl")


@cache
def _default() -> int:
    if text := os.environ.get("OCTL_THREADS"):
        if not text.isdecimal() or int(text) < 1:
            raise ValueError(f"OCTL_THREADS must be a whole number from 1 up, not {text!r}.")
        return int(text)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
