"""Reading ahead in threads. Decoders and OpenCV release the GIL, and threads need no `__main__` guard."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

In = TypeVar("In")
Out = TypeVar("Out")


def prefetched(work: Callable[[In], Out], items: Iterable[In], *, ahead: int, threads: int) -> Iterator[Out]:
    """`map(work, items)` in order, with at most `ahead` results waiting."""
    pool = ThreadPoolExecutor(min(threads, os.cpu_count() or 1))
    waiting: deque[Future[Out]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
