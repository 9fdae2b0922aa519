"""The steps of an export: prepare it, stage each part, and publish them all."""

import contextlib
import os
import uuid
from collections.abc import Iterable, Iterator

import numpy as np

from preshuffle import storage
from preshuffle.building.rerun import lock_output
from preshuffle.errors import DataError
from preshuffle.formats.layout import Layout, Split
from preshuffle.formats.manifest import find_manifest
from preshuffle.interop.export.job import Export, StagedPart, Target
from preshuffle.interop.export.mds import MdsTarget
from preshuffle.interop.export.megatron import MegatronTarget
from preshuffle.interop.export.settings import ExportSettings
from preshuffle.loading import catalog
from preshuffle.loading.dataset import RETRIES, TIMEOUT
from preshuffle.loading.fetching import Fetcher
from preshuffle.loading.reader import RowReader
from preshuffle.loading.rows import Rows
from preshuffle.running import progress


def prepare_export(dataset: str, settings: ExportSettings, *, local: bool, cores: int) -> Export:
    """Checks the dataset and the output, and divides the rows into parts. Writes nothing."""
    reader, layout = _open(storage.absolute(dataset), settings.split)
    kind = MdsTarget if settings.format == "mds" else MegatronTarget
    target: Target = kind(settings.output, settings.overwrite)
    if layout is not None:
        row_length, dtype = layout.row_length, target.token_type(layout.highest_id)
    else:
        # A bare folder has only its rows to go by.
        first = reader.batch(reader.catalog.places.start // reader.catalog.batch_size)
        row_length = max(1, int(first.lengths.max()))
        dtype = target.token_type(0 if first.tokens.dtype == np.uint16 else 2**31 - 1)
    size = int(settings.part_size * 2**20)
    part_rows = max(1, target.rows_within(size, row_length * dtype.itemsize))
    return Export(
        run_id=uuid.uuid4().hex,
        runs=target.runs,
        local=local,
        workers=min(settings.workers or cores, -(-len(reader.catalog.places) // part_rows)),
        reader=reader,
        target=target,
        dtype=dtype,
        part_rows=part_rows,
    )


@contextlib.contextmanager
def begin_export(job: Export) -> Iterator[None]:
    """Opens the scratch folder for the block, and removes it if the block fails."""
    with lock_output(job.runs):
        if storage.is_local(job.runs):
            # The lock shows that the runs which left these are over.
            for name in os.listdir(job.runs):
                storage.remove_tree(storage.join(job.runs, name))
        try:
            storage.write(_pending(job), b"pending")
            progress.report("assemble", found=_batches_before(job, job.rows))
            yield
        except BaseException:
            with contextlib.suppress(OSError):
                storage.remove_tree(job.scratch)
            raise
    if storage.is_local(job.runs):
        with contextlib.suppress(OSError):
            os.rmdir(job.runs)


def stage_part(job: Export, number: int) -> Iterator[StagedPart]:
    places = job.places(number)
    rows = job.reader.read(places.start, places.stop)
    tokens = np.ascontiguousarray(rows.tokens, job.dtype)
    if not np.can_cast(rows.tokens.dtype, job.dtype) and (wrong := tokens != rows.tokens).any():
        raise DataError(
            f"{job.reader.name} holds the token id {rows.tokens[wrong.argmax()]}, which does not "
            f"fit in {job.dtype.name}; check the dataset"
        )
    yield job.target.stage(job.scratch, number, Rows(tokens, rows.lengths))
    first = number * job.part_rows
    done = _batches_before(job, first + len(places)) - _batches_before(job, first)
    progress.report("assemble", done=done)


def publish_parts(job: Export, parts: Iterable[StagedPart]) -> None:
    """Makes the output and removes the scratch files. A second call does nothing."""
    if storage.exists(_pending(job)):
        by_number = {part.number: part for part in parts}
        rows = sum(part.rows for part in by_number.values())
        if rows != job.rows:
            raise DataError(f"the runner delivered {rows:,} of {job.rows:,} rows; run again")
        job.target.publish(job.scratch, [by_number[number] for number in range(job.parts)])
        storage.remove(_pending(job))
    storage.remove_tree(job.scratch)


def _open(url: str, split: Split) -> tuple[RowReader, Layout | None]:
    fetcher = Fetcher(cache=None, retries=RETRIES, timeout=TIMEOUT)
    manifest = fetcher.attempt(url, lambda: find_manifest(url))
    if manifest is None:
        found, layout = catalog.from_bare_folder(url, split, fetcher), None
    else:
        found, layout = catalog.from_manifest(url, split, manifest), manifest.splits[split].layout
    if not found.places:
        raise DataError(f"the {split} split of {storage.shown(url)} has no rows to export")
    return RowReader(storage.shown(url), found, fetcher), layout


def _pending(job: Export) -> str:
    """Names a file that exists from the launch until the output is whole."""
    return storage.join(job.scratch, "pending")


def _batches_before(job: Export, row: int) -> int:
    return -(-row // job.reader.catalog.batch_size)
