"""Lines of JSON, stored between the steps of `convert`."""

import msgspec
import numpy as np
import pyarrow as pa

from preshuffle import storage
from preshuffle.arrays import from_bytes, to_bytes
from preshuffle.building.blocks import read_checked
from preshuffle.formats.hashing import checksum
from preshuffle.interop.convert.job import ConvertJob

# `key` decides a line's place in the shuffle. Each `line` ends with its line break.
SCHEMA = pa.schema({"key": pa.uint64(), "line": pa.large_binary()})


class Part(msgspec.Struct, frozen=True, kw_only=True):
    """Consecutive lines of one output file. `shard` names the input of the last."""

    place: tuple[int, ...]
    shard: str
    url: str
    checksum: str
    documents: int
    size: int


def write_part(job: ConvertJob, place: tuple[int, ...], shard: str, table: pa.Table) -> Part:
    """Stores lines that sort at `place` among all parts. The name follows from the content."""
    data = to_bytes(table)
    digest = checksum(data)
    url = storage.join(job.scratch, "parts", "-".join([*map(str, place), digest]))
    storage.write(url, data)
    size = sum(map(len, line_bytes(table)))
    return Part(place=place, shard=shard, url=url, checksum=digest, documents=len(table), size=size)


def read_part(part: Part) -> pa.Table:
    return from_bytes(read_checked(part.url, part.checksum))


def line_bytes(table: pa.Table) -> list[memoryview]:
    """Returns the lines end to end, without copying them."""
    views = []
    for lines in filter(len, table["line"].chunks):
        _, bounds, data = lines.buffers()
        start, end = np.frombuffer(bounds, np.int64)[[lines.offset, lines.offset + len(lines)]]
        views.append(memoryview(data).cast("B")[start:end])
    return views
