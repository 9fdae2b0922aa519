"""The order of a replay, checked against its corpus: the stream, and where each row of it goes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preshuffle.arrays import Ints
from preshuffle.errors import DataError, UsageError
from preshuffle.formats.megatron import Index, steps
from preshuffle.interop.replay.maps import Maps, row_starts
from preshuffle.interop.replay.npy import StoredArray
from preshuffle.interop.replay.settings import ReplaySettings
from preshuffle.messages import error_at
from preshuffle.reading.names import base_name


@dataclass(frozen=True)
class Order:
    """A stream of `items` sequences, with a row every `stride` tokens.

    `sequences` and `uids` each return a range of their array. The rows with a uid below `rows` are
    written, and `shared` tokens lie in two of those.
    """

    items: int
    sequences: Callable[[slice], Ints]
    uids: Callable[[slice], NDArray[Any]]
    stride: int
    rows: int
    shared: int


def stored_order(index: Index, settings: ReplaySettings) -> Order:
    """Returns the order of a corpus whose sequences are the rows."""
    count, size = index.sequence_count, settings.batch_size
    rows = (settings.steps or max(1, count // size)) * size
    for step in steps(min(rows, count)):
        if (wrong := index.lengths[step] != settings.row_length).any():
            number = step.start + int(wrong.argmax())
            raise DataError(
                f"sequence {number:,} has {index.lengths[number]:,} tokens, and a row of "
                f"--seq-length {settings.seq_length} has {settings.row_length:,}; set "
                "--seq-length, or leave out --preshuffled"
            )
    if rows > count:
        raise _too_few(count, rows, "the corpus holds", "lower --steps or --batch-size")

    def numbers(some: slice) -> Ints:
        return np.arange(*some.indices(count))

    return Order(count, numbers, numbers, settings.row_length, rows, shared=0)


def mapped_order(maps: Maps, settings: ReplaySettings) -> Order:
    count, rows = len(maps.shuffle_idx), (settings.steps or 0) * settings.batch_size
    if rows > count:
        remedy = "lower --steps" if settings.index_maps else "lower --steps or raise --samples"
        raise _too_few(count, rows, "the index maps hold", remedy)
    uids = _invert(maps.shuffle_idx)
    shared = sum(
        int(np.count_nonzero((uids[:-1][step] < rows) & (uids[1:][step] < rows)))
        for step in steps(count - 1)
    )
    return Order(
        len(maps.doc_idx), maps.doc_idx.read, uids.__getitem__, settings.seq_length, rows, shared
    )


def check_maps(maps: Maps, index: Index, seq_length: int) -> None:
    """Raises DataError unless every entry of sample_idx follows from doc_idx and the corpus."""
    done = 0
    for expected in row_starts(_lengths(maps.doc_idx, index), seq_length):
        found = maps.sample_idx.read(slice(done, done + len(expected)))
        if len(found) < len(expected):
            raise _misfit(maps.sample_idx, "it ends before the stream does")
        if (wrong := (found != expected).any(axis=1)).any():
            at = int(wrong.argmax())
            problem = f"entry {done + at:,} is {found[at].tolist()}, not {expected[at].tolist()}"
            raise _misfit(maps.sample_idx, problem)
        done += len(expected)
    for array, wanted in [(maps.sample_idx, done), (maps.shuffle_idx, done - 1)]:
        if len(array) != wanted:
            raise _misfit(array, f"it has {len(array):,} entries, not {max(wanted, 0):,}")


def _lengths(doc_idx: StoredArray, index: Index) -> Iterator[NDArray[Any]]:
    for step in steps(len(doc_idx)):
        sequences = doc_idx.read(step)
        if len(wrong := sequences[(sequences < 0) | (sequences >= index.sequence_count)]):
            raise _misfit(doc_idx, f"it names sequence {wrong[0]:,} of {index.sequence_count:,}")
        yield index.lengths[sequences]


def _invert(shuffle_idx: StoredArray) -> NDArray[Any]:
    """Returns the uid of each row of the stream: [2, 0, 1] gives [1, 2, 0]."""
    count = len(shuffle_idx)
    uids = np.full(count, count, np.min_scalar_type(count))
    for step in steps(count):
        rows = shuffle_idx.read(step)
        inside = (rows >= 0) & (rows < count)
        uids[rows[inside]] = np.arange(step.start, step.stop)[inside]
    if uids.max() == count:
        problem = f"is no permutation: it lacks row {int(uids.argmax()):,}; copy it again"
        raise error_at(base_name(shuffle_idx.url), None, problem)
    return uids


def _misfit(array: StoredArray, problem: str) -> DataError:
    remedy = "it was made for another corpus or packing, or is damaged"
    return error_at(base_name(array.url), None, f"does not fit the corpus ({problem}); {remedy}")


def _too_few(count: int, rows: int, holder: str, remedy: str) -> UsageError:
    return UsageError(f"{holder} {count:,} rows, and {rows:,} are asked for; {remedy}")
