"""Arrow tables as bytes."""

import pyarrow as pa

from preshuffle.storage import Bytes


def to_bytes(table: pa.Table) -> memoryview:
    # Sized first, because a growing buffer would copy the tokens several times.
    counter = pa.MockOutputStream()
    _write(table, counter)
    buffer = pa.allocate_buffer(counter.size())
    _write(table, pa.FixedSizeBufferWriter(buffer))
    return memoryview(buffer).cast("B")


def from_bytes(data: Bytes) -> pa.Table:
    """Returns a table that shares `data`'s memory."""
    return pa.ipc.open_stream(pa.py_buffer(data)).read_all()


def _write(table: pa.Table, sink: pa.NativeFile) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
