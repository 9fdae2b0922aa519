"""Rows as Mosaic's MDS, in the one column that llm-foundry reads. A part is one .mds file.

A file holds its number of samples, the offset of each and of the end, a description of the
columns, and the samples. index.json lists the files.
"""

import json
import re
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from preshuffle import storage
from preshuffle.arrays import offsets
from preshuffle.errors import DataError
from preshuffle.loading.rows import Rows
from preshuffle.running.run import Run

_INDEX = "index.json"
_FILE_NAME = re.compile(r"shard\.[0-9]{5,}\.mds")
PATHS = f"{re.escape(_INDEX)}|{_FILE_NAME.pattern}"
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


def rows_within(size: int, row_bytes: int) -> int:
    """Returns how many rows, of so many bytes of tokens each, fit in a file of `size` bytes."""
    return (size - 8 - len(_DESCRIPTION)) // (row_bytes + _MOST_BYTES_BESIDE_TOKENS)


def stage_file(run: Run, number: int, rows: Rows) -> dict[str, Any]:
    """Returns the file's entry in the index."""
    digest, size, name = xxhash.xxh64(), 0, f"shard.{number:05}.mds"
    with storage.open_write(storage.join(run.staging, name)) as file:
        for piece in encode_rows(rows):
            file.write(piece)
            digest.update(piece)
            size += len(piece)
    described = {"basename": name, "bytes": size, "hashes": {"xxh64": digest.hexdigest()}}
    return {**_COLUMNS, "samples": len(rows), "raw_data": described, "zip_data": None}


def stage_index(run: Run, entries: list[dict[str, Any]]) -> tuple[list[str], list[str]]:
    """Returns the names of all staged files, and of those left over from an earlier export."""
    listing = {"shards": entries, "version": 2, "written_by": "preshuffle"}
    storage.write(storage.join(run.staging, _INDEX), json.dumps(listing, sort_keys=True).encode())
    names = [entry["raw_data"]["basename"] for entry in entries]
    stale = _exported_files(storage.join(run.output.folder, _INDEX)).difference(names)
    return [*names, _INDEX], sorted(stale)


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
