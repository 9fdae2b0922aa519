"""Regroups the rows of tables by key, between one step and the next.

On a cluster each parcel of rows travels inline, through the runner's shuffle. The local runner
groups in the driver's memory, so there the parcels are parked in files and only counts travel.
"""

import itertools
import os
import pickle
import shutil
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from preshuffle import storage
from preshuffle.arrays import Ints, from_bytes, run_starts, to_bytes
from preshuffle.building.blocks import damaged_scratch
from preshuffle.running.run import Run

# Dataflow refuses a shuffled value of 80 MB, and Flink's record buffers prefer far less.
LARGEST_PARCEL_BYTES = 8 * 2**20
# Sender, size and checksum. A multiple of 8 bytes, so that Arrow's buffers stay aligned.
_HEADER = struct.Struct("<3Q")


class Parcel(NamedTuple):
    """Rows bound for `key`: their bytes, or how many parcels were parked."""

    key: int
    content: bytes | int


class Delivery(NamedTuple):
    """All that was sent to one key."""

    exchange: str
    key: int
    contents: Iterable[bytes] | int


def send(job: Run, exchange: str, sender: str, table: pa.Table, keys: Ints) -> Iterator[Parcel]:
    """Sends each row to its key. `sender` names this call, and must be the same on a retry."""
    if np.any(keys[1:] < keys[:-1]):
        order = np.argsort(keys, kind="stable")
        table, keys = table.take(order), keys[order]
    bounds = run_starts(keys).tolist()
    sender_id = xxhash.xxh3_64_intdigest(sender.encode())
    for start, end in itertools.pairwise(bounds):
        key, rows = int(keys[start]), table.slice(start, end - start)
        if job.local:
            _park(_folder(job, exchange, key), sender_id, to_bytes(rows))
            yield Parcel(key, 1)
        else:
            yield from (Parcel(key, data) for data in _small_pieces(rows))


def deliver(
    job: Run, delivery: Delivery, step: Callable[[int, pa.Table], Iterable[Any]]
) -> Iterable[Any]:
    """Calls `step` with the key and its rows, in no particular order, and returns its outputs.

    Parked rows are deleted once they are spent. The outputs, which are small, are kept in their
    place, so that a retry still gets them.
    """
    if not isinstance(delivery.contents, int):
        return step(delivery.key, pa.concat_tables(map(from_bytes, delivery.contents)))
    folder = _folder(job, delivery.exchange, delivery.key)
    parked = _collect(folder)
    if len(parked) != delivery.contents:
        if not storage.exists(f"{folder}.done"):
            raise damaged_scratch(folder)
        outputs: list[Any] = pickle.loads(storage.read(f"{folder}.done"))
        return outputs
    outputs = list(step(delivery.key, pa.concat_tables(parked)))
    storage.write(f"{folder}.done", pickle.dumps(outputs))
    shutil.rmtree(folder, ignore_errors=True)
    return outputs


def _small_pieces(rows: pa.Table) -> Iterator[bytes]:
    if len(rows) > 1 and rows.nbytes > LARGEST_PARCEL_BYTES:
        yield from _small_pieces(rows.slice(0, len(rows) // 2))
        yield from _small_pieces(rows.slice(len(rows) // 2))
    else:
        yield bytes(to_bytes(rows))


def _folder(job: Run, exchange: str, key: int) -> str:
    return os.path.join(job.scratch, exchange, str(key))


def _park(folder: str, sender: int, data: memoryview) -> None:
    """Appends to this thread's file for the key: there are far fewer threads than senders."""
    os.makedirs(folder, exist_ok=True)
    path = os.path.join(folder, f"{os.getpid()}-{threading.get_ident()}")
    with storage.naming_errors(path), open(path, "ab") as file:
        file.write(_HEADER.pack(sender, len(data), xxhash.xxh3_64_intdigest(data)))
        file.write(data)


def _collect(folder: str) -> list[pa.Table]:
    """Returns one undamaged parcel per sender, however often the sender ran."""
    parcels = {}
    try:
        files = [memoryview(storage.read(entry.path)) for entry in os.scandir(folder)]
    except FileNotFoundError:
        return []
    for rest in files:
        while len(rest) >= _HEADER.size:
            sender, size, expected = _HEADER.unpack_from(rest)
            data, rest = rest[_HEADER.size :][:size], rest[_HEADER.size :][size:]
            if xxhash.xxh3_64_intdigest(data) == expected:
                parcels[sender] = from_bytes(data)
    return list(parcels.values())
