"""Parquet, of which only the columns that are asked for are decoded."""

import functools
import io
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from preshuffle.messages import error_at, too_long
from preshuffle.reading.records import (
    PIECE_SIZE,
    SKIP_REMEDY,
    BadRecord,
    Collector,
    Piece,
    ReadRequest,
    no_field,
    top_keys,
)
from preshuffle.reading.streams import StoredBytes

# The checksum needs one pass over the file and decoding another; up to this size they share it.
_IN_MEMORY = 32 << 20
_MOST_ROWS = 256
_MOST_INFLATED = 256 << 20


def pieces(
    file: IO[bytes], size: int, stored: StoredBytes, request: ReadRequest
) -> Iterator[Piece]:
    if size <= _IN_MEMORY:
        file = io.BytesIO(b"".join(stored.read(file)))
        if not stored.bytes_read:
            return
    try:
        table = pq.ParquetFile(
            file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        first = 1
        for batches in _runs(table, request):
            rows = pa.Table.from_batches(batches)
            if size > _IN_MEMORY:
                stored.bytes_read = size * (first - 1 + rows.num_rows) // table.metadata.num_rows
            yield Piece(rows.nbytes, request, functools.partial(_parse, first, rows))
            first += rows.num_rows
        if first - 1 != table.metadata.num_rows:
            raise pa.ArrowInvalid(f"{first - 1:,} of its {table.metadata.num_rows:,} rows found")
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if getattr(error, "errno", None):
            raise
        cause = " ".join(str(error).split())[:120]
        problem = f"the Parquet data is truncated or corrupt ({cause}); fetch the file again"
        raise error_at(request.name, None, problem) from None
    if size > _IN_MEMORY:
        file.seek(0)
        stored.bytes_read = 0
        for _ in stored.read(file):
            pass


def _runs(table: Any, request: ReadRequest) -> Iterator[list[Any]]:
    """Yields the record batches of one piece after another."""
    names = table.schema_arrow.names
    for path in request.read.text_field:
        if table.metadata.num_rows and not set(top_keys([path])).intersection(names):
            raise error_at(request.name, None, f"{no_field(path, names)}; set --text-field")
    wanted = top_keys(request.read.text_field + request.fields)
    columns = None if request.whole_records else [name for name in names if name in wanted]
    held, size = [], 0
    for index in range(table.num_row_groups):
        group = table.metadata.row_group(index)
        if not group.num_rows:
            continue
        for batch in table.iter_batches(_rows_at_once(group), [index], columns, use_threads=False):
            held.append(batch)
            size += batch.nbytes
            if size >= PIECE_SIZE:
                yield held
                held, size = [], 0
    if held:
        yield held


def _rows_at_once(group: Any) -> int:
    """Returns how many rows of a row group are safe to decode together."""
    rows = min(PIECE_SIZE * group.num_rows // max(group.total_byte_size, 1), _MOST_ROWS)
    # The sizes in the footer count a dictionary once, but every row may repeat nearly all of it.
    for column in map(group.column, range(group.num_columns)):
        if column.has_dictionary_page:
            stored = column.data_page_offset - column.dictionary_page_offset
            size = stored * column.total_uncompressed_size // max(column.total_compressed_size, 1)
            rows = min(rows, _MOST_INFLATED // max(size, 1))
    return max(int(rows), 1)


def _parse(first: int, rows: Any, collector: Collector) -> None:
    request = collector.request
    limit = request.read.max_record_size
    if rows.nbytes > limit:
        for index in range(rows.num_rows):
            if rows.slice(index, 1).nbytes > limit:
                raise too_long(request.name, first + index, limit, unit="row")
    try:
        records = _to_python(rows)
    except BadRecord:
        records = None
    for index in range(rows.num_rows):
        try:
            record = records[index] if records else _to_python(rows.slice(index, 1))[0]
            collector.add(first + index, record)
        except BadRecord as bad:
            collector.reject(first + index, bad, unit="row")


def _to_python(rows: Any) -> list[dict[str, Any]]:
    try:
        return list(rows.to_pylist(maps_as_pydicts="strict"))
    except UnicodeError:
        raise BadRecord("a string is not valid utf-8", SKIP_REMEDY) from None
    except (ValueError, OverflowError, KeyError) as error:
        raise BadRecord(f"a value cannot be read ({str(error)[:80]})", SKIP_REMEDY) from None
