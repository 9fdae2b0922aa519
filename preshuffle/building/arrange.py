"""The steps that work on the document index: select, shuffle and pack."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle.arrays import column, offsets, with_columns
from preshuffle.building import blocks
from preshuffle.building.census import Census, PlacedBlock
from preshuffle.building.job import Job
from preshuffle.formats import order, provenance
from preshuffle.formats.manifest import OutputFile
from preshuffle.planning import plan, schedule, selection, shuffling
from preshuffle.planning.plan import Extent, Plan
from preshuffle.planning.schedule import Schedule, Selection, Stream
from preshuffle.running import progress
from preshuffle.running.exchange import Parcel, send
from preshuffle.running.staging import stage, staged

# The exchanges that these steps send to.
BY_HASH, SELECTED, BY_KEY, SORTED, BY_BLOCK = "hash", "selected", "key", "sorted", "block"
# A key of BY_KEY and SORTED is the stream's number times this, plus the partition.
_STREAM_KEYS = 2**32
_TRAVELLING = ["hash_high", "hash_low", "copy", "length", "document", "block", "start"]


@dataclass(frozen=True)
class Fates:
    """What became of one partition's records, and the file that lists them."""

    file: OutputFile
    kept: int
    held_out: int
    tokens: int
    dropped: Counter[str]


@dataclass(frozen=True)
class Packed:
    """The tokens that one partition gives to the training rows, by the number of their source."""

    tokens: dict[int, int]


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
    special_tokens = len(job.tokenizer.prefix) + len(job.tokenizer.suffix)
    index = selection.select(index.combine_chunks(), job.settings, special_tokens)
    yield from send(job, SELECTED, str(partition), index, np.full(len(index), partition))
    yield schedule.count_selection(index, job.settings)
    progress.report("plan", done=len(index))


def make_schedule(job: Job, selections: Iterable[Selection], census: Census) -> Schedule:
    made = schedule.make_schedule(selections, census.records, job.settings)
    progress.report("plan", found=2 * sum(stream.documents for stream in made.streams))
    return made


def shuffle_documents(
    job: Job, partition: int, index: pa.Table, agenda: Schedule
) -> Iterator[Parcel | Fates]:
    """Sends each pass of each document to the partition of its key, and lists every record."""
    # In input order, the list compresses well and is the same bytes on every attempt.
    index = index.take(np.argsort(column(index, "document"))).combine_chunks()
    kept = selection.is_kept(index)
    documents = index.select([*_TRAVELLING, "source", "held_out"]).filter(kept)
    sources = selection.source_numbers(documents, list(agenda.rings)).astype(np.int16)
    travelling = with_columns(documents.select(_TRAVELLING), source=sources)
    unused = kept.copy()
    for number, passes in enumerate(shuffling.passes_by_stream(documents, agenda, job.settings)):
        stream = agenda.streams[number]
        unused[kept] &= passes == 0
        lots = shuffling.keyed_copies(travelling, passes, stream, agenda, job.settings)
        for lot, copies in enumerate(lots):
            ranges = shuffling.partitions(copies, stream, _partitions(job, stream), job.settings)
            sender = f"{partition}-{number}-{lot}"
            yield from send(job, BY_KEY, sender, copies, number * _STREAM_KEYS + ranges)
    yield _list_records(job, partition, selection.drop(index, unused, "not_sampled"))
    progress.report("plan", done=len(index))


def _partitions(job: Job, stream: Stream) -> int:
    return job.partitions(stream.documents + stream.tokens // job.settings.stride)


def _list_records(job: Job, partition: int, index: pa.Table) -> Fates:
    kept, held_out = selection.is_kept(index), column(index, "held_out")
    split = pc.if_else(kept, pc.if_else(held_out, "validation", "train"), None)
    path = provenance.documents_path(partition)
    with (
        stage(job, path) as file,
        provenance.table_writer(file, provenance.DOCUMENTS_SCHEMA) as add,
    ):
        add(with_columns(index, tokens=index["length"], split=split))
    return Fates(
        file=staged(path, file),
        kept=int(kept.sum()),
        held_out=int((kept & held_out).sum()),
        tokens=int(column(index, "length")[kept].sum()),
        dropped=schedule.count_dropped(index),
    )


def sort_documents(
    job: Job, key: int, documents: pa.Table, agenda: Schedule
) -> Iterator[Parcel | Extent]:
    """Sorts and packs one partition of a stream, as if the stream began with it."""
    number, partition = divmod(key, _STREAM_KEYS)
    ordered = shuffling.sort_by_key(documents.combine_chunks())
    suffix = len(job.tokenizer.suffix)
    pieces, size = plan.lay_out(ordered, agenda.streams[number], job.settings, suffix)
    yield from send(job, SORTED, str(key), pieces, np.full(len(pieces), key))
    whole_tokens, tokens = (int(column(table, "length").sum()) for table in (ordered, pieces))
    yield Extent(number, partition, size, whole_tokens, tokens)
    progress.report("plan", done=2 * len(documents))


def plan_rows(job: Job, extents: Iterable[Extent], agenda: Schedule) -> Plan:
    made = plan.make_plan(extents, agenda, job.settings, job.tokenizer.highest_id)
    progress.report("assemble", found=sum(layout.batches for layout in made.layouts.values()))
    progress.report("write", found=sum(layout.batches for layout in made.layouts.values()))
    return made


def pack_sequences(job: Job, key: int, pieces: pa.Table, made: Plan) -> Iterator[Parcel | Packed]:
    """Sends the spans of one partition to the blocks that hold their tokens."""
    number, partition = divmod(key, _STREAM_KEYS)
    placed = made.streams[number]
    spans = plan.place_spans(pieces.combine_chunks(), placed, partition, job.settings)
    yield from send(job, BY_BLOCK, str(key), spans.drop_columns("source"), column(spans, "block"))
    lengths = column(spans, "length")
    if placed.stream.split == "train":
        totals = np.bincount(column(spans, "source"), lengths).astype(np.int64)
        yield Packed(dict(enumerate(totals.tolist())))
    progress.report("cut", found=int(lengths.sum()))
