"""The few operations on arrays and tables that all steps share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Ints = NDArray[np.int64]
Keys = NDArray[np.uint64]
Tokens = NDArray[np.integer[Any]]


def column(table: pa.Table, name: str) -> NDArray[Any]:
    values: NDArray[Any] = table.column(name).to_numpy()
    return values


def with_columns(table: pa.Table, **columns: Any) -> pa.Table:
    """Returns `table` with these columns added or replaced."""
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | columns)


def conform(schema: pa.Schema, table: pa.Table, **columns: Any) -> pa.Table:
    """Returns the columns of `schema`, in its types: those given, and the rest from `table`."""
    found = [columns[name] if name in columns else table[name] for name in schema.names]
    return pa.table(found, schema=schema)


def padded(schema: pa.Schema, table: pa.Table) -> pa.Table:
    """Returns the columns of `schema`, with nulls for those that `table` lacks."""
    lacking = (field for field in schema if field.name not in table.column_names)
    return conform(schema, table, **{f.name: pa.nulls(len(table), f.type) for f in lacking})


def offsets(lengths: NDArray[Any]) -> Ints:
    """Returns where each item starts, then the total: [3, 2] gives [0, 3, 5]."""
    result = np.empty(len(lengths) + 1, np.int64)
    result[0] = 0
    np.cumsum(lengths, out=result[1:])
    return result


def expand(counts: NDArray[Any]) -> tuple[Ints, Ints]:
    """Returns (item, rank) for counts[i] copies of each item i.

    [2, 0, 1] gives items [0, 0, 2] and ranks [0, 1, 0].
    """
    items = np.repeat(np.arange(len(counts)), counts)
    return items, np.arange(len(items)) - offsets(counts)[items]


def run_starts(*sorted_columns: NDArray[Any]) -> Ints:
    """Returns where each run of equal rows starts, then the length: [7, 7, 9] gives [0, 2, 3]."""
    length = len(sorted_columns[0])
    differs = np.zeros(length + 1, bool)
    differs[[0, length]] = True
    for values in sorted_columns:
        differs[1:length] |= values[1:] != values[:-1]
    return np.flatnonzero(differs)


def slices_by_weight(weights: NDArray[Any], limit: int) -> Iterator[slice]:
    """Cuts items into consecutive slices that weigh at most `limit` plus their last item."""
    bounds = run_starts(offsets(weights)[:-1] // limit).tolist()
    return map(slice, bounds[:-1], bounds[1:])


def gather(tokens: Tokens, starts: NDArray[Any], lengths: NDArray[Any]) -> Tokens:
    """Returns tokens[start : start + length] for each start and length, end to end."""
    views = pa.LargeListViewArray.from_arrays(
        starts.astype(np.int64, copy=False), lengths.astype(np.int64, copy=False), pa.array(tokens)
    )
    gathered: Tokens = views.flatten().to_numpy()
    return gathered


def as_lists(tokens: Tokens, lengths: NDArray[Any]) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets(lengths), pa.array(tokens))


def from_lists(lists: pa.ChunkedArray) -> tuple[Tokens, Ints]:
    """Returns the tokens of a list column end to end, and the length of each list."""
    whole = lists.chunk(0) if lists.num_chunks == 1 else lists.combine_chunks()
    return whole.flatten().to_numpy(), whole.value_lengths().to_numpy().astype(np.int64)


def to_bytes(table: pa.Table) -> memoryview:
    # Sized first, because a growing buffer would copy the tokens several times.
    counter = pa.MockOutputStream()
    _write_stream(table, counter)
    buffer = pa.allocate_buffer(counter.size())
    _write_stream(table, pa.FixedSizeBufferWriter(buffer))
    return memoryview(buffer).cast("B")


def from_bytes(data: bytes | memoryview) -> pa.Table:
    """Returns a table that shares `data`'s memory."""
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def _write_stream(table: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
