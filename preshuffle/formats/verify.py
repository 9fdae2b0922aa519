"""Checks a dataset against its manifest and the format."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from preshuffle import storage
from preshuffle.arrays import column, from_lists
from preshuffle.errors import DataError, DataErrors
from preshuffle.formats.hashing import add_hashes, checksum, file_checksum, rows_hash
from preshuffle.formats.journal import find_journal
from preshuffle.formats.layout import (
    FOLDERS,
    JOURNAL,
    MANIFEST,
    OWN_PATH,
    PUBLISHED_PATHS,
    SCRATCH_FOLDER,
    Chunk,
    Layout,
)
from preshuffle.formats.manifest import Manifest, OutputFile, SplitSummary
from preshuffle.formats.parquet import ParquetFile
from preshuffle.formats.stages import Places, read_run

_MOST_PROBLEMS_SHOWN = 20


def verify(dataset: str | os.PathLike[str], *, parent: Places = ()) -> Manifest:
    """Reads all of a dataset, and of any earlier stages, and returns its manifest.

    Checks sizes, checksums, file names, the schema, row groups, the continuity of uid and
    batch_idx, row lengths, the range of ids, the content hash and the accounts. Raises DataError
    with a line for each damaged file. `parent` names ancestors that have moved.
    """
    root = storage.absolute(os.fspath(dataset))
    find_journal(storage.join(root, SCRATCH_FOLDER, JOURNAL), PUBLISHED_PATHS)
    run, lines = read_run(root, parent), []
    for stage in run:
        folder = "" if stage.root == root else storage.join(storage.shown(stage.root), "")
        problems = _find_problems(stage.root, stage.manifest)
        lines += [f"{folder}{path}: {fault}" for path, fault in problems.items()]
    if len(lines) > _MOST_PROBLEMS_SHOWN:
        lines[_MOST_PROBLEMS_SHOWN:] = [f"and {len(lines) - _MOST_PROBLEMS_SHOWN} more"]
    if lines:
        raise DataErrors(lines)
    return run[-1].manifest


def _find_problems(root: str, manifest: Manifest) -> dict[str, str]:
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        faults = threads.map(lambda file: _check_file(root, file), manifest.files)
        problems = {f.path: fault for f, fault in zip(manifest.files, faults, strict=True) if fault}
        problems |= dict(_check_names(root, manifest))
        for summary in manifest.splits.values():
            problems |= dict(_check_rows(root, summary, problems, threads))
    return problems


def _check_file(root: str, file: OutputFile) -> str | None:
    url = storage.join(root, file.path)
    remedy = "copy it again, or build again with --overwrite"
    try:
        size = storage.size(url)
    except FileNotFoundError:
        return f"is missing; {remedy}"
    if size != file.size:
        return f"has {size:,} bytes, not {file.size:,}; {remedy}"
    if file_checksum(url) != file.checksum:
        return f"does not match its checksum; {remedy}"
    if file.footer_checksum or file.path.partition("/")[0] in FOLDERS.values():
        length = 8 + int.from_bytes(storage.read(url, max(0, size - 8), size)[:4], "little")
        if checksum(storage.read(url, max(0, size - length), size)) != file.footer_checksum:
            return f"does not match its footer_checksum; {remedy}"
    return None


def _check_names(root: str, manifest: Manifest) -> Iterator[tuple[str, str]]:
    listed = {file.path for file in manifest.files}
    for folder in (f for f in OWN_PATH if f in FOLDERS.values() or manifest.has(f)):
        for name in sorted(storage.sizes(storage.join(root, folder))):
            if name.endswith(".parquet") and f"{folder}/{name}" not in listed:
                yield f"{folder}/{name}", "is no file of this dataset, yet a glob would read it"


def _check_rows(
    root: str, summary: SplitSummary, damaged: dict[str, str], threads: ThreadPoolExecutor
) -> Iterator[tuple[str, str]]:
    layout = summary.layout
    chunks = [chunk for chunk in layout.chunks() if chunk.path not in damaged]
    scans = [threads.submit(_scan_chunk, root, layout, chunk) for chunk in chunks]
    found = []
    for chunk, scan in zip(chunks, scans, strict=True):
        try:
            found += scan.result()
        except (DataError, pa.ArrowException, OSError) as error:
            yield chunk.path, str(error).splitlines()[0]
    if len(found) == layout.batches:
        tokens = sum(count for count, _ in found)
        if tokens != summary.tokens:
            yield MANIFEST, f"counts {summary.tokens:,} {layout.split} tokens, not {tokens:,}"
        elif add_hashes(digest for _, digest in found) != summary.content_hash:
            yield MANIFEST, f"its content_hash is not that of the {layout.split} rows"


def _scan_chunk(root: str, layout: Layout, chunk: Chunk) -> list[tuple[int, str]]:
    with storage.open_read(storage.join(root, chunk.path)) as file:
        parquet = ParquetFile(file)
        if not parquet.schema_arrow.equals(layout.schema):
            found = ", ".join(f"{field.name} {field.type}" for field in parquet.schema_arrow)
            raise DataError(f"has the wrong schema ({found})")
        if parquet.num_row_groups != len(chunk.batches):
            raise DataError(
                f"has {parquet.num_row_groups} row groups for {len(chunk.batches)} batches"
            )
        return [
            _scan_batch(layout, batch, parquet.group(group))
            for group, batch in enumerate(chunk.batches)
        ]


def _scan_batch(layout: Layout, batch: int, table: pa.Table) -> tuple[int, str]:
    """Returns the batch's token count and hash."""
    uids = layout.uids(range(batch, batch + 1))
    if not np.array_equal(column(table, "uid"), np.arange(uids.start, uids.stop)):
        raise DataError(f"batch {batch} does not hold uid {uids[0]} to {uids[-1]} in order")
    if np.any(column(table, "batch_idx") != batch):
        raise DataError(f"batch {batch} has a row with another batch_idx")
    tokens, lengths = from_lists(table["token_ids"])
    shortest = layout.row_lengths[0]
    if wrong := np.flatnonzero((lengths < shortest) | (lengths > layout.row_length)).tolist():
        raise DataError(
            f"uid {uids[wrong[0]]} has {lengths[wrong[0]]} tokens, not {layout.row_length}"
        )
    if tokens.min() < 0 or tokens.max() > layout.highest_id:
        raise DataError(f"batch {batch} has a token id outside 0 to {layout.highest_id}")
    return len(tokens), rows_hash(uids.start, tokens, lengths)
