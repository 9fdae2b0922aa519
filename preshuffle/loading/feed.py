"""One rank's share of any global batch, as a function of where in training it falls."""

import msgspec
import numpy as np

from preshuffle.arrays import Ints, offsets
from preshuffle.errors import UsageError
from preshuffle.formats.order import permute, salt
from preshuffle.loading.collating import Batch, Collator
from preshuffle.loading.dataset import Dataset
from preshuffle.loading.reader import ReadAhead, Recent
from preshuffle.loading.rows import Rows
from preshuffle.loading.settings import BatchSettings, OrderSettings, RankSettings, accumulation


class Position(msgspec.Struct, frozen=True):
    """The global batch that begins after `row` rows of the epoch, counted over all ranks.

    `part` is the number of a micro-batch within it.
    """

    epoch: int
    row: int
    part: int = 0


class Feed:
    """Maps a Position to a Batch. It has no position, so any worker can make any step."""

    def __init__(
        self, dataset: Dataset, order: OrderSettings, batch: BatchSettings, run: RankSettings
    ) -> None:
        size = order.global_batch_size
        if size % run.world_size:
            raise UsageError(
                f"global_batch_size is {size}; give a multiple of the world size, {run.world_size}"
            )
        self.dataset, self.order, self._run = dataset, order, run
        micro_batch_size = run.micro_batch_size or size // run.world_size
        self.parts = accumulation(size, run.world_size, micro_batch_size, "micro_batch_size")
        self._collator = Collator(dataset, batch)
        self._last: Recent[tuple[int, int], tuple[Rows, Ints, int]] = Recent(1)
        self._ahead = ReadAhead(dataset._reader)
        layout = dataset.manifest.splits[dataset.split].layout if dataset.manifest else None
        self._row_length = layout.row_length if layout and not layout.short_rows else None
        if not self.step_rows(0):
            remedy = "lower it, or set drop_last=False" if dataset.num_rows else "it has no rows"
            raise UsageError(f"{dataset} does not fill a global_batch_size of {size}; {remedy}")

    def step_rows(self, start: int) -> range:
        """Returns the row at which each step begins, from row `start` to the end of an epoch."""
        size = self.order.global_batch_size
        return range(start, self.dataset.num_rows - (size - 1) * self.order.drop_last, size)

    def __getitem__(self, step: Position) -> Batch:
        rows, places, longest = self._last.get((step.epoch, step.row), lambda: self._read(step))
        part = share(len(places), step.part, self.parts)
        if part.start == part.stop:
            # A rank that sat out the last step would leave the others waiting for its gradients.
            rows, places = Rows(np.zeros(0, np.int64), np.zeros(1, np.int64)), np.zeros(1, np.int64)
        else:
            rows, places = rows.cut(part.start, part.stop), places[part]
        return self._collator.collate(rows, places, longest, step.epoch)

    def _read(self, step: Position) -> tuple[Rows, Ints, int]:
        """Returns this rank's rows of a step, their places, and the longest row of any rank."""
        run, size = self._run, self.dataset.batch_size
        places, own = self._places(step)
        # Workers take the micro-batches in turn.
        stride = max(1, run.num_workers // self.parts)
        coming = self.step_rows(step.row)[stride::stride][: run.read_ahead]
        later = [np.unique(self._places(Position(step.epoch, row))[0] // size) for row in coming]
        numbers, which = np.unique(places // size, return_inverse=True)
        stored = self._ahead.read(numbers.tolist(), (n for each in later for n in each.tolist()))
        longest = self._row_length or _longest(stored, which, places % size)
        if own.start == own.stop:
            return Rows(np.zeros(0, np.int64), np.zeros(0, np.int64)), places[own], longest
        return Rows.pick(stored, which[own], places[own] % size), places[own], longest

    def _places(self, step: Position) -> tuple[Ints, slice]:
        """Returns the places of the rows to read, and which of those are this rank's.

        Other ranks' rows matter only if they may be the longest of the global batch.
        """
        dataset, order = self.dataset, self.order
        turns = np.arange(step.row, min(step.row + order.global_batch_size, dataset.num_rows))
        own = share(len(turns), self._run.rank, self._run.world_size)
        if self._row_length:
            turns, own = turns[own], slice(0, own.stop - own.start)
        if order.shuffle_seed is not None:
            shape = dataset.num_rows, dataset.batch_size, order.shuffle_window
            turns = reshuffled(turns, *shape, order.shuffle_seed, step.epoch)
        return turns + dataset.first_batch * dataset.batch_size, own


def _longest(stored: list[Rows], which: Ints, within: Ints) -> int:
    firsts = offsets(np.array([len(rows) for rows in stored]))
    return int(np.concatenate([rows.lengths for rows in stored])[firsts[which] + within].max())


def reshuffled(turns: Ints, rows: int, batch_size: int, window: int, seed: int, epoch: int) -> Ints:
    """Returns which of `rows` stored rows comes at each of `turns`.

    A row cannot be read without its stored batch. So the batches are shuffled, and then the rows
    within each `window` of them: with batches in the order 5, 2, 7, 0 and a window of 2, the rows
    of 5 and 2 come first, mixed, then those of 7 and 0. A short last batch stays last.
    """
    whole = rows // batch_size
    moving = turns < whole * batch_size
    size = window * batch_size
    windows, slots = np.divmod(turns[moving], size)
    for number in np.unique(windows).tolist():
        inside = windows == number
        count = min(size, whole * batch_size - number * size)
        slots[inside] = permute(slots[inside], count, int(salt("window", seed, number)), epoch)
    batches, within = np.divmod(windows * size + slots, batch_size)
    result = turns.copy()
    result[moving] = (
        permute(batches, whole, int(salt("batches", seed)), epoch) * batch_size + within
    )
    return result


def share(count: int, rank: int, world_size: int) -> slice:
    """Returns a rank's part of `count` rows: 5 rows over 3 ranks are 0:2, 2:4 and 4:5."""
    each, spare = divmod(count, world_size)
    return slice(rank * each + min(rank, spare), (rank + 1) * each + min(rank + 1, spare))
