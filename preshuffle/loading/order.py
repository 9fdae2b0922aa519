"""The order of an epoch, as a pure function of the seed, the epoch and a row's turn in it."""

import numpy as np

from preshuffle.arrays import Ints
from preshuffle.formats.order import permute, salt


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
