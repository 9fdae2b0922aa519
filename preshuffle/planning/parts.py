"""Divides a dataset into parts: runs of batches that one worker assembles in memory."""

from collections.abc import Mapping
from dataclasses import dataclass

from preshuffle.arrays import Ints
from preshuffle.formats.layout import SPLITS, Layout, Split


@dataclass(frozen=True)
class Parts:
    """Numbers the parts and chunks of all splits. No part crosses from one chunk into the next.

    With 5 batches to a chunk and 2 to a part, a split's parts start at batches 0, 2, 4, 5, 7...
    The splits take the numbers of chunks in turn.
    """

    layouts: Mapping[Split, Layout]
    batches_per_part: int

    @property
    def _per_chunk(self) -> int:
        return -(-self.layouts["train"].batches_per_chunk // self.batches_per_part)

    def holding(self, splits: Ints, uids: Ints) -> Ints:
        """Returns the part of each row. `splits` are positions in SPLITS."""
        shape = self.layouts["train"]
        chunks, batches = divmod(uids // shape.batch_size, shape.batches_per_chunk)
        return (chunks * len(SPLITS) + splits) * self._per_chunk + batches // self.batches_per_part

    def chunk_of(self, part: int) -> int:
        return part // self._per_chunk

    def locate(self, chunk: int) -> tuple[Layout, int]:
        """Returns a chunk's split, and its number within that split."""
        number, split = divmod(chunk, len(SPLITS))
        return self.layouts[SPLITS[split]], number

    def batches(self, part: int) -> tuple[Layout, range]:
        layout, number = self.locate(self.chunk_of(part))
        first = part % self._per_chunk * self.batches_per_part
        return layout, layout.chunk(number).batches[first : first + self.batches_per_part]


def plan_parts(layouts: Mapping[Split, Layout], part_tokens: int, fewest: int) -> Parts:
    """Makes parts of up to `part_tokens`, smaller if that gives `fewest`; a batch is never cut."""
    shape = layouts["train"]
    # A row costs about as much memory in its spans as 64 tokens do.
    by_size = part_tokens // (shape.batch_size * max(shape.row_length, 64))
    return Parts(layouts, max(1, min(by_size, shape.batches // fewest)))
