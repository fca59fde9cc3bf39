"""Decoding on worker threads. Pillow releases the GIL, and threads cannot outlive the run."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[str, int, int], None]  # what is being done, images done, images in all

_MAX_WORKERS = 8


def in_order(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, run ahead on worker threads by a bounded number of items."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    workers = min(cores or 1, _MAX_WORKERS)
    executor = ThreadPoolExecutor(workers, thread_name_prefix="ogl-data")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(executor.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def for_each_image(
    work: Callable[[Item], Result], items: Sequence[Item], label: str, progress: Progress | None
) -> Iterator[Result]:
    """As `in_order`, but handed to the workers a few at a time, and with progress."""
    chunks = (items[start : start + 16] for start in range(0, len(items), 16))
    done = 0
    for results in in_order(lambda chunk: [work(item) for item in chunk], chunks):
        yield from results
        done += len(results)
        if progress:
            progress(label, done, len(items))
