"""The steps of an export: prepare it, encode each part, and publish them all.

For mds a part is one file. For megatron it is a small pair, each row one sequence and one document.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from preshuffle import storage
from preshuffle.errors import DataError
from preshuffle.formats.megatron import megatron_dtype, write_index
from preshuffle.interop.export import mds
from preshuffle.interop.export.settings import ExportSettings
from preshuffle.interop.files import Result, publish_files
from preshuffle.interop.merge import check_pair, concatenate
from preshuffle.interop.settings import pair_output
from preshuffle.loading.dataset import Dataset
from preshuffle.loading.reader import RowReader
from preshuffle.loading.rows import Rows
from preshuffle.running.counts import Counts
from preshuffle.running.output import Output, refuse_existing
from preshuffle.running.run import Progress, Run, begin


@dataclass(frozen=True, kw_only=True)
class Export(Run):
    """A prepared export. A part is `part_rows` consecutive rows."""

    settings: ExportSettings
    reader: RowReader
    dtype: np.dtype[Any]
    part_rows: int

    @property
    def rows(self) -> int:
        return len(self.reader.catalog.places)

    @property
    def parts(self) -> int:
        return -(-self.rows // self.part_rows)


@dataclass(frozen=True)
class EncodedRows:
    """One part, with its `entry` in the index if it is an .mds file."""

    number: int
    rows: int
    entry: dict[str, Any]


def export_output(settings: ExportSettings) -> Output:
    if settings.format == "mds":
        return mds.mds_output(settings.output)
    return pair_output(settings.output, "--output")


def launch_export(url: str, settings: ExportSettings, run: Run) -> Export:
    """Checks the dataset and the output, and divides the rows into parts."""
    dataset, as_mds, output = Dataset(url, settings.split), settings.format == "mds", run.output
    if not dataset.num_rows:
        raise DataError(f"the {settings.split} split of {storage.shown(url)} has no rows to export")
    if as_mds:
        names = filter(re.compile(output.paths).fullmatch, storage.entries(output.folder))
        refuse_existing((storage.join(output.folder, name) for name in names), settings.overwrite)
    else:
        refuse_existing([f"{output.url}.bin", f"{output.url}.idx"], settings.overwrite)
    if dataset.manifest:
        layout = dataset.manifest.splits[settings.split].layout
        row_length, highest_id = layout.row_length, layout.highest_id
    else:
        # A bare folder has only its rows to go by.
        first = dataset.batch(dataset.first_batch)
        row_length, highest_id = max(1, first.shape[1]), (first.dtype != np.uint16) * (2**31 - 1)
    dtype = np.dtype("<i4") if as_mds else megatron_dtype(highest_id)
    size, row_bytes = run.size_in_bytes(settings.part_size), row_length * dtype.itemsize
    part_rows = max(1, mds.rows_within(size, row_bytes) if as_mds else size // row_bytes)
    begin(run)
    workers = min(settings.workers or run.workers, -(-dataset.num_rows // part_rows))
    fields = {"reader": dataset._reader, "dtype": dtype, "part_rows": part_rows}
    return run.extended(Export, settings=settings, workers=workers, **fields)


def list_parts(job: Export, _: bytes) -> Iterator[Any]:
    yield Progress("assemble", found=_batches_before(job, job.rows))
    yield from range(job.parts)


def encode_part(job: Export, number: int) -> Iterator[Any]:
    first = number * job.part_rows
    places = job.reader.catalog.places[first:][: job.part_rows]
    rows = job.reader.read(places.start, places.stop)
    tokens = np.ascontiguousarray(rows.tokens, job.dtype)
    if not np.can_cast(rows.tokens.dtype, job.dtype) and (wrong := tokens != rows.tokens).any():
        raise DataError(
            f"{job.reader.name} holds the token id {rows.tokens[wrong.argmax()]}, which does not "
            f"fit in {job.dtype.name}; check the dataset"
        )
    if job.settings.format == "mds":
        yield EncodedRows(
            number, len(rows), mds.stage_file(job, number, Rows(tokens, rows.lengths))
        )
    else:
        prefix, count = storage.join(job.scratch, str(number)), len(rows)
        storage.write(f"{prefix}.bin", tokens.data)
        with storage.open_write(f"{prefix}.idx") as file:
            write_index(file, job.dtype, [rows.lengths], [np.arange(count + 1)], count, count)
        yield EncodedRows(number, count, {})
    done = _batches_before(job, first + len(places)) - _batches_before(job, first)
    yield Progress("assemble", done=done)


def finish_export(job: Export, encoded: Iterable[EncodedRows]) -> Iterator[Any]:
    def stage() -> tuple[list[str], list[str]]:
        parts = {part.number: part for part in encoded}
        if (rows := sum(part.rows for part in parts.values())) != job.rows:
            raise DataError(f"the runner delivered {rows:,} of {job.rows:,} rows; run again")
        if job.settings.format == "mds":
            return mds.stage_index(job, [parts[number].entry for number in range(job.parts)])
        name = job.output.path_of(job.output.url)
        pairs = [check_pair(storage.join(job.scratch, str(number))) for number in range(job.parts)]
        concatenate(pairs, storage.join(job.staging, name))
        return [f"{name}.bin", f"{name}.idx"], []

    yield from publish_files(job, stage, Result(Counts()), job.settings.overwrite)


def _batches_before(job: Export, row: int) -> int:
    return -(-row // job.reader.catalog.batch_size)
