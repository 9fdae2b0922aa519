"""The first step of `convert`: reads and filters one task's shards, and stores them as lines."""

from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa

from preshuffle.building.lots import content_hashes
from preshuffle.errors import DataError
from preshuffle.filtering.filters import load_filters
from preshuffle.formats.order import keyed, salt
from preshuffle.interop.convert.job import ConvertJob, reading
from preshuffle.interop.convert.parts import SCHEMA, Part, write_part
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.records import Records
from preshuffle.running import progress
from preshuffle.running.handover import Tally, add_up
from preshuffle.running.tasks import Task


def read_task(job: ConvertJob, task: Task) -> Iterator[Part | Tally]:
    """Yields a part for each of the task's blocks, then its accounts."""
    filters = load_filters(job.settings, job.filters_url)
    tally = Tally()
    tables: list[pa.Table] = []
    block = filled = scanned = reported = 0
    for number, shard in enumerate(task.shards, task.first_shard):
        read = reading(job.settings, shard)
        reader = ShardReader(shard, read, filters.fields, filters.whole_records)
        for piece in reader:
            if block % task.stripes == task.stripe:
                table, counted = _to_lines(job, piece.parse(), number, shard.name)
                tables.append(table)
                tally = add_up([tally, counted])
            filled += piece.size
            if filled >= job.block_bytes:
                yield from _store(job, (number, block), shard.name, tables)
                block, filled = block + 1, 0
            if (done := (scanned + reader.bytes_read) // task.stripes) - reported >= 2**18:
                progress.report("read", done=done - reported)
                reported = done
        scanned += shard.size
        if job.settings.no_merge or shard is task.shards[-1]:
            yield from _store(job, (number, block), shard.name, tables)
    progress.report("read", done=task.size - reported)
    yield tally


def _store(
    job: ConvertJob, place: tuple[int, int], shard: str, tables: list[pa.Table]
) -> Iterator[Part]:
    if any(map(len, tables)):
        yield write_part(job, place, shard, pa.concat_tables(tables))
    tables.clear()


def _to_lines(job: ConvertJob, records: Records, number: int, name: str) -> tuple[pa.Table, Tally]:
    """Returns the kept documents of the shard with this number and name, and the accounts."""
    settings = job.settings
    try:
        reasons, _ = load_filters(settings, job.filters_url).judge(records)
    except DataError as error:
        raise DataError(f"{name} {error}") from error
    kept = [row for row, reason in enumerate(reasons) if reason is None]
    encode = msgspec.json.Encoder().encode
    texts = [encode(records.texts[row]) for row in kept]
    keys = np.zeros(len(kept), np.uint64)
    if settings.shuffles:
        # Where a document stood tells copies of one text apart, and so scatters them.
        origin = np.full(len(kept), number), np.array(records.lines, np.int64)[kept]
        keys = keyed(salt("lines", settings.seed), *content_hashes(texts).T, *origin)
    start = b"{" + encode(settings.json_key) + b": "
    lines = [b"".join((start, text, b"}\n")) for text in texts]
    tally = Tally(
        records_read=records.count,
        split_off=records.added,
        repaired=records.repaired,
        dropped=Counter([*filter(None, reasons), *(each.reason for each in records.rejects)]),
    )
    return pa.table({"key": keys, "line": lines}, schema=SCHEMA), tally
