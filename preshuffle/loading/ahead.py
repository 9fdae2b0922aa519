"""Reads the stored batches that the next steps need, while the current step is in use."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from preshuffle.loading.reader import RowReader
from preshuffle.loading.rows import Rows

_THREADS = 4


class ReadAhead:
    """Holds only the batches last asked for. A copy in another process starts empty."""

    def __init__(self, reader: RowReader) -> None:
        self._reader = reader
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._reader,)

    def _reset(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "preshuffle-read")
        self._held: dict[int, Future[Rows]] = {}
        self._process = os.getpid()

    def read(self, now: Sequence[int], later: Iterable[int]) -> list[Rows]:
        """Returns the batches `now`. An error in one of `later` is raised when its turn comes."""
        if self._process != os.getpid():  # Threads do not survive a fork.
            self._reset()
        before, self._held = self._held, {}
        for number in dict.fromkeys([*now, *later]):
            future = before.pop(number, None)
            if future is None or (number in now and future.done() and future.exception()):
                future = self._threads.submit(self._reader.batch, number)
            self._held[number] = future
        for unwanted in before.values():
            unwanted.cancel()
        return [self._held[number].result() for number in now]
