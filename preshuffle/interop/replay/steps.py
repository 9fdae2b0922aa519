"""The steps of a replay that come before the assembling of rows, which it shares with a build."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from preshuffle import storage
from preshuffle.arrays import Tokens, column, offsets, with_columns
from preshuffle.building.arrange import BY_BLOCK
from preshuffle.building.assemble import send_tokens
from preshuffle.formats.hashing import file_checksum
from preshuffle.formats.layout import SPLITS, Layout, Split, token_type
from preshuffle.interop.replay.corpus import changed
from preshuffle.interop.replay.job import Replay
from preshuffle.interop.replay.stretches import read_stretch
from preshuffle.messages import error_at
from preshuffle.planning.packing import cut_rows
from preshuffle.reading.shards import Shard
from preshuffle.running import progress
from preshuffle.running.exchange import Parcel, send

_HIGHEST_ID = 2**31 - 1
_SCANNED_BYTES = 2**22


@dataclass(frozen=True)
class Scan:
    number: int
    checksum: str
    highest_id: int


@dataclass(frozen=True)
class ReplayPlan:
    layouts: dict[Split, Layout]
    # Of the replay's inputs, in their order.
    checksums: list[str]


def scan_input(job: Replay, number: int) -> Iterator[Scan]:
    """Takes an input's checksum, and checks the ids of the tokens that end in it."""
    file, corpus = job.inputs[number], job.corpus
    if number >= len(corpus.slices):
        yield Scan(number, file_checksum(file.url), 0)
        return
    width = corpus.dtype.itemsize
    token, begun = divmod(sum(each.size for each in corpus.slices[:number]), width)
    rest = corpus.read(token, token + 1).tobytes()[:begun] if begun else b""
    state, size, highest = xxhash.xxh3_128(), 0, 0
    with storage.open_read(file.url) as stream:
        while data := stream.read(_SCANNED_BYTES):
            state.update(data)
            size += len(data)
            data = rest + data
            tokens = np.frombuffer(data, corpus.dtype, len(data) // width)
            highest = max(highest, _highest_id(tokens, token, file))
            token, rest = token + len(tokens), data[tokens.nbytes :]
    if size != file.size:
        raise changed(file)
    yield Scan(number, state.hexdigest(), highest)


def _highest_id(tokens: Tokens, first: int, file: Shard) -> int:
    highest = int(tokens.max(initial=0))
    if highest > _HIGHEST_ID or tokens.min(initial=0) < 0:
        at = int(np.argmax(tokens) if highest > _HIGHEST_ID else np.argmin(tokens))
        problem = f"token {first + at:,} of the corpus is {tokens[at]:,}"
        raise error_at(file.name, None, f"{problem}; an id lies between 0 and {_HIGHEST_ID:,}")
    return highest


def plan_replay(job: Replay, scans: Iterable[Scan]) -> ReplayPlan:
    """The ids that occur choose the dataset's integer type, so that the .bin's does not matter."""
    ordered = sorted(scans, key=lambda scan: scan.number)
    layout = Layout(
        split="train",
        rows=job.stream.rows,
        row_length=job.settings.row_length,
        batch_size=job.settings.batch_size,
        batches_per_chunk=job.settings.batches_per_chunk,
        highest_id=max(scan.highest_id for scan in ordered),
    )
    progress.report("cut", found=layout.rows * layout.row_length)
    progress.report("assemble", found=layout.batches)
    progress.report("write", found=layout.batches)
    return ReplayPlan({"train": layout}, [scan.checksum for scan in ordered])


def place_spans(job: Replay, number: int) -> Iterator[Parcel]:
    """Cuts a stretch into spans, and sends those of written rows to the blocks they start in."""
    stretch = read_stretch(job, number)
    positions = stretch.position + offsets(stretch.lengths)[:-1]
    spans = cut_rows(positions, stretch.lengths, job.stream.stride, job.settings.row_length)
    # The stream's tail lies in rows that are not whole, and have no uid.
    uids = np.append(stretch.uids, job.stream.rows).take(spans.row - stretch.first_row, mode="clip")
    written = uids < job.stream.rows
    item, offset = spans.item[written], spans.offset[written]
    starts = stretch.starts[item] + offset
    blocks = starts // job.block_tokens
    table = pa.table(
        {
            "document": stretch.sequences[item],
            "block": blocks,
            "start": starts,
            "offset": offset,
            "length": spans.length[written].astype(np.int32),
            "split": np.full(len(item), SPLITS.index("train"), np.int8),
            # GPT-NeoX shuffles all epochs together, so the stream has no second one.
            "epoch": np.zeros(len(item), np.int32),
            "uid": uids[written],
            "position": spans.column[written].astype(np.int32),
        }
    )
    yield from send(job, BY_BLOCK, str(number), table, blocks)
    progress.report("plan", done=1)


def cut_in_place(job: Replay, block: int, spans: pa.Table, plan: ReplayPlan) -> Iterator[Parcel]:
    """Reads as much of the .bin as the spans cover: at most the block and one row more."""
    starts = column(spans, "start")
    first, end = int(starts.min()), int((starts + column(spans, "length")).max())
    wanted = token_type(plan.layouts["train"].highest_id)
    tokens = job.corpus.read(first, end).astype(wanted, copy=False)
    return send_tokens(job, block, tokens, with_columns(spans, start=starts - first), plan)
