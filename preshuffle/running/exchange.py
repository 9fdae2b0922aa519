"""Regroups the rows of tables by key, between one step and the next.

On a cluster each parcel of rows travels inline, through the runner's shuffle. The local runner
groups in the launcher's memory, so there the parcels are parked in files and only counts travel.
"""

import itertools
import os
import shutil
import struct
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import quote, unquote_to_bytes

import numpy as np
import pyarrow as pa
import xxhash

from preshuffle import storage
from preshuffle.arrays import Ints, from_bytes, run_starts, to_bytes
from preshuffle.running.run import damaged_scratch

# Dataflow refuses a shuffled value of 80 MB, and Flink's record buffers prefer far less.
LARGEST_PARCEL_BYTES = 8 * 2**20
# Sender, size and checksum. A multiple of 8 bytes, so that Arrow's buffers stay aligned.
_HEADER = struct.Struct("<3Q")


class Keyed(NamedTuple):
    """What a step yields to have rows regrouped: a table, and the key of each row.

    Run again, the step must yield the same rows in the same tables.
    """

    table: pa.Table
    keys: Ints


class Parcel(NamedTuple):
    """Rows bound for `key`: their bytes, or None if they were parked."""

    key: int
    content: bytes | None


class Delivery(NamedTuple):
    """All that was sent to one key: the bytes of parcels, or notes from `parking_note`."""

    key: int
    contents: Iterable[bytes] | Iterable[str]


def send(keyed: Keyed, parking: str | None, sender: str) -> Iterator[Parcel]:
    """Sends each row to its key. `sender` names the table, and must be the same on a retry."""
    table, keys = keyed
    if np.any(keys[1:] < keys[:-1]):
        order = np.argsort(keys, kind="stable")
        table, keys = table.take(order), keys[order]
    sender_id = xxhash.xxh3_64_intdigest(os.fsencode(sender))
    for start, end in itertools.pairwise(run_starts(keys).tolist()):
        key, rows = int(keys[start]), table.slice(start, end - start)
        if parking:
            _park(os.path.join(parking, str(key)), sender_id, to_bytes(rows))
            yield Parcel(key, None)
        else:
            yield from (Parcel(key, data) for data in _small_pieces(rows))


def parking_note(parking: str, key: int, parcels: int) -> str:
    # Beam takes only text that UTF-8 can hold.
    return f"{parcels} {quote(os.fsencode(os.path.join(parking, str(key))))}"


def receive(delivery: Delivery, *, discard: bool) -> pa.Table:
    """Returns a key's rows, in no particular order. `discard` deletes those that were parked."""
    tables, folder, expected = [], "", 0
    for content in delivery.contents:
        if isinstance(content, bytes):
            tables.append(from_bytes(content))
        else:
            count, _, path = content.partition(" ")
            expected, folder = expected + int(count), os.fsdecode(unquote_to_bytes(path))
    if folder:
        if len(tables := _collect(folder)) != expected:
            raise damaged_scratch(folder)
        if discard:
            shutil.rmtree(folder, ignore_errors=True)
    return pa.concat_tables(tables)


def _small_pieces(rows: pa.Table) -> Iterator[bytes]:
    if len(rows) > 1 and rows.nbytes > LARGEST_PARCEL_BYTES:
        yield from _small_pieces(rows.slice(0, len(rows) // 2))
        yield from _small_pieces(rows.slice(len(rows) // 2))
    else:
        yield bytes(to_bytes(rows))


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
