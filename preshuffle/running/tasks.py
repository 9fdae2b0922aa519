"""Divides the shards into tasks of similar size."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from preshuffle.formats.hashing import checksum
from preshuffle.reading.shards import Shard

# Small shards share a task, and so a block, up to this many stored bytes or files.
_GROUP_BYTES = 4 * 2**20
_GROUP_FILES = 1000
# Every stripe decompresses the whole shard, so more than this gain nothing.
_MOST_STRIPES = 8
_RECEIPT_NAME = re.compile(r"(\w+)-\d+of(\d+)\.receipt")


class Task(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive shards, of whose blocks this task makes every `stripes`-th from `stripe` on.

    A compressed file cannot be entered in the middle. To share a large one, each of several tasks
    scans all of it, which is cheap, and parses and tokenizes only its own blocks.
    """

    name: str
    first_shard: int
    shards: tuple[Shard, ...]
    stripe: int
    stripes: int

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards) // self.stripes

    @property
    def receipt_name(self) -> str:
        return f"{self.name}-{self.stripe}of{self.stripes}.receipt"


def plan_tasks(
    shards: Sequence[Shard], workers: int, block_bytes: int, stored: Iterable[str]
) -> list[Task]:
    """Returns tasks, largest first, so that the last to finish are short.

    A task's name changes with its shards. `stored` names the files of earlier runs: a shard that
    one of them has begun keeps its stripes, so that finished work counts for any `workers`.
    """
    begun = {m[1]: int(m[2]) for m in map(_RECEIPT_NAME.fullmatch, sorted(stored)) if m}
    fair_share = max(1, sum(shard.size for shard in shards)) / workers
    tasks = []
    for first, group in _group(shards):
        name = checksum(msgspec.json.encode([block_bytes, group]))
        size = sum(shard.size for shard in group)
        # Text shrinks to about a quarter, and a stripe without a block has nothing to do.
        useful = min(_MOST_STRIPES, workers, math.ceil(4 * size / block_bytes))
        stripes = begun.get(name) or max(1, min(useful, math.ceil(2 * size / fair_share)))
        tasks += [Task(name, first, group, stripe, stripes) for stripe in range(stripes)]
    return sorted(tasks, key=lambda task: -task.size)


def _group(shards: Sequence[Shard]) -> Iterator[tuple[int, tuple[Shard, ...]]]:
    first = size = 0
    for end, shard in enumerate(shards, start=1):
        size += shard.size
        last = end == len(shards) or shards[end].size >= _GROUP_BYTES
        if last or size >= _GROUP_BYTES or end - first >= _GROUP_FILES:
            yield first, tuple(shards[first:end])
            first, size = end, 0
