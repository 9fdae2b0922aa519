"""Checksums of files, and the hash of rows that no encoding affects."""

from collections.abc import Iterable
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from preshuffle import storage
from preshuffle.arrays import offsets, slices_by_weight

# So many tokens stay in the processor's cache.
_WIDENED_AT_ONCE = 2**17


def checksum(data: Any) -> str:
    """Returns the XXH3-128 of a buffer, as `xxhsum -H2` prints it."""
    return xxhash.xxh3_128_hexdigest(data)


def file_checksum(url: str) -> str:
    state = xxhash.xxh3_128()
    with storage.open_read(url) as file:
        while data := file.read(1 << 22):
            state.update(data)
    return state.hexdigest()


def sealed(data: bytes | memoryview) -> tuple[bytes, bytes | memoryview]:
    """Returns the two pieces of a file that starts with the checksum of its rest."""
    return checksum(data).encode(), data


def unsealed(stored: bytes) -> memoryview | None:
    """Returns the data of a `sealed` file, or None if it is damaged."""
    data = memoryview(stored)[32:]
    return data if checksum(data).encode() == stored[:32] else None


class ChecksumWriter:
    """Writes to a file, and keeps the size and checksum of what went in."""

    closed = False

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self._state = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: Any) -> None:
        self.file.write(data)
        self._state.update(data)
        self.size += memoryview(data).nbytes

    @property
    def checksum(self) -> str:
        return self._state.hexdigest()


def rows_hash(first_uid: int, tokens: NDArray[Any], lengths: NDArray[Any]) -> str:
    """Hashes consecutive rows: the sum of each row's XXH3-128, as uint32s, seeded with its uid.

    A sum lets workers hash any share of the rows, and the seed keeps the order in it.
    """
    bounds, total = offsets(lengths).tolist(), 0
    for rows in slices_by_weight(lengths, _WIDENED_AT_ONCE):
        first = bounds[rows.start]
        wide = np.ascontiguousarray(tokens[first : bounds[rows.stop]], "<u4").data
        for row in range(rows.start, rows.stop):
            own = wide[bounds[row] - first : bounds[row + 1] - first]
            total += xxhash.xxh3_128_intdigest(own, first_uid + row)
    return _hex(total)


def content_hashes(texts: Iterable[Any], seed: int = 0) -> NDArray[np.uint64]:
    """Returns two rows: the high and the low half of each text's XXH3-128."""
    digests = b"".join([xxhash.xxh3_128_digest(text, seed) for text in texts])
    return np.frombuffer(digests, ">u8").astype(np.uint64).reshape(-1, 2).T


def add_hashes(hashes: Iterable[str]) -> str:
    """Joins the `rows_hash` of separate shares of the rows."""
    return _hex(sum(int(each, 16) for each in hashes))


def negated(digest: str) -> str:
    """Returns what takes a share of the rows out again, if it is added."""
    return _hex(-int(digest, 16))


def _hex(total: int) -> str:
    return f"{total % 2**128:032x}"
