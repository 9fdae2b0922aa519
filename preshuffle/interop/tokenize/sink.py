"""Writes the token store's blocks, in input order, as .bin/.idx pairs."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preshuffle import storage
from preshuffle.arrays import Ints, Tokens, column, offsets, run_starts
from preshuffle.building import blocks
from preshuffle.building.blocks import Block
from preshuffle.building.census import PlacedBlock
from preshuffle.building.launch import read_order
from preshuffle.building.tokenize import Tokenized
from preshuffle.formats.megatron import megatron_dtype, write_index
from preshuffle.interop.tokenize.job import PairJob, pair_prefixes, vocabulary_folder
from preshuffle.interop.tokenize.segments import load_vocabulary
from preshuffle.interop.tokenize.sequences import sequence_lengths
from preshuffle.running import progress
from preshuffle.running.handover import Tally, add_up, hand_over, require_documents, staged_url


class Stretch(msgspec.Struct, frozen=True, kw_only=True):
    """Consecutive documents of a block that go to one pair. `file` is the shard of the first."""

    block: Block
    block_number: int
    file: str
    # Both count from the start of the block, and only what was kept.
    first_document: int
    first_token: int
    documents: int
    sequences: int
    tokens: int


class Pair(msgspec.Struct, frozen=True):
    prefix: str
    stretches: list[Stretch]


class Layout(msgspec.Struct, frozen=True):
    pairs: list[Pair]
    tally: Tally


def measure_block(job: PairJob, placed: PlacedBlock) -> Iterator[Stretch | Tally]:
    """Yields a tally of what the block dropped, and the rest as stretches."""
    index = blocks.read_index(job.store, placed.block)
    yield Tally(dropped=Counter(index["dropped"].drop_null().to_pylist()))
    kept = index.filter(pc.is_null(index["dropped"]))
    if not len(kept):
        return
    tokens, sequences = offsets(column(kept, "length")), offsets(sequence_lengths(kept)[1])
    bounds = run_starts(column(kept, "file")).tolist() if job.pairs.per_shard else [0, len(kept)]
    for start, end in itertools.pairwise(bounds):
        yield Stretch(
            block=placed.block,
            block_number=placed.number,
            file=kept["file"][start].as_py(),
            first_document=start,
            first_token=int(tokens[start]),
            documents=end - start,
            sequences=int(sequences[end] - sequences[start]),
            tokens=int(tokens[end] - tokens[start]),
        )


def lay_out_pairs(job: PairJob, reports: Iterable[Tokenized | Stretch | Tally]) -> Layout:
    """Gives each pair its stretches in input order, and settles the accounts."""
    stretches, tallies = [], []
    for report in reports:
        if isinstance(report, Tokenized):
            names = "records_read", "split_off", "repaired"
            tallies.append(Tally(**{name: getattr(report.receipt, name) for name in names}))
        elif isinstance(report, Stretch):
            stretches.append(report)
        else:
            tallies.append(report)
    stretches.sort(key=lambda each: (each.block_number, each.first_document))
    found = sum(each.documents for each in stretches)
    stretches = list(_first_documents(job, stretches, job.pairs.max_docs or found))
    prefixes = pair_prefixes(job.pairs, job.prefix, read_order(job).shards)
    pairs = {prefix: Pair(prefix, []) for prefix in prefixes.values()}
    for stretch in stretches:
        pairs[prefixes[stretch.file]].stretches.append(stretch)
    written = Tally(
        documents=sum(each.documents for each in stretches),
        sequences=sum(each.sequences for each in stretches),
        tokens=sum(each.tokens for each in stretches),
        empty=[_name(pair) for pair in pairs.values() if not pair.stretches],
    )
    written.dropped["past_max_docs"] = found - written.documents
    tally = add_up([*tallies, written])
    require_documents(tally)
    progress.report("cut", found=tally.tokens)
    return Layout(list(pairs.values()), tally)


def write_pair(job: PairJob, pair: Pair) -> Iterator[Tally]:
    """Stages one pair, with one block in memory at a time."""
    dtype, url = megatron_dtype(job.tokenizer.highest_id), _staged(job, pair)
    with storage.open_write(f"{url}.bin") as file:
        for stretch in pair.stretches:
            tokens = blocks.read_tokens(job.store, stretch.block, job.token_type)
            share = tokens[stretch.first_token :][: stretch.tokens]
            file.write(share.astype(dtype, copy=False).data.cast("B"))
            progress.report("cut", done=stretch.tokens)
    with storage.open_write(f"{url}.idx") as file:
        write_index(
            file,
            dtype,
            (_sequences(job, stretch)[0] for stretch in pair.stretches),
            _document_bounds(job, pair),
            sum(stretch.sequences for stretch in pair.stretches),
            sum(stretch.documents for stretch in pair.stretches),
            job.pairs.data_impl,
        )
    yield Tally(size=storage.size(f"{url}.bin") + storage.size(f"{url}.idx"))


def finish_pairs(job: PairJob, written: Iterable[Tally], layout: Layout) -> str:
    """Moves all files into place, the indexes last, and returns the output prefix."""
    moves = []
    if job.pairs.cn_whole_word_segment and storage.exists(job.tokenizer_url):
        for name, data in load_vocabulary(job.tokenizer, job.tokenizer_url).files().items():
            staged, url = staged_url(job.output, job, name), _vocabulary_url(job, name)
            # An earlier attempt may have moved it.
            if not (storage.exists(url) and storage.read(url) == data):
                storage.write(staged, data)
                moves.append((staged, url))
    for suffix in ".bin", ".idx":
        moves += [(_staged(job, pair) + suffix, pair.prefix + suffix) for pair in layout.pairs]
    hand_over(job.output, job, moves, job.pairs.overwrite, add_up([layout.tally, *written]))
    return job.prefix


def _first_documents(job: PairJob, stretches: list[Stretch], count: int) -> Iterator[Stretch]:
    for stretch in stretches:
        if stretch.documents <= count:
            yield stretch
        elif count > 0:
            short = msgspec.structs.replace(stretch, documents=count)
            lengths, _ = _sequences(job, short)
            yield msgspec.structs.replace(short, sequences=len(lengths), tokens=int(lengths.sum()))
        count -= stretch.documents


def _sequences(job: PairJob, stretch: Stretch) -> tuple[Tokens, Ints]:
    kept = _kept_rows(job.store, stretch.block)
    return sequence_lengths(kept.slice(stretch.first_document, stretch.documents))


# The pairs of many small shards share a block.
@functools.lru_cache(maxsize=1)
def _kept_rows(store: str, block: Block) -> pa.Table:
    index = blocks.read_index(store, block)
    return index.filter(pc.is_null(index["dropped"]))


def _document_bounds(job: PairJob, pair: Pair) -> Iterator[Ints]:
    yield np.zeros(1, np.int64)
    before = 0
    for stretch in pair.stretches:
        if stretch.sequences == stretch.documents:
            yield before + 1 + np.arange(stretch.documents)
        else:
            yield before + offsets(_sequences(job, stretch)[1])[1:]
        before += stretch.sequences


def _name(pair: Pair) -> str:
    return pair.prefix.rpartition("/")[2]


def _staged(job: PairJob, pair: Pair) -> str:
    return staged_url(job.output, job, _name(pair))


def _vocabulary_url(job: PairJob, name: str) -> str:
    return storage.join(vocabulary_folder(job.prefix), name)
