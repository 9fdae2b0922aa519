"""The steps that move tokens: out of blocks, span by span, and into the rows of a part."""

from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa

from preshuffle import _storage
from preshuffle._arrays import (
    Ints,
    Tokens,
    as_lists,
    column,
    from_lists,
    gather,
    offsets,
    run_starts,
    slices_by_weight,
    with_columns,
)
from preshuffle._errors import DataError
from preshuffle._format.hashing import add_hashes, rows_hash
from preshuffle._format.layout import Layout
from preshuffle._format.parquet import RowGroup, encode_batch
from preshuffle._planning.parts import Parts, plan_parts
from preshuffle._planning.plan import Plan
from preshuffle._work import blocks, progress
from preshuffle._work.census import Census
from preshuffle._work.exchange import Parcel, send
from preshuffle._work.job import Job

BY_PART = "part"
# Tokens cut at a time. Epochs can ask a block for many times its size.
_CUT_TOKENS = 2**22


class EncodedPart(msgspec.Struct, frozen=True, kw_only=True):
    """Consecutive batches, as Parquet row groups in a scratch file."""

    url: str
    chunk: int
    groups: list[RowGroup]
    tokens: int
    content_hash: str


def _parts(job: Job, plan: Plan) -> Parts:
    return plan_parts(plan.layout, job.part_tokens, fewest=4 * job.workers)


def cut_spans(
    job: Job, block: int, spans: pa.Table, census: Census, plan: Plan
) -> Iterator[Parcel]:
    """Sends the tokens of a block's spans to the parts that hold their rows."""
    tokens = blocks.read_tokens(job.store, census.blocks[block].block, job.token_type)
    # A full order, so that a retry cuts the same parcels.
    spans = spans.take(np.lexsort([column(spans, "column"), column(spans, "uid")]))
    parts = _parts(job, plan).holding(column(spans, "uid"))
    starts, lengths = column(spans, "start"), column(spans, "length")
    spans = spans.drop_columns(["block", "start", "length"])
    for lot in slices_by_weight(lengths, _CUT_TOKENS):
        cut = gather(tokens, starts[lot], lengths[lot])
        filled = with_columns(spans[lot], tokens=as_lists(cut, lengths[lot]))
        yield from send(job, BY_PART, f"{block}-{lot.start}", filled, parts[lot])
        progress.report("cut", done=len(cut))


def assemble_part(job: Job, part: int, spans: pa.Table, plan: Plan) -> Iterator[EncodedPart]:
    """Puts a part's spans in their rows, and encodes the rows batch by batch."""
    parts = _parts(job, plan)
    url = _storage.join(job.scratch, "encoded", str(part))
    groups, hashes, total = [], [], 0
    with _storage.open_write(url) as file:
        for batch, tokens, lengths in _batches(spans, plan.layout, parts.batches(part)):
            data, group = encode_batch(plan.layout, batch, tokens, lengths)
            file.write(data)
            groups.append(group)
            hashes.append(rows_hash(batch * plan.layout.batch_size, tokens, lengths))
            total += len(tokens)
    progress.report("assemble", done=len(groups))
    yield EncodedPart(
        url=url,
        chunk=part // parts.per_chunk,
        groups=groups,
        tokens=total,
        content_hash=add_hashes(hashes),
    )


def _batches(spans: pa.Table, layout: Layout, batches: range) -> Iterator[tuple[int, Tokens, Ints]]:
    """Yields each batch's number, its tokens end to end, and the length of each row."""
    tokens, lengths = from_lists(spans["tokens"])
    uids, columns = column(spans, "uid"), column(spans, "column")
    order = np.lexsort([columns, uids])
    starts, lengths = offsets(lengths)[order], lengths[order]
    row_starts = run_starts(uids[order])
    row_lengths = _row_lengths(uids[order], columns[order], lengths, row_starts, layout, batches)
    for rank, batch in enumerate(batches):
        first = rank * layout.batch_size
        last = min(first + layout.batch_size, len(row_lengths))
        held = slice(row_starts[first], row_starts[last])
        yield batch, gather(tokens, starts[held], lengths[held]), row_lengths[first:last]


def _row_lengths(
    uids: Ints, columns: Ints, lengths: Ints, row_starts: Ints, layout: Layout, batches: range
) -> Ints:
    """Measures the rows, and makes sure that sorted spans fill each one exactly once."""
    ends = offsets(lengths)
    row_lengths = np.diff(ends[row_starts])
    wanted = layout.uids(batches)
    expected_columns = ends[:-1] - np.repeat(ends[row_starts[:-1]], np.diff(row_starts))
    if not (
        np.array_equal(uids[row_starts[:-1]], np.arange(wanted.start, wanted.stop))
        and np.array_equal(columns, expected_columns)
        and (layout.short_rows or np.all(row_lengths == layout.row_length))
    ):
        raise DataError(
            f"tokens for batches {batches[0]} to {batches[-1]} were lost or doubled between "
            "steps; run again, and report this with the runner's name if it recurs"
        )
    return row_lengths
