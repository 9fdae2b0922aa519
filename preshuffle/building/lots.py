"""Turns records into tokens and index rows, a few megabytes at a time."""

from collections.abc import Iterable
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from preshuffle.arrays import Ints, Keys, Tokens, offsets
from preshuffle.building.blocks import INDEX_SCHEMA
from preshuffle.building.job import Job
from preshuffle.errors import DataError
from preshuffle.filtering.filters import load_filters
from preshuffle.reading.reader import ShardReader
from preshuffle.reading.records import Records
from preshuffle.reading.shards import Shard
from preshuffle.tokenizing.encoder import load_encoder

# What an index row weighs, so that a flood of empty records also fills a lot.
_ROW_BYTES = 64


def open_shard(job: Job, shard: Shard) -> ShardReader:
    """Opens a shard for the text and for every field that the job looks at."""
    filters = load_filters(job.settings, job.filters_url)
    labels = filter(None, [job.settings.source_field, job.settings.id_field])
    fields = sorted({*filters.fields, *labels})
    return ShardReader(shard, job.settings, fields, filters.whole_records)


class Lot:
    """Records that wait for the tokenizer, column by column."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._texts: list[bytes] = []
        self._columns: dict[str, list[Any]] = {
            name: [] for name in ("file", "line", "source", "id", "dropped", "detail")
        }
        self.size = 0

    def add(self, records: Records, file: str, source: str) -> None:
        """Filters the records of `file`, whose input is named `source`."""
        settings, rejects = self._job.settings, records.rejects
        try:
            reasons, details = load_filters(settings, self._job.filters_url).judge(records)
        except DataError as error:
            raise DataError(f"{file} {error}") from error
        texts = [text.encode() for text in records.texts] + [b""] * len(rejects)
        added: dict[str, list[Any]] = {
            "file": [file] * len(texts),
            "line": records.lines + [reject.line for reject in rejects],
            "source": _labels(records, settings.source_field, source),
            "id": _labels(records, settings.id_field, None),
            "dropped": reasons + [reject.reason for reject in rejects],
            "detail": details + [reject.detail or None for reject in rejects],
        }
        for name, values in added.items():
            self._columns[name] += values
        self._texts += texts
        self.size += sum(map(len, texts)) + _ROW_BYTES * len(texts)

    def encode(self) -> tuple[Tokens, pa.Table]:
        """Returns the kept documents' tokens end to end, and an index row for every record."""
        spec, dropped = self._job.tokenizer, self._columns["dropped"]
        kept = np.flatnonzero([reason is None for reason in dropped])
        ids, counts = self._ids([self._texts[row] for row in kept.tolist()])
        for row in kept[counts == 0].tolist():
            dropped[row] = "no_tokens"
        kept, counts = kept[counts > 0], counts[counts > 0]
        lengths = np.zeros(len(self._texts), np.int64)
        lengths[kept] = len(spec.prefix) + counts + len(spec.suffix)
        high, low = content_hashes(self._texts).T
        index = {"hash_high": high, "hash_low": low, "length": lengths, **self._columns}
        return _wrap(ids, counts, self._job), pa.table(index, schema=INDEX_SCHEMA)

    def _ids(self, texts: list[bytes]) -> tuple[Tokens, Ints]:
        """Returns the ids of the documents end to end, and how many each has."""
        return load_encoder(self._job.tokenizer, self._job.tokenizer_url).encode(texts)


def content_hashes(texts: Iterable[bytes]) -> Keys:
    """Returns a row for each text: the high and the low half of its XXH3-128."""
    digests = b"".join(map(xxhash.xxh3_128_digest, texts))
    return np.frombuffer(digests, ">u8").astype(np.uint64).reshape(-1, 2)


def _labels(records: Records, field: str | None, otherwise: str | None) -> list[str | None]:
    """Returns the field as text for each text, then `otherwise` for each reject."""
    if field not in records.fields:
        return [otherwise] * (len(records.texts) + len(records.rejects))
    labels = [otherwise if value is None else _text(value) for value in records.fields[field]]
    return labels + [otherwise] * len(records.rejects)


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return msgspec.json.encode(value, enc_hook=str).decode().strip('"')


def _wrap(ids: Tokens, counts: Ints, job: Job) -> Tokens:
    """Puts the special tokens around each document, in the dataset's integer type."""
    prefix, suffix = job.tokenizer.prefix, job.tokenizer.suffix
    # Arrow's string join is the fastest way to copy many runs with something between them.
    size = job.token_type.itemsize
    buffers = [None, pa.py_buffer(offsets(counts) * size), pa.py_buffer(ids.astype(job.token_type))]
    documents = pa.Array.from_buffers(pa.large_binary(), len(counts), buffers)
    before, after, nothing = (
        pa.scalar(np.array(tokens, job.token_type).tobytes(), pa.large_binary())
        for tokens in (prefix, suffix, ())
    )
    joined = pc.binary_join_element_wise(before, documents, after, nothing)
    total = len(ids) + len(counts) * len(prefix + suffix)
    return np.frombuffer(joined.buffers()[2], job.token_type, total)
