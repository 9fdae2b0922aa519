"""The plan of a dataset: where each partition lies in the stream, and which rows are written."""

import itertools
from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow as pa

from preshuffle._arrays import column
from preshuffle._errors import DataError
from preshuffle._format.layout import Layout
from preshuffle._planning import packing
from preshuffle._planning.order import permute
from preshuffle._planning.settings import RowSettings


class Extent(msgspec.Struct, frozen=True):
    """The size of one partition of the stream."""

    partition: int
    tokens: int


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    layout: Layout
    tokens: int
    first_tokens: dict[int, int]


def make_plan(extents: Iterable[Extent], settings: RowSettings, highest_id: int) -> Plan:
    ordered = sorted(extents, key=lambda extent: extent.partition)
    *starts, tokens = itertools.accumulate((extent.tokens for extent in ordered), initial=0)
    rows = packing.whole_rows(tokens, settings.seq_length, settings.row_length)
    if rows < settings.batch_size:
        needed = (settings.batch_size - 1) * settings.seq_length + settings.row_length
        raise DataError(
            f"the input has {tokens:,} tokens and one batch needs {needed:,}; "
            "add input, or lower --batch-size or --seq-length"
        )
    layout = Layout(
        split="train",
        rows=rows - rows % settings.batch_size,
        row_length=settings.row_length,
        batch_size=settings.batch_size,
        batches_per_chunk=settings.batches_per_chunk,
        highest_id=highest_id,
    )
    first_tokens = {extent.partition: start for extent, start in zip(ordered, starts, strict=True)}
    return Plan(layout=layout, tokens=tokens, first_tokens=first_tokens)


def place_spans(documents: pa.Table, partition: int, plan: Plan, settings: RowSettings) -> pa.Table:
    """Cuts a sorted partition into spans and gives each the `uid` of its row in training order.

    Spans of the stream's tail, past the last whole batch, are left out.
    """
    spans = packing.concatenate(
        column(documents, "length"),
        plan.first_tokens[partition],
        settings.seq_length,
        settings.row_length,
    )
    written = spans.row < plan.layout.rows
    item, offset, length, uid, at = (values[written] for values in spans)
    if settings.shuffles_rows:
        uid = permute(uid, plan.layout.rows, settings.seed, 0)
    return pa.table(
        {
            "uid": uid,
            "column": at.astype(np.int32),
            "length": length.astype(np.int32),
            "block": column(documents, "block")[item],
            "start": column(documents, "start")[item] + offset,
        }
    )
