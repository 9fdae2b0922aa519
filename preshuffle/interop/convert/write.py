"""The last steps of `convert`: joins parts into files, and puts those in place."""

import contextlib
import gzip
import os
from collections.abc import Iterable, Iterator
from typing import IO, Any

import msgspec
import zstandard

from preshuffle import storage
from preshuffle.building.launch import read_order
from preshuffle.formats.hashing import checksum
from preshuffle.interop.convert.job import ConvertJob
from preshuffle.interop.convert.parts import Part, line_bytes, read_part
from preshuffle.running.handover import Tally, add_up, hand_over, require_documents, staged_url


class File(msgspec.Struct, frozen=True):
    url: str
    parts: list[Part]


class Layout(msgspec.Struct, frozen=True):
    files: list[File]
    tally: Tally


def lay_out_files(job: ConvertJob, reports: Iterable[Part | Tally]) -> Layout:
    """Gives each file its parts in order, and settles the accounts."""
    reports = list(reports)
    parts = sorted((each for each in reports if isinstance(each, Part)), key=lambda p: p.place)
    urls = (job.target(shard.name) for shard in read_order(job).shards)
    files = {url: File(url, []) for url in urls}
    for part in parts:
        files[job.target(part.shard)].parts.append(part)
    written = Tally(
        documents=sum(part.documents for part in parts),
        empty=[url.removeprefix(f"{job.output}/") for url in files if not files[url].parts],
    )
    tally = add_up([written, *(each for each in reports if isinstance(each, Tally))])
    require_documents(tally)
    return Layout(list(files.values()), tally)


def write_file(job: ConvertJob, file: File) -> Iterator[Tally]:
    """Stages one file, with one part in memory at a time."""
    with storage.open_write(_staged(job, file)) as stored, _compressing(job, stored) as stream:
        for part in file.parts:
            for lines in line_bytes(read_part(part)):
                stream.write(lines)
    yield Tally(size=storage.size(_staged(job, file)))


def finish_files(job: ConvertJob, written: Iterable[Tally], layout: Layout) -> str:
    moves = [(_staged(job, file), file.url) for file in layout.files]
    hand_over(job.hidden, job, moves, job.settings.overwrite, add_up([layout.tally, *written]))
    return job.output


def _compressing(job: ConvertJob, stored: IO[bytes]) -> contextlib.AbstractContextManager[Any]:
    """One frame holds the whole file, because some readers stop without a word after the first."""
    if job.settings.compression == ".zst":
        # With threads, zstd writes the same bytes for any number of them.
        threads = 1 if job.settings.no_merge else min(job.workers, os.cpu_count() or 1)
        compressor = zstandard.ZstdCompressor(threads=threads, write_checksum=True)
        return compressor.stream_writer(stored, closefd=False)
    if job.settings.compression == ".gz":
        return gzip.GzipFile("", "wb", 6, stored, mtime=0)
    return contextlib.nullcontext(stored)


def _staged(job: ConvertJob, file: File) -> str:
    return staged_url(job.hidden, job, checksum(os.fsencode(file.url)))
