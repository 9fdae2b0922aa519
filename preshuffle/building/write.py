"""The write step: joins a chunk's encoded parts into its Parquet file, and their spans too."""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec

from preshuffle import storage
from preshuffle.arrays import from_bytes
from preshuffle.building.assemble import EncodedPart, Shape, parts_of
from preshuffle.building.job import DatasetRun
from preshuffle.building.texts import join_text_parts
from preshuffle.formats import provenance
from preshuffle.formats.encoder import MAGIC, encode_footer
from preshuffle.formats.hashing import add_hashes, checksum
from preshuffle.formats.layout import Layout, Split
from preshuffle.formats.manifest import OutputFile
from preshuffle.running.counts import Counts
from preshuffle.running.datasets import stage, staged
from preshuffle.running.run import Progress, read_checked


class WrittenChunk(msgspec.Struct, frozen=True, kw_only=True):
    split: Split
    files: list[OutputFile]
    tokens: int
    content_hash: str


def write_chunk(
    job: DatasetRun, keyed: tuple[int, Iterable[EncodedPart]], plan: Shape
) -> Iterator[Any]:
    """Streams the parts into the staging folder, then deletes them."""
    key, parts = keyed[0], sorted(keyed[1], key=lambda part: part.groups[0].batch)
    # Stands in for the parts when this step is tried again.
    receipt = storage.join(job.scratch, "written", str(key))
    if not storage.exists(receipt):
        written = yield from _join(job, *parts_of(job, plan).locate(key), parts)
        storage.write(receipt, msgspec.json.encode(written))
    for part in parts:
        storage.remove(part.url)
        if part.text:
            storage.remove(part.text.url)
    written = msgspec.json.decode(storage.read(receipt), type=WrittenChunk)
    yield from (written, Counts(tokens_written=written.tokens))


def _join(
    job: DatasetRun, layout: Layout, number: int, parts: list[EncodedPart]
) -> Generator[Progress, None, WrittenChunk]:
    chunk = layout.chunk(number)
    footer = encode_footer(layout, [group for part in parts for group in part.groups])
    with (
        stage(job, chunk.path) as rows,
        stage(job, chunk.spans_path) as spans,
        provenance.table_writer(spans, provenance.SPANS_SCHEMA) as add_spans,
    ):
        rows.write(MAGIC)
        for part, data in zip(parts, _read_ahead(parts), strict=True):
            add_spans(from_bytes(data[: part.spans_size]))
            rows.write(data[part.spans_size :])
            storage.begin_flush(rows.file)
            yield Progress("write", done=len(part.groups))
        rows.write(footer)
    files = [staged(chunk.path, rows, checksum(footer)), staged(chunk.spans_path, spans)]
    if texts := [part.text for part in parts if part.text]:
        files.append(join_text_parts(job.staging, chunk, texts))
    return WrittenChunk(
        split=layout.split,
        files=files,
        tokens=sum(part.tokens for part in parts),
        content_hash=add_hashes(part.content_hash for part in parts),
    )


def _read_ahead(parts: list[EncodedPart]) -> Iterator[memoryview]:
    """Reads each part while the one before is written: there are often fewer chunks than cores."""
    with ThreadPoolExecutor(1) as thread:
        reading = (thread.submit(read_checked, part.url, part.checksum) for part in parts)
        current = next(reading)
        for following in reading:
            yield current.result()
            current = following
        yield current.result()
