"""Runs a function over all batches of a finished dataset, on several cores."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from preshuffle import storage
from preshuffle.arrays import Tokens, offsets
from preshuffle.formats.layout import SPLITS, TOKENIZER_FOLDER, Chunk, Layout
from preshuffle.formats.manifest import TokenizerSpec
from preshuffle.formats.stages import Stage, stretches
from preshuffle.loading.dataset import stretch_reader
from preshuffle.loading.reader import RowReader
from preshuffle.running.pool import new_executor, usable_cores
from preshuffle.tokenizing.decoder import Decoder, load_decoder

T = TypeVar("T")
_MOST_RANGE_TOKENS = 2**24
_TOKENS_WORTH_A_PROCESS = 2**23


@dataclass(frozen=True)
class BatchRange:
    """Consecutive batches of one chunk."""

    root: str
    tokenizer: TokenizerSpec
    layout: Layout
    chunk: Chunk
    batches: range
    reader: RowReader

    def decoder(self) -> Decoder:
        url = storage.join(self.root, TOKENIZER_FOLDER, self.tokenizer.file)
        return load_decoder(self.tokenizer, url)

    def read(self) -> Iterator[tuple[int, Sequence[Tokens]]]:
        for batch in self.batches:
            rows = self.reader.batch(batch)
            yield batch, np.split(rows.tokens, offsets(rows.lengths)[1:-1])


def choose_workers(run: Sequence[Stage], asked: int | None) -> int:
    tokens = sum(stage.manifest.accounts.tokens.written for stage in run)
    worth_starting = 1 + tokens // _TOKENS_WORTH_A_PROCESS
    return min(asked, max(2, worth_starting)) if asked else min(usable_cores(), worth_starting)


def batch_ranges(run: Sequence[Stage], workers: int) -> list[BatchRange]:
    """Cuts a run that has a tokenizer into ranges, a few at least for each worker."""
    found = []
    for stretch in (each for split in SPLITS for each in stretches(run, split)):
        layout, stage, reader = stretch.layout, stretch.stage, stretch_reader(stretch)
        tokenizer = stage.manifest.tokenizer
        assert tokenizer is not None
        by_size = _MOST_RANGE_TOKENS // (layout.batch_size * layout.row_length)
        size = max(1, min(by_size, len(stretch.batches) // (4 * workers)))
        for chunk in layout.chunks():
            held = range(chunk.batches.start, min(chunk.batches.stop, stretch.batches.stop))
            found += [
                BatchRange(stage.root, tokenizer, layout, chunk, held[first:][:size], reader)
                for first in range(0, len(held), size)
            ]
    return found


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
        executor.shutdown(kill_workers=True)
