"""Runs an iterator ahead of its consumer, on a background thread."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetch(items: Iterator[T], depth: int = 2) -> Generator[T, None, None]:
    """Yields `items` in order, with up to `depth` of them made ahead.

    An error reaches the consumer in its item's place. Closing the generator waits for the item in progress, and
    then the thread is gone.
    """
    if depth < 1:
        raise ValueError(f"depth must be at least 1, not {depth}")

    def take() -> list[T]:
        for item in items:
            return [item]
        return []

    worker = ThreadPoolExecutor(1, thread_name_prefix="halfstep-prefetch")
    try:
        ahead = deque(worker.submit(take) for _ in range(depth))
        while taken := ahead.popleft().result():
            ahead.append(worker.submit(take))
            yield taken.pop()
    finally:
        worker.shutdown(cancel_futures=True)
