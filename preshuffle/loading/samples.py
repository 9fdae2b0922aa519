"""A split as the samples of a DataLoader that someone else makes, and reads in order."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from preshuffle.arrays import Ints, offsets
from preshuffle.errors import UsageError
from preshuffle.loading.dataset import index_in
from preshuffle.loading.reader import ReadAhead
from preshuffle.loading.rows import Rows
from preshuffle.loading.segments import Segment, Segments

Sample = dict[str, Ints]
_BATCHES_AHEAD = 2


class Samples:
    """Sample `i` is the `i`-th of some `rows`, as `input_ids`. Safe to pickle and to fork.

    `stride` is the number of rows from one request to the next that comes to the same process.
    """

    def __init__(self, segments: Segments, rows: range, stride: int, *, in_order: bool) -> None:
        self._segments, self._rows, self._stride, self._in_order = segments, rows, stride, in_order
        self._ahead = {each.rows: ReadAhead(each.reader) for each in segments.all}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Sample:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Sample]:
        """DataLoader calls this with all the samples of a batch."""
        for number in min(numbers), max(numbers):
            index_in(range(len(self)), number, "row", self._segments.all[-1].reader.name)
        wanted = np.array(numbers, np.int64)
        # Accelerate fills up the last batch of an evaluation with the first rows.
        if self._in_order and np.any((np.diff(wanted) != 1) & (wanted[1:] != 0)):
            raise UsageError(
                "the trainer asks for rows out of their stored order, which would make every "
                "answer of trace and find false; give it the args that trainer_inputs returned"
            )
        by_segment = itertools.groupby((wanted + self._rows.start).tolist(), self._segments.at_row)
        found = (self._read(segment, np.array([*rows])) for segment, rows in by_segment)
        return [{"input_ids": row} for row in itertools.chain.from_iterable(found)]

    def _read(self, segment: Segment, wanted: Ints) -> Iterator[Ints]:
        size, places = segment.batch_size, wanted - segment.rows.start + segment.places.start
        held, which = np.unique(places // size, return_inverse=True)
        coming = range(int(places[-1]), segment.places.stop, max(self._stride, size))[1:]
        later = (place // size for place in coming[:_BATCHES_AHEAD])
        rows = Rows.pick(self._ahead[segment.rows].read(held.tolist(), later), which, places % size)
        return iter(np.split(rows.tokens.astype(np.int64), offsets(rows.lengths)[1:-1]))


def join_samples(samples: Sequence[Sample]) -> Rows:
    ids = [np.asarray(sample["input_ids"]) for sample in samples]
    return Rows(np.concatenate(ids), np.array([len(row) for row in ids], np.int64))
