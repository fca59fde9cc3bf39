"""Decoding on worker threads. Pillow releases the GIL, and threads cannot outlive the run."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched

Progress = Callable[[str, int, int], None]  # what is being done, images done, images in all

_MAX_WORKERS = 8


def in_order[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """`map`, run ahead on worker threads by a bounded number of items."""
    workers = min(os.process_cpu_count() or 1, _MAX_WORKERS)
    executor = ThreadPoolExecutor(workers, thread_name_prefix="ogl-data")
    try:
        yield from executor.map(work, items, buffersize=workers)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)


def for_each_image[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], label: str, progress: Progress | None
) -> Iterator[Result]:
    """As `in_order`, but handed to the workers a few at a time, and with progress."""
    chunks = batched(items, 16, strict=False)
    done = 0
    for results in in_order(lambda chunk: [work(item) for item in chunk], chunks):
        yield from results
        done += len(results)
        if progress:
            progress(label, done, len(items))
