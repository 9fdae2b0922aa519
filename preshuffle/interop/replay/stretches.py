"""Lays the stream out in stretches: scratch files that each hold all that one worker needs.

Looking sequences up in the .idx and inverting shuffle_idx both jump all over a large array. The
launcher does that once, so that no worker holds more than its own range of the stream.
"""

from typing import NamedTuple

import msgspec
import numpy as np

from preshuffle import storage
from preshuffle.arrays import Ints, offsets, slices_by_weight
from preshuffle.building.blocks import damaged_scratch
from preshuffle.formats.hashing import checksum
from preshuffle.formats.megatron import Index, steps
from preshuffle.interop.replay.job import Stream
from preshuffle.interop.replay.order import Order
from preshuffle.interop.replay.settings import ReplaySettings
from preshuffle.running.run import Run


class Stretch(NamedTuple):
    """Sequences that follow one another from token `position` of the stream on.

    `starts` are positions in the .bin. `uids` are those of the stream's rows from `first_row` on;
    they stop where its whole rows do.
    """

    position: int
    first_row: int
    sequences: Ints
    starts: Ints
    lengths: Ints
    uids: Ints


def lay_out(run: Run, order: Order, index: Index, settings: ReplaySettings) -> Stream:
    """Writes the stretches that reach a written row."""
    used = np.zeros(index.sequence_count, bool)
    most, count, position = _most_spans(run, order, index, settings), 0, 0
    for step in steps(order.items):
        sequences = order.sequences(step)
        used[sequences] = True
        lengths = index.lengths[sequences].astype(np.int64)
        sequences, lengths = sequences[lengths > 0], lengths[lengths > 0]
        bounds = position + offsets(lengths)
        for some in slices_by_weight(1 + lengths // order.stride, most):
            begin, end = int(bounds[some.start]), int(bounds[some.stop])
            first_row = max((begin - settings.row_length) // order.stride + 1, 0)
            uids = order.uids(slice(first_row, (end - 1) // order.stride + 1))
            if (uids < order.rows).any():
                starts = index.starts_of(sequences[some])
                stretch = Stretch(begin, first_row, sequences[some], starts, lengths[some], uids)
                _write(_url(run, count), stretch)
                count += 1
        position = int(bounds[-1])
    used_tokens = (index.lengths[step][used[step]].sum(dtype=np.int64) for step in steps(len(used)))
    return Stream(
        stretches=count,
        stride=order.stride,
        tokens=position,
        rows=order.rows,
        shared=order.shared,
        sequences=len(used),
        used_sequences=int(np.count_nonzero(used)),
        used_tokens=sum(map(int, used_tokens)),
    )


def read_stretch(run: Run, number: int) -> Stretch:
    url = _url(run, number)
    try:
        expected, _, body = storage.read(url).partition(b"\n")
    except FileNotFoundError:
        raise damaged_scratch(url) from None
    if checksum(body).encode() != expected:
        raise damaged_scratch(url)
    position, first_row, *arrays = msgspec.msgpack.decode(body)
    return Stretch(position, first_row, *(np.frombuffer(data, "<i8") for data in arrays))


def _write(url: str, stretch: Stretch) -> None:
    position, first_row, *arrays = stretch
    body = msgspec.msgpack.encode(
        [position, first_row, *(array.astype("<i8").tobytes() for array in arrays)]
    )
    storage.write(url, checksum(body).encode(), b"\n", body)


def _url(run: Run, number: int) -> str:
    return storage.join(run.scratch, "stretches", str(number))


def _most_spans(run: Run, order: Order, index: Index, settings: ReplaySettings) -> int:
    spans = order.items + order.items * index.token_count // index.sequence_count // order.stride
    if settings.partitions:
        return -(-spans // settings.partitions)
    return min(2**18 if run.local else 2**22, max(2**14, spans // run.workers))
