"""Arrow's IPC formats: the streams that `datasets` writes, and files such as Feather's."""

import io
import mmap
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from preshuffle.reading.records import PIECE_SIZE, ReadRequest
from preshuffle.reading.tables import MOST_ROWS, wanted_columns

# No thread of Arrow's may hold a Python file; formats/parquet.py says why.
_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)
_RELEASE_BYTES = 8 * PIECE_SIZE


def batches(file: IO[bytes], request: ReadRequest) -> Iterator[tuple[Any, float]]:
    """Yields small record batches, each with the share of the file up to its end.

    A file may be one batch of gigabytes. So one on a disk is mapped, and its pages are given back
    as the rows pass.
    """
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    pages = _mapped(file)
    source = pa.PythonFile(file, "r") if pages is None else pa.BufferReader(pages)
    start, touched = 0.0, 0
    for batch, end in _stored_batches(source, size):
        for rows, share in _slices(batch, request) if len(batch) else ():
            yield rows, start + (end - start) * share
            if pages is not None and (touched := touched + rows.nbytes) > _RELEASE_BYTES:
                pages.madvise(mmap.MADV_DONTNEED)
                touched = 0
        start = end


def _mapped(file: IO[bytes]) -> mmap.mmap | None:
    try:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return None


def _stored_batches(source: Any, size: int) -> Iterator[tuple[Any, float]]:
    is_file = source.read(6) == b"ARROW1"
    source.seek(0)
    if is_file:
        reader = pa.ipc.open_file(source, options=_OPTIONS)
        for number in range(reader.num_record_batches):
            yield reader.get_batch(number), (number + 1) / reader.num_record_batches
        return
    while source.tell() < size:  # `cat` may have joined several streams.
        reader = pa.ipc.open_stream(source, options=_OPTIONS)
        end = source.tell()
        for batch in reader:
            yield batch, (end := source.tell()) / size
        # Arrow accepts a stream that stops after any batch, but every writer marks the end.
        if source.tell() - end not in (4, 8) or not _ends_in_zeros(source):
            raise pa.ArrowInvalid("the stream has no end mark")


def _ends_in_zeros(source: Any) -> bool:
    source.seek(source.tell() - 4)
    return bool(source.read(4) == bytes(4))


def _slices(batch: Any, request: ReadRequest) -> Iterator[tuple[Any, float]]:
    """Arrow trusts a file's offsets unless it is asked to check them."""
    if columns := wanted_columns(batch.schema.names, request):
        batch = batch.select(columns)
    batch.validate()
    # The check of a nested column's slice would go through all of its values each time.
    flat = [n for n, kind in enumerate(batch.schema.types) if not _shares_values(kind)]
    batch.select([n for n in range(batch.num_columns) if n not in flat]).validate(full=True)
    size = max(batch.get_total_buffer_size(), 1)
    step = max(1, min(PIECE_SIZE * len(batch) // size, MOST_ROWS))
    for first in range(0, len(batch), step):
        rows = batch.slice(first, step)
        rows.select(flat).validate(full=True)
        yield _plain(rows), (first + len(rows)) / len(batch)


def _shares_values(kind: Any) -> bool:
    return bool(pa.types.is_nested(kind) or pa.types.is_dictionary(kind))


def _plain(rows: Any) -> Any:
    """A slice of dictionary codes or of views would weigh as much as its whole column."""
    for number, field in enumerate(rows.schema):
        if pa.types.is_dictionary(field.type):
            rows = rows.set_column(number, field.name, rows[number].dictionary_decode())
        elif pa.types.is_string_view(field.type) or pa.types.is_binary_view(field.type):
            kind = pa.large_string() if pa.types.is_string_view(field.type) else pa.large_binary()
            rows = rows.set_column(number, field.name, rows[number].cast(kind))
    return rows
