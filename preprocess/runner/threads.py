"""Parallel work inside one task."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import islice
from queue import SimpleQueue
from typing import TypeVar

from dprep.formats.base.units import MIB

Item = TypeVar("Item")
Mapped = TypeVar("Mapped")
Stored = TypeVar("Stored")

_BYTES_UNDER_WAY = 16 * MIB
_LARGEST_BLOCK_LEARNT = 31 * MIB


def reuse_freed_memory() -> None:
    """Saves up to a fifth of a streaming task's time, which would go on page faults.

    glibc returns large blocks to the system at once, until it has freed one that was larger.
    """
    bytes(_LARGEST_BLOCK_LEARNT)


class Threads:
    def __init__(self, count: int) -> None:
        self.count = count
        self._pool = ThreadPoolExecutor(count)

    def map(
        self,
        function: Callable[[Item], Mapped],
        items: Iterable[Item],
        size: Callable[[Item], int] = lambda item: 0,
    ) -> Iterator[Mapped]:
        """Results in order, with few enough items under way that memory stays flat."""
        under_way: deque[tuple[Future[Mapped], int]] = deque()
        try:
            for item in items:
                under_way.append((self._pool.submit(function, item), size(item)))
                while len(under_way) > 2 * self.count or (
                    sum(held for _, held in under_way) > self.count * _BYTES_UNDER_WAY
                ):
                    yield under_way.popleft()[0].result()
            while under_way:
                yield under_way.popleft()[0].result()
        finally:
            for future, _ in under_way:
                future.cancel()

    def relay(
        self,
        function: Callable[[Item], Mapped],
        store: Callable[[Mapped], Stored],
        items: Iterable[Item],
    ) -> Iterator[Stored]:
        """Like `map(store, self.map(function, items))`, for work that is mostly moving bytes.

        One thread takes an item, maps it and stores it, so it stays in one core's cache. They
        take and store in turn, and do not wait for the caller: `store` should return little.
        """
        waiting, taking, stopped = iter(items), threading.Lock(), threading.Event()
        outcomes = SimpleQueue[Future[list[Stored]]]()
        latest: Future[list[Stored]] = Future()
        latest.set_result([])

        def carry_one() -> bool:
            nonlocal latest
            own: Future[list[Stored]] = Future()
            try:
                with taking:
                    before, latest = latest, own
                    outcomes.put(own)
                    taken = list(islice(waiting, 1))
                mapped = list(map(function, taken))
                before.result()
                own.set_result(list(map(store, mapped)))
            except BaseException as error:
                own.set_exception(error)
                return False
            return bool(taken)

        def carry() -> None:
            while not stopped.is_set() and carry_one():
                pass

        carriers = [self.start(carry) for _ in range(self.count)]
        try:
            while stored := outcomes.get().result():
                yield from stored
        finally:
            stopped.set()
            wait(carriers)

    def start(self, function: Callable[[], Mapped]) -> Future[Mapped]:
        return self._pool.submit(function)

    def ahead(self, items: Iterator[Item]) -> Iterator[Item]:
        """The same items, each made on another thread while the one before is in use."""
        coming = self.start(lambda: list(islice(items, 1)))
        while made := coming.result():
            coming = self.start(lambda: list(islice(items, 1)))
            yield made[0]

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
