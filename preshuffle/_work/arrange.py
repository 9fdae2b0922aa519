"""The steps that work on the document index: select, shuffle and pack."""

from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa

from preshuffle._arrays import column, offsets, with_columns
from preshuffle._errors import DataError
from preshuffle._planning import order, selection, shuffling
from preshuffle._planning.plan import Extent, Plan, make_plan, place_spans
from preshuffle._planning.selection import Selection
from preshuffle._work import blocks, progress
from preshuffle._work.census import Census, PlacedBlock
from preshuffle._work.exchange import Parcel, send
from preshuffle._work.job import Job

# The exchanges that these steps send to.
BY_HASH, SELECTED, BY_KEY, SORTED, BY_BLOCK = "hash", "selected", "key", "sorted", "block"


class Schedule(msgspec.Struct, frozen=True, kw_only=True):
    """The accounts of all that was selected, and how to lay it out."""

    selection: Selection
    records: int
    partitions: int


def route_index(job: Job, placed: PlacedBlock, records: int) -> Iterator[Parcel]:
    """Sends a block's records to the partitions of their content hashes."""
    index = blocks.read_index(job.store, placed.block)
    index = with_columns(
        index,
        document=placed.first_document + np.arange(len(index)),
        block=np.full(len(index), placed.number, np.int32),
        start=offsets(column(index, "length"))[:-1],
    )
    keys = order.ranges(column(index, "hash_high"), job.partitions(records))
    yield from send(job, BY_HASH, str(placed.number), index, keys)
    progress.report("plan", done=len(index))


def select_documents(job: Job, partition: int, index: pa.Table) -> Iterator[Parcel | Selection]:
    kept, accounts = selection.select(index.combine_chunks())
    kept = kept.drop_columns(["file", "line", "dropped"])
    yield from send(job, SELECTED, str(partition), kept, np.full(len(kept), partition))
    yield accounts
    progress.report("plan", done=len(index) + 2 * (len(index) - len(kept)))


def make_schedule(job: Job, selections: Iterable[Selection], census: Census) -> Schedule:
    found = list(selections)
    total = Selection(
        kept=sum(each.kept for each in found),
        tokens=sum(each.tokens for each in found),
        dropped=dict(sorted(sum((Counter(each.dropped) for each in found), Counter()).items())),
    )
    if not total.kept:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in total.dropped.items())
        raise DataError(f"every document was dropped ({reasons}); check the input and the filters")
    spans = total.kept + total.tokens // job.settings.seq_length
    return Schedule(selection=total, records=census.records, partitions=job.partitions(spans))


def shuffle_documents(
    job: Job, partition: int, documents: pa.Table, schedule: Schedule
) -> Iterator[Parcel]:
    """Sends each document to the partition of its shuffle key."""
    keyed = shuffling.add_keys(documents.combine_chunks(), job.settings, schedule.records)
    keys = order.ranges(column(keyed, "key"), schedule.partitions)
    yield from send(job, BY_KEY, str(partition), keyed, keys)
    progress.report("plan", done=len(documents))


def sort_documents(job: Job, partition: int, documents: pa.Table) -> Iterator[Parcel | Extent]:
    ordered = shuffling.sort_by_key(documents.combine_chunks())
    ordered = ordered.select(["length", "block", "start", "document"])
    ordered = with_columns(ordered, rank=np.arange(len(ordered)))
    yield from send(job, SORTED, str(partition), ordered, np.full(len(ordered), partition))
    yield Extent(partition, int(column(ordered, "length").sum()))


def plan_rows(job: Job, extents: Iterable[Extent]) -> Plan:
    plan = make_plan(extents, job.settings, job.tokenizer.highest_id)
    progress.report("cut", found=plan.layout.rows * plan.layout.row_length)
    progress.report("assemble", found=plan.layout.batches)
    progress.report("write", found=plan.layout.batches)
    return plan


def pack_sequences(job: Job, partition: int, documents: pa.Table, plan: Plan) -> Iterator[Parcel]:
    """Sends the spans of a sorted partition to the blocks that hold their tokens."""
    # A runner may hand over the parcels of one partition in any order.
    ordered = documents.take(np.argsort(column(documents, "rank"), kind="stable"))
    spans = place_spans(ordered, partition, plan, job.settings)
    yield from send(job, BY_BLOCK, str(partition), spans, column(spans, "block"))
    progress.report("plan", done=len(documents))
