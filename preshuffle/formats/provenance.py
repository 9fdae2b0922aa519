"""The tables that say where every token came from, and what became of every record."""

import contextlib
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from preshuffle.formats.hashing import ChecksumWriter
from preshuffle.formats.layout import DOCUMENTS_FOLDER

# A row for each record read, and for each further document that it was split into.
DOCUMENTS_SCHEMA = pa.schema(
    {
        "document": pa.int64(),
        "file": pa.string(),
        "line": pa.int64(),
        "source": pa.string(),
        "id": pa.string(),
        "hash_high": pa.uint64(),
        "hash_low": pa.uint64(),
        "tokens": pa.int64(),
        "split": pa.string(),
        "dropped": pa.string(),
        "detail": pa.string(),
    }
)
# A row for each run of one document's tokens within one row, in the order of the rows.
SPANS_SCHEMA = pa.schema(
    {
        "split": pa.string(),
        "uid": pa.int64(),
        "batch_idx": pa.int64(),
        "position": pa.int32(),
        "length": pa.int32(),
        "document": pa.int64(),
        "offset": pa.int64(),
        "epoch": pa.int32(),
    }
)
_FEW_VALUES = ["file", "source", "split", "dropped", "epoch", "batch_idx"]
_WORTH_STATISTICS = ["document", "split", "uid", "batch_idx", "hash_high"]


def documents_path(partition: int) -> str:
    return f"{DOCUMENTS_FOLDER}/{partition:06}.parquet"


@contextlib.contextmanager
def table_writer(file: ChecksumWriter, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    """Yields a function that appends a table, which has at least the columns of `schema`."""
    with pq.ParquetWriter(
        file,
        schema,
        compression="zstd",
        compression_level=1,
        use_dictionary=_FEW_VALUES,
        write_statistics=_WORTH_STATISTICS,
    ) as writer:
        yield lambda table: writer.write_table(table.select(schema.names).cast(schema))
