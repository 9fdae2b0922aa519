"""A split as consecutive segments, one for each stage of the run, each with a reader of its own."""

import bisect
from collections.abc import Iterator, Sequence

import msgspec
import pyarrow as pa

from preshuffle.loading.reader import RowReader
from preshuffle.loading.rows import Rows


class Segment(msgspec.Struct, frozen=True):
    """Batches of one size. `rows` counts through the whole split, from 0."""

    reader: RowReader
    rows: range
    # The most tokens in a row, if that is known, and whether a row may have fewer.
    row_length: int | None
    short_rows: bool

    @property
    def batch_size(self) -> int:
        return self.reader.catalog.batch_size

    @property
    def places(self) -> range:
        return self.reader.catalog.places[: len(self.rows)]

    @property
    def batches(self) -> range:
        return range(self.places.start // self.batch_size, -(-self.places.stop // self.batch_size))


class Segments(msgspec.Struct, frozen=True):
    """Small enough to hand to workers: it holds no manifest. Numbers must be in range."""

    all: Sequence[Segment]

    @property
    def num_rows(self) -> int:
        return self.all[-1].rows.stop

    @property
    def batches(self) -> range:
        return range(self.all[0].batches.start, self.all[-1].batches.stop)

    def at_row(self, row: int) -> Segment:
        return self.all[bisect.bisect_right(self.all, row, key=lambda each: each.rows.start) - 1]

    def at_batch(self, batch: int) -> Segment:
        return self.all[bisect.bisect_right(self.all, batch, key=lambda s: s.batches.start) - 1]

    def rows_before(self, batch: int) -> int:
        segment = self.at_batch(batch)
        rows = (batch - segment.batches.start) * segment.batch_size
        return segment.rows.start + min(rows, len(segment.rows))

    def batches_before(self, row: int) -> int:
        """Counts the batches that begin before `row`."""
        return sum(-(-len(s.rows[: max(0, row - s.rows.start)]) // s.batch_size) for s in self.all)

    def table(self, batch: int) -> pa.Table:
        return self.at_batch(batch).reader.table(batch)

    def read(self, start: int, stop: int) -> Rows:
        """Returns these rows. Their arrays are shared, and must not be changed."""
        return Rows.join(list(self._pieces(start, stop)))

    def _pieces(self, start: int, stop: int) -> Iterator[Rows]:
        while start < stop:
            segment = self.at_row(start)
            places = segment.places[start - segment.rows.start :][: stop - start]
            yield segment.reader.read(places.start, places.stop)
            start += len(places)
