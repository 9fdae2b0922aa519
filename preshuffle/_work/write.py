"""The write step: joins a chunk's encoded parts into its Parquet file."""

from collections.abc import Iterable, Iterator

import msgspec

from preshuffle import _storage
from preshuffle._format.hashing import ChecksumWriter, add_hashes, checksum
from preshuffle._format.manifest import OutputFile
from preshuffle._format.parquet import MAGIC, encode_footer
from preshuffle._planning.plan import Plan
from preshuffle._work import progress
from preshuffle._work.assemble import EncodedPart
from preshuffle._work.blocks import damaged_scratch
from preshuffle._work.job import Job


class WrittenChunk(msgspec.Struct, frozen=True, kw_only=True):
    file: OutputFile
    tokens: int
    content_hash: str


def write_chunk(
    job: Job, keyed: tuple[int, Iterable[EncodedPart]], plan: Plan
) -> Iterator[WrittenChunk]:
    """Streams the parts into the staging folder, then deletes them."""
    number, parts = keyed[0], sorted(keyed[1], key=lambda part: part.groups[0].batch)
    # Stands in for the parts when this step is tried again.
    receipt = _storage.join(job.scratch, "written", str(number))
    if not _storage.exists(receipt):
        _storage.write(receipt, msgspec.json.encode(_join(job, number, parts, plan)))
    for part in parts:
        _storage.remove(part.url)
    yield msgspec.json.decode(_storage.read(receipt), type=WrittenChunk)


def _join(job: Job, number: int, parts: list[EncodedPart], plan: Plan) -> WrittenChunk:
    path = plan.layout.chunk(number).path
    with _storage.open_write(_storage.join(job.staging, path)) as file:
        writer = ChecksumWriter(file)
        writer.write(MAGIC)
        for part in parts:
            writer.write(_read_part(part))
            progress.report("write", done=len(part.groups))
        footer = encode_footer(plan.layout, [group for part in parts for group in part.groups])
        writer.write(footer)
    return WrittenChunk(
        file=OutputFile(
            path=path, size=writer.size, checksum=writer.checksum, footer_checksum=checksum(footer)
        ),
        tokens=sum(part.tokens for part in parts),
        content_hash=add_hashes(part.content_hash for part in parts),
    )


def _read_part(part: EncodedPart) -> bytes:
    data = _storage.read(part.url)
    rest = memoryview(data)
    for group in part.groups:
        size = sum(column.size for column in group.columns)
        if checksum(rest[:size]) != group.checksum:
            raise damaged_scratch(part.url)
        rest = rest[size:]
    if rest:
        raise damaged_scratch(part.url)
    return data
