"""Reads any run of rows. Remembers the last few footers and row groups, and reads ahead."""

import bisect
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from preshuffle.arrays import offsets
from preshuffle.errors import DataError
from preshuffle.formats.encoder import RowGroup
from preshuffle.loading.catalog import Catalog
from preshuffle.loading.chunks import OpenChunk
from preshuffle.loading.fetching import Fetcher
from preshuffle.loading.rows import Rows

K = TypeVar("K")
V = TypeVar("V")

# A parsed footer of 1,000 batches takes a few MB.
_FOOTERS_KEPT, _GROUPS_KEPT = 32, 2
_THREADS = 4


class Recent(Generic[K, V]):
    """The values made last. Threads that want the same one make it once; a copy starts empty."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._size,)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._slots: dict[K, tuple[threading.Lock, list[V]]] = {}
        self._process = os.getpid()

    def get(self, key: K, make: Callable[[], V]) -> V:
        if self._process != os.getpid():  # A fork may have copied a lock that was held.
            self._reset()
        with self._lock:
            lock, slot = self._slots[key] = self._slots.pop(key, (threading.Lock(), []))
            if len(self._slots) > self._size:
                del self._slots[next(iter(self._slots))]
        with lock:
            if not slot:
                slot.append(make())
            return slot[0]


class RowReader:
    """Safe to use from several threads, to fork and to pickle."""

    def __init__(self, name: str, catalog: Catalog, fetcher: Fetcher) -> None:
        self.name, self.catalog, self._fetcher = name, catalog, fetcher
        self._chunks: Recent[int, OpenChunk] = Recent(_FOOTERS_KEPT)
        self._groups: Recent[tuple[int, int], Rows] = Recent(_GROUPS_KEPT)

    def batch(self, number: int) -> Rows:
        size = self.catalog.batch_size
        return self.read(number * size, min((number + 1) * size, self.catalog.places.stop))

    def table(self, number: int) -> pa.Table:
        """Returns a batch with the columns of a chunk."""
        rows = self.batch(number)
        first = number * self.catalog.batch_size + self.catalog.uid_shift
        ids = pa.ListArray.from_arrays(offsets(rows.lengths), pa.array(rows.tokens))
        columns = [first + np.arange(len(rows)), np.full(len(rows), number), ids]
        return pa.table(columns, ["uid", "batch_idx", "token_ids"])

    def read(self, start: int, stop: int) -> Rows:
        """Returns the rows in these places. Their arrays are shared, and must not be changed."""
        pieces = []
        while start < stop:
            first, rows = self._group_at(start)
            pieces.append(rows.cut(start - first, stop - first))
            start += len(pieces[-1])
        return Rows.join(pieces)

    def checksum(self, batch: int) -> str | None:
        """Returns that of the batch's bytes, numbers included, if preshuffle wrote them."""
        _, chunk, group = self._locate(batch * self.catalog.batch_size)
        return chunk.checksum(group)

    def encoded(self, batch: int) -> tuple[bytes, RowGroup]:
        _, chunk, group = self._locate(batch * self.catalog.batch_size)
        return chunk.encoded(group, batch)

    def _group_at(self, place: int) -> tuple[int, Rows]:
        """Returns the first place and the rows of the row group that holds `place`."""
        number, chunk, group = self._locate(place)
        first = self.catalog.chunks[number].places.start + int(chunk.starts[group])
        return first, self._groups.get((number, group), lambda: self._decode(chunk, group, first))

    def _locate(self, place: int) -> tuple[int, OpenChunk, int]:
        """Returns the number of the chunk that holds `place`, that chunk, and the row group."""
        chunks = self.catalog.chunks
        number = bisect.bisect_right(chunks, place, key=lambda chunk: chunk.places.start) - 1
        places = chunks[number].places
        if place not in places:
            raise DataError(
                f"no chunk in {self.name} holds batch {place // self.catalog.batch_size:,}; "
                "add the missing chunk"
            )
        chunk = self._chunks.get(number, lambda: self._open(number))
        return number, chunk, chunk.group_of(place - places.start)

    def _open(self, number: int) -> OpenChunk:
        listed = self.catalog.chunks[number]
        chunk = OpenChunk(self._fetcher, listed.file, listed.footer_checksum)
        if chunk.rows != len(listed.places):
            counts = f"{chunk.rows:,} rows, not {len(listed.places):,}"
            raise DataError(f"{chunk.name} has {counts}; copy the dataset again")
        return chunk

    def _decode(self, chunk: OpenChunk, group: int, first: int) -> Rows:
        uids, batches, rows = chunk.read_rows(group)
        places = np.arange(first, first + len(rows))
        for name, found, expected in [
            ("uid", uids, places + self.catalog.uid_shift),
            ("batch_idx", batches, places // self.catalog.batch_size),
        ]:
            for row in np.flatnonzero(found != expected)[:1]:
                raise DataError(
                    f"{chunk.name} has {name} {found[row]} where {expected[row]} is due; chunks "
                    "must hold consecutive uids, in order, in whole batches of one size"
                )
        for length in (int(rows.lengths.min()), int(rows.lengths.max())):
            if length not in self.catalog.row_lengths:
                problem = f"a row of {length:,} tokens, which the manifest rules out"
                raise DataError(f"{chunk.name} has {problem}; copy the dataset again")
        return rows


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
