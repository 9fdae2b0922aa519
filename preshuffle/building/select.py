"""The steps that bring the copies of each text together, and decide which documents go on."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle.arrays import column, conform, expand, offsets, padded, with_columns
from preshuffle.building import blocks, schemas
from preshuffle.building.blocks import BlockList, NumberedBlock, Totals
from preshuffle.building.history import EarlierSketches, History, look_up
from preshuffle.building.job import Job, TokenJob
from preshuffle.formats import order
from preshuffle.formats.documents import is_kept
from preshuffle.planning import crowds, selection
from preshuffle.planning.schedule import count_selection
from preshuffle.running.exchange import Keyed, Sender
from preshuffle.running.run import GROUP_BYTES, Progress

# What numbering and selecting add to a row of the index.
_ADDED_BYTES = 33
# A row of an ancestor's, and what its columns add to the record of the same text.
_HISTORY_BYTES = 108
# In the search for near duplicates, a partition is sent the sketches of other texts too.
_NEAR_GROWTH = 4
# What the first record of a crowd finds out for all, if the job has such a column.
_TOLD = ("document", "copy", "seen", *selection.MATCH_COLUMNS)


def route_index(
    job: TokenJob, numbered: NumberedBlock | History | EarlierSketches
) -> Iterator[Any]:
    """Sends a block's records, or an ancestor's texts, to the partitions of their hashes."""
    if isinstance(numbered, NumberedBlock):
        index, sender = (
            _numbered_index(job, numbered),
            Sender(numbered.number, numbered.totals.blocks),
        )
        rows, sizes = crowds.stand_ins(index, numbered.totals.blocks)
        routed = with_columns(index.take(rows) if sizes.any() else index, crowd=sizes)
        yield Progress(job.index_stage, done=len(index))
    else:
        routed, sender = numbered.read(), numbered.sender
    routed = padded(schemas.routed(stage=_is_stage(job), near=job.selection.near), routed)
    keys = order.ranges(column(routed, "hash_high"), hash_partitions(job, numbered.totals))
    yield Keyed(routed, keys, sender)


def _is_stage(job: TokenJob) -> bool:
    return isinstance(job, Job) and job.settings.is_stage


def earlier_texts(job: TokenJob) -> int:
    return job.history_rows if isinstance(job, Job) else 0


def hash_partitions(job: TokenJob, totals: Totals) -> int:
    size = totals.index_bytes + _ADDED_BYTES * totals.records + _HISTORY_BYTES * earlier_texts(job)
    if not job.selection.near:
        return job.partitions(totals.records, size)
    size += job.history_sketch_bytes if isinstance(job, Job) else 0
    return job.partitions(_NEAR_GROWTH * totals.records, _NEAR_GROWTH * size)


def _numbered_index(job: TokenJob, numbered: NumberedBlock) -> pa.Table:
    index = blocks.read_index(job, numbered.block)
    return conform(
        pa.schema([*schemas.NUMBERED, *(schemas.SKETCHED if job.selection.near else [])]),
        index,
        document=numbered.first_document + np.arange(len(index)),
        block=np.full(len(index), numbered.number),
        start=offsets(column(index, "length"))[:-1],
    )


def select_documents(job: TokenJob, partition: int, rows: pa.Table) -> Iterator[Any]:
    if len(index := number_copies(job, rows)[0]):
        yield from select_numbered(job, partition, index)


def number_copies(job: TokenJob, rows: pa.Table) -> tuple[pa.Table, pa.Table, pa.Table]:
    """Returns the records with their `copy`, what ancestors have seen, and their sketches."""
    index, history, sketches = rows, rows[:0], rows[:0]
    if _is_stage(job):
        theirs, seen = pc.is_valid(rows["ancestor"]), pc.is_valid(rows["seen"])
        index, history = rows.filter(pc.invert(theirs)), rows.filter(seen)
        sketches = rows.filter(pc.and_not(theirs, seen))
        index = with_columns(index, seen=look_up(index, history))
    index, sizes = index.combine_chunks(), np.maximum(column(index, "crowd"), 1)
    return with_columns(index, copy=selection.copy_numbers(index, sizes)), history, sketches


def select_numbered(job: TokenJob, partition: int, index: pa.Table) -> Iterator[Any]:
    """Selects the records that stand alone. Yields what each crowd must know, by its block."""
    if (sizes := column(index, "crowd")).any():
        told = [name for name in _TOLD if name in index.column_names]
        for row in index.select(["block", *told]).filter(sizes > 0).to_pylist():
            yield row.pop("block"), row
        index = index.filter(sizes == 0)
    yield from _select(job, partition, index)


def select_crowds(
    job: TokenJob, of_block: tuple[int, Iterable[dict[str, Any]]], listed: BlockList
) -> Iterator[Any]:
    """Makes a block's crowds partitions of their own, numbered after those of the hashes."""
    block, told = of_block[0], {facts["document"]: facts for facts in of_block[1]}
    index = _numbered_index(job, listed.blocks[block])
    rows, sizes = crowds.find_crowds(index, listed.totals.blocks)
    index, (crowd, rank) = index.take(rows), expand(sizes)
    facts = pa.Table.from_pylist([told[n] for n in column(index, "document")[rank == 0].tolist()])
    facts = facts.drop_columns("document").take(crowd)
    index = with_columns(index, **{name: facts[name] for name in facts.column_names})
    index = with_columns(index, copy=(column(index, "copy") + rank) * is_kept(index))
    first = hash_partitions(job, listed.totals) + block
    rows_each = max(1, len(index) * GROUP_BYTES // (index.nbytes + len(index)))
    for number, start in enumerate(range(0, len(index), rows_each)):
        partition = first + number * listed.totals.blocks
        yield from _select(job, partition, index.slice(start, rows_each))


def _select(job: TokenJob, partition: int, index: pa.Table) -> Iterator[Any]:
    index = selection.select(index, job.selection, job.special_tokens)
    if near := job.selection.near:
        # The dataset stores those of its documents, for later stages.
        rows = pa.array(np.arange(len(index)), mask=~(is_kept(index) & isinstance(job, Job)))
        index = with_columns(index, sketch=index["sketch"].take(rows))
    schema = schemas.selected(stage=_is_stage(job), near=near)
    yield Keyed(conform(schema, index), np.full(len(index), partition))
    if isinstance(job, Job):
        yield count_selection(index, job.settings)
    yield Progress(job.index_stage, done=len(index))
