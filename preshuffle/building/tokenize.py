"""The tokenize step: reads, splits, filters and tokenizes one task's shards into blocks."""

import uuid
from collections.abc import Iterator

import msgspec
import pyarrow as pa

from preshuffle import storage
from preshuffle.arrays import Tokens
from preshuffle.building import blocks
from preshuffle.building.blocks import Block, Receipt
from preshuffle.building.job import Job, size_in_bytes
from preshuffle.building.lots import Lot, open_shard
from preshuffle.building.pretokenized import index_documents
from preshuffle.filtering.filters import load_filters
from preshuffle.reading.pairs import PairReader, TokenRecords, is_pair_file
from preshuffle.reading.records import Records, Reject
from preshuffle.reading.shards import Shard
from preshuffle.running import progress
from preshuffle.running.tasks import Task

# Text goes to the tokenizer in lots that fit the CPU's cache, yet dwarf the cost of a call.
_LOT_BYTES = 2**20


class Tokenized(msgspec.Struct, frozen=True):
    first_shard: int
    receipt: Receipt


def tokenize_task(job: Job, task: Task, lot: type[Lot] = Lot) -> Iterator[Tokenized]:
    """Stores the task's blocks, unless an earlier run has."""
    url = storage.join(job.store, task.receipt_name)
    receipt = blocks.find_receipt(url, job.store)
    if receipt is None:
        receipt = _tokenize_shards(job, task, lot)
        blocks.write_receipt(url, receipt)
    else:
        progress.report("tokenize", done=task.size)
    yield Tokenized(task.first_shard, receipt)


def tokenize_texts(job: Job, texts: list[str]) -> Iterator[Tokenized]:
    """Stores texts that come from no shard as one block."""
    filters = load_filters(job.settings, job.filters_url)
    full = [text for text in texts if text]
    empty = [Reject(0, "empty_text", "")] * (len(texts) - len(full))
    writer = BlockWriter(job, uuid.uuid4().hex)
    fields = {path: [None] * len(full) for path in filters.fields}
    whole = [{"text": text} for text in full] if filters.whole_records else None
    writer.add(Records(full, [0] * len(full), fields, whole, empty), file="", source="")
    writer.finish_block(0)
    yield Tokenized(0, writer.receipt([]))


def _tokenize_shards(job: Job, task: Task, lot: type[Lot]) -> Receipt:
    writer = BlockWriter(job, task.name, lot)
    block_bytes = size_in_bytes(job.settings.block_size, job.local)
    checksums = []
    number = filled = scanned = reported = 0
    for shard in task.shards:
        paired = is_pair_file(shard.url, job.settings)
        reader = (
            PairReader(shard.url, shard.name, job.settings) if paired else open_shard(job, shard)
        )
        for piece in reader:
            if number % task.stripes == task.stripe:
                records = piece.parse()
                if isinstance(records, TokenRecords):
                    writer.add_tokens(records, shard)
                else:
                    writer.add(records, shard.name, shard.source)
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

    def __init__(self, job: Job, name: str, lot: type[Lot] = Lot) -> None:
        self._job = job
        self._name = name
        self._blocks: list[Block] = []
        self._tokens: list[Tokens] = []
        self._index: list[pa.Table] = []
        self._lot = lot(job)
        self._fields_found: set[str] = set()
        self._records_read = self._split_off = self._repaired = 0

    def add(self, records: Records, file: str, source: str) -> None:
        self._records_read += records.count
        self._split_off += records.added
        self._repaired += records.repaired
        self._fields_found.update(
            path for path, values in records.fields.items() if any(v is not None for v in values)
        )
        self._lot.add(records, file, source)
        if self._lot.size >= _LOT_BYTES:
            self._encode_lot()

    def add_tokens(self, records: TokenRecords, shard: Shard) -> None:
        self._encode_lot()
        tokens, index = index_documents(self._job, records, shard)
        self._records_read += len(index)
        self._tokens.append(tokens)
        self._index.append(index)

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
            fields_found=sorted(self._fields_found),
        )

    def _encode_lot(self) -> None:
        if self._lot.size:
            tokens, index = self._lot.encode()
            self._tokens.append(tokens)
            self._index.append(index)
            self._lot = type(self._lot)(self._job)
