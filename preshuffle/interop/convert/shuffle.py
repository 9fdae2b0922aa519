"""Shuffles lines by sorting ranges of their keys, which gives one order for any number of them."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from preshuffle.arrays import column
from preshuffle.formats.order import ranges
from preshuffle.interop.convert.job import ConvertJob
from preshuffle.interop.convert.parts import Part, read_part, write_part
from preshuffle.running.exchange import Parcel, send

BY_KEY = "lines"


def count_ranges(job: ConvertJob, parts: Iterable[Part]) -> int:
    """Chooses ranges of about a block each. Only now is the size of compressed input known."""
    parts = list(parts)
    wanted = -(-sum(part.size for part in parts) // job.block_bytes)
    return max(1, min(wanted, sum(part.documents for part in parts)))


def route_lines(job: ConvertJob, part: Part, count: int) -> Iterator[Parcel]:
    table = read_part(part)
    yield from send(job, BY_KEY, part.url, table, ranges(column(table, "key"), count))


def sort_lines(job: ConvertJob, key_range: int, table: pa.Table) -> Iterator[Part]:
    # The lines themselves break ties, so that the order of arrival never shows.
    ordered = table.combine_chunks().sort_by([("key", "ascending"), ("line", "ascending")])
    yield write_part(job, (key_range,), "", ordered)
