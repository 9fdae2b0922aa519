"""A split as the samples of a DataLoader that someone else makes, and reads in order."""

from collections.abc import Sequence

import numpy as np

from preshuffle.arrays import Ints, offsets
from preshuffle.errors import UsageError
from preshuffle.loading.dataset import Dataset, index_in
from preshuffle.loading.reader import ReadAhead
from preshuffle.loading.rows import Rows

Sample = dict[str, Ints]
_BATCHES_AHEAD = 2


class Samples:
    """Sample `i` is row `i` of the split, as `input_ids`. Safe to pickle and to fork.

    `stride` is the number of rows from one request to the next that comes to the same process.
    Training has only whole batches, and refuses rows that are out of order.
    """

    def __init__(self, dataset: Dataset, stride: int, *, training: bool) -> None:
        self._dataset, self._training = dataset, training
        self._stride = max(stride, dataset.batch_size)
        self._count = dataset.num_rows - training * (dataset.num_rows % dataset.batch_size)
        self._ahead = ReadAhead(dataset._reader)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: int) -> Sample:
        return self.__getitems__([number])[0]

    def __getitems__(self, numbers: Sequence[int]) -> list[Sample]:
        """DataLoader calls this with all the samples of a batch."""
        dataset, size = self._dataset, self._dataset.batch_size
        for number in min(numbers), max(numbers):
            index_in(range(self._count), number, "row", dataset._reader.name)
        wanted = np.array(numbers, np.int64)
        # Accelerate fills up the last batch of an evaluation with the first rows.
        if self._training and np.any((np.diff(wanted) != 1) & (wanted[1:] != 0)):
            raise UsageError(
                "the trainer asks for rows out of their stored order, which would make every "
                "answer of trace and find false; give it the args that trainer_inputs returned"
            )
        held, which = np.unique(wanted // size, return_inverse=True)
        coming = range(int(wanted[-1]), self._count, self._stride)[1:][:_BATCHES_AHEAD]
        later = (dataset.first_batch + row // size for row in coming)
        stored = self._ahead.read((dataset.first_batch + held).tolist(), later)
        rows = Rows.pick(stored, which, wanted % size)
        ids = np.split(rows.tokens.astype(np.int64), offsets(rows.lengths)[1:-1])
        return [{"input_ids": row} for row in ids]


def join_samples(samples: Sequence[Sample]) -> Rows:
    ids = [np.asarray(sample["input_ids"]) for sample in samples]
    return Rows(np.concatenate(ids), np.array([len(row) for row in ids], np.int64))
