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

    `readers` processes take the requests in turn. `in_order` refuses those of a shuffler.
    """

    def __init__(self, segments: Segments, rows: range, readers: int, *, in_order: bool) -> None:
        self._segments, self._rows, self._readers, self._in_order = (
            segments,
            rows,
            readers,
            in_order,
        )
        self._ahead = {each.rows: ReadAhead(each.reader) for each in segments.all}
        self._due: int | None = None

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Sample:
        return self._samples([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Sample]:
        """DataLoader calls this with all the samples of a batch."""
        first, stride = numbers[0], len(numbers) * self._readers
        # An epoch or a resumed run begins with a stored batch.
        begins = first % self._segments.at_row(self._rows.start).batch_size < stride
        # Accelerate fills up the last batch of an evaluation with the first rows.
        follow = all(b in (a + 1, 0) for a, b in itertools.pairwise(numbers))
        if self._in_order and not (follow and (begins or self._due in (first, None))):
            raise UsageError(
                "the trainer asks for rows out of their stored order, which would make every "
                "answer of trace and find false; give it the args that trainer_inputs returned"
            )
        self._due = first + stride
        return self._samples(numbers)

    def _samples(self, numbers: Sequence[int]) -> list[Sample]:
        for number in min(numbers), max(numbers):
            index_in(range(len(self)), number, "row", self._segments.all[-1].reader.name)
        rows = (self._rows[number] for number in numbers)
        by_segment = itertools.groupby(rows, self._segments.at_row)
        found = (self._read(segment, np.array([*rows])) for segment, rows in by_segment)
        return [{"input_ids": row} for row in itertools.chain.from_iterable(found)]

    def _read(self, segment: Segment, wanted: Ints) -> Iterator[Ints]:
        size, places = segment.batch_size, wanted - segment.rows.start + segment.places.start
        held, which = np.unique(places // size, return_inverse=True)
        stride = len(wanted) * self._readers
        coming = range(int(places[-1]), segment.places.stop, max(stride, size))[1:]
        later = (place // size for place in coming[:_BATCHES_AHEAD])
        rows = Rows.pick(self._ahead[segment.rows].read(held.tolist(), later), which, places % size)
        return iter(np.split(rows.tokens.astype(np.int64), offsets(rows.lengths)[1:-1]))


def join_samples(samples: Sequence[Sample]) -> Rows:
    ids = [np.asarray(sample["input_ids"]) for sample in samples]
    return Rows(np.concatenate(ids), np.array([len(row) for row in ids], np.int64))
