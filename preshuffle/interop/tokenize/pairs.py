"""Writes the token store's blocks, in input order, as .bin/.idx pairs."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from preshuffle import storage
from preshuffle.arrays import Ints, Tokens, column, offsets, run_starts
from preshuffle.building import blocks
from preshuffle.building.blocks import Block, NumberedBlock
from preshuffle.formats.documents import is_kept
from preshuffle.formats.megatron import megatron_dtype, write_index
from preshuffle.interop.files import FileList, PlannedFile, list_files, publish_files, result_of
from preshuffle.interop.tokenize.launch import TokenizeJob
from preshuffle.interop.tokenize.segments import load_vocabulary
from preshuffle.interop.tokenize.sequences import sequence_lengths
from preshuffle.running.counts import Counts, add_up, only
from preshuffle.running.run import Progress
from preshuffle.running.tasks import read_tasks


class BlockSlice(msgspec.Struct, frozen=True, kw_only=True):
    """Consecutive documents of a block that go to one pair. `path` is its prefix."""

    block: Block
    block_number: int
    path: str
    # Both count from the start of the block, and only what was kept.
    first_document: int
    first_token: int
    documents: int
    sequences: int
    tokens: int


def slice_block(job: TokenizeJob, numbered: NumberedBlock) -> Iterator[BlockSlice]:
    if not len(kept := _kept_rows(job, numbered.block)):
        return
    tokens, sequences = offsets(column(kept, "length")), offsets(sequence_lengths(kept)[1])
    starts = run_starts(column(kept, "file"))[:-1].tolist() if job.settings.per_shard else [0]
    firsts: dict[str, int] = {}
    for start in starts:
        firsts.setdefault(_pair_of(job, kept["file"][start].as_py()), start)
    for path, (start, end) in zip(
        firsts, itertools.pairwise([*firsts.values(), len(kept)]), strict=True
    ):
        yield BlockSlice(
            block=numbered.block,
            block_number=numbered.number,
            path=path,
            first_document=start,
            first_token=int(tokens[start]),
            documents=end - start,
            sequences=int(sequences[end] - sequences[start]),
            tokens=int(tokens[end] - tokens[start]),
        )


def plan_pairs(job: TokenizeJob, reports: Iterable[Any]) -> Iterator[Any]:
    reports = list(reports)
    slices = sorted(only(BlockSlice, reports), key=lambda s: (s.block_number, s.first_document))
    found = sum(each.documents for each in slices)
    slices = list(_first_documents(job, slices, job.settings.max_docs or found))
    kept = sum(each.documents for each in slices)
    written = Counts(
        kept=kept,
        dropped={"past_max_docs": found - kept},
        sequences_written=sum(each.sequences for each in slices),
        tokens_written=sum(each.tokens for each in slices),
    )
    yield from (written, Progress("cut", found=written.tokens_written))
    pieces = ((each.path, each) for each in slices)
    yield list_files(_pair_paths(job).values(), pieces, add_up([*reports, written]))


@functools.lru_cache(maxsize=1)
def _pair_paths(job: TokenizeJob) -> dict[str, str]:
    return job.pair_paths(read_tasks(job).shards)


def _pair_of(job: TokenizeJob, file: str) -> str:
    """A member of an archive, such as a.tar/1.txt, goes to the archive's pair."""
    paths = _pair_paths(job)
    while file and file not in paths:
        file = file.rpartition("/")[0]
    return paths[file]


def write_pair(job: TokenizeJob, pair: PlannedFile) -> Iterator[Any]:
    """Stages one pair, with one block in memory at a time."""
    dtype, url = megatron_dtype(job.tokenizer.highest_id), storage.join(job.staging, pair.path)
    with storage.open_write(f"{url}.bin") as file:
        for each in pair.pieces:
            share = blocks.read_tokens(job, each.block)[each.first_token :][: each.tokens]
            file.write(share.astype(dtype, copy=False).data.cast("B"))
            yield Progress("cut", done=each.tokens)
    with storage.open_write(f"{url}.idx") as file:
        write_index(
            file,
            dtype,
            (_sequences(job, each)[0] for each in pair.pieces),
            _document_bounds(job, pair.pieces),
            sum(each.sequences for each in pair.pieces),
            sum(each.documents for each in pair.pieces),
            job.settings.data_impl,
        )
    yield Counts(bytes_written=storage.size(f"{url}.bin") + storage.size(f"{url}.idx"))


def finish_pairs(job: TokenizeJob, written: Iterable[Counts], listed: FileList) -> Iterator[Any]:
    def stage() -> tuple[list[str], list[str]]:
        for path in job.vocabulary_paths:
            files = load_vocabulary(job.tokenizer, job.tokenizer_url).files()
            storage.write(storage.join(job.staging, path), files[path.rpartition("/")[2]])
        pairs = [pair.path + suffix for pair in listed.files for suffix in (".bin", ".idx")]
        return [*job.vocabulary_paths, *pairs], []

    yield from publish_files(job, stage, result_of(listed, written), job.settings.overwrite)


def _first_documents(
    job: TokenizeJob, slices: list[BlockSlice], count: int
) -> Iterator[BlockSlice]:
    for some in slices:
        if some.documents <= count:
            yield some
        elif count > 0:
            short = msgspec.structs.replace(some, documents=count)
            lengths, _ = _sequences(job, short)
            yield msgspec.structs.replace(short, sequences=len(lengths), tokens=int(lengths.sum()))
        count -= some.documents


def _sequences(job: TokenizeJob, some: BlockSlice) -> tuple[Tokens, Ints]:
    kept = _kept_rows(job, some.block)
    return sequence_lengths(kept.slice(some.first_document, some.documents))


# The pairs of many small shards share a block.
@functools.lru_cache(maxsize=1)
def _kept_rows(job: TokenizeJob, block: Block) -> pa.Table:
    index = blocks.read_index(job, block)
    return index.filter(is_kept(index))


def _document_bounds(job: TokenizeJob, slices: list[BlockSlice]) -> Iterator[Ints]:
    yield np.zeros(1, np.int64)
    before = 0
    for some in slices:
        if some.sequences == some.documents:
            yield before + 1 + np.arange(some.documents)
        else:
            yield before + offsets(_sequences(job, some)[1])[1:]
        before += some.sequences
