"""The steps of a replay before and after the assembling of rows, which it shares with a build."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from preshuffle import storage
from preshuffle.arrays import Tokens, column, offsets, with_columns
from preshuffle.building.arrange import BY_BLOCK
from preshuffle.building.assemble import send_tokens
from preshuffle.building.finish import conclude, library_versions
from preshuffle.building.write import WrittenChunk
from preshuffle.formats.hashing import add_hashes, file_checksum
from preshuffle.formats.layout import SPLITS, Layout, Split, token_type
from preshuffle.formats.manifest import (
    Accounts,
    DocumentAccounts,
    InputFile,
    Manifest,
    SourceSummary,
    SplitSummary,
    TokenAccounts,
)
from preshuffle.interop.replay.corpus import changed
from preshuffle.interop.replay.launch import Replay, recorded
from preshuffle.interop.replay.order import read_partition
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
    """Cuts a partition into spans, and sends those of written rows to the blocks they start in."""
    partition = read_partition(job, number)
    positions = partition.position + offsets(partition.lengths)[:-1]
    spans = cut_rows(positions, partition.lengths, job.stream.stride, job.settings.row_length)
    # The stream's tail lies in rows that are not whole, and have no uid.
    uids = np.append(partition.uids, job.stream.rows).take(
        spans.row - partition.first_row, mode="clip"
    )
    written = uids < job.stream.rows
    item, offset = spans.item[written], spans.offset[written]
    starts = partition.starts[item] + offset
    blocks = starts // job.block_tokens
    table = pa.table(
        {
            "document": partition.sequences[item],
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


def finish_replay(job: Replay, chunks: Iterable[WrittenChunk], plan: ReplayPlan) -> str:
    """Publishes the dataset, and returns its URL."""
    return conclude(job, lambda: _draw_up(job, list(chunks), plan))


def _draw_up(job: Replay, chunks: Sequence[WrittenChunk], plan: ReplayPlan) -> Manifest:
    layout, stream = plan.layouts["train"], job.stream
    train = SplitSummary(
        layout=layout,
        batches=layout.batches,
        tokens=sum(chunk.tokens for chunk in chunks),
        content_hash=add_hashes(chunk.content_hash for chunk in chunks),
        epoch_first_batches=[0],
    )
    source = SourceSummary(
        documents=stream.used_sequences,
        tokens=stream.used_tokens,
        written=train.tokens,
        asked_share=1.0,
        achieved_share=1.0,
        passes=round(stream.rows * stream.stride / stream.used_tokens, 4),
    )
    files = [*job.maps, *(file for chunk in chunks for file in chunk.files)]
    return Manifest(
        build_id=job.run_id,
        content_hash=train.content_hash,
        splits={"train": train},
        accounts=_balance(job, train.tokens),
        sources={"": source},
        settings=recorded(job.settings),
        tokenizer=None,
        libraries=library_versions(),
        files=sorted(files, key=lambda file: file.path),
        inputs=[
            InputFile(
                name=file.name,
                url=storage.shown(file.url),
                size=file.size,
                version=file.version,
                source=file.source,
                checksum=checksum,
            )
            for file, checksum in zip(job.inputs, plan.checksums, strict=True)
        ],
        passed_over=[],
    )


def _balance(job: Replay, written: int) -> Accounts:
    """`written` is counted in the chunks; every other figure comes from the launcher."""
    stream = job.stream
    unused = stream.sequences - stream.used_sequences
    accounts = Accounts(
        documents=DocumentAccounts(
            records_read=stream.sequences,
            split_off=0,
            kept=stream.used_sequences,
            held_out=0,
            dropped={"not_sampled": unused} if unused else {},
            repaired=0,
        ),
        tokens=TokenAccounts(
            tokens_in=stream.used_tokens,
            repeated=stream.tokens - stream.used_tokens,
            overlap=stream.shared,
            written=written,
            left_over=stream.tokens - (stream.rows * job.settings.row_length - stream.shared),
            cut_off=0,
        ),
    )
    accounts.require_balance()
    return accounts
