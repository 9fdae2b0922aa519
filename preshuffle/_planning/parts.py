"""Divides a split into parts: runs of batches that one worker assembles in memory."""

import msgspec

from preshuffle._arrays import Ints
from preshuffle._format.layout import Layout


class Parts(msgspec.Struct, frozen=True):
    """Numbers the parts of a split from 0. No part crosses from one chunk into the next.

    With 5 batches to a chunk and 2 to a part, parts 0 to 3 start at batches 0, 2, 4 and 5.
    """

    layout: Layout
    batches_per_part: int

    @property
    def per_chunk(self) -> int:
        return -(-self.layout.batches_per_chunk // self.batches_per_part)

    def holding(self, uids: Ints) -> Ints:
        """Returns the part of each row."""
        chunks, batches = divmod(uids // self.layout.batch_size, self.layout.batches_per_chunk)
        return chunks * self.per_chunk + batches // self.batches_per_part

    def batches(self, part: int) -> range:
        chunk, rank = divmod(part, self.per_chunk)
        first = rank * self.batches_per_part
        return self.layout.chunk(chunk).batches[first : first + self.batches_per_part]


def plan_parts(layout: Layout, part_tokens: int, fewest: int) -> Parts:
    """Makes parts of up to `part_tokens`, smaller if that gives `fewest`; a batch is never cut."""
    by_size = part_tokens // (layout.batch_size * layout.row_length)
    return Parts(layout, max(1, min(by_size, layout.batches // fewest)))
