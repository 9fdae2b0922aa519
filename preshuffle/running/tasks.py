"""Divides the shards into tasks of similar size, and goes through the shards of one."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from preshuffle import storage
from preshuffle.formats.hashing import checksum
from preshuffle.formats.metadata import from_json, to_json
from preshuffle.reading import ranges
from preshuffle.reading.pairs import PairReader
from preshuffle.reading.reader import ShardReader, explained
from preshuffle.reading.settings import ReadSettings
from preshuffle.reading.shards import Shard
from preshuffle.running.counts import only
from preshuffle.running.run import Run

# Small shards share a task, and so a block, up to this many stored bytes or files.
_GROUP_BYTES = 4 * 2**20
_GROUP_FILES = 1000
# Every stripe decompresses the whole shard, so more than this gain nothing.
_MOST_STRIPES = 8
_MOST_RANGES = 2**12
# A range numbers its blocks and portions from its own number times this.
_NUMBERS_IN_A_RANGE = 2**32 // _MOST_RANGES
# Text is handled in portions that fit the CPU's cache, yet dwarf the cost of a call.
_PORTION_BYTES = 2**20
_RECEIPT_NAME = re.compile(r"(\w+)-\d+of([1-9]\d{0,3})\.receipt")


class Task(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive shards, of whose blocks this task makes every `stripes`-th from `stripe` on.

    A compressed file cannot be entered in the middle. To share a large one, each of several tasks
    scans all of it, which is cheap, and parses and tokenizes only its own blocks.

    Plain JSON Lines and Parquet can. A task `to_divide` stands for `stripes` tasks, each of which
    will read `only` a range of the shard.
    """

    name: str
    first_shard: int
    shards: tuple[Shard, ...]
    stripe: int
    stripes: int
    to_divide: bool = False
    only: ranges.ShardRange | None = None

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards) // (1 if self.to_divide else self.stripes)

    @property
    def receipt_name(self) -> str:
        return f"{self.name}-{self.stripe}of{self.stripes}.receipt"


class TaskList(msgspec.Struct, frozen=True):
    """What a run is to read. It lies in a file, which keeps the job graph small."""

    tasks: list[Task]
    passed_over: list[str]

    @property
    def shards(self) -> list[Shard]:
        firsts = sorted((t for t in self.tasks if t.stripe == 0), key=lambda t: t.first_shard)
        return [shard for task in firsts for shard in task.shards]


def read_tasks(run: Run) -> TaskList:
    return from_json(storage.read(storage.join(run.scratch, "tasks")), TaskList)


def list_tasks(run: Run, _: bytes) -> list[Task]:
    return read_tasks(run).tasks


def write_tasks(run: Run, tasks: TaskList) -> None:
    storage.write(storage.join(run.scratch, "tasks"), to_json(tasks))


def plan_tasks(
    shards: Sequence[Shard],
    read: ReadSettings,
    workers: int,
    block_bytes: int,
    stored: Iterable[str],
) -> list[Task]:
    """Returns tasks, largest first, so that the last to finish are short.

    A task's name changes with its shards. `stored` names the files of earlier runs: a shard that
    one of them has begun keeps its stripes, so that finished work counts for any `workers`.
    """
    begun = {m[1]: int(m[2]) for m in map(_RECEIPT_NAME.fullmatch, sorted(stored)) if m}
    fair_share = max(1, sum(shard.size for shard in shards)) / workers
    tasks = []
    for first, group in _group(shards):
        name = checksum(to_json([block_bytes, group]))
        size = sum(shard.size for shard in group)
        # Text shrinks to about a quarter, and a stripe without a block has nothing to do.
        useful = min(_MOST_STRIPES, workers, math.ceil(4 * size / max(block_bytes, 1)))
        if divisible := len(group) == 1 and ranges.may_divide(group[0], read):
            useful = min(_MOST_RANGES, size // max(block_bytes // 4, 1)) if workers > 1 else 1
        stripes = begun.get(name) or max(1, min(useful, math.ceil(2 * size / fair_share)))
        task = Task(name, first, group, 0, stripes, to_divide=divisible and stripes > 1)
        tasks += [task] if task.to_divide else _striped(task, stripes)
    return sorted(tasks, key=lambda task: -task.size)


def divide_task(run: Run, task: Task) -> list[Task]:
    """Returns the tasks that a task stands for. It reads a shard that is `to_divide` once."""
    if not task.to_divide:
        return [task]
    stripes = min(task.stripes, _MOST_STRIPES)
    with explained(shard := task.shards[0]):
        found = ranges.divide(shard, run.settings, task.stripes, fewest=stripes)
    divided = [replace(task, stripe=n, to_divide=False, only=only) for n, only in enumerate(found)]
    return divided or _striped(task, stripes)


def _striped(task: Task, stripes: int) -> list[Task]:
    return [replace(task, stripe=n, stripes=stripes, to_divide=False) for n in range(stripes)]


def _group(shards: Sequence[Shard]) -> Iterator[tuple[int, tuple[Shard, ...]]]:
    first = size = 0
    for end, shard in enumerate(shards, start=1):
        size += shard.size
        last = end == len(shards) or shards[end].size >= _GROUP_BYTES
        if last or size >= _GROUP_BYTES or end - first >= _GROUP_FILES:
            yield first, tuple(shards[first:end])
            first, size = end, 0


# Each yields a shard's pieces, which have a `size` and can `parse` themselves.
Reader = ShardReader | PairReader


class Portion(msgspec.Struct, frozen=True):
    """Consecutive pieces of one block, not yet parsed. Blocks and portions count from the task's.

    `done` is the stored bytes that it stands for. Only the last has the shards' `checksums`.
    """

    number: int
    block: int
    pieces: list[tuple[Shard, Any]]
    done: int
    checksums: list[str] = []


def scan_task(task: Task, reader_of: Callable[..., Reader], size: int) -> Iterator[Portion]:
    """Yields the portions of the task's own blocks, of `size` bytes each. The last may be empty."""
    pieces: list[tuple[Shard, Any]] = []
    checksums = []
    number = block = task.stripe * _NUMBERS_IN_A_RANGE if task.only else 0
    in_portion = in_block = scanned = reported = 0
    for shard in task.shards:
        for piece in (reader := reader_of(shard, task.only)):
            if task.only or block % task.stripes == task.stripe:
                pieces.append((shard, piece))
            in_portion, in_block = in_portion + piece.size, in_block + piece.size
            if in_portion >= _PORTION_BYTES or in_block >= size:
                if pieces:
                    done = min((scanned + reader.bytes_read) // task.stripes, task.size)
                    yield Portion(number, block, pieces, done - reported)
                    reported = done
                pieces, number, in_portion = [], number + 1, 0
            if in_block >= size:
                block, in_block = block + 1, 0
        scanned += shard.size
        checksums.append(task.only.checksum if task.only else reader.checksum)
    yield Portion(number, block, pieces, task.size - reported, checksums)


class ShardsRead(msgspec.Struct, frozen=True):
    """The checksums of consecutive shards, which were read to their ends."""

    first_shard: int
    checksums: list[str]


def shard_checksums(run: Run, reports: Iterable[Any]) -> dict[int, str]:
    """Returns them by the shard's number. All tasks that shared a shard must have read the same."""
    found: dict[int, str] = {}
    for read in only(ShardsRead, reports):
        for number, digest in enumerate(read.checksums, read.first_shard):
            if found.setdefault(number, digest) != digest:
                raise storage.changed(read_tasks(run).shards[number].url)
    return found
