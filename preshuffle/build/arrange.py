"""The steps that put the selected documents in order: schedule, shuffle and pack."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle.arrays import Ints, column, conform, run_starts, with_columns
from preshuffle.build import schemas
from preshuffle.build.assemble import announce_batches, parts_of, send_spans
from preshuffle.build.blocks import BlockList, cached_files
from preshuffle.build.counts import Counts, shown
from preshuffle.build.filters import check_sources
from preshuffle.build.gathering import load_blocks
from preshuffle.build.job import RowOrder
from preshuffle.build.listing import set_aside
from preshuffle.build.losses import refuse_empty_sources
from preshuffle.build.plan import selection, shuffling
from preshuffle.build.plan.plan import Extent, Plan, lay_out, make_plan, place_spans
from preshuffle.build.plan.schedule import Schedule, add_totals, make_schedule
from preshuffle.build.reports import Report
from preshuffle.build.select import Decided
from preshuffle.build.settings import every
from preshuffle.dataset import tables
from preshuffle.dataset.layout import SKETCHES_FOLDER
from preshuffle.engine.datasets import stage_table
from preshuffle.engine.events import progress
from preshuffle.engine.exchange import Group, Keyed, Sender
from preshuffle.engine.steps import Sending
from preshuffle.reading.documents import count_dropped, drop, is_kept

# The key of a stream's partition is the stream's number times this, plus the partition.
_STREAM_KEYS = 2**32
# Thousands of sources may each have a validation stream of a few documents and rows.
_SMALL_STREAM, _SMALL_STREAMS_IN_A_KEY = 2**11, 2**7
_ONLY_LISTED = {"file", "line", "id", "dropped", "detail", "sketch", *tables.DUPLICATE_COLUMNS}
_ONLY_LISTED |= set(tables.RECORD_COLUMNS.names)


def schedule_streams(rows: RowOrder, decided: Iterable[Decided], listed: BlockList) -> Schedule:
    total = add_totals(totals for each in decided for totals in each.totals)
    for own in every(rows.settings):
        check_sources(own, total.fates, own.inherited)
    refuse_empty_sources(rows.tokenizing.reading, total.fates)
    schedule = make_schedule(total, listed.totals.records, rows.sampler)
    progress("plan", found=2 * sum(stream.documents for stream in schedule.streams))
    return dataclasses.replace(
        schedule,
        has_record_hashes=listed.totals.has_record_hashes,
        edges=listed.edges,
        cached_blocks=cached_files(rows.tokenizing, listed),
    )


def shuffle_documents(rows: RowOrder, group: Group, schedule: Schedule) -> Sending[Report]:
    """Sends each pass of each document to the partition of its key, and lists every record."""
    # In input order, the list compresses well and is the same bytes on every attempt.
    index = group.rows.take(np.argsort(column(group.rows, "document"))).combine_chunks()
    kept, settings, partitions = is_kept(index), rows.settings, rows.workspace.partitions
    documents = index.drop_columns(_ONLY_LISTED & set(index.column_names)).filter(kept)
    documents = selection.as_drawn(documents)
    sources = selection.source_numbers(documents, list(schedule.draws))
    travelling = with_columns(documents.drop_columns("source"), source_number=sources)
    if any(stream.extra for stream in schedule.streams):
        extra = shuffling.extra_documents(documents, schedule, rows.sampler)
        travelling = with_columns(travelling, extra=extra)
    held_out = column(documents, "held_out")
    unused, sender = kept.copy(), Sender(group.key, partitions(schedule.records))
    unused[kept] = ~held_out
    for number, passes in enumerate(shuffling.passes_by_stream(documents, schedule, rows.sampler)):
        unused[kept] &= passes == 0
        stream = schedule.streams[number]
        for copies in shuffling.keyed_copies(travelling, passes, stream, schedule, settings):
            yield _send(rows, schedule, copies, np.full(len(copies), number), sender)
    if held_out.any():
        # The validation streams have one seed, so their keys are made at once.
        last, passes = schedule.streams[-1], held_out.astype(np.int64)
        names = [each.source or "" for each in schedule.streams if each.split == "validation"]
        numbers = np.full(len(documents), len(schedule.streams) - len(names))
        numbers += 0 if last.source is None else selection.source_numbers(documents, names)
        travelling = with_columns(travelling, stream=numbers)
        for copies in shuffling.keyed_copies(travelling, passes, last, schedule, settings):
            yield _send(rows, schedule, copies, column(copies, "stream"), sender)
    report = _list_records(rows, group.key, drop(index, unused, "not_sampled"))
    progress("plan", done=len(index))
    return report


def _partition_counts(rows: RowOrder, schedule: Schedule) -> Ints:
    """Returns how many partitions each stream has, or 0 for a small one that shares a key."""
    weights = [each.documents + each.tokens // rows.settings.stride for each in schedule.streams]
    return np.array(
        [
            0
            if stream.source is not None and weight < _SMALL_STREAM
            else rows.workspace.partitions(weight)
            for stream, weight in zip(schedule.streams, weights, strict=True)
        ]
    )


def _send(
    rows: RowOrder, schedule: Schedule, copies: pa.Table, streams: Ints, sender: Sender
) -> Keyed:
    """Takes the number of each copy's stream."""
    counts = _partition_counts(rows, schedule)
    small = np.flatnonzero(counts == 0)
    # Each small stream goes with the first of its lot.
    firsts = np.arange(len(counts))
    firsts[small] = small[
        np.arange(len(small)) // _SMALL_STREAMS_IN_A_KEY * _SMALL_STREAMS_IN_A_KEY
    ]
    keys = firsts[streams] * _STREAM_KEYS
    for number in np.flatnonzero(np.bincount(streams, minlength=len(counts)) * counts).tolist():
        own, stream = streams == number, schedule.streams[number]
        keyed = copies.select(["key"]).filter(own)
        keys[own] += shuffling.partitions(keyed, stream, int(counts[number]), rows.settings)
    return Keyed(
        conform(schemas.keyed(copies), copies, stream=streams.astype(np.int16)), keys, sender
    )


def _by_stream(table: pa.Table) -> Iterator[tuple[int, pa.Table]]:
    table, streams = table.combine_chunks(), column(table, "stream")
    if streams.min() != streams.max():
        table = table.take(np.argsort(streams, kind="stable"))
        streams = column(table, "stream")
    for start, stop in itertools.pairwise(run_starts(streams).tolist()):
        yield int(streams[start]), table[start:stop]


def _list_records(rows: RowOrder, partition: int, index: pa.Table) -> Report:
    """Sets aside the rows for documents/, and counts the fates of those that have tokens."""
    kept, held_out, lengths = is_kept(index), column(index, "held_out"), column(index, "length")
    split = pc.if_else(kept, pc.if_else(held_out, "validation", "train"), None)
    near, workspace = rows.settings.near, rows.workspace
    names = [name for name in tables.RECORD_COLUMNS.names if name in index.column_names]
    hashes = {name: pa.array(column(index, name), mask=column(index, name) == 0) for name in names}
    schema = tables.documents_schema(near=near, records=bool(hashes))
    listed = with_columns(index, tokens=lengths, split=split, **hashes)
    records, files = set_aside(workspace, str(partition), conform(schema, listed)), []
    if near and len(sketched := index.filter(kept & (column(index, "words") > 0))):
        path = tables.table_path(SKETCHES_FOLDER, partition)
        files.append(stage_table(workspace, path, tables.SKETCHES_SCHEMA, [sketched]))
    counts = Counts(
        kept=int(kept.sum()),
        held_out=int((kept & held_out).sum()),
        tokens_in=int(lengths[kept].sum()),
        dropped=count_dropped(index.select(["dropped"]).filter(lengths > 0)),
        losses=selection.count_losses(index) if near else {},
    )
    return Report(counts=shown(counts), files=files, records=[records])


def sort_documents(rows: RowOrder, group: Group, schedule: Schedule) -> Sending[list[Extent]]:
    """Sorts and packs one partition of a stream, as if the stream began with it."""
    suffix, partition = len(rows.tokenizing.tokenizer.spec.suffix), group.key % _STREAM_KEYS
    laid_out, extents = [], []
    for number, documents in _by_stream(group.rows):
        ordered = shuffling.sort_by_key(documents)
        pieces, size = lay_out(ordered, schedule.streams[number], rows.settings, suffix)
        laid_out.append(pieces)
        whole_tokens, tokens = (int(column(table, "length").sum()) for table in (ordered, pieces))
        extents.append(Extent(number, partition, size, whole_tokens, tokens))
    pieces = pa.concat_tables(laid_out).combine_chunks()
    pieces = conform(schemas.with_marks(schemas.PIECES, pieces), pieces)
    yield Keyed(pieces, np.full(len(pieces), group.key))
    progress("plan", done=2 * len(group.rows))
    return extents


def plan_rows(rows: RowOrder, extents: Iterable[list[Extent]], schedule: Schedule) -> Plan:
    highest_id, marked = rows.tokenizing.tokenizer.spec.highest_id, rows.tokenizing.marked
    every = itertools.chain(*extents)
    plan = make_plan(every, schedule, rows.sampler, highest_id, rows.first_uid, marked)
    load_blocks(plan.cached_blocks)
    announce_batches(plan)
    return plan


def pack_sequences(rows: RowOrder, group: Group, plan: Plan) -> Sending[Report]:
    """Sends the spans of one partition to the blocks that hold their tokens, or to their parts."""
    number, partition = divmod(group.key, _STREAM_KEYS)
    placed = plan.streams[number]
    streams = _by_stream(group.rows)
    placed_spans = (place_spans(t, plan.streams[n], partition, rows.settings) for n, t in streams)
    spans = pa.concat_tables(placed_spans).combine_chunks()
    counts = [len(each.starts) for each in plan.streams]
    sender = Sender(sum(counts[:number]) + partition, sum(counts))
    lengths = column(spans, "length")
    if plan.cached_blocks:
        parts = parts_of(rows.workspace, plan).holding(
            column(spans, "split_number"), column(spans, "uid")
        )
        yield Keyed(
            conform(schemas.with_marks(schemas.SPANS_TO_GATHER, spans), spans), parts, sender
        )
    else:
        yield send_spans(
            conform(schemas.with_marks(schemas.SPANS, spans), spans), column(spans, "block"), sender
        )
        progress("cut", found=int(lengths.sum()))
    if placed.stream.split != "train":
        return Report()
    totals = np.bincount(column(spans, "source_number"), lengths).astype(np.int64)
    return Report(packed=[dict(enumerate(totals.tolist()))])
