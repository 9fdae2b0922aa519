"""Runs a function over all batches of a finished dataset, on several cores."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from preshuffle import storage
from preshuffle.arrays import Tokens
from preshuffle.formats.layout import TOKENIZER_FOLDER, Chunk, Layout
from preshuffle.formats.manifest import Manifest, TokenizerSpec
from preshuffle.loading.dataset import Dataset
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

    def decoder(self) -> Decoder:
        url = storage.join(self.root, TOKENIZER_FOLDER, self.tokenizer.file)
        return load_decoder(self.tokenizer, url)

    def read(self) -> Iterator[tuple[int, Sequence[Tokens]]]:
        dataset = Dataset(self.root, self.layout.split)
        return ((batch, dataset.rows(batch)) for batch in self.batches)


def choose_workers(manifest: Manifest, asked: int | None) -> int:
    worth_starting = 1 + manifest.accounts.tokens.written // _TOKENS_WORTH_A_PROCESS
    return min(asked, max(2, worth_starting)) if asked else min(usable_cores(), worth_starting)


def batch_ranges(root: str, manifest: Manifest, workers: int) -> list[BatchRange]:
    """Cuts a dataset that has a tokenizer into ranges, a few at least for each worker."""
    assert manifest.tokenizer is not None
    found = []
    for summary in manifest.splits.values():
        layout = summary.layout
        by_size = _MOST_RANGE_TOKENS // (layout.batch_size * layout.row_length)
        size = max(1, min(by_size, layout.batches // (4 * workers)))
        found += [
            BatchRange(root, manifest.tokenizer, layout, chunk, chunk.batches[first : first + size])
            for chunk in layout.chunks()
            for first in range(0, len(chunk.batches), size)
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
