"""The steps that give and take tables of documents: read, map, split and filter."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from preshuffle.building.job import TextJob
from preshuffle.errors import UsageError
from preshuffle.filtering.functions import map_documents
from preshuffle.formats.documents import POSITION, field_name
from preshuffle.messages import quoted
from preshuffle.reading import documents
from preshuffle.reading.documents import Parsed
from preshuffle.reading.ranges import ShardRange
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.records import BadRecord, Collector, Piece, ReadRequest
from preshuffle.reading.shards import Shard
from preshuffle.running.counts import Counts
from preshuffle.running.run import Progress
from preshuffle.running.tasks import ShardsRead, Task, scan_task


def open_shard(
    job: TextJob, shard: Shard, only: ShardRange | None = None, whole_records: bool = False
) -> ShardReader:
    """Opens a shard for the text and for all else that the job looks at."""
    whole_records |= bool(job.settings.functions)
    return ShardReader(shard, job.settings, job.fields, whole_records, only)


def parse(pieces: Sequence[tuple[Shard, Piece]]) -> list[Parsed]:
    return [Parsed(piece.name, shard.source, piece.parse()) for shard, piece in pieces]


def make_documents(job: TextJob, parsed: Sequence[Parsed]) -> tuple[pa.Table, Counts]:
    """Puts records in a table, and applies any --map-function."""
    table, repaired = documents.to_documents(parsed, job.labels)
    for function in job.filters.maps:
        table = map_documents(table, function)
    with_source, with_id, with_preferred = (
        len(table) - table[field_name(field)].null_count if field else 0
        for field in (job.labels.source_field, job.labels.id_field, job.preferred_field)
    )
    return table, Counts(
        records_read=len(table),
        with_source=with_source,
        with_id=with_id,
        with_preferred=with_preferred,
        repaired=repaired,
    )


def split_documents(job: TextJob, table: pa.Table) -> tuple[pa.Table, Counts]:
    parts = documents.split_documents(table, job.settings.split_long_docs)
    return parts, Counts(split_off=len(parts) - len(table))


def filter_documents(job: TextJob, table: pa.Table) -> tuple[pa.Table]:
    return (job.filters.apply(table),)


def read_split_filter(job: TextJob, parsed: Sequence[Parsed], counts: list[Counts]) -> pa.Table:
    """The three steps in a row, for commands that put nothing in between. Adds to `counts`."""
    table, read = make_documents(job, parsed)
    table, split = split_documents(job, table)
    counts += read, split
    return filter_documents(job, table)[0]


def read_shards(job: TextJob, task: Task, whole_records: bool = False) -> Iterator[Any]:
    """Yields the task's documents, a megabyte or two at a time, and what was read."""
    reader_of = functools.partial(open_shard, job, whole_records=whole_records)
    for portion in scan_task(task, reader_of, job.block_bytes):
        if portion.pieces:
            table, counts = make_documents(job, parse(portion.pieces))
            position = input_position(task, portion.number)
            yield table.append_column(POSITION, [np.full(len(table), position)])
            yield counts
        yield Progress("tokenize", done=portion.done)
    yield ShardsRead(task.first_shard, portion.checksums)


def input_position(task: Task, number: int) -> int:
    """Gives the portions, or the blocks, of all tasks numbers that rise in input order."""
    return task.first_shard << 32 | number


def collect_records(job: TextJob, elements: Sequence[Any]) -> tuple[pa.Table, Counts]:
    """Takes texts and records that come from no shard, each alone or after its file's name."""
    parsed = []
    for file, group in itertools.groupby(map(_with_file, elements), lambda each: each[0]):
        collector = Collector(ReadRequest(file or "a record", job.settings, job.fields, True))
        for _, element in group:
            try:
                if isinstance(element, str | None):
                    collector.add_text(0, element)
                else:
                    collector.add(0, _as_record(element))
            except BadRecord as bad:
                collector.reject(0, bad)
        parsed.append(Parsed(file, "", collector.records))
    return make_documents(job, parsed)


def _with_file(element: Any) -> tuple[str, Any]:
    named = type(element) is tuple and len(element) == 2 and isinstance(element[0], str)
    return element if named else ("", element)


def _as_record(element: Any) -> dict[str, Any]:
    if isinstance(element, Mapping):
        return dict(element)
    if hasattr(element, "_asdict"):
        return dict(element._asdict())
    raise UsageError(
        f"ToDocuments takes texts or dicts, not {type(element).__name__} "
        f"({quoted(repr(element))}); convert them with beam.Map"
    )


def weigh_record(element: Any) -> int:
    """Returns about how many bytes an element of `collect_records` takes."""
    if isinstance(element, str | bytes):
        return 64 + len(element)
    if isinstance(element, Mapping):
        return 64 + sum(map(weigh_record, element.values()))
    listed = isinstance(element, list | tuple) or hasattr(element, "_asdict")
    return 64 + sum(map(weigh_record, element)) if listed else 64
