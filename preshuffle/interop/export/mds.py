"""Rows as Mosaic's MDS, in the one column that llm-foundry reads. A part is one .mds file.

A file holds its number of samples, the offset of each and of the end, a description of the
columns, and the samples. index.json lists the files.
"""

import json
import os
import re
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash

from preshuffle import storage
from preshuffle.arrays import offsets
from preshuffle.errors import DataError, UsageError
from preshuffle.interop.export.job import SCRATCH_NAME, StagedPart, Target
from preshuffle.loading.rows import Rows

_INDEX = "index.json"
_FILE_NAME = re.compile(r"shard\.[0-9]{5,}\.mds")
_COLUMNS = {
    "column_encodings": ["ndarray:int32"],
    "column_names": ["tokens"],
    "column_sizes": [None],
    "compression": None,
    "format": "mds",
    "hashes": ["xxh64"],
    "size_limit": None,
    "version": 2,
}
_DESCRIPTION = json.dumps(_COLUMNS, sort_keys=True).encode()
# A sample's offset, size, shape code and length.
_MOST_BYTES_BESIDE_TOKENS = 4 + 4 + 1 + 4
_MOVES_AT_ONCE = 16


class MdsTarget(Target):
    def __init__(self, output: str, overwrite: bool) -> None:
        self._folder = storage.absolute(output)
        if storage.is_local(output) and os.path.isfile(self._folder):
            raise UsageError(f"--output {output} is a file; name a folder")
        storage.check_writable(self._folder)
        self.runs = storage.join(self._folder, SCRATCH_NAME)
        for name in () if overwrite else storage.entries(self._folder):
            if name == _INDEX or _FILE_NAME.fullmatch(name):
                place = storage.shown(storage.join(self._folder, name))
                raise UsageError(f"{place} exists; add --overwrite to replace it")

    def token_type(self, highest_id: int) -> np.dtype[Any]:
        return np.dtype("<i4")

    def rows_within(self, size: int, row_bytes: int) -> int:
        return (size - 8 - len(_DESCRIPTION)) // (row_bytes + _MOST_BYTES_BESIDE_TOKENS)

    def stage(self, scratch: str, number: int, rows: Rows) -> StagedPart:
        digest, size = xxhash.xxh64(), 0
        with storage.open_write(storage.join(scratch, _file_name(number))) as file:
            for piece in encode_rows(rows):
                file.write(piece)
                digest.update(piece)
                size += len(piece)
        return StagedPart(number, len(rows), size, digest.hexdigest())

    def publish(self, scratch: str, parts: Sequence[StagedPart]) -> None:
        index = storage.join(self._folder, _INDEX)
        stale = _exported_files(index) - {_file_name(part.number) for part in parts}
        storage.remove(index)
        with ThreadPoolExecutor(_MOVES_AT_ONCE) as threads:
            list(threads.map(storage.remove, [storage.join(self._folder, n) for n in stale]))
            list(threads.map(lambda part: self._move(scratch, part), parts))
        listing = {"shards": list(map(_entry, parts)), "version": 2, "written_by": "preshuffle"}
        storage.write(index, json.dumps(listing, sort_keys=True).encode())

    def _move(self, scratch: str, part: StagedPart) -> None:
        name = _file_name(part.number)
        source, target = storage.join(scratch, name), storage.join(self._folder, name)
        try:
            storage.move(source, target)
        except FileNotFoundError:
            # An earlier attempt may have moved it.
            if not storage.exists(target) or storage.size(target) != part.size:
                raise


def encode_rows(rows: Rows) -> Iterator[bytes | memoryview]:
    """Yields an .mds file of int32 rows, in pieces."""
    lengths = rows.lengths.tolist()
    by_length = {length: _sample_header(length) for length in set(lengths)}
    headers = [by_length[length] for length in lengths]
    sizes = np.fromiter(map(len, headers), np.int64) + 4 * rows.lengths
    starts = 4 * (len(rows) + 2) + len(_DESCRIPTION) + offsets(sizes)
    if starts[-1] >= 2**32:
        raise DataError(f"an .mds file cannot hold {starts[-1]:,} bytes; lower --part-size")
    yield struct.pack("<I", len(rows)) + starts.astype("<u4").tobytes() + _DESCRIPTION
    tokens, start = rows.tokens.data.cast("B"), 0
    for header, length in zip(headers, lengths, strict=True):
        yield header
        yield tokens[start : start + 4 * length]
        start += 4 * length


def _sample_header(length: int) -> bytes:
    """Returns the value's size, then its shape in the narrowest type that holds it.

    The shape's first byte is 4, for one dimension, plus the type's number. 300 tokens give
    1203 as a u32, the byte 5, and 300 as a u16.
    """
    code = (length >= 2**8) + (length >= 2**16)
    shape = bytes([4 + code]) + length.to_bytes(2**code, "little")
    return struct.pack("<I", len(shape) + 4 * length) + shape


def _file_name(number: int) -> str:
    return f"shard.{number:05}.mds"


def _entry(part: StagedPart) -> dict[str, Any]:
    hashes = {"xxh64": part.checksum}
    file = {"basename": _file_name(part.number), "bytes": part.size, "hashes": hashes}
    return {**_COLUMNS, "samples": part.rows, "raw_data": file, "zip_data": None}


def _exported_files(index: str) -> set[str]:
    """Returns the files of an earlier export. Another program's are not ours to delete."""
    try:
        listing = json.loads(storage.read(index))
        if listing["written_by"] != "preshuffle":
            return set()
        names = (entry["raw_data"]["basename"] for entry in listing["shards"])
        return set(filter(_FILE_NAME.fullmatch, names))
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return set()
