"""Parquet, of which only the columns that are asked for are decoded."""

import functools
import io
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from preshuffle.formats.parquet import ParquetFile, on_bad_bytes
from preshuffle.messages import error_at, too_long
from preshuffle.reading.records import (
    PIECE_SIZE,
    RECORD_WEIGHT,
    SKIP_REMEDY,
    BadRecord,
    Collector,
    Piece,
    ReadRequest,
    no_field,
    too_many_values,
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

    def damaged(cause: str) -> Exception:
        problem = f"the Parquet data is truncated or corrupt ({cause}); fetch the file again"
        return error_at(request.name, None, problem)

    with on_bad_bytes(damaged):
        table = ParquetFile(file, buffer_size=1 << 20, page_checksum_verification=True)
        first = 1
        for batches in _runs(table, request):
            rows = pa.Table.from_batches(batches)
            if size > _IN_MEMORY:
                stored.bytes_read = size * (first - 1 + rows.num_rows) // table.metadata.num_rows
            yield Piece(_weight(rows), request, functools.partial(_parse, first, rows))
            first += rows.num_rows
        if first - 1 != table.metadata.num_rows:
            raise pa.ArrowInvalid(f"{first - 1:,} of its {table.metadata.num_rows:,} rows found")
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
        stored = map(group.column, range(group.num_columns))
        values = sum(
            each.num_values
            for each in stored
            if columns is None or top_keys([each.path_in_schema])[0] in wanted
        )
        if not (few_enough := request.read.most_values * group.num_rows // max(values, 1)):
            problem = too_many_values(request.read).args[0]
            raise error_at(request.name, None, f"{problem}; raise --max-record-size")
        for batch in table.batches(index, min(few_enough, _rows_at_once(group)), columns):
            held.append(batch)
            size += _weight(batch)
            if size >= PIECE_SIZE:
                yield held
                held, size = [], 0
    if held:
        yield held


def _weight(rows: Any) -> int:
    return int(rows.nbytes + RECORD_WEIGHT * rows.num_rows)


def _count_values(values: Any) -> int:
    """Counts the items of an Arrow array or table, at every depth."""
    if isinstance(values, pa.Table):
        return sum(_count_values(chunk) for column in values.columns for chunk in column.chunks)
    if pa.types.is_map(values.type):
        values = values.cast(pa.list_(values.type.field(0).type))
    inner = values.flatten() if pa.types.is_nested(values.type) else []
    return len(values) + sum(map(_count_values, inner if isinstance(inner, list) else [inner]))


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
        records = _to_python(rows, request)
    except BadRecord:
        records = None
    for index in range(rows.num_rows):
        try:
            record = records[index] if records else _to_python(rows.slice(index, 1), request)[0]
            collector.add(first + index, record)
        except BadRecord as bad:
            collector.reject(first + index, bad, unit="row")


def _to_python(rows: Any, request: ReadRequest) -> list[dict[str, Any]]:
    if _count_values(rows) > request.read.most_values:
        raise too_many_values(request.read)
    try:
        return list(rows.to_pylist(maps_as_pydicts="strict"))
    except UnicodeError:
        raise BadRecord("a string is not valid utf-8", SKIP_REMEDY) from None
    except (ValueError, OverflowError, KeyError) as error:
        raise BadRecord(f"a value cannot be read ({str(error)[:80]})", SKIP_REMEDY) from None
