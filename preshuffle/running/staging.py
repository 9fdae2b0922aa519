"""Writes a dataset's files where they wait to be published."""

import contextlib
from collections.abc import Iterator

from preshuffle import storage
from preshuffle.building.job import DatasetRun
from preshuffle.formats.hashing import ChecksumWriter
from preshuffle.formats.manifest import OutputFile


@contextlib.contextmanager
def stage(job: DatasetRun, path: str) -> Iterator[ChecksumWriter]:
    with storage.open_write(storage.join(job.staging, path)) as file:
        yield ChecksumWriter(file)


def staged(path: str, writer: ChecksumWriter, footer_checksum: str | None = None) -> OutputFile:
    return OutputFile(
        path=path, size=writer.size, checksum=writer.checksum, footer_checksum=footer_checksum
    )


def stage_bytes(job: DatasetRun, path: str, data: bytes) -> OutputFile:
    with stage(job, path) as writer:
        writer.write(data)
    return staged(path, writer)
