"""Reads spans straight from their blocks, where those lie in this machine's page cache.

Otherwise each read would wait for a disk, and tokens travel in parcels instead.
"""

import contextlib
import functools
import hashlib
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from preshuffle.arrays import Tokens, column, offsets, run_starts
from preshuffle.engine.workspace import Workspace, damaged_scratch
from preshuffle.storage.caching import load_into_cache

# Of the memory that is free. The rest is for the chunks on their way to the disk.
_SHARE_OF_CACHE = 0.75
_FILES_AT_ONCE = 8
# A read costs about as much as sending so many tokens in a parcel.
SHORTEST_SPANS = 32
# Each read lets go of Python's lock, so two threads that read would keep waking each other.
_reading = threading.Lock()


class BlockFile(msgspec.Struct, frozen=True, array_like=True):
    """`stamp` is from when the tokens were written, or last found to have their `checksum`."""

    path: str
    size: int
    checksum: str
    stamp: str
    dtype: str


def stamp_of(file: str | int) -> str:
    """Whoever changes a file can set its mtime back, but not its ctime."""
    status = os.stat(file)
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def fit_in_cache(workspace: Workspace, files: Sequence[BlockFile]) -> bool:
    folders = {os.path.dirname(file.path) for file in files}
    room = min(workspace.scale.cache_bytes(folder, workspace.workers) for folder in folders)
    return sum(file.size for file in files) < _SHARE_OF_CACHE * room


def load_blocks(files: Sequence[BlockFile]) -> None:
    """Reading the input may have pushed blocks out of the cache. Whole, they come back sooner."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(load_into_cache, (file.path for file in files)))


def read_spans(files: Sequence[BlockFile], spans: pa.Table) -> Tokens:
    """Returns the spans' tokens end to end. No file is mapped: a cut one would end the process."""
    blocks, starts, lengths = (column(spans, name) for name in ("block", "span_start", "length"))
    dtype = np.dtype(files[0].dtype)
    bounds = offsets(lengths) * dtype.itemsize
    tokens = np.empty(bounds[-1] // dtype.itemsize, dtype)
    target, order = tokens.data.cast("B"), np.argsort(blocks, kind="stable")
    places = (starts * dtype.itemsize)[order], bounds[:-1][order], bounds[1:][order]
    with _reading:
        for first, last in itertools.pairwise(run_starts(blocks[order]).tolist()):
            some = zip(*(each[first:last].tolist() for each in places), strict=True)
            wanted = int(lengths[order[first:last]].sum()) * dtype.itemsize
            file = files[blocks[order[first]]]
            with _opened(file) as descriptor:
                read = sum([os.preadv(descriptor, [target[a:b]], at) for at, a, b in some])
                if read != wanted or not _is_unchanged(file, descriptor):
                    raise damaged_scratch(file.path)
    return tokens


def check_blocks(files: Sequence[BlockFile]) -> None:
    """Follows the last read. A bit that decays on the disk or in memory changes no stamp."""

    def check(file: BlockFile) -> None:
        with _opened(file) as descriptor:
            if not _is_whole(file, descriptor):
                raise damaged_scratch(file.path)

    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        list(threads.map(check, files))


@contextlib.contextmanager
def _opened(file: BlockFile) -> Iterator[int]:
    try:
        descriptor = os.open(file.path, os.O_RDONLY)
    except FileNotFoundError:
        raise damaged_scratch(file.path) from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _is_unchanged(file: BlockFile, descriptor: int) -> bool:
    """Another build with the same work folder may write a block again, and so hide its damage."""
    stamp = stamp_of(descriptor)
    if stamp != file.stamp and stamp not in _checked(file):
        if not _is_whole(file, descriptor):
            return False
        _checked(file).add(stamp)
    return True


def _is_whole(file: BlockFile, descriptor: int) -> bool:
    with open(descriptor, "rb", closefd=False) as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest() == file.checksum


@functools.lru_cache(maxsize=2**14)
def _checked(_: BlockFile) -> set[str]:
    return set()
