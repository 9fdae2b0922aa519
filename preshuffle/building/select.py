"""The steps that bring the copies of each text together, and decide which documents go on."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle.arrays import column, conform, expand, offsets, with_columns
from preshuffle.building import blocks, schemas
from preshuffle.building.blocks import BlockList, NumberedBlock, Totals
from preshuffle.building.history import History, look_up, read_history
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


def route_index(job: TokenJob, numbered: NumberedBlock | History) -> Iterator[Any]:
    """Sends a block's records, or an ancestor's texts, to the partitions of their hashes."""
    if isinstance(numbered, History):
        routed, sender = read_history(numbered), numbered.sender
    else:
        index, sender = (
            _numbered_index(job, numbered),
            Sender(numbered.number, numbered.totals.blocks),
        )
        rows, sizes = crowds.stand_ins(index, numbered.totals.blocks)
        routed = conform(schemas.ROUTED, index.take(rows) if sizes.any() else index, crowd=sizes)
        yield Progress(job.index_stage, done=len(index))
    if _is_stage(job):
        lacking = (f for f in schemas.ROUTED_WITH_HISTORY if f.name not in routed.column_names)
        nulls = {field.name: pa.nulls(len(routed), field.type) for field in lacking}
        routed = conform(schemas.ROUTED_WITH_HISTORY, routed, **nulls)
    keys = order.ranges(column(routed, "hash_high"), _hash_partitions(job, numbered.totals))
    yield Keyed(routed, keys, sender)


def _is_stage(job: TokenJob) -> bool:
    return isinstance(job, Job) and job.settings.is_stage


def _hash_partitions(job: TokenJob, totals: Totals) -> int:
    earlier = job.history_rows if isinstance(job, Job) else 0
    size = totals.index_bytes + _ADDED_BYTES * totals.records + _HISTORY_BYTES * earlier
    return job.partitions(totals.records, size)


def _numbered_index(job: TokenJob, numbered: NumberedBlock) -> pa.Table:
    index = blocks.read_index(job, numbered.block)
    return conform(
        schemas.NUMBERED,
        index,
        document=numbered.first_document + np.arange(len(index)),
        block=np.full(len(index), numbered.number),
        start=offsets(column(index, "length"))[:-1],
    )


def select_documents(job: TokenJob, partition: int, index: pa.Table) -> Iterator[Any]:
    """Numbers the copies of each text. Yields the number of each crowd's first, by its block."""
    if _is_stage(job):
        theirs = pc.is_valid(index["ancestor"])
        index, history = index.filter(pc.invert(theirs)), index.filter(theirs)
        if not len(index):
            return
        index = with_columns(index, seen=look_up(index, history))
    index, sizes = index.combine_chunks(), column(index, "crowd")
    index = with_columns(index, copy=selection.copy_numbers(index, np.maximum(sizes, 1)))
    if sizes.any():
        firsts = index.select(["block", "document", "copy", *["seen"] * _is_stage(job)])
        for row in firsts.filter(sizes > 0).to_pylist():
            yield row["block"], (row["document"], row["copy"], row.get("seen", 0))
        index = index.filter(sizes == 0)
    yield from _select(job, partition, index)


def select_crowds(
    job: TokenJob, of_block: tuple[int, Iterable[tuple[int, int, int]]], listed: BlockList
) -> Iterator[Any]:
    """Makes a block's crowds partitions of their own, numbered after those of the hashes."""
    block, told = of_block[0], {document: facts for document, *facts in of_block[1]}
    index = _numbered_index(job, listed.blocks[block])
    rows, sizes = crowds.find_crowds(index, listed.totals.blocks)
    index, (crowd, rank) = index.take(rows), expand(sizes)
    firsts, seen = np.array([told[n] for n in column(index, "document")[rank == 0].tolist()]).T
    index = with_columns(index, copy=(firsts[crowd] + rank) * is_kept(index))
    index = with_columns(index, seen=seen[crowd]) if _is_stage(job) else index
    first = _hash_partitions(job, listed.totals) + block
    rows_each = max(1, len(index) * GROUP_BYTES // (index.nbytes + len(index)))
    for number, start in enumerate(range(0, len(index), rows_each)):
        partition = first + number * listed.totals.blocks
        yield from _select(job, partition, index.slice(start, rows_each))


def _select(job: TokenJob, partition: int, index: pa.Table) -> Iterator[Any]:
    special_tokens = len(job.tokenizer.prefix) + len(job.tokenizer.suffix)
    index = selection.select(index, job.selection, special_tokens)
    schema = schemas.SELECTED_WITH_HISTORY if _is_stage(job) else schemas.SELECTED
    yield Keyed(conform(schema, index), np.full(len(index), partition))
    if isinstance(job, Job):
        yield count_selection(index, job.settings)
    yield Progress(job.index_stage, done=len(index))
