"""The tokenize step: reads, splits, filters and tokenizes one task's shards into blocks."""

import uuid
from collections.abc import Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from preshuffle import _storage
from preshuffle._arrays import Ints, Tokens, gather, offsets
from preshuffle._filtering.filters import drop_reasons
from preshuffle._reading.reader import ShardReader
from preshuffle._reading.records import Records, Reject
from preshuffle._tokenizing.encoder import load_encoder
from preshuffle._work import blocks, progress
from preshuffle._work.blocks import Block, Receipt
from preshuffle._work.job import Job, size_in_bytes
from preshuffle._work.tasks import Task

# Text goes to the tokenizer in lots that fit the CPU's cache, yet dwarf the cost of a call.
_LOT_BYTES = 2**20
NO_SHARD = -1


class Tokenized(msgspec.Struct, frozen=True):
    first_shard: int
    receipt: Receipt


def tokenize_task(job: Job, task: Task) -> Iterator[Tokenized]:
    """Stores the task's blocks, unless an earlier run has."""
    url = _storage.join(job.store, task.receipt_name)
    receipt = blocks.find_receipt(url, job.store)
    if receipt is None:
        receipt = _tokenize_shards(job, task)
        blocks.write_receipt(url, receipt)
    else:
        progress.report("tokenize", done=task.size)
    yield Tokenized(task.first_shard, receipt)


def tokenize_texts(job: Job, texts: list[str]) -> Iterator[Tokenized]:
    """Stores texts that come from no shard as one block."""
    full = [text for text in texts if text]
    empty = [Reject(0, "empty_text", "")] * (len(texts) - len(full))
    writer = BlockWriter(job, uuid.uuid4().hex)
    writer.add(NO_SHARD, Records(texts=full, lines=[0] * len(full), rejects=empty))
    writer.finish_block(0)
    yield Tokenized(0, writer.receipt([]))


def _tokenize_shards(job: Job, task: Task) -> Receipt:
    writer = BlockWriter(job, task.name)
    block_bytes = size_in_bytes(job.settings.block_size, job.local)
    checksums = []
    number = filled = scanned = reported = 0
    for position, shard in enumerate(task.shards):
        reader = ShardReader(shard, job.settings)
        for piece in reader:
            if number % task.stripes == task.stripe:
                writer.add(position, piece.parse())
            filled += piece.size
            if filled >= block_bytes:
                writer.finish_block(number)
                number, filled = number + 1, 0
            if (done := (scanned + reader.bytes_read) // task.stripes) - reported >= 2**18:
                progress.report("tokenize", done=done - reported)
                reported = done
        scanned += shard.size
        checksums.append(reader.checksum)
    writer.finish_block(number)
    progress.report("tokenize", done=task.size - reported)
    return writer.receipt(checksums)


class BlockWriter:
    """Turns records into blocks, and keeps the accounts for their receipt."""

    def __init__(self, job: Job, name: str) -> None:
        self._job = job
        self._name = name
        self._blocks: list[Block] = []
        self._tokens: list[Tokens] = []
        self._index: list[pa.Table] = []
        self._lot = _Lot()
        self._records_read = self._split_off = self._repaired = 0

    def add(self, shard: int, records: Records) -> None:
        self._records_read += len(records.texts) - records.added + len(records.rejects)
        self._split_off += records.added
        self._repaired += records.repaired
        self._lot.add(shard, records, drop_reasons(records, self._job.settings))
        if self._lot.size >= _LOT_BYTES:
            self._encode_lot()

    def finish_block(self, number: int) -> None:
        self._encode_lot()
        if self._index:
            index = pa.concat_tables(self._index).combine_chunks()
            name = f"{self._name}-{number}"
            self._blocks.append(
                blocks.write_block(self._job.store, name, number, self._tokens, index)
            )
            self._tokens, self._index = [], []

    def receipt(self, shard_checksums: list[str]) -> Receipt:
        return Receipt(
            blocks=self._blocks,
            shard_checksums=shard_checksums,
            records_read=self._records_read,
            split_off=self._split_off,
            repaired=self._repaired,
        )

    def _encode_lot(self) -> None:
        lot, self._lot = self._lot, _Lot()
        if not lot.texts:
            return
        spec = self._job.tokenizer
        kept = np.flatnonzero([reason is None for reason in lot.dropped])
        encoder = load_encoder(spec, self._job.tokenizer_url)
        ids, counts = encoder.encode([lot.texts[row] for row in kept.tolist()])
        for row in kept[counts == 0].tolist():
            lot.dropped[row] = "no_tokens"
        kept, counts = kept[counts > 0], counts[counts > 0]
        lengths = np.zeros(len(lot.texts), np.int64)
        lengths[kept] = len(spec.prefix) + counts + len(spec.suffix)
        self._tokens.append(_wrap(ids, counts, spec.prefix, spec.suffix, self._job))
        hashes = content_hashes(lot.texts)
        columns = [hashes[:, 0], hashes[:, 1], lengths, lot.shards, lot.lines, lot.dropped]
        self._index.append(pa.table(columns, schema=blocks.INDEX_SCHEMA))


class _Lot:
    """Records waiting for the tokenizer, column by column."""

    def __init__(self) -> None:
        self.texts: list[bytes] = []
        self.shards: list[int] = []
        self.lines: list[int] = []
        self.dropped: list[str | None] = []
        self.size = 0

    def add(self, shard: int, records: Records, reasons: list[str | None]) -> None:
        texts = [text.encode() for text in records.texts] + [b""] * len(records.rejects)
        self.texts += texts
        self.shards += [shard] * len(texts)
        self.lines += records.lines + [reject.line for reject in records.rejects]
        self.dropped += reasons + [reject.reason for reject in records.rejects]
        self.size += sum(map(len, texts)) + 64 * len(texts)


def content_hashes(texts: Iterable[bytes]) -> np.ndarray[tuple[int, int], np.dtype[np.uint64]]:
    """Returns the high and low half of each text's XXH3-128."""
    digests = b"".join(map(xxhash.xxh3_128_digest, texts))
    return np.frombuffer(digests, ">u8").astype(np.uint64).reshape(-1, 2)


def _wrap(
    ids: Tokens, counts: Ints, prefix: tuple[int, ...], suffix: tuple[int, ...], job: Job
) -> Tokens:
    """Puts `prefix` before and `suffix` after each document, in the dataset's integer type."""
    source = np.empty(len(ids) + len(prefix) + len(suffix), job.token_type)
    source[: len(ids)] = ids
    source[len(ids) :] = prefix + suffix
    starts = np.broadcast_arrays(len(ids), offsets(counts)[:-1], len(ids) + len(prefix))
    lengths = np.broadcast_arrays(len(prefix), counts, len(suffix))
    return gather(source, np.stack(starts, axis=1).ravel(), np.stack(lengths, axis=1).ravel())
