"""Reads single row groups of a chunk, fetching only the footer and their own bytes."""

import contextlib
import io
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from preshuffle import _storage
from preshuffle._arrays import offsets
from preshuffle._errors import DataError
from preshuffle._format.parquet import MAGIC, ROW_GROUP_CHECKSUMS
from preshuffle._loading.fetching import Fetcher, File
from preshuffle._loading.rows import Rows
from preshuffle._storage.reader import Reader

NUMBERS, TOKENS = ("uid", "batch_idx"), "token_ids"
_TAIL_SIZE = 8


class OpenChunk:
    """A chunk whose footer has been read. `starts` has each row group's first row, then the end."""

    def __init__(self, fetcher: Fetcher, file: File, footer_checksum: str | None) -> None:
        self._fetcher, self._file = fetcher, file
        self.name = _storage.shown(file.url)
        tail = fetcher.read(file, max(0, file.size - _TAIL_SIZE), file.size)
        start = file.size - _TAIL_SIZE - int.from_bytes(tail[:4], "little")
        if tail[4:] != MAGIC or start < len(MAGIC):
            raise DataError(f"{self.name} is damaged or is not Parquet; copy it again")
        footer = fetcher.read(file, start, file.size, footer_checksum)
        with self._decoding():
            self._metadata = metadata = pq.read_metadata(pa.BufferReader(footer))
            self._check_columns(metadata.schema.to_arrow_schema())
        counts = [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]
        self.starts = offsets(np.array(counts, np.int64))
        self.rows = int(self.starts[-1])
        # A tool that rewrites a chunk may copy the checksums, which then no longer hold.
        ours = (metadata.created_by or "").startswith("preshuffle")
        listed = (metadata.metadata or {}).get(ROW_GROUP_CHECKSUMS, b"") if ours else b""
        self._checksums = dict(enumerate(listed.decode(errors="replace").split()))

    def group_of(self, row: int) -> int:
        return int(np.searchsorted(self.starts, row, "right")) - 1

    def read(self, group: int, columns: Sequence[str] = (*NUMBERS, TOKENS)) -> pa.Table:
        """Returns columns of a row group, from one request."""
        described = self._metadata.row_group(group)
        stored = map(described.column, range(described.num_columns))
        wanted = [each for each in stored if each.path_in_schema.split(".")[0] in columns]
        starts = [each.dictionary_page_offset or each.data_page_offset for each in wanted]
        stop = max(s + each.total_compressed_size for s, each in zip(starts, wanted, strict=True))
        expected = self._checksums.get(group) if len(wanted) == described.num_columns else None
        data = self._fetcher.read(self._file, min(starts), stop, expected)
        with self._decoding():
            source = _Excerpt(data, min(starts), self._file.size)
            file = pq.ParquetFile(source, metadata=self._metadata, pre_buffer=False)
            table = file.read_row_group(group, list(columns), use_threads=False)
        if any(each.null_count for each in table.columns):
            raise self._nulls(group)
        return table

    def rows_of(self, group: int, table: pa.Table) -> Rows:
        tokens = pc.list_flatten(table[TOKENS])
        if tokens.null_count:
            raise self._nulls(group)
        lengths = pc.list_value_length(table[TOKENS]).to_numpy().astype(np.int64)
        return Rows(tokens.to_numpy(), lengths)

    def _nulls(self, group: int) -> DataError:
        return DataError(f"{self.name} has nulls in row group {group}; fill or remove them")

    def _check_columns(self, schema: pa.Schema) -> None:
        types = dict(zip(schema.names, schema.types, strict=True))
        types[TOKENS] = getattr(types.get(TOKENS), "value_type", pa.null())
        for name in (*NUMBERS, TOKENS):
            if not pa.types.is_integer(types.get(name, pa.null())):
                raise DataError(
                    f"{self.name} has no usable column {name}: a chunk has the integers uid and "
                    f"batch_idx and the list of integers {TOKENS}; move other files elsewhere"
                )

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError) as error:
            raise DataError(f"{self.name} is damaged ({error}); copy it again") from None


class _Excerpt(Reader):
    """Stands for a file of which only the bytes from `start` on are at hand."""

    def __init__(self, data: bytes, start: int, size: int) -> None:
        super().__init__()
        self._data, self._start, self._size = memoryview(data), start, size

    def size(self) -> int:
        return self._size

    def take(self, most: int) -> memoryview:
        if self.position < self._start:
            raise io.UnsupportedOperation("a page lies outside its row group")
        return self._data[self.position - self._start :][:most]
