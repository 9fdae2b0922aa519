"""Runs a function over all batches of a finished dataset, on several cores."""

import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from preshuffle.arrays import Tokens, offsets
from preshuffle.formats.layout import Chunk, Layout
from preshuffle.formats.manifest import Manifest, OutputFile
from preshuffle.formats.provenance import read_spans
from preshuffle.inspecting.opening import Section
from preshuffle.loading.reader import RowReader
from preshuffle.loading.rows import Rows
from preshuffle.running.pool import new_executor, stop_executor
from preshuffle.running.run import Run

T = TypeVar("T")
_MOST_RANGE_TOKENS = 2**24
_TOKENS_WORTH_A_PROCESS = 2**23


@dataclass(frozen=True)
class BatchRange:
    """Consecutive batches of one chunk of a section, with the folder and the file of its spans."""

    section: int
    layout: Layout
    chunk: Chunk
    batches: range
    reader: RowReader
    spans_file: tuple[str, OutputFile] | None
    # The documents below this number may go on in another row, which then shares `overlap` tokens.
    cut_documents: int
    overlap: int

    def read(self) -> Iterator[tuple[int, Sequence[Tokens]]]:
        for batch in self.batches:
            rows = self.reader.batch(batch)
            yield batch, np.split(rows.tokens, offsets(rows.lengths)[1:-1])

    def rows(self, first_uid: int, stop: int) -> Rows:
        shift = self.reader.catalog.uid_shift
        return self.reader.read(first_uid - shift, stop - shift)

    def spans(self) -> pa.Table | None:
        return read_spans(*self.spans_file, self.batches) if self.spans_file else None


def choose_workers(sections: Sequence[Section], asked: int | None, run: Run) -> int:
    tokens = sum(len(each.uids) * each.layout.row_length for each in sections)
    return run.workers_for(asked, 1 + tokens // _TOKENS_WORTH_A_PROCESS)


def batch_ranges(
    sections: Sequence[Section], workers: int, before: int | None = None
) -> list[BatchRange]:
    """Cuts the batches below `before` into ranges, a few at least for each worker."""
    found = []
    for number, section in enumerate(sections):
        layout, stage, reader = section.layout, section.stage, section.reader
        files = {file.path: (stage.root, file) for file in stage.manifest.files} if stage else {}
        cuts = _cut_documents(stage.manifest) if stage else 0
        overlap = layout.row_length - stage.manifest.stride if stage else 0
        stop = section.batches.stop if before is None else min(before, section.batches.stop)
        by_size = _MOST_RANGE_TOKENS // (layout.batch_size * layout.row_length)
        size = max(1, min(by_size, (stop - section.batches.start) // (4 * workers)))
        for chunk in section.chunks:
            held, spans = (
                range(chunk.batches.start, min(chunk.batches.stop, stop)),
                files.get(chunk.spans_path),
            )
            found += [
                BatchRange(number, layout, chunk, held[first:][:size], reader, spans, cuts, overlap)
                for first in range(0, len(held), size)
            ]
    return found


def _cut_documents(manifest: Manifest) -> int:
    """What an edit puts into one row is never the rest of what it puts into another."""
    if not manifest.cuts_documents:
        return 0
    return manifest.edit.first_added if manifest.edit else sys.maxsize


def sweep(
    function: Callable[..., T], items: Sequence[BatchRange], workers: int, *arguments: Any
) -> Iterator[T]:
    """Yields `function(item, *arguments)` in order, and runs only a little ahead of the caller."""
    if workers == 1:
        yield from (function(item, *arguments) for item in items)
        return
    executor = new_executor(workers)
    try:
        waiting = deque[Future[T]]()
        for item in items:
            waiting.append(executor.submit(function, item, *arguments))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    finally:
        stop_executor(executor)
